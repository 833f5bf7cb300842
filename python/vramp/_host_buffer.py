"""Host memory that grows in place."""

import ctypes
from ctypes import c_bool, c_void_p

from ._arguments import Size, byte_count, byte_range, invalid
from ._library import check, library
from ._resource import Resource


class HostBuffer(Resource):
    """Host memory that grows up to `capacity` at a fixed address, and whose parts can be page-locked.

    After each growth, `prewarm` bytes more are touched in the background.
    """

    def __init__(self, capacity: Size, *, prewarm: Size = 0) -> None:
        self._capacity, handle, base = byte_count(capacity, "capacity"), c_void_p(), c_void_p()
        check(library().vramp_host_buffer_create(self._capacity, byte_count(prewarm, "prewarm"), handle, base))
        super().__init__(handle, library().vramp_host_buffer_destroy)
        self._base, self._size = base.value or 0, 0

    @property
    def base(self) -> int:
        """The address of the first byte. It never changes."""
        return self._base

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def size(self) -> int:
        return 0 if self.closed else self._size

    def resize(self, size: Size) -> None:
        """Growth keeps the bytes there. Shrinking gives memory back, and undoes each `lock` that begins past it."""
        size = byte_count(size, "size")
        check(library().vramp_host_buffer_resize(self._handle, size))
        self._size = size

    def lock(self, offset: Size, size: Size) -> None:
        """Page-locks a part for every device."""
        check(library().vramp_host_buffer_lock(self._handle, *byte_range(offset, size)))

    def unlock(self, offset: Size) -> None:
        """Unlocks the part that begins at `offset`, whoever locked it. That waits for the whole device."""
        check(library().vramp_host_buffer_unlock(self._handle, byte_count(offset, "offset")))

    def is_locked(self, offset: Size, size: Size) -> bool:
        """Whether the range lies within one locked part."""
        locked = c_bool()
        check(library().vramp_host_buffer_is_locked(self._handle, *byte_range(offset, size), locked))
        return locked.value

    def view(self, offset: Size = 0, size: Size | None = None) -> memoryview:
        """Writable bytes, by default up to the end. It keeps the buffer from being collected, but not from closing."""
        offset = byte_count(offset, "offset")
        length = max(self.size - offset, 0) if size is None else byte_count(size, "size")
        if offset + length > self.size:
            raise invalid(f"{length} bytes at offset {offset} is not a range within {self.size} bytes")
        # One type for all, since ctypes never frees an array type.
        whole = (ctypes.c_char * self._capacity).from_address(self._base)
        vars(whole)["owner"] = self
        return memoryview(whole).cast("B")[offset : offset + length]
