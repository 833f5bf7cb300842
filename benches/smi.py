"""The card's memory over all processes, as `nvidia-smi` gives it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
from collections.abc import Iterator

from device import MIB


def start_nvidia_smi(figure: str, *options: str) -> subprocess.Popen[bytes]:
    """Another process must ask, since vramp corrects NVML's figures in its own."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0] or "0"
    command = ["nvidia-smi", f"--id={card}", f"--query-gpu=memory.{figure}", "--format=csv,noheader,nounits", *options]
    return subprocess.Popen(command, env=os.environ | {"LD_PRELOAD": ""}, stdout=subprocess.PIPE)


def device_memory(figure: str) -> int:
    """The bytes that are "used", "free" or the "total", over all processes."""
    return int(start_nvidia_smi(figure).communicate()[0]) * MIB


@contextlib.contextmanager
def watching_device_memory() -> Iterator[list[int]]:
    """Gives a list that grows by the bytes in use, every 50 ms."""
    used = [device_memory("used")]

    def read() -> None:
        for line in process.stdout or ():
            if line.strip().isdigit():
                used.append(int(line) * MIB)

    with start_nvidia_smi("used", "--loop-ms=50") as process:
        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield used
        finally:
            process.kill()
            reader.join()
    used.append(device_memory("used"))
