"""What moving weights costs in host memory."""

from __future__ import annotations

import bisect
import ctypes
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from .. import Error, ErrorCode
from ._backend import Backend

# Only glibc keeps large freed blocks, and only it has the call that gives them back.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def require_room(backend: Backend, size: int, purpose: str, advice: str) -> None:
    stats = backend.stats()
    if size > (room := max(stats.max_host_bytes - stats.host_bytes + stats.locked_file_bytes, 0)):
        needed = f"{purpose} needs {size / 2**20:,.0f} MiB of host memory, and the host budget has {room / 2**20:,.0f}"
        raise Error(ErrorCode.OUT_OF_HOST_MEMORY, f"{needed} MiB left; {advice}")


def mapped_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """The bytes that lie in mapped files. Letting go of those frees nothing but page cache."""
    if sys.platform != "linux":
        return 0
    mappings = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    starts = [int(fields[0].partition(b"-")[0], 16) for fields in mappings]
    on_host = (tensor for tensor in tensors if tensor.is_cpu)
    return sum(each.nbytes for each in on_host if mappings[bisect.bisect(starts, each.data_ptr()) - 1][4] != b"0")


def return_freed_memory() -> None:
    if _trim is not None:
        _trim(ctypes.c_size_t(0))
