"""Holds weights around their use, in a way that survives other threads and an exception at any instruction."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol, TypeVar

import torch

from .. import Error, ErrorCode
from ._backend import Backend

Result = TypeVar("Result")
# Another thread's operation is only being queued. It takes longer only if it is waiting for this one.
LONGEST_WAIT_SECONDS = 10


class Holdable(Protocol):
    backend: Backend

    def acquire(self, stream: int) -> torch.UntypedStorage: ...

    def stop_streaming(self) -> bool: ...

    def release(self, stream: int) -> None: ...

    def release_wholly(self) -> None: ...


Held = TypeVar("Held", bound=Holdable)
Run = Callable[[dict[Held, torch.UntypedStorage]], Result]


class _Hold:
    """Python cannot acquire and note it in one step, so a hold is listed first, and its lock says if it is in use."""

    __slots__ = ("in_use", "is_captured", "lasting", "weights")

    def __init__(self, weights: Collection[Holdable], lasting: bool) -> None:
        self.weights, self.lasting, self.in_use = weights, lasting, threading.Lock()
        # The CUDA graph that is being captured depends on it.
        self.is_captured = False


# Whoever has this may change weights, since no other thread can begin a hold.
changes = threading.RLock()
# Oldest first.
_listed: dict[_Hold, None] = {}


def holding(weights: Sequence[Held], run: Run[Held, Result], *, may_repeat: bool) -> Result:
    """Gives `run` each weight's storage.

    If memory runs out it tries again alone, and then with no weight streamed, as long as `run` has not started or
    `may_repeat`.
    """
    try:
        return _hold(weights, run)
    except RuntimeError as error:
        if not _is_worth_repeating(error, weights, may_repeat):
            raise
    with changes:
        _make_room()
        try:
            return _hold(weights, run)
        except RuntimeError as error:
            if not (_is_worth_repeating(error, weights, may_repeat) and sum(each.stop_streaming() for each in weights)):
                raise
        return _hold(weights, run)


def _is_worth_repeating(error: RuntimeError, weights: Sequence[Holdable], may_repeat: bool) -> bool:
    if isinstance(error, Error):
        is_short = error.code == ErrorCode.OUT_OF_MEMORY
    else:
        # cuBLAS and cuDNN allocate for each new thread, and have a status of their own for failing to.
        is_short = may_repeat and (isinstance(error, torch.OutOfMemoryError) or "_ALLOC_FAILED" in str(error))
    # PyTorch's cache cannot be emptied during a capture.
    return is_short and not any(weight.backend.is_capturing() for weight in weights)


def _make_room() -> None:
    wait_for_others()
    # vramp cannot see which of PyTorch's memory is only cached.
    torch.cuda.empty_cache()


def _hold(weights: Sequence[Held], run: Run[Held, Result]) -> Result:
    hold, acquired, storages = _Hold(weights, lasting=False), [], {}
    try:
        with hold.in_use:
            _list(hold)
            is_settled = False
            try:
                for weight in weights:
                    stream = weight.backend.stream()
                    storages[weight] = weight.acquire(stream)
                    acquired.append((weight, stream))
                is_settled = True
                return run(storages)
            except Error:
                is_settled = True
                raise
            finally:
                for weight, stream in acquired:
                    weight.release(stream)
                if is_settled:
                    _listed.pop(hold, None)
    finally:
        if hold in _listed:
            clear_abandoned()


@contextlib.contextmanager
def lasting(weights: Sequence[Holdable], acquire_all: Callable[[], None]) -> Iterator[None]:
    """Holds weights for a `with` block. Its end counts as abandoning them, which waits for the device."""
    hold = _Hold(frozenset(weights), lasting=True)
    try:
        with hold.in_use:
            with changes:
                _make_room()
                _list(hold)
                acquire_all()
            yield
    finally:
        clear_abandoned()


def _lasting_hold_on(weight: Holdable) -> _Hold | None:
    """The outermost one."""
    lasting = (hold for hold in tuple(_listed) if hold.lasting and hold.in_use.locked())
    return next((hold for hold in lasting if weight in hold.weights), None)


def is_lasting(weight: Holdable) -> bool:
    return _lasting_hold_on(weight) is not None


def take_captured() -> list[threading.Lock]:
    """For each hold that the latest capture depends on, a lock that is locked for as long as the hold lasts."""
    captured = [hold for hold in tuple(_listed) if hold.is_captured]
    for hold in captured:
        hold.is_captured = False
    return [hold.in_use for hold in captured]


def wait_for_others(is_used_otherwise: Callable[[], bool] = bool) -> None:
    """Call it with `changes`. Afterwards nothing is held, except by `lasting`."""
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS

    def is_used() -> bool:
        return any(hold.in_use.locked() and not hold.lasting for hold in tuple(_listed)) or is_used_otherwise()

    while is_used() and time.monotonic() < deadline:
        time.sleep(1e-4)
    clear_abandoned()


def _list(hold: _Hold) -> None:
    with changes:
        if _listed:
            clear_abandoned()
            for weight in hold.weights:
                if (outer := _lasting_hold_on(weight)) is not None and weight.backend.is_capturing():
                    outer.is_captured = True
        _listed[hold] = None


def clear_abandoned() -> None:
    """Nobody knows if an abandoned hold had its weights, so each is released for as long as the store allows."""
    with changes:
        # One that has just ended is unlocked too, but no longer listed.
        abandoned = [hold for hold in tuple(_listed) if not hold.in_use.locked() and hold in _listed]
        if not abandoned:
            return
        in_use = {weight for hold in tuple(_listed) if hold not in abandoned for weight in hold.weights}
        for hold in abandoned:
            idle = [weight for weight in hold.weights if weight not in in_use and not weight.backend.is_capturing()]
            for backend in {weight.backend for weight in idle}:
                backend.finish()
            for weight in idle:
                weight.release_wholly()
            hold.weights = frozenset(hold.weights).difference(idle)
            if not hold.weights:
                _listed.pop(hold, None)
