"""Runs Python page-out callbacks for the library."""

import ctypes
import itertools
import logging
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator

from . import _abi
from ._library import keep_callback_exception

_keys = itertools.count(1)
_handlers: "weakref.WeakValueDictionary[int, Handler]" = weakref.WeakValueDictionary()


class Handler:
    """A region's callback. The library holds only its key, so a callback that refers to its region is no leak."""

    def __init__(self, callback: Callable[[int, int], object], runs_in_hooks: bool) -> None:
        if not callable(callback):
            raise TypeError(f"`page_out` must be callable, not {callback!r}")
        self.callback = callback
        self.runs_in_hooks = runs_in_hooks
        self.key = next(_keys)
        _handlers[self.key] = self


def _dispatch(key: int, offset: int, size: int, saved: "ctypes._Pointer[ctypes.c_bool]") -> None:
    handler = None
    try:
        handler = _handlers.get(key)
        # With no handler the region has been collected, and nobody can read its bytes again.
        if handler is not None and isinstance(handler.callback(offset, size), Awaitable | Generator | AsyncGenerator):
            raise TypeError("a page-out callback must save the page before it returns, so it cannot await or yield")
    except BaseException as exception:
        keep_callback_exception(exception)
        if handler is not None and handler.runs_in_hooks:
            # Inside the program's own allocation there is no vramp call to raise it from.
            logging.getLogger("vramp").exception("a page-out callback failed at offset %d", offset)
    else:
        saved[0] = True


# One function for all regions, so that it outlives each of them.
DISPATCH = _abi.PageOutFunction(_dispatch)
