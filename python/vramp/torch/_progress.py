"""A progress bar for work that takes long enough to notice."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator

from .. import Model

PIECE = 256 << 20
QUIET_SECONDS = 0.5
WIDTH = 30


def follow(label: str, work: Iterable[tuple[int, int]], wanted: bool) -> None:
    """Runs `work`, which gives the bytes done and the total as it goes."""
    may_draw = wanted and sys.stderr is not None and sys.stderr.isatty()
    start, shown = time.monotonic(), False
    try:
        for done, total in work:
            if may_draw and total and time.monotonic() - start >= QUIET_SECONDS:
                bar, amount = ("#" * (WIDTH * done // total)).ljust(WIDTH), f"{done / 2**30:.1f}/{total / 2**30:.1f}"
                print(f"\r{label} [{bar}] {amount} GiB", end="", file=sys.stderr, flush=True)
                shown = True
    finally:
        if shown:
            print(file=sys.stderr)


def loading(store: Model) -> Iterator[tuple[int, int]]:
    total = 0
    while left := store.load(PIECE):
        total = max(total, left + PIECE)
        yield total - left, total
    yield total, total
