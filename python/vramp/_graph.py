"""The malloc graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from ctypes import c_bool, c_void_p

from . import _abi, _pytorch, _stats
from ._arguments import Stream, c_string, stream_handle
from ._errors import Error, ErrorCode
from ._library import check, failure, library
from ._resource import Resource
from ._stats import GraphStats


class MallocGraph(Resource):
    """Remembers the stream-ordered allocations of each scope, and replays them at the same addresses.

    It sees those that the thread inside `step()` makes on `stream`: a `torch.cuda.Stream` or a raw handle.
    PyTorch makes them only after `use_stream_ordered_allocator()`.
    With `strict`, a scope that departs from all its earlier visits raises an `Error` as it closes.
    With `refuse_breaks`, an allocation that departs from them fails as if memory had run out.
    `serial_captures` promises that the CUDA graphs captured in it never run at once, so that they share scratch memory.
    """

    def __init__(
        self, stream: Stream, *, strict: bool = False, refuse_breaks: bool = False, serial_captures: bool = False
    ) -> None:
        self._library, self._stream, handle = library(), stream_handle(stream), c_void_p()
        _pytorch.warn_unless_stream_ordered()
        flags = _abi.GRAPH_STRICT * bool(strict) | _abi.GRAPH_SERIAL_CAPTURES * bool(serial_captures)
        flags |= _abi.GRAPH_REFUSE_BREAKS * bool(refuse_breaks)
        check(self._library.vramp_graph_create(self._stream, flags, handle))
        super().__init__(handle, self._library.vramp_graph_destroy)
        # These mirror the library, so that a `with` block can tell whether its scope was closed under it.
        self._depth = 0
        self._paused = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """One pass: the root scope. An exception aborts the pass, and the graph stays usable."""
        self.begin()
        try:
            yield
            if self._depth > 1:
                raise Error(ErrorCode.GRAPH_STATE, f"the step ended with {self._depth - 1} more push() than pop()")
        except BaseException:
            if self._depth:
                self.abort()
            raise
        if self._depth:
            self.pop()

    def scope(self, name: str) -> AbstractContextManager[None]:
        """A scope inside the current one. Visits to the same name share what is remembered."""
        return _Scope(self, name)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the block's allocations to the heap, unrecorded."""
        was_paused = self._paused
        self.pause()
        try:
            yield
        finally:
            if self._depth and not was_paused:
                self.resume()

    def pause(self) -> None:
        """Like `paused()`, where a `with` block does not fit. It lasts until `resume()` or the end of the pass."""
        check(self._library.vramp_graph_pause(self._handle))
        self._paused = True

    def resume(self) -> None:
        check(self._library.vramp_graph_resume(self._handle))
        self._paused = False

    def use_stream(self, stream: Stream) -> AbstractContextManager[object]:
        """Watches another stream of the same device from now on. Used in a `with`, it switches back at the end."""
        earlier = self._stream
        self._set_stream(stream_handle(stream))
        switch_back = ExitStack()
        switch_back.callback(self._set_stream, earlier)
        return switch_back

    def _set_stream(self, handle: int) -> None:
        check(self._library.vramp_graph_set_stream(self._handle, handle))
        self._stream = handle

    def begin(self) -> None:
        """Opens the root scope, where a `with` block does not fit. `pop()` closes it."""
        check(self._library.vramp_graph_begin(self._handle))
        self._depth, self._paused = 1, False

    def push(self, name: str) -> None:
        """Opens a scope, where a `with` block does not fit. `pop()` closes it."""
        if code := self._library.vramp_graph_push(self._handle, c_string(name, "name")):
            raise failure(code)
        self._depth += 1

    def pop(self) -> bool:
        """Closes the innermost scope, and returns whether this visit departed from every earlier one."""
        broke = c_bool()
        if code := self._library.vramp_graph_pop(self._handle, broke):
            # A strict graph closes the scope before it complains.
            self._depth -= code == ErrorCode.GRAPH_BREAK
            raise failure(code)
        self._depth -= 1
        return broke.value

    def abort(self) -> None:
        """Closes every scope, from any thread. Live allocations stay valid, and the graph stays usable."""
        check(self._library.vramp_graph_abort(self._handle))
        self._depth = 0

    def reset(self) -> None:
        """Aborts, forgets everything and gives the memory back. First drop the CUDA graphs captured in its scopes."""
        check(self._library.vramp_graph_reset(self._handle))
        self._depth = 0

    def close(self) -> None:
        """Like `reset()`, and the graph cannot be used again. Closing again does nothing."""
        super().close()
        self._depth = 0

    def stats(self) -> GraphStats:
        return _stats.read(GraphStats, self._library.vramp_graph_stats, self._handle)


class _Scope:
    __slots__ = ("_graph", "_name")

    def __init__(self, graph: MallocGraph, name: str) -> None:
        self._graph, self._name = graph, name

    def __enter__(self) -> None:
        self._graph.push(self._name)

    def __exit__(self, kind: object, exception: object, traceback: object) -> None:
        if not self._graph._depth:
            return
        try:
            self._graph.pop()
        except Error as error:
            # An exception cuts the sequence short, and the break that follows must not hide it.
            if exception is None or error.code != ErrorCode.GRAPH_BREAK:
                raise
