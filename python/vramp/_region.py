"""Weights that are paged on demand."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Callable
from contextlib import AbstractContextManager
from ctypes import c_size_t, c_void_p

from . import _abi, _page_out, _stats
from ._arguments import Size, Stream, byte_count, byte_range, c_string, device_number, invalid, stream_handle
from ._library import check, failure, library
from ._prepared import PreparedCalls
from ._resource import Resource, destroy_postponed
from ._stats import RegionStats
from ._view import DeviceView, view_within


class PageFlags(enum.IntFlag):
    """The state of one page. With no flag, it has no memory."""

    RESIDENT = 1
    PINNED = 2


class Region(Resource):
    """Reserved addresses for one model's weights, backed a page at a time. The newest has the highest priority.

    `page_size` is the unit of eviction: 32 MiB by default, and a multiple of 2 MiB. `name` is for out-of-memory
    messages and traces.

    `page_out(offset, size)` saves a page before it is evicted. If it raises, the page stays, and the call that
    wanted the memory raises an `Error` caused by that exception. With `page_out_in_hooks` it may also run inside
    the program's own allocations, so it must need no lock that an allocating thread holds.

    With `spread_misses`, vramp chooses which weights miss, so that their copies overlap compute. It is for a program
    that computes on the default stream, and copies its misses through two buffers in turn.
    """

    def __init__(
        self,
        size: Size,
        *,
        device: int = 0,
        page_size: Size | None = None,
        page_out: Callable[[int, int], object] | None = None,
        page_out_in_hooks: bool = False,
        spread_misses: bool = False,
        name: str | None = None,
    ) -> None:
        options = _abi.RegionOptions(ctypes.sizeof(_abi.RegionOptions))
        if page_size is not None:
            options.page_size = byte_count(page_size, "page_size")
        if page_out is not None:
            self._page_out = _page_out.Handler(page_out, page_out_in_hooks)
            options.page_out, options.user_data = _page_out.DISPATCH, self._page_out.key
            options.flags = _abi.REGION_PAGE_OUT_IN_HOOKS if page_out_in_hooks else 0
        elif page_out_in_hooks:
            raise invalid("`page_out_in_hooks` needs a `page_out` callback")
        options.flags |= _abi.REGION_SPREAD_MISSES * bool(spread_misses)
        destroy_postponed()
        self._library, self._device, handle = library(), device_number(device), c_void_p()
        check(self._library.vramp_region_create(self._device, byte_count(size, "size"), options, handle))
        # A hook must not call into an interpreter that has shut down.
        super().__init__(handle, self._library.vramp_region_destroy, destroy_at_exit=page_out_in_hooks)
        self._prepared = PreparedCalls(self._library, handle)
        self._layout = self.stats()
        if name is not None:
            check(self._library.vramp_region_set_name(handle, c_string(name, "name")))

    @property
    def device(self) -> int:
        return self._device

    @property
    def base(self) -> int:
        """The device address of offset zero. It never changes."""
        return self._layout.base

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def page_size(self) -> int:
        return self._layout.page_size

    def fault(self, offset: Size, size: Size) -> int | None:
        """Backs and pins a range, and returns its signature. Upload unless that equals the one from the last upload.

        `None` is a miss: there was no room and nothing is pinned, so use a temporary buffer.
        """
        if not type(offset) is type(size) is int:
            offset, size = byte_range(offset, size)
        try:
            idle = self._prepared.idle_faults[offset, size]
            fault = idle.pop()
        except LookupError:
            idle, fault = self._prepared.add_fault(offset, size)
        call, signature = fault
        if code := call():
            raise failure(code)
        found = signature.value
        idle.append(fault)
        return found or None

    def unpin(self, offset: Size, size: Size, *streams: Stream) -> None:
        """Drops the pin of one fault of exactly this range. Its work need only be queued, on `streams`.

        With no stream, eviction waits for all the work queued on the device so far.
        """
        if not type(offset) is type(size) is int:
            offset, size = byte_range(offset, size)
        if len(streams) != 1 or type(streams[0]) is not int:
            streams = tuple(map(stream_handle, streams))
        try:
            call = self._prepared.unpins[offset, size, streams]
        except KeyError:
            call = self._prepared.add_unpin(offset, size, streams)
        if code := call():
            raise failure(code)

    def pinned(self, offset: Size, size: Size, *streams: Stream) -> AbstractContextManager[int | None]:
        """Faults for the length of a `with` block, which receives the signature, or `None` for a miss."""
        # Converted now, so that a bad stream cannot leave a pin behind.
        return _Pin(self, offset, size, tuple(map(stream_handle, streams)))

    def invalidate(self, offset: Size, size: Size) -> None:
        """Changes the signature of a range and of those that share its pages, as after an upload that failed."""
        check(self._library.vramp_region_invalidate(self._handle, *byte_range(offset, size)))

    def prioritize(self) -> None:
        """Makes the region the last to be evicted, and lifts its watermark. Call it when a model's turn comes."""
        check(self._library.vramp_region_prioritize(self._handle))

    def deprioritize(self) -> None:
        """Makes the region the first to be evicted."""
        check(self._library.vramp_region_deprioritize(self._handle))

    def set_watermark(self, offset: Size) -> None:
        """Sets the offset above which faults miss, rounded up to a page, and evicts the unpinned pages above it."""
        check(self._library.vramp_region_set_watermark(self._handle, byte_count(offset, "offset")))

    def set_floor(self, offset: Size) -> None:
        """Sets the offset below which pressure evicts nothing, rounded up to a page."""
        check(self._library.vramp_region_set_floor(self._handle, byte_count(offset, "offset")))

    def evict(self, size: Size | None = None) -> int:
        """Evicts at least `size` bytes from the top, or all, as far as pins and the floor allow. Returns how many."""
        wanted, evicted = self.page_size * self._page_count() if size is None else byte_count(size, "size"), c_size_t()
        check(self._library.vramp_region_evict(self._handle, wanted, evicted))
        return evicted.value

    def stats(self) -> RegionStats:
        return _stats.read(RegionStats, self._library.vramp_region_stats, self._handle)

    def pages(self) -> list[PageFlags]:
        """The state of each page, from offset zero up."""
        flags = (ctypes.c_uint8 * self._page_count())()
        check(self._library.vramp_region_pages(self._handle, flags, len(flags)))
        return list(map(PageFlags, bytes(flags)))

    def view(self, offset: Size = 0, size: Size | None = None) -> DeviceView:
        """A range for an array library to wrap, by default up to the end. Wrap and use it only while it is pinned."""
        return view_within(self, self.base, self.size, offset, size)

    def _page_count(self) -> int:
        return -(-self.size // self.page_size)


class _Pin:
    __slots__ = ("_offset", "_region", "_signature", "_size", "_streams")

    def __init__(self, region: Region, offset: Size, size: Size, streams: tuple[int, ...]) -> None:
        self._region, self._offset, self._size, self._streams = region, offset, size, streams

    def __enter__(self) -> int | None:
        self._signature = self._region.fault(self._offset, self._size)
        return self._signature

    def __exit__(self, *exception: object) -> None:
        if self._signature is not None:
            self._region.unpin(self._offset, self._size, *self._streams)
