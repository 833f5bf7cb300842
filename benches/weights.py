"""The cost of paging weights, called from Python."""

from __future__ import annotations

import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable

import contenders
from device import GIB, MIB

MODEL, PIECE = 8 * GIB, 128 * MIB
CYCLES_IN_200_MS = 400_000_000


def milliseconds(touch: Callable[[], bool]) -> float:
    start = time.perf_counter()
    if not touch():
        raise RuntimeError("a fault missed")
    return (time.perf_counter() - start) * 1e3


def measure(name: str) -> dict[str, float]:
    contender = contenders.start(name)
    import torch

    stream, unrelated = torch.cuda.current_stream(), torch.cuda.Stream()
    torch.cuda._sleep(1)
    models = [contender.model(MODEL, PIECE, stream) for _ in range(2)]
    # Each contender gets the lowest limit at which one model fits, however it counts.
    for limit in range(MODEL, 2 * MODEL, 32 * MIB):
        contender.limit(limit)
        models[1].prioritize()
        if all(touch() for touch in models[1].pieces):
            break
    contender.limit(limit + 32 * MIB)

    def bring_in(model: contenders.Model, beside_kernel: bool = False) -> list[float]:
        torch.cuda.synchronize()
        model.prioritize()
        if beside_kernel:
            with torch.cuda.stream(unrelated):
                torch.cuda._sleep(CYCLES_IN_200_MS)
        return [milliseconds(touch) for touch in model.pieces]

    swaps = [sum(bring_in(model)) for model in models * 20]
    slowest_faults = [max(bring_in(model, beside_kernel=True)) for model in models * 2]
    resident = min(timeit.repeat(models[1].pieces[0], number=1000, repeat=20)) * 1e3
    return {
        "swap 8 GiB, ms": statistics.median(swaps),
        "slowest evicting fault beside a 200 ms kernel, ms": statistics.median(slowest_faults),
        "fault and unpin a resident weight, µs": resident,
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
