"""ComfyUI sampling a 7 GiB Flux at 1024 by 1024: python comfyui.py FILE. It writes the file if that is missing."""

from __future__ import annotations

import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Iterator

import comfyui_flux
from device import GIB, MIB

STEPS, PIXELS = 12, 1024
LIMITS = {"everything fits": 0, "5 GiB": 5 * GIB, "3 GiB": 3 * GIB}


def measure(path: str, name: str, digests: list[str]) -> Iterator[tuple[str, float]]:
    import torch
    from torch_step import device_memory_in_use

    stamps, used = [], []

    def after_step(step: int) -> None:
        torch.cuda.synchronize()
        stamps.append(time.perf_counter())
        if step == STEPS - 1:
            used.append(device_memory_in_use())

    comfyui_flux.limit(LIMITS[name])
    start = time.perf_counter()
    model = comfyui_flux.load(path)
    for run in ("first", "second"):
        digests.append(comfyui_flux.sample(model, PIXELS, STEPS, after_step))
        steps = [later - earlier for earlier, later in itertools.pairwise(stamps)]
        print(name, run, *(f"{seconds * 1e3:.0f}" for seconds in steps), file=sys.stderr)
        yield f"{name}, {run} image: to the first step, ms", (stamps[0] - start) * 1e3
        yield f"{name}, {run} image: median step, ms", statistics.median(steps) * 1e3
        yield f"{name}, {run} image: all {STEPS} steps, ms", (stamps[-1] - start) * 1e3
        stamps.clear()
        start = time.perf_counter()
    yield f"{name}: resident weights, MiB", model.loaded_size() / MIB
    yield f"{name}: the device's memory in use, MiB", max(used) / MIB


def main(path: str) -> None:
    exists = os.path.exists(path)
    comfyui_flux.start(paging=exists)
    if not exists:
        comfyui_flux.write_model(path, 3072, 6, 12)
        print(json.dumps({}))
        return
    figures: dict[str, float] = {}
    digests: list[str] = []
    for name in LIMITS:
        figures |= measure(path, name, digests)
        comfyui_flux.unload_everything()
    # The first image of a process differs from all later ones, with any loader.
    figures |= {"digest of the first image": int(digests[0][:6], 16), "digest of the last": int(digests[-1][:6], 16)}
    print(json.dumps(figures | {"different images after the first": len(set(digests[1:]))}))


if __name__ == "__main__":
    main(sys.argv[1])
