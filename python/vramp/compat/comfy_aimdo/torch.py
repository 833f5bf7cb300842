"""Tensors over the package's memory. It is the only module that imports PyTorch."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import torch

import vramp

if TYPE_CHECKING:
    from .host_buffer import HostBuffer


def get_tensor_from_raw_ptr(ptr: int, size: int, device: torch.device | str | int) -> torch.Tensor:
    """Flat, writable bytes that the tensor does not own."""
    if size == 0:
        return torch.empty(0, dtype=torch.uint8, device=device)
    return torch.as_tensor(vramp.DeviceView(ptr, size, None), device=device)


def aimdo_to_tensor(alloc: tuple[Any, int, int], device: torch.device | str | int) -> torch.Tensor:
    return get_tensor_from_raw_ptr(alloc[1], alloc[2], device)


def hostbuf_to_tensor(hostbuf: HostBuffer) -> torch.Tensor:
    if hostbuf.size == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(hostbuf._memory().view(), dtype=torch.uint8)


def get_torch_allocator() -> None:
    warnings.warn("vramp serves PyTorch's own allocator, so it has no pluggable one", RuntimeWarning, stacklevel=2)
