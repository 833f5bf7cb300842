"""Runs the programs beside this file, on the bare driver and under vramp."""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import support

PROGRAMS = Path(__file__).with_name("programs")
ALLOCATORS = ("backend:native", "backend:cudaMallocAsync")


def program(name, *arguments):
    return [sys.executable, PROGRAMS / f"{name}.py", *arguments]


def result(command, **variables):
    """The JSON on the last line of a program's output."""
    finished = support.run(*command, **variables)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def under_vramp(command, *options, **variables):
    """The program's result, and the statistics of each of its processes that used the GPU."""
    with tempfile.TemporaryDirectory() as folder:
        printed = result([support.COMMAND, "run", "--stats", f"{folder}/%p", *options, "--", *command], **variables)
        return printed, [json.loads(file.read_text())["devices"][0] for file in Path(folder).iterdir()]


def both_ways(command, *options, **variables):
    with ThreadPoolExecutor() as threads:
        bare = threads.submit(result, command, **variables)
        served, stats = under_vramp(command, *options, **variables)
        assert stats and all(process["driver_fallbacks"] == 0 for process in stats)
        return SimpleNamespace(bare=bare.result(), served=served, stats=stats[0], processes=stats)
