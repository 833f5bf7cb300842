"""Finds ComfyUI's own host copy of each weight, so that streaming needs no second one.

After a fault, ComfyUI reads the weight from its file into a `HostBuffer`. That is only a guess at where its bytes are:
`_streaming` compares them with the device's before it relies on them.
"""

from __future__ import annotations

import bisect
import ctypes
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import vramp


@dataclass(eq=False, slots=True)
class Span:
    """A range of a VBAR that has been allocated or faulted."""

    offset: int
    size: int
    is_allocation: bool
    pins: int = 0
    # The latest that a fault gave, in both forms.
    signature: int = 0
    array: ctypes.Array[ctypes.c_uint32] | None = None
    copy: Copy | None = None


@dataclass(eq=False, slots=True)
class Copy:
    memory: weakref.ref[vramp.HostBuffer]
    offset: int
    size: int
    # The first tensor's bytes. The padding after it need not match the device's.
    leading_bytes: int
    is_valid: bool = True
    # Set while it is a source. It is called before the bytes change.
    on_change: weakref.WeakMethod[Callable[[], None]] | None = field(default=None, repr=False)

    def buffer(self) -> vramp.HostBuffer | None:
        return self.memory() if self.is_valid else None


class _Latest(threading.local):
    span: Span | None = None


# The span of this thread's latest fault, unless that was streamed.
latest = _Latest()


class Copies:
    """Those in one `HostBuffer`. They do not overlap."""

    def __init__(self) -> None:
        self._by_offset: list[Copy] = []

    def note_read(self, memory: vramp.HostBuffer, offset: int, size: int) -> None:
        """Call before the bytes change."""
        span = latest.span
        if span is not None and span.copy is not None and span.copy.buffer() is not None:
            copy = span.copy
            is_its_next_tensor = copy.buffer() is memory and copy.offset < offset <= copy.offset + copy.size - size
            if is_its_next_tensor and copy.on_change is None:
                return
            span = None
        if span is None or not span.is_allocation or not size <= span.size <= memory.size - offset:
            self.forget(offset, offset + size)
            return
        self.forget(offset, offset + span.size)
        span.copy = Copy(weakref.ref(memory), offset, span.size, size)
        bisect.insort(self._by_offset, span.copy, key=lambda copy: copy.offset)

    def forget(self, start: int, end: int) -> None:
        """Call before the bytes change."""
        for copy in self._by_offset[self._within(start, end)]:
            copy.is_valid = False
            if copy.on_change is not None and (tell := copy.on_change()) is not None:
                tell()
        # Last, so that a call that is interrupted can be repeated.
        del self._by_offset[self._within(start, end)]

    def _within(self, start: int, end: int) -> slice:
        first = bisect.bisect_right(self._by_offset, start, key=lambda copy: copy.offset + copy.size)
        return slice(first, bisect.bisect_left(self._by_offset, end, key=lambda copy: copy.offset))
