"""Chooses between streaming a weight and reading it *in place*, which is across the link unless it is resident.

A use's *crossings* are how many times it would bring the weight's bytes across the link, if it read them there.
Streaming brings them once. Either way gives the same result, so a wrong estimate only costs time.
"""

from __future__ import annotations

import math

UNKNOWN = math.inf
LITTLE = 0.9
# Changing over needs a new plan, and loads much of the model again.
CROSSINGS_WORTH_A_CHANGE = 2
LEAST_PATIENCE, MOST_PATIENCE = 2, 256
CALM_USES_PER_PATIENCE = 8
# The store ranks weights by their share, and zero means none.
LEAST_SHARE = 1e-9


class Habit:
    __slots__ = ("_calm", "_evidence", "_forced_uses", "_patience", "is_settled", "share")

    def __init__(self) -> None:
        # Zero while the weight streams. Otherwise it is how much of the weight a use reads.
        self.share = 0.0
        # How many little uses in a row end streaming. The very first use may do so alone.
        self._patience, self._evidence = LEAST_PATIENCE, LEAST_PATIENCE - 1.0
        self._calm = self._forced_uses = 0
        # Another use that reads all of it would change nothing, and need not be noted.
        self.is_settled = False

    def note(self, crossings: float) -> bool:
        """Says whether the weight would now be better off the other way."""
        is_little = crossings <= LITTLE
        if not self.share:
            self._evidence = self._evidence + 1 if is_little else 0
            self.is_settled = not is_little
            return self._evidence >= self._patience
        self._evidence, self._calm = (0, self._calm + 1) if is_little else (self._evidence + crossings, 0)
        if self._calm >= CALM_USES_PER_PATIENCE * self._patience:
            self._patience, self._calm = max(self._patience // 2, LEAST_PATIENCE), 0
        self._forced_uses -= 1
        return (self._evidence >= CROSSINGS_WORTH_A_CHANGE or self.share == 1) and self._forced_uses < 0

    def read_in_place(self, crossings: float) -> None:
        self.share, self._evidence, self.is_settled = max(crossings, LEAST_SHARE), 0, False

    def stream(self) -> None:
        self.share, self._evidence, self._patience = 0.0, 0, min(2 * self._patience, MOST_PATIENCE)

    def force(self) -> None:
        """There was no room to stream it. It tries again later, and ever less often."""
        self.read_in_place(1.0)
        self._forced_uses = CALM_USES_PER_PATIENCE * self._patience
