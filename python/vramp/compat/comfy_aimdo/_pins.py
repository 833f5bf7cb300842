"""The interface counts pins by page, and a region counts them by exact range. This turns one into the other."""

from __future__ import annotations

import contextlib

import vramp

# An offset and a size.
Span = tuple[int, int]


def pages_under(offset: int, size: int, page_size: int) -> range:
    return range(offset // page_size, -(-(offset + size) // page_size) if size else 0)


class Pins:
    """The caller lets one thread in at a time."""

    def __init__(self, region: vramp.Region) -> None:
        self._region = region
        self._counts: dict[Span, int] = {}
        # Pins that a client has begun to release piecemeal, each with the pages that it still holds.
        self._split: list[tuple[Span, set[int]]] = []

    def fault(self, span: Span) -> int | None:
        signature = self._region.fault(*span)
        if signature is not None:
            self._counts[span] = self._counts.get(span, 0) + 1
        return signature

    def unpin(self, span: Span) -> None:
        if span in self._counts and not self._split:
            self._release(span)
        else:
            self._unpin_pages(self._pages(span))

    def _pages(self, span: Span) -> range:
        return pages_under(*span, self._region.page_size)

    def _release(self, span: Span) -> None:
        if others := self._counts.pop(span) - 1:
            self._counts[span] = others
        # The client does not say which streams use the weight, so eviction must wait for them all.
        self._region.unpin(*span)

    def _unpin_pages(self, pages: range) -> None:
        """The slow way, for a range that is not one fault's. A pin goes when each of its pages has been unpinned."""
        split = list(self._split)
        for span, count in list(self._counts.items()):
            under = self._pages(span)
            if under.start < pages.stop and pages.start < under.stop:
                whole = count - sum(other == span for other, _ in self._split)
                split += [(span, set(under)) for _ in range(whole)]
        for page in set().union(*(held for _, held in split)).intersection(pages):
            min((held for _, held in split if page in held), key=len).remove(page)
        self._split = [(span, held) for span, held in split if 0 < len(held) < len(self._pages(span))]
        # Every pin goes, even if a page-out callback fails.
        with contextlib.ExitStack() as stack:
            for span, held in reversed(split):
                if not held:
                    stack.callback(self._release, span)
