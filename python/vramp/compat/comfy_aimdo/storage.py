"""What kind of storage holds a file."""

import ctypes
import os
import struct
import sys

QUERY_PROPERTY, SHARE_READ_AND_WRITE, OPEN_EXISTING, NVME = 0x2D1400, 3, 3, 17
# A STORAGE_PROPERTY_QUERY of zeros asks for the STORAGE_DEVICE_DESCRIPTOR, of which only the bus matters here.
QUERY, DESCRIPTOR = bytes(12), struct.Struct("28xI8x")
LONGEST_PATH = 1 << 15


def fast_disk(path: str | bytes | os.PathLike[str]) -> bool | None:
    """Whether the file is on an NVMe drive. `None` is unknown, as it always is off Windows: ComfyUI finds out there."""
    bus = _bus_under(os.path.realpath(os.fsdecode(path))) if sys.platform == "win32" and os.path.exists(path) else None
    return None if bus is None else bus == NVME


def _bus_under(path: str) -> int | None:
    if sys.platform != "win32":
        return None
    kernel = ctypes.WinDLL("kernel32")
    kernel.CreateFileW.restype = ctypes.c_void_p
    mount, volume = ctypes.create_unicode_buffer(LONGEST_PATH), ctypes.create_unicode_buffer(LONGEST_PATH)
    is_mounted = kernel.GetVolumePathNameW(path, mount, len(mount))
    if not (is_mounted and kernel.GetVolumeNameForVolumeMountPointW(mount, volume, len(volume))):
        return None
    # With no rights asked for, this needs no administrator. If it fails, so does the query.
    opened = kernel.CreateFileW(volume.value.rstrip("\\"), 0, SHARE_READ_AND_WRITE, None, OPEN_EXISTING, 0, None)
    handle, answer, size = ctypes.c_void_p(opened), ctypes.create_string_buffer(DESCRIPTOR.size), ctypes.c_uint32()
    is_known = kernel.DeviceIoControl(
        handle, QUERY_PROPERTY, QUERY, len(QUERY), answer, len(answer), ctypes.byref(size), None
    )
    kernel.CloseHandle(handle)
    return int(DESCRIPTOR.unpack(answer)[0]) if is_known else None
