"""Ends the *loan* of a file given as `weights=`, by copying its weights, before this process can destroy it.

A writer empties its file before it asks for a single tensor, so waiting to be asked would be too late.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import Error, ErrorCode, Model
from . import _holds, _host
from ._weight import StreamedWeight

_borrowers: weakref.WeakSet[StreamedWeight] = weakref.WeakSet()


def begin(weight: StreamedWeight) -> None:
    _watch_writers()
    with _holds.changes:
        _borrowers.add(weight)


def end_for(store: Model, purpose: str) -> None:
    _end(lambda weight: weight.store is store, purpose)


def _end(is_concerned: Callable[[StreamedWeight], bool], purpose: str) -> None:
    with _holds.changes:
        weights = [weight for weight in _borrowers if weight.lender is not None and is_concerned(weight)]
        if weights:
            advice = "raise `max_host`, or leave the model on its files (`clone().cpu()` reads a single weight)"
            _host.require_room(weights[0].backend, sum(weight.size for weight in weights), purpose, advice)
        for weight in weights:
            weight.take_copy(weight.read(0, weight.size))
            _borrowers.discard(weight)


def _before_writing(path: Any) -> None:
    if not _borrowers or not isinstance(path, str | bytes | os.PathLike):
        return
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return  # The writer will create it, or meet the same fault.
    try:
        _end(
            lambda weight: weight.lender is not None and weight.lender.is_same_file(status),
            f"changing {os.fsdecode(path)}, which an offloaded model reads,",
        )
    except Error as error:
        # A file that has changed already holds nothing that could be saved.
        if error.code != ErrorCode.FILE:
            raise


@functools.cache
def _watch_writers() -> None:
    open_archive = torch.serialization._open_zipfile_writer

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.remove" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            _before_writing(arguments[0])

    def open_archive_safely(target: Any) -> Any:
        _before_writing(target)
        return open_archive(target)

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_borrowers.clear)
    sys.addaudithook(audit)
    # `torch.save` opens its file in C++, which raises no audit event.
    torch.serialization._open_zipfile_writer = open_archive_safely
