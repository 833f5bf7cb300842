"""The few driver calls that the benchmarks make, through the exported entry points that a contender hooks."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

MIB, GIB = 1 << 20, 1 << 30
POOL_RELEASE_THRESHOLD, POOL_RESERVED_PEAK = 4, 6


class Device:
    """Device 0, with its primary context current and a stream of its own."""

    def __init__(self) -> None:
        self.cuda = ctypes.CDLL("libcuda.so.1")
        context, self.stream, self.pool = c_void_p(), c_void_p(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuStreamCreate", byref(self.stream), 1)
        self.call("cuDeviceGetDefaultMemPool", byref(self.pool), 0)
        # The driver's pool at its best: it keeps what it has, as it does under PyTorch.
        self.call("cuMemPoolSetAttribute", self.pool, POOL_RELEASE_THRESHOLD, byref(c_uint64(2**64 - 1)))

    def call(self, name: str, *arguments: object) -> None:
        if code := self.cuda[name](*arguments):
            raise RuntimeError(f"{name} returned {code}")

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self.call("cuMemAllocAsync", byref(address), c_size_t(size), self.stream)
        return address.value

    def free(self, address: int) -> None:
        self.call("cuMemFreeAsync", c_uint64(address), self.stream)

    def pool_peak(self) -> int:
        peak = c_uint64()
        self.call("cuMemPoolGetAttribute", self.pool, POOL_RESERVED_PEAK, byref(peak))
        return peak.value
