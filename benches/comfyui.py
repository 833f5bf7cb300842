"""ComfyUI on comfy-aimdo and on vramp, with the same flags. The two processes take turns at each cell."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import comfyui_server
from device import GIB
from offload import MODELS_VARIABLE
from smi import device_memory
from spill import link_bytes_per_second
from tables import Row, print_rows

STEPS, USUAL_GIB = 12, 5
FAMILIES = ("flux", "wan")
# The endings of the names of each one's files.
VARIANTS = {
    "plain": [""],
    "LoRA": ["", "_lora"],
    "fp8": ["_fp8"],
    "scaled fp8": ["_scaled_fp8"],
    "block loop": [""],
    "converted": [""],
    "from disk": [""],
}
# These matter only where weights are missing, so one size of memory shows them.
AT_ONE_SIZE = ("scaled fp8", "converted", "from disk")
WORKFLOW = "workflow"
HERE = Path(__file__).resolve().parent
LAUNCHERS = {"comfy-aimdo": [], "vramp": [f"{os.environ['VRAMP_BUILD_DIR']}/vramp", "run", "--comfyui", "--"]}


class Cell(NamedTuple):
    family: str
    variant: str
    # Zero is the whole device.
    usable_gib: int

    def __str__(self) -> str:
        return f"{self.family.title()}, {self.variant}, {f'{self.usable_gib} GiB' if self.usable_gib else 'all'}"

    def files(self) -> list[str]:
        return [self.family + ending for ending in VARIANTS[self.variant]]


def ask(worker: subprocess.Popen[str], cell: Cell) -> dict[str, Any]:
    assert worker.stdin is not None and worker.stdout is not None
    print(json.dumps(cell), file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise RuntimeError(f"{cell} failed")
    return dict(json.loads(answer))


def pair(key: str, answers: list[dict[str, Any]]) -> str:
    return "; ".join(f"{answer[key]:,.0f}" for answer in answers)


def image_columns(answers: list[dict[str, Any]]) -> Row:
    theirs, ours = answers
    is_same = all(theirs[key] == ours[key] for key in ("first digest", "second digest"))
    row: Row = {"First image": pair("first", answers), "Second image": pair("second", answers)}
    return row | {"Memory, MiB": pair("memory", answers), "Images": "same" if is_same else "DIFFER"}


def sampler_rows(folder: str, cells: list[Cell]) -> Iterator[tuple[str, Row]]:
    with contextlib.ExitStack() as stack:
        commands = (
            [*launcher, sys.executable, str(HERE / "comfyui_cells.py"), folder] for launcher in LAUNCHERS.values()
        )
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        comfyui_server.write_models(folder, [name for cell in cells for name in cell.files()])
        # A process's first image also loads the kernels.
        for worker in workers:
            ask(worker, cells[0])
        link = link_bytes_per_second()
        compute: dict[tuple[str, str], float] = {}
        for index, cell in enumerate(cells):
            order = -1 if index % 2 else 1
            theirs, ours = answers = [ask(worker, cell) for worker in workers[::order]][::order]
            if not cell.usable_gib:
                compute[cell[:2]] = min(theirs["step"], ours["step"])
            limit = max(compute[cell[:2]], 1e3 * theirs["missing"] / link) if cell[:2] in compute else ""
            row: Row = {"Limit": limit, "Step": pair("step", answers), "Speed-up": theirs["step"] / ours["step"]}
            yield str(cell), row | image_columns(answers)


def workflow_row(folder: str) -> Row:
    flags = [f"--reserve-vram={device_memory('total') / GIB - USUAL_GIB}"]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(comfyui_server.Server(folder, flags, it)) for it in LAUNCHERS.values()]
        comfyui_server.write_models(folder)
        for server in servers:
            server.wait_for_start()
        return image_columns([comfyui_server.run_twice(server) for server in servers])


def report(variants: list[str], usable: list[int]) -> bool:
    """Prints the table, and says whether the images were the same throughout."""
    cells = [Cell(family, it, size) for family in FAMILIES for it in variants if it != WORKFLOW for size in usable]
    cells = [cell for cell in cells if cell.variant not in AT_ONE_SIZE or cell.usable_gib == USUAL_GIB]
    rows: dict[str, Row] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = os.environ.get(MODELS_VARIABLE, scratch)
        for name, row in sampler_rows(folder, cells) if cells else ():
            print(f"{name}: {row}", file=sys.stderr)
            rows[name] = row
        if WORKFLOW in variants:
            rows[f"The whole workflow, {USUAL_GIB} GiB"] = workflow_row(folder)
    print_rows("ms for comfy-aimdo; for vramp", rows)
    return all(row["Images"] == "same" for row in rows.values())
