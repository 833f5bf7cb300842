"""Physical memory over the live peak, for traces with the columns `id,lower,upper,size`. The simulator will do."""

from __future__ import annotations

import csv
import json
import sys
from pathlib import Path

from device import MIB, Device

import vramp

PASSES = 4
Events = list[tuple[int, int, int]]


def read(path: Path) -> Events:
    """Each event is a time, a size or zero for a free, and the buffer. Frees go first at equal times."""
    with path.open(newline="") as file:
        rows = list(enumerate(csv.DictReader(file)))
    allocations = [(int(row["lower"]), int(row["size"]), buffer) for buffer, row in rows]
    return sorted(allocations + [(int(row["upper"]), 0, buffer) for buffer, row in rows])


def live_peak(events: Events) -> int:
    sizes, live, peak = {}, 0, 0
    for _, size, buffer in events:
        live += sizes.setdefault(buffer, size) if size else -sizes[buffer]
        peak = max(peak, live)
    return peak


def play(device: Device, events: Events) -> None:
    addresses = {}
    for _, size, buffer in events:
        if size:
            addresses[buffer] = device.allocate(size)
        else:
            device.free(addresses.pop(buffer))
    device.call("cuStreamSynchronize", device.stream)


def measure(way: str, path: Path) -> dict[str, float]:
    events = read(path)
    live = live_peak(events)
    if way != "driver":
        vramp.init(max_vram=live * 102 // 100 + 64 * MIB if way == "capped heap" else 0)
    device = Device()
    graph = vramp.MallocGraph(device.stream.value) if way == "graph" else None
    for _ in range(PASSES):
        if graph:
            with graph.step():
                play(device, events)
        else:
            play(device, events)
    held = device.pool_peak() if way == "driver" else vramp.stats().peak_held_bytes
    return {f"{path.stem}: MiB over {live / MIB:,.0f} live": (held - live) / MIB}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], Path(sys.argv[2]))))
