"""Callbacks that hear of dropped weights."""

from __future__ import annotations

import ctypes
import inspect
import itertools
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from . import _abi
from ._library import check, library
from ._model import Model
from ._region import Region
from ._resource import Resource, owner_of

_keys = itertools.count(1)
# The library holds only the key. This keeps a listener open when the caller discards it.
_open: dict[int, Listener] = {}


@dataclass(frozen=True, slots=True)
class Drop:
    """`owner` has lost `bytes` of resident weights."""

    owner: Region | Model
    bytes: int


Callback = Callable[[list[Drop]], object]


class Listener(Resource):
    """A registered callback. `on_drop` makes one."""

    def __init__(self, callback: Callback) -> None:
        if not callable(callback):
            raise TypeError(f"`callback` must be callable, not {callback!r}")
        self._callback: Callable[[], Callback | None] = (
            weakref.WeakMethod(callback) if inspect.ismethod(callback) else lambda: callback
        )
        self._key, handle = next(_keys), ctypes.c_void_p()
        check(library().vramp_listener_create(_DISPATCH, self._key, handle))
        # vramp's thread must not call into an interpreter that has shut down.
        super().__init__(handle, library().vramp_listener_destroy, destroy_at_exit=True)
        _open[self._key] = self

    def close(self) -> None:
        """No call begins afterwards. It waits for one that is running on another thread."""
        if _open.pop(self._key, None) is not None:
            super().close()


def on_drop(callback: Callback) -> Listener:
    """Calls `callback(drops)` once for each batch of dropped weights, until the listener is closed.

    It runs with no lock held: at the end of a call to vramp, or else on vramp's own thread. What it raises is logged.
    A bound method does not keep its object alive, and the listener ends with that object.
    """
    for listener in list(_open.values()):
        if listener._callback() is None:
            listener.close()
    return Listener(callback)


def _dispatch(key: int, drops: ctypes._Pointer[_abi.Drop], count: int) -> None:
    listener = _open.get(key)
    callback = listener._callback() if listener else None
    owned = [(owner_of(drop.region or drop.model), drop.bytes) for drop in drops[:count]]
    batch = [Drop(owner, size) for owner, size in owned if isinstance(owner, Region | Model)]
    if callback is not None and batch:
        try:
            callback(batch)
        except Exception:
            logging.getLogger("vramp").exception("a listener failed")


_DISPATCH = _abi.OnDropFunction(_dispatch)
