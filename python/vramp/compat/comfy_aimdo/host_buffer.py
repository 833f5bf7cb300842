"""ComfyUI's page-locked copies of weights, and its file transfers.

`mark_cold` has no effect anywhere: a model that leaves the page cache has to be read from storage again.
"""

from __future__ import annotations

import bisect
import ctypes
import os
import weakref
from typing import TYPE_CHECKING

import vramp

from . import _pytorch, _session

if TYPE_CHECKING:
    from _typeshed import FileDescriptorLike

# The copy of one step runs while the next is read.
UPLOAD_STEP = 32 << 20

__getattr__ = _session.lib_attribute


class HostBuffer:
    def __init__(self, size: int, prewarm: int = 0, max_grow_size: int = 0, mark_cold: bool = True) -> None:
        self.size = 0
        self._capacity, self._prewarm = int(max(size, max_grow_size)), int(prewarm)
        self._buffer: vramp.HostBuffer | None = None
        # Where each part begins.
        self._parts: list[int] = []
        self._has_refused = False
        if size:
            self.extend(size)

    def _memory(self) -> vramp.HostBuffer:
        if self._buffer is None:
            self._buffer = vramp.HostBuffer(self._capacity, prewarm=self._prewarm)
            # The driver would take whatever is mapped here next for the old pages.
            weakref.finalize(self, _unlock_at_the_end, self._buffer, self._parts, os.getpid()).atexit = False
        return self._buffer

    def get_raw_address(self) -> int:
        return self._memory().base if self.size else 0

    def extend(self, size: int, reallocate: bool = False, register: bool = True) -> int:
        start = self._parts[-1] if reallocate and self._parts else self.size
        if size < 0 or start + size > self._capacity:
            raise self._refusal(f"a HostBuffer of {start} bytes cannot grow by {size}: its limit is {self._capacity}")
        if start < self.size:
            self.truncate(start)
        if size:
            memory = self._memory()
            memory.resize(start + size)
            if register:
                try:
                    memory.lock(start, size)
                except vramp.Error:
                    memory.resize(start)
                    raise
            self._parts.append(start)
            self.size = start + size
        return self.get_raw_address() + start

    def _refusal(self, message: str) -> RuntimeError:
        # ComfyUI asks again for every weight of every step.
        if not self._has_refused:
            self._has_refused = True
            _session.log.warning("%s", message)
        return RuntimeError(message)

    def truncate(self, size: int, do_unregister: bool = True) -> None:
        if not 0 <= size < self.size:
            raise RuntimeError(f"a HostBuffer of {self.size} bytes cannot be truncated to {size}")
        kept = bisect.bisect_left(self._parts, size)
        if do_unregister:
            _unlock(self._memory(), sorted({size, *self._parts[kept:]}))
        del self._parts[kept:]
        self._memory().resize(size)
        self.size = size

    def register(self, offset: int, size: int) -> None:
        self._memory().lock(offset, size)

    def unregister(self, offset: int) -> None:
        self._memory().unlock(offset)

    def read_file_slice(
        self,
        file_obj: FileDescriptorLike,
        file_offset: int,
        size: int,
        offset: int = 0,
        stream: int = 0,
        device_ptr: int = 0,
        device: int | None = -1,
    ) -> None:
        """Fills a range from a file, and queues its upload if there is a `device_ptr`."""
        if size == 0:
            return
        view = self._memory().view(offset, size)
        if not device_ptr:
            vramp.read_descriptor(file_obj, view, offset=file_offset)
            return
        with _pytorch.default_stream_of(device, stream):
            for done in range(0, size, UPLOAD_STEP):
                step = view[done : done + UPLOAD_STEP]
                vramp.read_descriptor(file_obj, step, offset=file_offset + done)
                vramp.upload(device_ptr + done, step, stream=stream or 0)


def _unlock(memory: vramp.HostBuffer, starts: list[int]) -> None:
    """Undoes the registrations that begin there. The driver refuses an offset that is inside one."""
    for start in starts:
        try:
            if memory.is_locked(start, 1):
                memory.unlock(start)
        except vramp.Error as error:
            _session.log.debug("%s", error)


def _unlock_at_the_end(memory: vramp.HostBuffer, parts: list[int], process: int) -> None:
    if os.getpid() == process:
        _unlock(memory, parts)


def read_file_to_device(
    file_obj: FileDescriptorLike,
    file_offset: int,
    size: int,
    stream: int,
    device_ptr: int,
    device: int,
    mark_cold: bool = True,
) -> None:
    with _pytorch.default_stream_of(device, stream):
        vramp.upload_from_descriptor(file_obj, device_ptr, size, offset=file_offset, stream=stream or 0)


def write_device_to_file(
    file_obj: FileDescriptorLike, file_offset: int, size: int, stream: int, device_ptr: int, device: int
) -> None:
    with _pytorch.default_stream_of(device, stream):
        vramp.download_to_descriptor(file_obj, device_ptr, size, offset=file_offset, stream=stream or 0)


def write_host_to_file(file_obj: FileDescriptorLike, file_offset: int, size: int, host_ptr: int) -> None:
    if size < 0 or (size and not host_ptr):
        raise RuntimeError(f"{size} bytes at {host_ptr} is not host memory")
    vramp.write_descriptor(file_obj, (ctypes.c_char * size).from_address(host_ptr or 0), offset=file_offset)


def cleanup_file_reader() -> None:
    if _session.devices:
        vramp.release_staging()
