"""All that this package asks of the GPU. The tests put the CPU in its place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch

from .. import Model, Stats, Weight, stats
from .._arguments import Size, invalid
from ._errors import unsupported

LOWEST_VERSION = "2.6"

if torch.__version__ < LOWEST_VERSION:
    raise unsupported(f"vramp.torch needs PyTorch {LOWEST_VERSION} or later, and this is {torch.__version__}")


class Backend:
    def __init__(self, device: torch.device | str | int | None) -> None:
        chosen = torch.device("cuda" if device is None else device)
        if chosen.type != "cuda":
            raise invalid(f"`device` is {chosen}, which is not a CUDA device")
        self.device = torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)
        # It starts the context, which vramp never does itself.
        torch.cuda.mem_get_info(self.device)
        # `torch.cuda.current_stream` builds an object, which costs more than an acquire.
        self.stream: Callable[[], int] = functools.partial(torch._C._cuda_getCurrentRawStream, self.device.index)

    @property
    def is_read_by_address(self) -> bool:
        """Writers such as safetensors read a CPU tensor where it lies, and first copy any other to the CPU."""
        return bool(self.device.type == "cpu")

    def open_store(self, capacity: int, budget: Size | None, activation_bytes: int = 0, name: str = "") -> Model:
        return Model(capacity, device=self.device.index, budget=budget, activation_bytes=activation_bytes, name=name)

    def storage(self, weight: Weight) -> torch.UntypedStorage:
        """A new storage object over the weight's addresses."""
        with torch.cuda.device(self.device):
            return torch.as_tensor(weight.view(), device=self.device).untyped_storage()

    def storage_at(self, address: int, size: int) -> torch.UntypedStorage:
        """Over memory that kernels can read, wherever it lies."""
        return torch._C._construct_storage_from_data_pointer(address, self.device, size)

    def stats(self) -> Stats:
        return stats(self.device.index)

    def cache(self) -> tuple[int, int] | None:
        """What PyTorch's native allocator holds beyond its live tensors, and how far their peak is above them."""
        if self.device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
            return None
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        live, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        return reserved["current"] - live["current"], live["peak"] - live["current"]

    def replace_cache(self, segment: int) -> None:
        """Empties the allocator's cache, and leaves one free segment in it."""
        torch.cuda.empty_cache()
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(segment, dtype=torch.uint8, device=self.device)

    def finish(self) -> None:
        """Waits for the work on every stream."""
        torch.get_device_module(self.device).synchronize(self.device)

    def is_capturing(self) -> bool:
        return bool(self.device.type == "cuda" and torch.cuda.is_current_stream_capturing())
