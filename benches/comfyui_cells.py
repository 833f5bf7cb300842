"""Measures cells of the ComfyUI benchmark on whichever `comfy_aimdo` is importable: python comfyui_cells.py FOLDER

It reads a cell from each line of its input, and answers with a line of JSON.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfyui_client
import comfyui_models
from comfyui import STEPS, Cell
from device import GIB, MIB
from smi import device_memory


def load(folder: str, cell: Cell) -> Any:
    import comfy.sd
    import comfy.utils
    import torch
    from comfy.cli_args import args

    args.fast_disk = cell.variant == "from disk"
    model_file, *loras = (str(Path(folder, comfyui_models.describe(name)[0])) for name in cell.files())
    other_dtype = torch.float16 if cell.family == "flux" else torch.bfloat16
    model = comfyui_client.load(model_file, {"dtype": other_dtype} if cell.variant == "converted" else {})
    for lora in loras:
        model, _ = comfy.sd.load_lora_for_models(model, None, comfy.utils.load_torch_file(lora), 1.0, 0.0)
    if cell.variant == "block loop":
        network = model.model.diffusion_model
        for name in ("blocks",) if cell.family == "wan" else ("double_blocks", "single_blocks"):
            fault_by_block(list(getattr(network, name)))
    return model


def fault_by_block(blocks: list[Any]) -> None:
    """Gives blocks the loop that ComfyUI's newer models have: each is faulted whole, inside a malloc graph."""
    import torch
    from comfy import model_prefetch as prefetch

    device, queues = torch.device("cuda", 0), []

    def forward(block: Any, run: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if block is blocks[0]:
            queues[:] = [prefetch.make_prefetch_queue(list(blocks), device, {"prefetch_dynamic_vbars": True})]
            prefetch.malloc_graph_begin(device)
        prefetch.prefetch_queue_pop(queues[0], device, block, malloc_scope="block")
        result = run(*args, **options)
        # Nothing may outlive its scope, so the results go where the inputs were.
        result = (
            args[0].copy_(result) if args else tuple(map(torch.Tensor.copy_, (options["img"], options["txt"]), result))
        )
        if block is blocks[-1]:
            prefetch.prefetch_queue_pop(queues[0], device, None, malloc_scope="block")
            prefetch.malloc_graph_end()
        return result

    for block in blocks:
        block.forward = functools.partial(forward, block, block.forward)


def measure(folder: str, cell: Cell) -> dict[str, float | str]:
    import torch
    from comfy_aimdo import control

    stamps: list[float] = []
    figures: dict[str, float | str] = {}

    def after_step(step: int) -> None:
        torch.cuda.synchronize()
        stamps.append(time.perf_counter())
        if step == STEPS - 1 and run == "second":
            figures["memory"] = (device_memory("used") - idle) / MIB

    # What `--reserve-vram` does.
    capacity = torch.cuda.get_device_properties(0).total_memory
    control.set_simple_vram_headroom(capacity - cell.usable_gib * GIB if cell.usable_gib else 256 * MIB)
    (shape, prompt), idle = comfyui_models.sampler_inputs(cell.family), device_memory("used")
    model = None
    for run in ("first", "second"):
        stamps[:] = [time.perf_counter()]
        model = model or load(folder, cell)
        figures[f"{run} digest"] = comfyui_client.sample(model, shape, prompt, STEPS, after_step)
        steps = [1e3 * (later - earlier) for earlier, later in itertools.pairwise(stamps)]
        print(cell, run, *map(round, steps), "resident", model.loaded_size() // MIB, file=sys.stderr)
        figures |= {run: sum(steps), "step": statistics.median(steps)}
        figures["missing"] = max(model.model_size() - model.loaded_size(), 0)
    return figures


def main(folder: str) -> None:
    answers = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        comfyui_client.start(paging=True)
        for line in sys.stdin:
            figures = measure(folder, Cell(*json.loads(line)))
            comfyui_client.unload_everything()
            print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
