"""The cost of an allocate-and-free pair. Each figure is the best of several batches."""

from __future__ import annotations

import ctypes
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import contenders
from device import MIB, Device

ENTRY_POINTS = ("cuMemAlloc_v2", "cuMemFree_v2", "cuMemAllocAsync", "cuMemFreeAsync")
SCALES = (10_000, 1_000_000)


def timed_loops(device: Device) -> Callable[..., float]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("loops.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-pthread", source, "-o", f"{folder}/loops.so"], check=True)
        loops = ctypes.CDLL(f"{folder}/loops.so")
    table = (ctypes.c_void_p * 4)(*(ctypes.cast(device.cuda[name], ctypes.c_void_p) for name in ENTRY_POINTS))

    def run(name: str, *arguments: int) -> float:
        loop = getattr(loops, name)
        loop.restype = ctypes.c_double
        if (nanoseconds := float(loop(table, *map(ctypes.c_size_t, arguments)))) < 0:
            raise RuntimeError(f"a call failed in {name}")
        return nanoseconds

    return run


def measure(name: str) -> dict[str, float]:
    contender = contenders.start(name)
    import torch

    device, stream = Device(), torch.cuda.Stream()
    run, handle = timed_loops(device), stream.cuda_stream
    figures = {"stream-ordered, ns": min(run("ordered_pairs", 4 * MIB, 1000, handle) for _ in range(200))}
    others = [torch.cuda.Stream() for _ in range(8)]
    handles = (ctypes.c_void_p * 8)(*(other.cuda_stream for other in others))
    on_threads = (run("pairs_on_threads", 20_000, ctypes.addressof(handles), 8) for _ in range(3))
    figures["stream-ordered, 8 threads on 8 streams, ns"] = min(on_threads)
    for size in (4, 32, 256):
        figures[f"cuMemAlloc {size} MiB, ns"] = min(run("plain_pairs", size * MIB, 50) for _ in range(10))

    def replay(pairs: int, passes: int) -> float:
        one_pass, times = contender.graph(stream), []
        for _ in range(passes):
            with one_pass():
                times.append(run("ordered_pairs", 4 * MIB, pairs, handle))
        return min(times[1:])

    if name != "driver":
        figures["replayed, ns"] = replay(1000, 200)
    if name == "vramp":
        for count in SCALES:
            figures[f"replayed among {count:,} steps, ns"] = replay(count // 2, 10)
        for count in SCALES:
            figures[f"beside {count:,} live, ns"] = run("pairs_among_live", count, 1, 2_000_000, handle)
            figures[f"replacing any of {count:,} live, ns"] = run("pairs_among_live", count, count, 2_000_000, handle)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
