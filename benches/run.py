"""Runs each benchmark for vramp and its peers, each in a fresh process, and prints them side by side."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import comfyui
import offload
import spill
from comfyui_client import CHECKOUT_VARIABLE
from tables import print_columns

ASYNC_BACKEND = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
BENCHMARKS = (
    "calls",
    "start-up",
    "weights",
    "files",
    "pytorch",
    "offload",
    "spill",
    "sleep",
    "turns",
    "comfyui",
    "fullness",
    "traces",
)


@dataclass
class Job:
    column: str
    arguments: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    row_prefix: str = ""


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package.replace("-", "_")) is not None


def jobs(benchmark: str, options: argparse.Namespace) -> Iterator[Job]:
    peers = ["comfy-aimdo"] if is_installed("comfy-aimdo") else []
    if benchmark in ("calls", "weights", "files"):
        pools = ["driver"] + ["rmm"] * is_installed("librmm") if benchmark == "calls" else []
        for name in [*pools, *peers, "vramp"]:
            yield Job(name, [f"{benchmark}.py", name], ASYNC_BACKEND)
        if benchmark == "files":
            yield Job("vramp, ring only", ["files.py", "vramp"], ASYNC_BACKEND | {"VRAMP_MAX_LOCKED": "0"})
    elif benchmark == "fullness":
        yield from (Job(name, ["fullness.py", name], {"VRAMP_EXPLAIN": "0"}) for name in ("driver", "vramp"))
    elif benchmark == "start-up":
        yield Job("vramp", ["start_up.py"])
    elif benchmark == "pytorch":
        for backend in ("native", "cudaMallocAsync"):
            for column, preload in (("driver", ""), ("vramp", os.environ["VRAMP_LIBRARY"])):
                variables = {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{backend}", "LD_PRELOAD": preload}
                yield Job(column, ["torch_step.py"], variables, f"{backend}, ")
    elif benchmark == "offload":
        special = {"comfy-aimdo": ASYNC_BACKEND, "spill": {"VRAMP_SPILL": "1"}}
        installed = [name for name in offload.CASES_OF if name == "spill" or is_installed(name)]
        with tempfile.TemporaryDirectory() as folder:
            models = {offload.MODELS_VARIABLE: os.environ.get(offload.MODELS_VARIABLE, folder)}
            for name in options.contenders or installed:
                if cases := [case for case in options.cases if case in offload.CASES_OF[name]]:
                    yield Job(name, ["offload.py", name, *cases], models | special.get(name, {}))
    elif benchmark == "sleep":
        native = {"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}
        if is_installed("torch-memory-saver"):
            with importlib.import_module("torch_memory_saver").configure_subprocess():
                yield Job("torch-memory-saver", ["sleep.py", "torch-memory-saver"], native)
        yield Job("vramp", ["sleep.py", "vramp"], native)
        yield Job("vramp, cudaMallocAsync", ["sleep.py", "vramp"], ASYNC_BACKEND)
        spilling = {"VRAMP_SPILL": "1", "LD_PRELOAD": os.environ["VRAMP_LIBRARY"]}
        yield Job("`vramp sleep`", ["sleep.py", "command"], native | spilling)
    else:
        for way in ("driver", "heap", "capped heap", "graph"):
            yield from (Job(way, ["traces.py", way, str(path.resolve())]) for path in options.traces)


def run(job: Job) -> dict[str, float]:
    command, variables = [sys.executable, *job.arguments], os.environ | job.variables
    result = subprocess.run(command, cwd=Path(__file__).parent, env=variables, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        print(f"{' '.join(job.arguments)} failed with status {result.returncode}", file=sys.stderr)
        return {}
    return {job.row_prefix + row: figure for row, figure in json.loads(result.stdout.splitlines()[-1]).items()}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--traces", nargs="+", type=Path, default=[], metavar="CSV", help="input for `traces`")
    parser.add_argument("--cases", nargs="+", choices=offload.CASES, default=offload.CASES, help="for `offload`")
    parser.add_argument(
        "--contenders", nargs="+", choices=offload.CASES_OF, help="for `offload`; all that are installed"
    )
    parser.add_argument("--workloads", nargs="+", choices=spill.WORKLOADS, default=spill.WORKLOADS, help="for `spill`")
    parser.add_argument("--passes", type=int, default=spill.PASSES, help="for each PyTorch row of `spill`")
    variants = [*comfyui.VARIANTS, comfyui.WORKFLOW]
    parser.add_argument("--variants", nargs="+", choices=variants, default=variants, help="for `comfyui`")
    parser.add_argument("--usable", nargs="+", type=int, default=[0, 5, 3], metavar="GIB", help="likewise; 0 is all")
    options = parser.parse_args()
    if options.passes < 1:
        parser.error("--passes needs at least 1")
    if unknown := set(options.benchmarks) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    if "traces" in options.benchmarks and not options.traces:
        parser.error("`traces` needs --traces")
    has_comfyui = CHECKOUT_VARIABLE in os.environ and is_installed("comfy-aimdo")
    possible = [name for name in BENCHMARKS if name != "comfyui" or has_comfyui]
    if set(options.benchmarks) - set(possible):
        parser.error(f"`comfyui` needs comfy-aimdo, and the path of a checkout in {CHECKOUT_VARIABLE}")
    failed = False
    for benchmark in options.benchmarks or possible:
        if benchmark == "spill":
            failed |= not spill.report(options.workloads, options.passes)
            continue
        if benchmark == "comfyui":
            failed |= not comfyui.report(options.variants, options.usable)
            continue
        if benchmark == "turns":
            # Its ballast must go with its process.
            failed |= subprocess.run([sys.executable, Path(__file__).with_name("turns.py")]).returncode != 0
            continue
        columns: dict[str, dict[str, float]] = {}
        for job in jobs(benchmark, options):
            figures = run(job)
            print(f"{benchmark}, {job.column}: {json.dumps(figures)}", file=sys.stderr)
            failed |= not figures or offload.FAILED in figures
            columns.setdefault(job.column, {}).update(figures)
        if columns:
            print_columns(benchmark, columns)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
