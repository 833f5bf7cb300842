"""Unmodified programs that outgrow a cap, each on the bare driver and under `--spill`."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator

from device import GIB, MIB
from launches import BLOCK_BYTES
from spill_figures import DIFFERENT, DIGESTS, Passes, against_the_limit, digests, traffic
from spill_processes import NO_CAP, Failed, Outcome, Process, run, script, started
from tables import Row, print_rows

# The table, the row's name and its figures.
Rows = Iterator[tuple[str, str, Row]]
TRAINING = ("train", "resnet")
WORKLOADS = ("llama", "moe", *TRAINING, "fits", "gate", "scaling", "llama.cpp")
PASSES = 20
CAPS = {"llama": 3584 * MIB, "moe": 3584 * MIB, "train": 10 * GIB, "resnet": 4 * GIB, "llama.cpp": 3584 * MIB}
# The host's speed varies much between processes, so the small differences come from several, bare and not in turn.
FITTING_ROUNDS, GATE_ROUNDS = 2, 5
# Each PyTorch workload's program, and the cap of each of its processes. None is the bare driver.
PYTORCH: dict[str, tuple[str, list[int | None]]] = {
    **{name: (name, [None, CAPS[name]]) for name in ("llama", "moe", *TRAINING)},
    "fits": ("llama", [None, NO_CAP] * FITTING_ROUNDS),
}
SWEPT_BLOCKS = (256, 2560)
PROMPT_TOKENS, DECODED_TOKENS = 512, 16
ALL_LAYERS, HALF_THE_LAYERS = 99, 8
OVER_THE_CAP, TRAFFIC = "spill", "spill, each process"


@functools.cache
def link_bytes_per_second() -> float:
    return float(run(script("link.py")).printed)


def logged(name: str, rows: dict[str, Passes]) -> dict[str, Passes]:
    for row, passes in rows.items():
        print(f"{name}, {row}, ms:", *(f"{time * 1e3:.1f}" for time in passes.seconds), file=sys.stderr)
    return rows


def passes_of(process: Process) -> tuple[dict[str, Passes], Outcome]:
    outcome = process.finish()
    return logged(process.name, {row: Passes(**fields) for row, fields in outcome.printed.items()}), outcome


def over_the_cap(name: str, processes: list[Process]) -> Rows:
    (bare, _), (spill, outcome) = map(passes_of, processes)
    # Training writes all that it reads, so the overflow crosses both ways.
    speed = link_bytes_per_second() / (2 if name in TRAINING else 1)
    for row in bare:
        yield OVER_THE_CAP, f"{name}, {row}", against_the_limit(bare[row], spill[row], CAPS[name], speed)
    yield TRAFFIC, name, traffic(outcome.stats)


def fits(processes: list[Process]) -> Rows:
    runs, outcomes = zip(*map(passes_of, processes))
    for row in runs[0]:
        passes = [each[row] for each in runs]
        bare, spill = (min(each.steady for each in passes[first::2]) for first in (0, 1))
        figures: Row = {"bare, ms": bare * 1e3, "spill, ms": spill * 1e3, "slower by, %": (spill / bare - 1) * 100}
        yield "spill with no cap", f"llama, {row}", figures | digests(*passes)
    yield TRAFFIC, "fits", traffic(outcomes[-1].stats)


def gate() -> Rows:
    runs = [run(script("launches.py", "calls"), cap).printed for cap in [None, NO_CAP] * GATE_ROUNDS]
    for row in runs[0]:
        bare, spill = ([each[row] for each in runs[first::2]] for first in (0, 1))
        figures: Row = {}
        for name, pick in (("best", min), ("median", statistics.median)):
            figures |= {f"{name}: bare": pick(bare), f"{name}: spill": pick(spill)}
            figures[f"{name}: added"] = pick(spill) - pick(bare)
        yield "the gate with nothing spilled, ns", row, figures


def scaling() -> Rows:
    for count in SWEPT_BLOCKS:
        for way, cap in (("bare", None), ("spill", count * BLOCK_BYTES // 2)):
            outcome = run(script("launches.py", "sweeps", count), cap)
            yield "sweeps under a cap of half", f"{count:,} blocks, {way}", outcome.printed
        yield TRAFFIC, f"sweeps of {count:,} blocks", traffic(outcome.stats)


def llama_cpp() -> Rows:
    program = shutil.which("llama-bench", path=os.environ.get("LLAMA_CPP_BIN"))
    if not program or not importlib.util.find_spec("gguf"):
        print("\nllama.cpp is skipped. It needs the gguf package, and llama-bench on PATH or in LLAMA_CPP_BIN.")
        return
    cap = CAPS["llama.cpp"]
    with tempfile.TemporaryDirectory() as folder:
        model = f"{folder}/llama.gguf"
        # llama-bench does not tell its peak, which is little more than this.
        weight_bytes = run(script("large_gguf.py", model, 2 * HALF_THE_LAYERS)).printed

        def bench(layers: int, samples: int, cap: int | None = None) -> tuple[dict[str, Passes], Outcome]:
            options = f"-p {PROMPT_TOKENS} -n {DECODED_TOKENS} -ngl {layers} -r {samples} --no-warmup -o json"
            outcome, rows = run([program, "-m", model, *options.split()], cap), {}
            for test in outcome.printed:
                row, passes = ("decoding", DECODED_TOKENS) if test["n_gen"] else (f"{PROMPT_TOKENS} tokens", 1)
                seconds = [nanoseconds / 1e9 / passes for nanoseconds in test["samples_ns"]]
                rows[row] = Passes(seconds, peak_bytes=weight_bytes, passes_in_a_sample=passes)
            return logged(f"llama-bench -ngl {layers} ({'spill' if cap else 'bare'})", rows), outcome

        (bare, _), (spill, outcome), (half, _) = (
            bench(ALL_LAYERS, 8),
            bench(ALL_LAYERS, 8, cap),
            bench(HALF_THE_LAYERS, 3),
        )
    for row in bare:
        figures = against_the_limit(bare[row], spill[row], cap, link_bytes_per_second())
        yield OVER_THE_CAP, f"llama.cpp, {row}", figures | {f"-ngl {HALF_THE_LAYERS}, ms": half[row].steady * 1e3}
    yield TRAFFIC, "llama.cpp", traffic(outcome.stats)


@contextlib.contextmanager
def imported(workloads: list[str], passes: int) -> Iterator[dict[str, list[Process]]]:
    """Every PyTorch process, waiting for its cue. Imports take longer than the work, so they are done side by side."""
    with contextlib.ExitStack() as stack:
        waiting = {}
        for name in filter(PYTORCH.__contains__, workloads):
            program, caps = PYTORCH[name]
            command = script("spill_models.py", program, passes, "--on-cue")
            waiting[name] = [stack.enter_context(started(command, cap)) for cap in caps]
        for processes in waiting.values():
            for process in processes:
                process.wait_until_ready()
        yield waiting


def rows_of(name: str, processes: list[Process]) -> Rows:
    if name in PYTORCH:
        return fits(processes) if name == "fits" else over_the_cap(name, processes)
    return {"gate": gate, "scaling": scaling, "llama.cpp": llama_cpp}[name]()


def report(workloads: list[str], passes: int) -> bool:
    """Prints the tables, and says whether every program ended well and gave the bare driver's digests."""
    tables: dict[str, dict[str, Row]] = defaultdict(dict)
    is_sound = True
    with imported(workloads, passes) as waiting:
        for name in dict.fromkeys(workloads):
            try:
                for table, row, figures in rows_of(name, waiting.get(name, [])):
                    print(f"{table}, {row}: {figures}", file=sys.stderr)
                    tables[table][row] = figures
                    is_sound &= figures.get(DIGESTS) != DIFFERENT
            except Failed as failure:
                print(failure, file=sys.stderr)
                is_sound = False
    for table, rows in tables.items():
        print_rows(table, rows)
    if OVER_THE_CAP in tables:
        print(f"\nThe link carries {link_bytes_per_second() / 1e9:.1f} GB/s.")
    return is_sound
