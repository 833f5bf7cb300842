"""Runs a model that fits at PyTorch's own speed: one acquire for a whole pass, with plain parameters meanwhile."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import Error, Model
from ._backend import Backend
from ._errors import explained
from ._guard import GuardedTensor
from ._room import Room, input_sizes
from ._selection import Place
from ._weight import StreamedWeight


class Passes:
    def __init__(self, store: Model, backend: Backend, parameters: list[tuple[GuardedTensor, list[Place]]]) -> None:
        self._store, self._stream = store, backend.stream
        self._learning = True
        self._room = Room(store, backend)
        self._weights = [guarded._weight for guarded, _ in parameters]
        self._everything = store.group(*(weight.declared for weight in self._weights))
        self._swaps = [(*place, guarded, guarded._weight.bare) for guarded, places in parameters for place in places]
        self._bare = [weight.bare for weight in self._weights]
        self._storages = [weight.bare.untyped_storage()._cdata for weight in self._weights]
        self._lock = threading.RLock()
        self._guarded_passes = self._plain_passes = self.holds = 0
        self._idle_references = self._references()
        self._versions = [bare._version for bare in self._bare]
        # Weights whose bare tensor outlived a pass stay held, each with the stream to release it on.
        self.escaped: dict[StreamedWeight, int] = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        stream = self._stream()
        with self._lock:
            self._acquire_everything(stream)
            self.holds += 1
        try:
            yield
        finally:
            with self._lock:
                self.holds -= 1
                self._everything.release(stream)

    @property
    def is_in_use(self) -> bool:
        return bool(self.holds or self._plain_passes or self._guarded_passes)

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sizes, stream = input_sizes(args, kwargs), self._stream()
        with self._lock:
            alone = not self._guarded_passes and not self._plain_passes
            if alone and self.escaped:
                self.review_escapes(stream)
            # Autograd would keep the bare tensors until the backward pass.
            may_be_plain = alone and not torch.is_grad_enabled()
            plain = self._plain_passes > 0 or (may_be_plain and (self.holds > 0 or self._room.suffices(sizes)))
            if plain:
                self._begin_plain(stream)
            else:
                self._set_learning(not self.holds)
                self._guarded_passes += 1
        try:
            if plain or not may_be_plain:
                return forward(*args, **kwargs)
            return self._observe(sizes, functools.partial(forward, *args, **kwargs))
        except torch.OutOfMemoryError:
            self._room.forget()
            raise
        finally:
            with self._lock:
                if plain:
                    self._end_plain(stream)
                else:
                    self._guarded_passes -= 1

    def _observe(self, sizes: dict[int | str, int], guarded_pass: Callable[[], Any]) -> Any:
        writes = sum(weight.writes for weight in self._weights)
        result = self._room.observe(sizes, guarded_pass)
        # A model that writes its weights needs the guard.
        if sum(weight.writes for weight in self._weights) != writes:
            self._room.forget()
        return result

    def _set_learning(self, learning: bool) -> None:
        """The store must not learn a step that holds everything, or it could never again plan for less."""
        if learning != self._learning:
            self._store.set_order([] if learning else [[weight.declared] for weight in self._weights])
            self._learning = learning

    def _acquire_everything(self, stream: int) -> None:
        self._set_learning(False)
        for weight in self._weights:
            weight.follow_host_writes()
        try:
            self._everything.acquire(stream)
        except Error as error:
            raise explained(error, "holding every weight") from error.__cause__

    def _begin_plain(self, stream: int) -> None:
        self._acquire_everything(stream)
        self._plain_passes += 1
        if self._plain_passes == 1:
            self._install_bare()

    def _end_plain(self, stream: int) -> None:
        self._plain_passes -= 1
        written = {}
        try:
            if not self._plain_passes:
                self._install_guarded()
                self.review_escapes(stream)
                written = self._copy_written()
        finally:
            self._everything.release(stream)
        for weight, values in written.items():
            self._room.forget()
            weight.write(values.untyped_storage())

    def _install_bare(self) -> None:
        for table, key, guarded, bare in self._swaps:
            if table.get(key) is guarded:
                # `matmul` picks its kernel by this even when no gradient is wanted.
                if bare.requires_grad != guarded.requires_grad:
                    bare.requires_grad = guarded.requires_grad
                table[key] = bare

    def _install_guarded(self) -> None:
        for table, key, guarded, bare in self._swaps:
            if table.get(key) is bare:
                table[key] = guarded

    def _references(self) -> list[tuple[int, int, int]]:
        """Each bare tensor's references: from Python, from C++, and from views."""
        from_python = list(map(sys.getrefcount, self._bare))
        from_views = map(torch._C._storage_Use_Count, self._storages)
        return list(zip(from_python, map(torch.Tensor._use_count, self._bare), from_views))

    def review_escapes(self, stream: int) -> None:
        references = self._references()
        if references == self._idle_references and not self.escaped:
            return
        for weight, now, idle in zip(self._weights, references, self._idle_references):
            if now == idle and weight in self.escaped:
                weight.release(self.escaped.pop(weight))
            elif now != idle and weight not in self.escaped:
                weight.acquire(stream)
                self.escaped[weight] = stream

    def _copy_written(self) -> dict[StreamedWeight, torch.Tensor]:
        earlier, self._versions = self._versions, [bare._version for bare in self._bare]
        if earlier == self._versions:
            return {}
        changes = zip(self._weights, earlier, self._versions)
        return {weight: weight.bare.detach().to("cpu", copy=True) for weight, old, new in changes if old != new}
