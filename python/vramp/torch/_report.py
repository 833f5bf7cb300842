"""Says where each of an offloaded model's tensors is, and why."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .. import ModelStats

if TYPE_CHECKING:
    from ._weight import StreamedWeight

STAYS, STREAMS, READ_FROM_HOST = PLACES = "stays", "streams", "on the host"


@dataclass(frozen=True, slots=True)
class Placement:
    """One tensor. A weight that streams may have some of its bytes on the GPU for good."""

    name: str
    size: int
    resident_bytes: int
    place: str
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class OffloadStats(ModelStats):
    """`print` shows a table of the tensors, grouped by place and reason."""

    tensors: tuple[Placement, ...] = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        def group_of(tensor: Placement) -> tuple[int, str]:
            return PLACES.index(tensor.place), tensor.reason

        lines = [f"{'Place':<12}{'Tensors':>8}{'MiB':>10}{'On GPU':>10}  Why"]
        for (place, reason), group in itertools.groupby(sorted(self.tensors, key=group_of), group_of):
            tensors = list(group)
            size, resident = sum(each.size for each in tensors), sum(each.resident_bytes for each in tensors)
            largest = max(tensors, key=lambda tensor: tensor.size).name
            figures = f"{len(tensors):>8,}{size / 2**20:>10,.1f}{resident / 2**20:>10,.1f}"
            lines.append(f"{PLACES[place]:<12}{figures}  {reason} (such as {largest})")
        if self.streamed_bytes:
            streamed, ring = self.streamed_bytes / 2**20, self.ring_bytes / 2**20
            lines.append(f"Each pass copies {streamed:,.0f} MiB, through a buffer of {ring:,.0f} MiB on the GPU.")
        if self.acquires:
            copying, waiting = self.link_busy_ns / 1e9, self.compute_wait_ns / 1e9
            lines.append(
                f"So far, copies have taken {copying:,.2f} s, and compute has waited {waiting:,.2f} s for them."
            )
        return "\n".join(lines)


def placement_of(name: str, weight: StreamedWeight) -> Placement:
    if weight.ordinary is not None or weight.declared is None:
        return Placement(name, weight.size, weight.size, STAYS, weight.why_ordinary)
    resident = weight.store.resident_bytes(weight.declared)
    if resident == weight.size:
        place, reason = STAYS, "there is room for it"
    elif not weight.habit.share:
        place, reason = STREAMS, "there is no room for all the weights"
    else:
        place = READ_FROM_HOST
        reason = "each use reads little of it" if weight.habit.share < 1 else "there is no room to stream it"
    return Placement(name, weight.size, resident, place, reason)
