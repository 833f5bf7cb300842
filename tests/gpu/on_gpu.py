"""Runs the programs beside this file, on the bare driver and under vramp."""

import contextlib
import importlib.util
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import support

PROGRAMS = Path(__file__).with_name("programs")
# PyTorch's allocator settings, and the statistic that counts the calls of each.
ALLOCATORS = {
    "native": SimpleNamespace(setting="backend:native", counter="plain_allocations"),
    "async": SimpleNamespace(setting="backend:cudaMallocAsync", counter="ordered_allocations"),
    "expandable": SimpleNamespace(setting="expandable_segments:True", counter="driver_allocations"),
}
NCCL_ON_THIS_MACHINE = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}


def needs(package):
    """It does not import the package, which would take seconds in every test process."""
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"{package} is not installed")


def allocator(name):
    return {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[name].setting}


def program(name, *arguments):
    return [sys.executable, PROGRAMS / f"{name}.py", *arguments]


def torchrun(name, ranks):
    # Port 0 is any free one, so that several launches can run at once.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}", *rendezvous]
    return [*launcher, PROGRAMS / f"{name}.py"]


def result(command, **variables):
    """The JSON on the last line of a program's output."""
    finished = support.run(*command, VRAMP_WATCH=1, **variables)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def under_vramp(command, *options, **variables):
    """The program's result, and the statistics of each of its processes that used the GPU."""
    with tempfile.TemporaryDirectory() as folder:
        printed = result([support.COMMAND, "run", "--stats", f"{folder}/%p", *options, "--", *command], **variables)
        return printed, [json.loads(file.read_text())["devices"][0] for file in Path(folder).iterdir()]


def both_ways(command, *options, **variables):
    """`stats` is that of the process that held the most memory."""
    with ThreadPoolExecutor() as threads:
        bare = threads.submit(result, command, **variables)
        served, stats = under_vramp(command, *options, **variables)
        assert stats and all(process["driver_fallbacks"] == 0 for process in stats)
        largest = max(stats, key=lambda process: process["peak_held_bytes"])
        return SimpleNamespace(bare=bare.result(), served=served, stats=largest, processes=stats)


@contextlib.contextmanager
def leaving_only(room):
    """Another process holds the rest of the device meanwhile, so no other test may run at the same time."""
    source = f"""
        import sys, cuda_driver
        cuda = cuda_driver.Driver()
        cuda.cuInit(0)
        cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0))
        cuda.cuMemAlloc_v2(cuda.cuMemGetInfo_v2()[0] - {room})
        print("holding", flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(support.python(source), env=support.environment(), text=True, **pipes) as holder:
        assert holder.stdout.readline() == "holding\n"
        yield
