"""Working memory that grows in place."""

import vramp

from . import _session

GROWTH = 16 << 20

__getattr__ = _session.lib_attribute


class VRAMBuffer:
    def __init__(self, max_size: int, device: int) -> None:
        self.device, self.max_size = device, max_size
        capacity = _whole_steps(max(max_size, 1))
        self._scratch = _session.on_device(device, lambda: vramp.ScratchBuffer(capacity, device=device))
        self.base_addr, self._size = self._scratch.base, 0

    def size(self) -> int:
        return self._size

    def get(self, size: int, offset: int = 0) -> tuple["VRAMBuffer", int, int]:
        if min(size, offset) < 0 or offset + size > self.max_size:
            raise RuntimeError(f"{size} bytes at offset {offset} is not within a VRAMBuffer of {self.max_size} bytes")
        if offset + size > self._size:
            self._size = self._scratch.grow(_whole_steps(offset + size))
        return self, self.base_addr + offset, size


def _whole_steps(size: int) -> int:
    return size + -size % GROWTH
