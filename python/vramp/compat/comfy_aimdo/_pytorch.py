"""What is asked of PyTorch if the program has imported it. Nothing here imports it."""

import contextlib
import sys
from typing import Any


def _torch() -> Any:
    return sys.modules.get("torch")


def start_context(device: int) -> bool:
    return _torch() is not None and bool(_torch().cuda.mem_get_info(device))


def default_stream_of(device: int | None, stream: int) -> contextlib.AbstractContextManager[object]:
    """A default stream is the current device's."""
    if stream or device is None or device < 0 or _torch() is None:
        return contextlib.nullcontext()
    context: contextlib.AbstractContextManager[object] = _torch().cuda.device(device)
    return context
