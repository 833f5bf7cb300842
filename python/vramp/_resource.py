"""The lifetime of a handle."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import NoReturn, TypeVar

from ._errors import Error, ErrorCode
from ._library import check

Destroy = Callable[[ctypes.c_void_p], int]
AnyResource = TypeVar("AnyResource", bound="Resource")

# Collected during a page-out callback, where regions cannot be destroyed.
_postponed: list[tuple[Destroy, ctypes.c_void_p, int]] = []
_by_handle: "weakref.WeakValueDictionary[int | None, Resource]" = weakref.WeakValueDictionary()


class Resource:
    """Owns a handle until `close()`, the end of a `with` block, or its own collection."""

    def __init__(self, handle: ctypes.c_void_p, destroy: Destroy, *, destroy_at_exit: bool = False) -> None:
        self._handle = handle
        self._destroy = destroy
        self._finalizer = weakref.finalize(self, _destroy_collected, destroy, handle, os.getpid())
        # Otherwise the driver takes everything back at exit, without waiting for queued work.
        self._finalizer.atexit = destroy_at_exit
        self._closed = False
        _by_handle[handle.value] = self

    @property
    def closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        """Waits for the work that uses the memory, and gives it back. Closing again does nothing."""
        if not self._closed:
            check(self._destroy(self._handle))
            self._closed = True
            self._finalizer.detach()

    def _check_open(self) -> None:
        if self._closed:
            raise Error(ErrorCode.INVALID_HANDLE, f"the {type(self).__name__} is closed")

    def __enter__(self: AnyResource) -> AnyResource:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")


def owner_of(handle: int | None) -> Resource | None:
    return _by_handle.get(handle)


def _destroy_collected(destroy: Destroy, handle: ctypes.c_void_p, owner: int) -> None:
    # A forked child cannot use its parent's CUDA state.
    if os.getpid() == owner and destroy(handle) == ErrorCode.IN_CALLBACK:
        _postponed.append((destroy, handle, owner))


def destroy_postponed() -> None:
    for _ in range(len(_postponed)):
        try:
            _destroy_collected(*_postponed.pop(0))
        except IndexError:
            return  # Another thread took the rest.
