"""A model's weights: reserved addresses that are backed on demand."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections.abc import Callable
from typing import TypeAlias

import vramp

from . import _session
from ._copies import Span
from ._pager import Pager

PAGE = 32 << 20
ALIGNMENT = 512
RESIDENT = 1
Signature: TypeAlias = "ctypes.Array[ctypes.c_uint32]"
Triple = tuple["ModelVBAR", int, int]

__getattr__ = _session.lib_attribute


def _pages(size: int) -> int:
    return -(-size // PAGE)


def _pages_under(offset: int, size: int) -> range:
    return range(offset // PAGE, _pages(offset + size) if size else 0)


def _signature(generation: int, offset: int, size: int) -> Signature:
    return (ctypes.c_uint32 * (size // PAGE + 2))(*itertools.repeat(generation, len(_pages_under(offset, size))))


def _reserve(size: int, device: int, save: Callable[[int, int], object] | None) -> vramp.Region:
    whole_pages = max(_pages(size), 1) * PAGE
    if save is None:
        return vramp.Region(whole_pages, device=device, page_size=PAGE)

    def page_out(offset: int, length: int) -> None:
        save(offset, min(length, size - offset))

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
        self._pager = Pager(region, self._page_count * PAGE, is_writable=pageout_callback is not None)
        self._lock = self._pager.lock
        self._spans: dict[tuple[int, int], Span] = {}
        # Pins that a client has begun to release piecemeal, each with the pages that it still holds.
        self._split_pins: list[tuple[Span, set[int]]] = []
        _session.vbars[self._ptr] = self

    def alloc(self, num_bytes: int) -> Triple:
        with self._lock:
            start = self.offset + -self.offset % ALIGNMENT
            if num_bytes < 0 or start + num_bytes > self.max_size:
                raise MemoryError(f"{num_bytes} bytes at offset {start} do not fit in a VBAR of {self.max_size} bytes")
            self.offset = start + num_bytes
            if num_bytes:
                span = self._spans.setdefault((self.base_addr + start, num_bytes), Span(start, num_bytes, True))
                span.is_allocation = True
                self._pager.allocations.append(span)
            return self, self.base_addr + start, num_bytes

    def fault(self, alloc: int, size: int) -> Signature | None:
        """Backs and pins a range. `None` is a miss, with nothing pinned."""
        with self._lock:
            span = self._spans.get((alloc, size))
            if span is None:
                offset = alloc - self.base_addr
                if min(offset, size) < 0 or offset + size > self._pager.region.size:
                    raise RuntimeError(f"{size} bytes at {alloc:#x} is not a range of this VBAR")
                if size == 0:
                    return _signature(0, offset, 0)
                span = self._spans[alloc, size] = Span(offset, size, False)
            generation = self._pager.fault(span)
            if generation is None:
                return None
            if generation != span.signature or span.array is None:
                span.signature, span.array = generation, _signature(generation, span.offset, size)
            return span.array

    def unpin(self, alloc: int, size: int) -> None:
        with self._lock:
            span = self._spans.get((alloc, size))
            if span is not None and span.pins and not self._split_pins:
                self._pager.unpin(span)
            elif not self._pager.region.closed:
                self._unpin_pages(_pages_under(alloc - self.base_addr, size))

    def _unpin_pages(self, pages: range) -> None:
        """The slow way, for a range that is not one fault's. A pin goes when each of its pages has been unpinned."""
        split = self._split_pins
        for span in self._spans.values():
            under = _pages_under(span.offset, span.size)
            if under.start < pages.stop and pages.start < under.stop:
                whole = span.pins - sum(other is span for other, _ in split)
                split += [(span, set(under)) for _ in range(whole)]
        if affected := set().union(*(held for _, held in split)).intersection(pages):
            # Whose pin goes is a guess. A page keeps all its weights while any is pinned, but a ring does not.
            self._pager.stop_streaming("a range that is not one fault's was unpinned")
        for page in affected:
            min((held for _, held in split if page in held), key=len).remove(page)
        released = [span for span, held in split if not held]
        split[:] = [(span, held) for span, held in split if 0 < len(held) < len(_pages_under(span.offset, span.size))]
        # Every pin goes, even if a page-out callback fails.
        with contextlib.ExitStack() as stack:
            for span in reversed(released):
                stack.callback(self._pager.unpin, span)

    def prioritize(self, malloc_async_clamp: int | None = None) -> None:
        """The clamp has no effect: vramp evicts only what an allocation lacks."""
        with self._lock:
            self._pager.prioritize()

    def deprioritize(self) -> None:
        self._pager.region.deprioritize()

    def set_watermark(self, size_bytes: int) -> None:
        with self._lock:
            self._pager.set_watermark(self._clamped(size_bytes))

    def set_watermark_limit(self, size_bytes: int) -> None:
        with self._lock:
            if not self._pager.region.closed:
                self._pager.set_limit(self._clamped(size_bytes))

    def free_memory(self, size_bytes: float) -> int:
        size = self._clamped(size_bytes)
        with self._lock:
            return self._pager.evict(size) if size and not self._pager.region.closed else 0

    def _clamped(self, size: float) -> int:
        return int(min(max(size, 0), self._page_count * PAGE))

    def loaded_size(self) -> int:
        with self._lock:
            return 0 if self._pager.region.closed else self._pager.held_bytes()

    def get_nr_pages(self) -> int:
        return self._page_count

    def get_watermark(self) -> int:
        with self._lock:
            if self._pager.streaming is not None:
                return self._page_count
            if self._pager.region.closed:
                return 0
            return min(self._pager.region.stats().watermark // PAGE, self._page_count)

    def get_residency(self) -> list[int]:
        """While the model streams, only the number of resident pages is true."""
        with self._lock:
            if self._pager.streaming is not None or self._pager.region.closed:
                resident = _pages(self.loaded_size())
                return [RESIDENT * (page < resident) for page in range(self._page_count)]
            return list(map(int, self._pager.region.pages()[: self._page_count]))

    def close(self) -> None:
        with self._lock:
            self._pager.close()
            self._split_pins.clear()
            for span in self._spans.values():
                span.pins = 0


def vbar_fault(alloc: Triple) -> Signature | None:
    return alloc[0].fault(alloc[1], alloc[2])


def vbar_unpin(alloc: Triple | None) -> None:
    if alloc is not None:
        alloc[0].unpin(alloc[1], alloc[2])


def vbar_signature_compare(a: Signature | None, b: Signature | None) -> bool:
    if a is None or b is None:
        return False
    if a is not b and len(a) != len(b):
        raise ValueError(f"signatures of {len(a)} and {len(b)} entries are not of the same range")
    return a is b or list(a) == list(b)


def vbars_reset_watermark_limits() -> None:
    _session.reset_limits()


def vbars_analyze(device: int | None = None) -> int:
    """The bytes of weights on a device, which ComfyUI counts as free."""
    device = next(iter(_session.devices), None) if device is None else device
    return vramp.stats(device).weight_bytes if device in _session.devices and device is not None else 0
