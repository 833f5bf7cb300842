"""Gives back 16 GiB of live tensors and restores them: python sleep.py vramp|command|torch-memory-saver"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from device import GIB, MIB
from offload_cases import link_bytes_per_second, release_memory, seconds_of
from turns import vramp as command

TENSORS = 16
# For how long it stays asleep. A wake that follows at once is slower, so that is measured too.
SECONDS_ASLEEP = {"first": 1, "second": 1, "third": 0}


def start(name: str) -> tuple[Any, Callable[[], object], Callable[[], object]]:
    """The scope in which to allocate, and the calls that sleep and wake."""
    if name == "vramp":
        import vramp

        vramp.init()
        return contextlib.nullcontext(), vramp.sleep, vramp.wake
    if name == "command":
        # As from a terminal. A command that inherited the preload would first load and patch the driver.
        terminal = os.environ | {"LD_PRELOAD": ""}

        def tell(subcommand: str) -> Callable[[], object]:
            return lambda: subprocess.run(command(subcommand, str(os.getpid())), env=terminal, check=True)

        return contextlib.nullcontext(), tell("sleep"), tell("wake")
    from torch_memory_saver import torch_memory_saver as saver

    # At its best: like vramp, it keeps the host copy's memory for the next time.
    saver.retain_cpu_backup = True
    return saver.region(enable_cpu_backup=True), saver.pause, saver.resume


def measure(name: str) -> dict[str, float]:
    scope, sleep, wake = start(name)
    up, down = link_bytes_per_second(), link_bytes_per_second(to_host=True)
    release_memory()
    free_before, _ = torch.cuda.mem_get_info()
    with scope:
        tensors = [torch.full((GIB // 4,), index, dtype=torch.int32, device="cuda") for index in range(TENSORS)]
    figures = {"link to the host, GB/s": down / 1e9, "link to the device, GB/s": up / 1e9}
    for turn, pause in SECONDS_ASLEEP.items():
        for action, call, link in (("sleep", sleep, down), ("wake", wake, up)):
            time.sleep(pause if action == "wake" else 1)
            seconds = seconds_of(call)
            figures[f"{turn} {action}, ms"] = seconds * 1e3
            figures[f"{turn} {action}, percentage of the link"] = 100 * TENSORS * GIB / seconds / link
            # A program that wakes by itself is not shown its sleep.
            if action == "sleep" and name != "command":
                figures["still in use while asleep, MiB"] = (free_before - torch.cuda.mem_get_info()[0]) / MIB
    if name == "command":
        # Running the command is part of each figure above.
        figures["a wake with nothing to do, ms"] = seconds_of(wake, repeats=5) * 1e3
    if any(int(end) != index for index, tensor in enumerate(tensors) for end in tensor.aminmax()):
        raise RuntimeError("the tensors did not come back")
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
