"""The cost of paging weights, called from Python."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable

import contenders
from device import GIB, MIB

MODEL, PIECE = 8 * GIB, 128 * MIB
CYCLES_IN_200_MS = 400_000_000


def milliseconds(pieces: Iterable[Callable[[], bool]]) -> float:
    start = time.perf_counter()
    # comfy-aimdo's limit is set through its headroom, which can leave it one piece short.
    if sum(not touch() for touch in pieces) > 1:
        raise RuntimeError("the model did not fit")
    return (time.perf_counter() - start) * 1e3


def measure(name: str) -> dict[str, float]:
    contender = contenders.start(name)
    import torch

    stream, unrelated = torch.cuda.current_stream(), torch.cuda.Stream()
    torch.cuda._sleep(1)
    contender.limit(MODEL + 64 * MIB, torch.cuda.mem_get_info()[0])
    models = [contender.model(MODEL, PIECE, stream) for _ in range(2)]

    def bring_in(model: contenders.Model, beside_kernel: bool = False) -> float:
        torch.cuda.synchronize()
        model.prioritize()
        if beside_kernel:
            with torch.cuda.stream(unrelated):
                torch.cuda._sleep(CYCLES_IN_200_MS)
        first = milliseconds(model.pieces[:1])
        rest = milliseconds(model.pieces[1:])
        return first if beside_kernel else first + rest

    bring_in(models[1])
    return {
        "swap 8 GiB, ms": statistics.median(bring_in(model) for model in models * 10),
        "evict beside a 200 ms kernel, ms": statistics.median(bring_in(model, True) for model in models * 2),
        "fault and unpin a resident weight, µs": min(milliseconds(models[1].pieces) for _ in range(50)) * 1e3 / 64,
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
