"""The malloc graph. Unlike the original it never fails for good: no free, break or shortage can spoil it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import vramp

from . import _pytorch, _session

REFUSAL = "aimdo memory compile error"

__getattr__ = _session.lib_attribute


def _refusal(cause: object) -> RuntimeError:
    return RuntimeError(f"{REFUSAL}: {cause}")


class MallocGraph:
    def __init__(self, graph: vramp.MallocGraph, asserts: bool) -> None:
        self._graph = graph
        # For each open scope inside the root: its name if `iterate` opened it, or else None.
        self._scopes: list[str | None] = []
        # With `assert_graph_breaks`, how many breaks there had been when it was last aborted.
        self._forgiven = 0 if asserts else None

    def _check_unbroken(self) -> None:
        if self._forgiven is not None and self._graph.stats().breaks > self._forgiven:
            raise _refusal("the graph has had a break, and was recorded with `assert_graph_breaks`")

    def _forgive(self) -> None:
        self._scopes.clear()
        if self._forgiven is not None:
            self._forgiven = self._graph.stats().breaks

    def push(self, name: str | None = None) -> None:
        """Opens a scope, or with no name the root."""
        self._check_unbroken()
        try:
            if name is None:
                self._graph.begin()
            else:
                self._graph.push(name)
                self._scopes.append(None)
        except vramp.Error as error:
            raise _refusal(error) from error
        self._check_unbroken()

    def pop(self) -> bool:
        """Closes the innermost scope, and says whether this visit to it had a break."""
        try:
            broke = self._graph.pop()
        except vramp.Error as error:
            if error.code == vramp.ErrorCode.GRAPH_BREAK:
                del self._scopes[-1:]
            raise _refusal(error) from error
        del self._scopes[-1:]
        self._check_unbroken()
        return broke

    def iterate(self, name: str | None = None) -> bool:
        """Moves on to the next visit of a loop's scope, or with no name leaves the innermost scope."""
        broke = bool(self._scopes) and name in (None, self._scopes[-1]) and self.pop()
        if name is not None:
            self.push(name)
            self._scopes[-1] = name
        return broke

    def pause(self, sync: bool = False) -> None:
        """`sync` has no effect, since vramp sees for itself when a capture is under way."""
        self._check_unbroken()
        with _refusing():
            self._graph.pause()

    def resume(self, sync: bool = False) -> None:
        self._check_unbroken()
        with _refusing():
            self._graph.resume()

    @contextlib.contextmanager
    def use_stream(self, stream: Any) -> Iterator[None]:
        self._check_unbroken()
        with _refusing():
            switch = self._graph.use_stream(stream)
        try:
            yield
        except BaseException:
            with contextlib.suppress(vramp.Error):
                switch.__exit__(None, None, None)
            raise
        with _refusing():
            switch.__exit__(None, None, None)

    def abort(self) -> None:
        """Closes every scope. Live tensors stay valid."""
        with _refusing():
            self._graph.abort()
        self._forgive()

    def reset(self) -> None:
        """Aborts, forgets everything and gives the memory back. `push()` then records afresh."""
        with _refusing():
            self._graph.reset()
        self._forgive()

    @property
    def peak_used(self) -> int:
        return self._graph.stats().peak_used_bytes

    @property
    def virtual_bytes(self) -> int:
        return self._graph.stats().address_bytes

    @property
    def physical_bytes(self) -> int:
        return self._graph.stats().held_bytes

    @property
    def rogue_count(self) -> int:
        return self._graph.stats().rogues


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except vramp.Error as error:
        raise _refusal(error) from error


def record(stream: Any, assert_graph_breaks: bool = False) -> MallocGraph:
    """A graph with its root scope open."""
    try:
        _session.devctx(stream.device.index)
        with _pytorch.default_stream_of(stream.device.index, stream.cuda_stream):
            asserts = bool(assert_graph_breaks)
            graph = vramp.MallocGraph(stream, strict=asserts, refuse_breaks=asserts, serial_captures=True)
        graph.begin()
    except RuntimeError as error:
        raise _refusal(f"could not start recording: {error}") from error
    return MallocGraph(graph, asserts)
