"""A model file, mapped read-only."""

import mmap
import os
import weakref

from vramp._transfer import address_of

from . import _session

__getattr__ = _session.lib_attribute


class ModelMMAP:
    def __init__(self, filepath: str | bytes | os.PathLike[str]) -> None:
        _session.require_init()
        try:
            # Opening a pipe would otherwise wait for a writer.
            self._descriptor = os.open(filepath, os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            self._mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise RuntimeError(f"cannot map {os.fsdecode(filepath)}: {error}") from error
        self._address = address_of(self._mapping)

    def get(self) -> int:
        return self._address

    def get_file_handle(self) -> int:
        return self._descriptor

    def bounce(self) -> bool:
        """Takes the pages out of this process's resident set. They stay in the page cache."""
        try:
            self._mapping.madvise(mmap.MADV_DONTNEED)
        except OSError:
            return False
        return True
