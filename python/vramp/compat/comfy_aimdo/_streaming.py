"""Streams a VBAR that does not fit, and answers its faults as hits. See "Looking further ahead" in docs/comfyui.md."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable

import vramp
from vramp._transfer import address_of

from . import _pytorch
from ._copies import Copy, Span

# A region's signatures lie below these.
FIRST_SIGNATURE = 1 << 31

_signatures = itertools.count(FIRST_SIGNATURE)
_running: list[weakref.ref[Streaming]] = []


class Unfit(Exception):
    """The VBAR cannot stream, or not any longer."""


def expect_write(address: int, size: int) -> None:
    """Call before a range is filled. A client takes a new tensor over a weight only to fill it."""
    for reference in tuple(_running):
        if (streaming := reference()) is not None:
            streaming.expect_write(address, size)


def _host_bytes(copy: Copy | None, size: int) -> memoryview:
    if copy is None or (buffer := copy.buffer()) is None:
        raise Unfit("a weight has no copy in a host buffer")
    return buffer.view(copy.offset, size)


def _matching(region: vramp.Region, spans: list[Span], stream: int) -> set[Span]:
    """The resident weights whose every byte is their host copy's."""
    pages, matching = region.pages(), set()
    for span in spans:
        first, last = span.offset // region.page_size, (span.offset + span.size - 1) // region.page_size
        if not all(pages[first : last + 1]):
            continue
        with region.pinned(span.offset, span.size, stream) as signature:
            if signature is None or signature % FIRST_SIGNATURE != span.signature or span.copy is None:
                continue
            address = region.base + span.offset
            if vramp.compare(address, _host_bytes(span.copy, span.size), stream=stream):
                matching.add(span)
            elif not vramp.compare(address, _host_bytes(span.copy, span.copy.leading_bytes), stream=stream):
                raise Unfit("a weight is patched or converted on the device")
    return matching


class Streaming:
    """A model at the region's addresses. Hold the VBAR's lock for each call but `expect_write`."""

    def __init__(
        self, region: vramp.Region, spans: list[Span], lock: threading.RLock, on_change: Callable[[], None]
    ) -> None:
        """`spans` are in their order of use, and none is pinned."""
        self._device, self._base, self._lock = region.device, region.base, lock
        if not _pytorch.is_using(self._device) or _pytorch.is_capturing():
            raise Unfit("PyTorch's current stream is not an ordinary one of this device")
        sources = [_host_bytes(span.copy, span.size) for span in spans]
        matching = _matching(region, spans, _pytorch.current_stream(self._device))
        # These get a new signature, so the client fills each once more, and then it is compared.
        self._unproven = set(spans) - matching
        self._signatures = {span: span.signature if span in matching else next(_signatures) for span in spans}
        self._by_address = {self._base + span.offset: span for span in spans}
        self._end = self._base + region.size
        self._groups: dict[Span, vramp.WeightGroup] = {}
        self._copies = [span.copy for span in spans if span.copy is not None]
        self.failure: str | None = None
        self._are_copies_finished = False
        self.model = vramp.Model(region)
        try:
            for span, view in zip(spans, sources):
                source = vramp.HostSource(address_of(view), view, may_lock=False)
                self._groups[span] = self.model.group(self.model.declare(span.size, source, offset=span.offset))
            self.model.load(0)
            for copy in self._copies:
                copy.on_change = weakref.WeakMethod(on_change)
        except BaseException:
            self._let_go()
            raise
        self._reference = weakref.ref(self, _running.remove)
        _running.append(self._reference)

    def acquire(self, span: Span) -> int:
        if self.failure is not None or (group := self._groups.get(span)) is None:
            raise Unfit(self.failure or "a range without a host copy was faulted")
        stream = _pytorch.current_stream(self._device)
        group.acquire(stream)
        if span in self._unproven:
            try:
                # The client fills it from another stream, which knows nothing of the slot's earlier users.
                self.wait_for_the_device()
            except BaseException:
                group.release(stream)
                raise
        return self._signatures[span]

    def release(self, span: Span) -> None:
        # After a failure the holds stay until the end, so that nothing more is prefetched.
        if self.failure is not None:
            return
        stream = _pytorch.current_stream(self._device)
        if span in self._unproven:
            self.wait_for_the_device()
            if not vramp.compare(self._base + span.offset, _host_bytes(span.copy, span.size), stream=stream):
                raise Unfit("a weight is patched or converted on the device")
            if not span.pins:
                self._unproven.remove(span)
        self._groups[span].release(stream)

    def expect_write(self, address: int, size: int) -> None:
        if not self._base <= address < self._end:
            return
        with self._lock:
            span = self._by_address.get(address)
            if span is None or size > span.size:
                self.failure = self.failure or "a range that is not one weight is being filled"
            elif span in self._unproven:
                return
            else:
                self._unproven.add(span)
            try:
                self.wait_for_the_device()
            except Unfit as error:
                self.failure = str(error)

    def wait_for_the_device(self) -> None:
        if _pytorch.is_capturing():
            raise Unfit("a weight is being filled during a capture")
        _pytorch.synchronize(self._device)

    def finish_copies(self) -> None:
        """After a failure. A client that has seen a miss may give any host copy to another weight, unannounced."""
        if not self._are_copies_finished:
            # Beginning a capture has waited for the device already.
            with contextlib.suppress(Unfit):
                self.wait_for_the_device()
            self._are_copies_finished = True

    def are_sources_locked(self) -> bool:
        return all((buffer := copy.buffer()) and buffer.is_locked(copy.offset, copy.size) for copy in self._copies)

    def held_bytes(self) -> int:
        stats = self.model.stats()
        return stats.resident_bytes + stats.ring_bytes

    def are_sources_unchanged(self) -> bool:
        return all(copy.is_valid for copy in self._copies)

    def _let_go(self) -> None:
        self.model.close()
        for copy in self._copies:
            copy.on_change = None

    def close(self) -> None:
        self._let_go()
        if self._reference in _running:
            _running.remove(self._reference)
        del self._reference
