"""Host memory that grows in place."""

import ctypes
from ctypes import c_bool, c_void_p

from ._arguments import Size, byte_count, byte_range, invalid
from ._lender import Lender, Loan
from ._library import check, library


class HostBuffer(Lender):
    """Host memory that grows up to `capacity` at a fixed address, and whose parts can be page-locked.

    After each growth, `prewarm` bytes more are touched in the background.
    """

    def __init__(self, capacity: Size, *, prewarm: Size = 0) -> None:
        self._capacity, handle, base = byte_count(capacity, "capacity"), c_void_p(), c_void_p()
        check(library().vramp_host_buffer_create(self._capacity, byte_count(prewarm, "prewarm"), handle, base))
        super().__init__(handle, library().vramp_host_buffer_destroy)
        self._base, self._size = base.value or 0, 0
        # The library's buffer outlasts `close` and stays larger than `size` while views need that.
        self._memory, self._backed = handle, 0
        self._locked: set[int] = set()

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
        """Growth keeps the bytes there. Shrinking undoes each `lock` that begins past it, and gives memory back.

        Bytes under a view stay until it is gone.
        """
        size = byte_count(size, "size")
        with self._changing():
            backed = max(size, self._lent_bytes() if size < self._backed else 0)
            check(library().vramp_host_buffer_resize(self._handle, backed))
            has_shrunk, self._size, self._backed = size < self._size, size, backed
            if has_shrunk:
                self._unlock_from(size)

    def lock(self, offset: Size, size: Size) -> None:
        """Page-locks a part for every device."""
        with self._changing():
            offset, size = self._part(offset, size)
            check(library().vramp_host_buffer_lock(self._handle, offset, size))
            self._locked.add(offset)

    def unlock(self, offset: Size) -> None:
        """Unlocks the part that begins at `offset`, whoever locked it. That waits for the whole device."""
        with self._changing():
            offset, _ = self._part(offset, 1)
            check(library().vramp_host_buffer_unlock(self._handle, offset))
            self._locked.discard(offset)

    def is_locked(self, offset: Size, size: Size) -> bool:
        """Whether the range lies within one locked part."""
        locked = c_bool()
        check(library().vramp_host_buffer_is_locked(self._handle, *self._part(offset, size), locked))
        return locked.value

    def view(self, offset: Size = 0, size: Size | None = None) -> memoryview:
        """Writable bytes, by default up to the end. They stay while it, or a slice or an array made from it, does."""
        with self._changing():
            offset = byte_count(offset, "offset")
            offset, length = self._part(offset, max(self.size - offset, 0) if size is None else size)
            # One type for all, since ctypes never frees an array type.
            whole = (ctypes.c_char * self._capacity).from_address(self._base)
            vars(whole)["loan"] = Loan(self, offset + length if length else 0)
        return memoryview(whole).cast("B")[offset : offset + length]

    def close(self) -> None:
        """Unlocks the buffer and gives its memory back. Bytes under a view stay until it is gone."""
        if not self.closed:
            self.resize(0)
        super().close()

    def _part(self, offset: Size, size: Size) -> tuple[int, int]:
        self._check_open()
        offset, size = byte_range(offset, size)
        if offset + size > self._size:
            raise invalid(f"{size} bytes at offset {offset} is not a range within {self._size} bytes")
        return offset, size

    def _unlock_from(self, start: int) -> None:
        """The library has unlocked only what it has given back. Unlocking waits, so it cannot be left to a view."""
        for offset in [offset for offset in self._locked if offset >= start]:
            self._locked.remove(offset)
            if offset < self._backed:
                # It fails if the program has unlocked the part itself, or ended the context.
                library().vramp_host_buffer_unlock(self._memory, offset)

    def _give_back_spare(self) -> None:
        if self._backed > self._size and self._backed > (needed := max(self._size, self._lent_bytes())):
            check(library().vramp_host_buffer_resize(self._memory, needed))
            self._backed = needed
        super()._give_back_spare()
