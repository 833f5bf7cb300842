"""Working memory that grows in place."""

from ctypes import c_size_t, c_uint64, c_void_p

from ._arguments import Size, byte_count, device_number
from ._lender import Lender
from ._library import check, library
from ._view import DeviceView, view_within


class ScratchBuffer(Lender):
    """A buffer that grows up to `capacity` at a fixed address, and is never evicted. It starts with no memory."""

    def __init__(self, capacity: Size, *, device: int = 0) -> None:
        self._capacity, self._device = byte_count(capacity, "capacity"), device_number(device)
        handle, base = c_void_p(), c_uint64()
        check(library().vramp_scratch_create(self._device, self._capacity, handle, base))
        super().__init__(handle, library().vramp_scratch_destroy)
        self._base = base.value

    @property
    def device(self) -> int:
        return self._device

    @property
    def base(self) -> int:
        """The device address of the first byte. It never changes."""
        return self._base

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def size(self) -> int:
        """The bytes that are backed now."""
        return self.grow(0)

    def grow(self, size: Size) -> int:
        """Backs at least the first `size` bytes, evicting weights if it must. Returns how many are backed."""
        backed = c_size_t()
        check(library().vramp_scratch_grow(self._handle, byte_count(size, "size"), backed))
        return backed.value

    def view(self, offset: Size = 0, size: Size | None = None) -> DeviceView:
        """A backed range for an array library to wrap, by default up to the last backed byte."""
        with self._changing():
            return view_within(self, self.base, self.size, offset, size)
