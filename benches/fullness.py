"""How full stream-ordered memory can be before an allocation is refused."""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint64, c_void_p

from device import GIB, MIB, Device

STREAMS, ALLOCATIONS, OUT_OF_MEMORY = 4, 250, 2
# The memory that is left to the pool, and the largest block.
SHAPES = ((GIB, 200 * MIB), (8 * GIB, 1600 * MIB), (8 * GIB, 200 * MIB))
PERCENTAGES = (85, 90, 95, 98)


def refusals(device: Device, seed: int, share: int, largest: int) -> Iterator[bool]:
    """Keeps at most `share` bytes on a stream of its own, and yields whether each allocation was refused."""
    choose, stream = random.Random(seed), c_void_p()
    live: list[tuple[c_uint64, int]] = []
    device.call("cuStreamCreate", byref(stream), 1)
    for _ in range(ALLOCATIONS):
        size, address = choose.randrange(MIB, largest), c_uint64()
        while sum(held for _, held in live) + size > share:
            device.call("cuMemFreeAsync", live.pop(choose.randrange(len(live)))[0], stream)
            device.call("cuStreamSynchronize", stream)
        is_refused = device.cuda.cuMemAllocAsync(byref(address), c_size_t(size), stream) == OUT_OF_MEMORY
        live += [] if is_refused else [(address, size)]
        yield is_refused
    for address, _ in live:
        device.call("cuMemFreeAsync", address, stream)


def measure(name: str) -> dict[str, float]:
    if name == "vramp":
        import vramp

        vramp.init(headroom=0)
    device, figures = Device(), {}
    for room, largest in SHAPES:
        free, ballast = c_size_t(), c_uint64()
        device.call("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
        device.call("cuMemAlloc_v2", byref(ballast), c_size_t(free.value - room))
        for percentage in PERCENTAGES:
            streams = [refusals(device, seed, room * percentage // 100 // STREAMS, largest) for seed in range(STREAMS)]
            label = f"refused, up to {largest // MIB} MiB each and {percentage}% of {room // GIB} GiB"
            figures[label] = float(sum(map(sum, zip(*streams, strict=True))))
            device.call("cuCtxSynchronize")
            device.call("cuMemPoolTrimTo", device.pool, c_size_t(0))
        device.call("cuMemFree_v2", ballast)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
