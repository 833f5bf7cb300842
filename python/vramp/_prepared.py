"""A region's faults and unpins, with their arguments converted once.

Each pass repeats the same ones, and ctypes takes longer over the arguments than the library does over the work.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_uint64, c_void_p
from functools import partial

from ._arguments import Stream, byte_range, stream_handle

Call = Callable[[], int]
# The call, and where it leaves the signature. So only one thread at a time may use it.
Fault = tuple[Call, c_uint64]

MOST_REMEMBERED = 1 << 14
_word = c_void_p.from_param


class PreparedCalls:
    """Keys must be made of plain integers: a tensor that stands for one can change and still be the same key."""

    def __init__(self, library: ctypes.CDLL, region: c_void_p) -> None:
        # Indexing gives a function without its declared parameters, which ctypes would check again in every call.
        self._fault, self._unpin = library["vramp_region_fault"], library["vramp_region_unpin"]
        self._region = _word(region.value)
        self.idle_faults: dict[tuple[int, int], list[Fault]] = {}
        self.unpins: dict[tuple[int, int, tuple[Stream, ...]], Call] = {}

    def add_fault(self, offset: int, size: int) -> tuple[list[Fault], Fault]:
        """Gives the fault, after the list in which it belongs while it is idle."""
        signature = c_uint64()
        call = self._call(self._fault, offset, size, byref(signature))
        return self.idle_faults.setdefault((offset, size), []), (call, signature)

    def add_unpin(self, offset: int, size: int, streams: tuple[Stream, ...]) -> Call:
        handles = (c_uint64 * len(streams))(*map(stream_handle, streams))
        call = self._call(self._unpin, offset, size, byref(handles), _word(len(streams)))
        return self.unpins.setdefault((offset, size, streams), call)

    def _call(self, function: Callable[..., int], offset: int, size: int, *rest: object) -> Call:
        if len(self.idle_faults) + len(self.unpins) >= MOST_REMEMBERED:
            self.idle_faults.clear()
            self.unpins.clear()
        return partial(function, self._region, *map(_word, byte_range(offset, size)), *rest)
