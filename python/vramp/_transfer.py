"""Plain transfers between device addresses and host memory or files."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from ctypes import c_bool, c_int, c_ssize_t, c_uint64, c_void_p, py_object, pythonapi
from typing import TYPE_CHECKING

from ._arguments import Size, Stream, address_number, byte_count, invalid, stream_handle
from ._descriptor import descriptor_number
from ._library import check, library
from ._resource import Resource

if TYPE_CHECKING:
    from _typeshed import FileDescriptorLike, ReadableBuffer, StrOrBytesPath, WriteableBuffer


class _Buffer(ctypes.Structure):
    """A `Py_buffer`. ctypes itself gives the address of no read-only buffer but `bytes`."""

    _fields_ = (
        ("address", c_void_p),
        ("owner", c_void_p),
        ("size", c_ssize_t),
        ("item_size", c_ssize_t),
        ("read_only", c_int),
        ("dimensions", c_int),
        ("layout", c_void_p * 5),
    )


@contextlib.contextmanager
def borrowed(data: ReadableBuffer, name: str, *, writable: bool) -> Iterator[_Buffer]:
    with memoryview(data) as view:
        if not view.c_contiguous:
            raise invalid(f"`{name}` is not contiguous")
        if writable and view.readonly:
            raise invalid(f"`{name}` is read-only")
    buffer = _Buffer()
    pythonapi["PyObject_GetBuffer"](py_object(data), ctypes.byref(buffer), 0)
    try:
        yield buffer
    finally:
        pythonapi["PyBuffer_Release"](ctypes.byref(buffer))


def address_of(data: ReadableBuffer) -> int:
    with borrowed(data, "data", writable=False) as buffer:
        return int(buffer.address or 0)


def _c_path(path: StrOrBytesPath) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise invalid("`path` contains a null character")
    return encoded


def upload(address: int, data: ReadableBuffer, *, stream: Stream = 0) -> None:
    """Queues a copy of a contiguous buffer, such as `bytes` or a NumPy array, to a device address.

    The buffer has been read on return, unless it is page-locked: then it must stay as it is until the copy is done.
    """
    with borrowed(data, "data", writable=False) as buffer:
        check(library().vramp_upload(address_number(address), buffer.address, buffer.size, stream_handle(stream)))


def download(into: WriteableBuffer, address: int, *, stream: Stream = 0) -> None:
    """Fills a contiguous buffer from a device address, after the stream's earlier work. Returns when it is full."""
    address, handle = address_number(address), stream_handle(stream)
    with borrowed(into, "into", writable=True) as buffer:
        check(library().vramp_download(buffer.address, address, buffer.size, handle))


def download_to_file(path: StrOrBytesPath, address: int, size: Size, *, offset: Size = 0, stream: Stream = 0) -> None:
    """Writes device memory at `offset` in a file, which is created if it is missing. Returns when it is written."""
    numbers = byte_count(offset, "offset"), address_number(address), byte_count(size, "size")
    check(library().vramp_download_to_file(_c_path(path), *numbers, stream_handle(stream)))


def compare(address: int, data: ReadableBuffer, *, stream: Stream = 0) -> bool:
    """Whether the device holds the bytes of a contiguous buffer after the stream's earlier work."""
    address, handle, equal = address_number(address), stream_handle(stream), c_bool()
    with borrowed(data, "data", writable=False) as buffer:
        check(library().vramp_compare(address, buffer.address, buffer.size, handle, equal))
    return equal.value


def read_descriptor(file: FileDescriptorLike, into: WriteableBuffer, *, offset: Size = 0) -> None:
    """Fills a contiguous buffer from an open file, with several threads. The file's position is left alone."""
    place = descriptor_number(file), byte_count(offset, "offset")
    with borrowed(into, "into", writable=True) as buffer:
        check(library().vramp_descriptor_read(*place, buffer.size, buffer.address))


def write_descriptor(file: FileDescriptorLike, data: ReadableBuffer, *, offset: Size = 0) -> None:
    """Writes a contiguous buffer to an open file. The file's position is left alone."""
    place = descriptor_number(file), byte_count(offset, "offset")
    with borrowed(data, "data", writable=False) as buffer:
        check(library().vramp_descriptor_write(*place, buffer.size, buffer.address))


def upload_from_descriptor(
    file: FileDescriptorLike, address: int, size: Size, *, offset: Size = 0, stream: Stream = 0
) -> None:
    """Reads a range of an open file, and queues its copy to a device address. None of the file is page-locked."""
    numbers = byte_count(offset, "offset"), byte_count(size, "size"), address_number(address)
    check(library().vramp_descriptor_upload(descriptor_number(file), *numbers, stream_handle(stream)))


def download_to_descriptor(
    file: FileDescriptorLike, address: int, size: Size, *, offset: Size = 0, stream: Stream = 0
) -> None:
    """Like `download_to_file`, for an open file."""
    numbers = byte_count(offset, "offset"), byte_count(size, "size"), address_number(address)
    check(library().vramp_descriptor_download(descriptor_number(file), *numbers, stream_handle(stream)))


def release_staging() -> None:
    """Frees the page-locked slots that transfers pass through, which waits for the device. They return on demand."""
    check(library().vramp_release_staging())


class File(Resource):
    """A file to upload from. Its pages stay locked until it is closed, and closing waits for the whole device."""

    def __init__(self, path: StrOrBytesPath) -> None:
        handle, size = c_void_p(), c_uint64()
        check(library().vramp_file_open(_c_path(path), handle, size))
        super().__init__(handle, library().vramp_file_close)
        self._size = size.value

    @property
    def size(self) -> int:
        """The file's length when it was opened."""
        return self._size

    def upload(self, address: int, *, offset: Size = 0, size: Size | None = None, stream: Stream = 0) -> None:
        """Queues a copy of a range of the file, by default up to its end, to a device address."""
        offset = byte_count(offset, "offset")
        size = max(self.size - offset, 0) if size is None else byte_count(size, "size")
        address = address_number(address)
        check(library().vramp_file_upload(self._handle, offset, size, address, stream_handle(stream)))

    def verify(self) -> None:
        """Raises if the file has been cut short, changed, replaced or deleted since it was opened."""
        check(library().vramp_file_verify(self._handle))
