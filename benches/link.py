"""Prints the bytes that one second of copying takes from page-locked memory to the device."""

from __future__ import annotations

import time
from ctypes import byref, c_size_t, c_uint64, c_void_p

from device import MIB, Device

SIZE, COPIES = 256 * MIB, 20


def bytes_per_second(to_host: bool = False) -> float:
    device, source, times = Device(), c_void_p(), []
    device.call("cuMemHostAlloc", byref(source), c_size_t(SIZE), 0)
    target = c_uint64(device.allocate(SIZE))
    copy = ("cuMemcpyDtoHAsync_v2", source, target) if to_host else ("cuMemcpyHtoDAsync_v2", target, source)
    for _ in range(COPIES):
        start = time.perf_counter()
        device.call(*copy, c_size_t(SIZE), device.stream)
        device.call("cuStreamSynchronize", device.stream)
        times.append(time.perf_counter() - start)
    return SIZE / min(times)


if __name__ == "__main__":
    print(bytes_per_second())
