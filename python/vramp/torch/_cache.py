"""Keeps PyTorch's cache small while a model streams, since every cached byte is a weight's to copy in each pass.

The cache gains a segment for each size that its free blocks cannot serve, and never gives one back by itself. It often
ends at twice the activations' peak, whereas one segment of a little over that peak serves the same passes.
"""

from __future__ import annotations

import weakref

from .. import Model
from ._backend import Backend

LEAST_GAIN = 32 << 20
SEGMENT_PER_PEAK = 1.1
# If the cache needs tidying again this soon, the program needs what it took.
PASSES_OF_A_GOOD_TIDYING = 8
LONGEST_REST = 1024
PASSES_BETWEEN_LOOKS = 3


class CacheTidier:
    """It acts as a pass begins, when few activations are alive. That is at each use of the first weight."""

    def __init__(self) -> None:
        self.first_weight: int | None = None
        self._passes = self._accepted = 0
        self._tidied_at, self._rest = -LONGEST_REST, 0

    def begin_pass(self, store: Model, backend: Backend) -> None:
        self._passes += 1
        since = self._passes - self._tidied_at
        is_due = since <= 2 or self._passes % PASSES_BETWEEN_LOOKS == 2
        if not is_due or backend.is_capturing() or not (cache := backend.cache()):
            return
        cached, peak = cache
        if since == 1:
            # One pass has filled it anew. The peak may be an earlier and larger pass's, which then rules this out.
            if (segment := int(peak * SEGMENT_PER_PEAK)) + LEAST_GAIN <= cached:
                backend.replace_cache(segment)
        elif since == 2:
            self._accepted = cached
        elif cached >= self._accepted + 2 * LEAST_GAIN and since > self._rest and _is_partial(store):
            is_early = since <= self._rest + PASSES_OF_A_GOOD_TIDYING
            self._tidied_at, self._rest = self._passes, min(2 * self._rest + 4, LONGEST_REST) if is_early else 0
            backend.replace_cache(0)


def _is_partial(store: Model) -> bool:
    stats = store.stats()
    has_own_limit = store.budget is not None and stats.budget >= store.budget
    return stats.resident_bytes < stats.weight_bytes and not has_own_limit


tidiers: weakref.WeakKeyDictionary[Model, CacheTidier] = weakref.WeakKeyDictionary()
