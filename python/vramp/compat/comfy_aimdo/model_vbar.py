"""A model's weights: reserved addresses that are backed on demand."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import TypeAlias

import vramp

from . import _session, _vbars
from ._pins import Pins, pages_under

PAGE = 32 << 20
ALIGNMENT = 512
Signature: TypeAlias = "ctypes.Array[ctypes.c_uint32]"
Triple = tuple["ModelVBAR", int, int]

__getattr__ = _session.lib_attribute


def _pages(size: int) -> int:
    return -(-size // PAGE)


def _signature(generation: int, offset: int, size: int) -> Signature:
    return (ctypes.c_uint32 * (size // PAGE + 2))(*[generation] * len(pages_under(offset, size, PAGE)))


def _reserve(size: int, device: int, save: Callable[[int, int], object] | None) -> vramp.Region:
    whole_pages = max(_pages(size), 1) * PAGE
    if save is None:
        return vramp.Region(whole_pages, device=device, page_size=PAGE, spread_misses=True)

    if not callable(save):
        raise TypeError(f"`pageout_callback` must be callable, not {save!r}")

    def page_out(offset: int, length: int) -> object:
        return save(offset, min(length, size - offset))

    return vramp.Region(whole_pages, device=device, page_size=PAGE, page_out=page_out, page_out_in_hooks=True)


class ModelVBAR:
    def __init__(self, size: int, device: int, pageout_callback: Callable[[int, int], object] | None = None) -> None:
        size = int(size)
        self.device, self.max_size, self.offset = device, size, 0
        self._devctx = _session.devctx(device)

        try:
            region = _session.on_device(device, lambda: _reserve(size, device, pageout_callback))
        except vramp.Error as error:
            raise MemoryError(f"VBAR allocation failed: {error}") from error
        self.base_addr = self._ptr = region.base
        self._page_count = min(_pages(size), _pages(vramp.stats(device).total_bytes))
        self._region, self._pins, self._lock = region, Pins(region), threading.RLock()
        _vbars.by_address[self._ptr] = self

    def alloc(self, num_bytes: int) -> Triple:
        with self._lock:
            start = self.offset + -self.offset % ALIGNMENT
            if num_bytes < 0 or start + num_bytes > self.max_size:
                raise MemoryError(f"{num_bytes} bytes at offset {start} do not fit in a VBAR of {self.max_size} bytes")
            self.offset = start + num_bytes
            return self, self.base_addr + start, num_bytes

    def fault(self, alloc: int, size: int) -> Signature | None:
        """Backs and pins a range. `None` is a miss, with nothing pinned."""
        offset = alloc - self.base_addr
        if offset < 0 or size < 0 or offset + size > self._region.size:
            raise RuntimeError(f"{size} bytes at {alloc:#x} is not a range of this VBAR")
        if size == 0:
            return _signature(0, offset, 0)
        if offset + size > self._page_count * PAGE:
            return None
        with self._lock:
            generation = self._pins.fault((offset, size))
        return None if generation is None else _signature(generation, offset, size)

    def unpin(self, alloc: int, size: int) -> None:
        with self._lock:
            if not self._region.closed:
                self._pins.unpin((alloc - self.base_addr, size))

    def prioritize(self, malloc_async_clamp: int | None = None) -> None:
        """The clamp has no effect: vramp evicts only what an allocation lacks."""
        with self._lock:
            self._region.prioritize()

    def deprioritize(self) -> None:
        self._region.deprioritize()

    def set_watermark(self, size_bytes: int) -> None:
        with self._lock:
            self._region.set_watermark(self._clamped(size_bytes))

    def set_watermark_limit(self, size_bytes: int) -> None:
        with self._lock:
            if not self._region.closed:
                self._region.set_floor(self._clamped(size_bytes))

    def free_memory(self, size_bytes: float) -> int:
        size = self._clamped(size_bytes)
        with self._lock:
            if not size or self._region.closed:
                return 0
            evicted = self._region.evict(size)
            if evicted < size:
                # So that the pinned pages go too, once they are unpinned.
                stats = self._region.stats()
                self._region.set_watermark(min(stats.watermark, stats.floor))
            return evicted

    def _clamped(self, size: float) -> int:
        return int(min(max(size, 0), self._page_count * PAGE))

    def loaded_size(self) -> int:
        with self._lock:
            return 0 if self._region.closed else self._region.stats().resident_bytes

    def get_nr_pages(self) -> int:
        return self._page_count

    def get_watermark(self) -> int:
        with self._lock:
            return 0 if self._region.closed else min(self._region.stats().watermark // PAGE, self._page_count)

    def get_residency(self) -> list[int]:
        with self._lock:
            if self._region.closed:
                return [0] * self._page_count
            return list(map(int, self._region.pages()[: self._page_count]))

    def close(self) -> None:
        with self._lock:
            self._region.close()


def vbar_fault(alloc: Triple) -> Signature | None:
    return alloc[0].fault(alloc[1], alloc[2])


def vbar_unpin(alloc: Triple | None) -> None:
    if alloc is not None:
        alloc[0].unpin(alloc[1], alloc[2])


def vbar_signature_compare(a: Signature | None, b: Signature | None) -> bool:
    if a is None or b is None:
        return False
    if len(a) != len(b):
        raise ValueError(f"signatures of {len(a)} and {len(b)} entries are not of the same range")
    return a[:] == b[:]


def vbars_reset_watermark_limits() -> None:
    _vbars.reset_limits()


def vbars_analyze(device: int | None = None) -> int:
    """The bytes of weights on a device, which ComfyUI counts as free."""
    device = next(iter(_session.devices), None) if device is None else device
    return vramp.stats(device).weight_bytes if device in _session.devices and device is not None else 0
