"""A progress bar for loads that take long enough to notice."""

from __future__ import annotations

import sys
import time

from .. import Model

PIECE = 256 << 20
QUIET_SECONDS = 0.5
WIDTH = 30


def load(store: Model, name: str, progress: bool) -> None:
    if not (progress and sys.stderr is not None and sys.stderr.isatty()):
        store.load()
        return
    start, total, shown = time.monotonic(), 0, False
    try:
        while left := store.load(PIECE):
            total = max(total, left + PIECE)
            if time.monotonic() - start >= QUIET_SECONDS:
                _draw(name, total - left, total)
                shown = True
        if shown:
            _draw(name, total, total)
    finally:
        if shown:
            print(file=sys.stderr)


def _draw(name: str, done: int, total: int) -> None:
    bar = ("#" * (WIDTH * done // total)).ljust(WIDTH)
    print(f"\rLoading {name} [{bar}] {done / 2**30:.1f}/{total / 2**30:.1f} GiB", end="", file=sys.stderr, flush=True)
