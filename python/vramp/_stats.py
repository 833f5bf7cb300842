"""Snapshots of the library's figures. The fields are those of the C structs, in the same order."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TypeVar

from ._library import check


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """One device's figures. `vramp_stats_t` in `vramp.h` explains each."""

    device: int
    total_bytes: int
    cap_bytes: int
    headroom_bytes: int
    held_bytes: int
    heap_bytes: int
    graph_bytes: int
    weight_bytes: int
    scratch_bytes: int
    driver_bytes: int
    pooled_bytes: int
    heap_used_bytes: int
    peak_held_bytes: int
    idle_bytes: int
    address_bytes: int
    live_allocations: int
    plain_allocations: int
    ordered_allocations: int
    graph_allocations: int
    driver_allocations: int
    driver_fallbacks: int
    frees: int
    refusals: int
    faults: int
    misses: int
    evicted_bytes: int
    maps: int
    unmaps: int
    retries: int
    failed_releases: int
    spilled_bytes: int
    spills: int
    sleeping_bytes: int
    host_bytes: int
    max_host_bytes: int
    uncached_bytes: int
    locked_file_bytes: int
    paged_in_bytes: int
    paged_out_bytes: int
    page_moves: int
    stalled_ns: int
    can_spill: int


@dataclass(frozen=True, slots=True, kw_only=True)
class RegionStats:
    """A region's state, in bytes. `vramp_region_stats_t` in `vramp.h` explains each figure."""

    base: int
    size: int
    page_size: int
    resident_bytes: int
    pinned_bytes: int
    watermark: int
    floor: int


@dataclass(frozen=True, slots=True, kw_only=True)
class GraphStats:
    """A graph's figures since it was made or reset. `vramp_graph_stats_t` in `vramp.h` explains each."""

    passes: int
    replayed: int
    placed: int
    heap_served: int
    breaks: int
    rogues: int
    live_rogues: int
    steps: int
    used_bytes: int
    peak_used_bytes: int
    held_bytes: int
    address_bytes: int
    depth: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelStats:
    """A model's figures since it was made. `vramp_model_stats_t` in `vramp.h` explains each."""

    base: int
    weights: int
    weight_bytes: int
    budget: int
    resident_bytes: int
    ring_bytes: int
    streamed_bytes: int
    acquires: int
    demand_loads: int
    plans: int
    remaps: int
    evicted_bytes: int
    copied_bytes: int
    link_busy_ns: int
    compute_wait_ns: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    """What a plan would do. `vramp_estimate_t` in `vramp.h` explains each figure."""

    least_budget: int
    resident_bytes: int
    ring_bytes: int
    streamed_bytes: int
    host_bytes: int
    page_cache_bytes: int
    pass_ns: int
    storage_bytes: int

    @property
    def pass_seconds(self) -> float:
        return self.pass_ns / 1e9


Snapshot = TypeVar("Snapshot", Stats, RegionStats, GraphStats, ModelStats, Estimate)


def _struct_of(kind: type) -> type[ctypes.Structure]:
    # Every figure is a `size_t` or a `uint64_t`, and CUDA is 64-bit only.
    names = ["struct_size", *(field.name for field in fields(kind))]
    return type(kind.__name__, (ctypes.Structure,), {"_fields_": [(name, ctypes.c_uint64) for name in names]})


STRUCTS = {kind: _struct_of(kind) for kind in (Stats, RegionStats, GraphStats, ModelStats, Estimate)}


def read(kind: type[Snapshot], function: Callable[..., int], subject: object) -> Snapshot:
    layout = STRUCTS[kind]
    struct = layout(ctypes.sizeof(layout))
    check(function(subject, ctypes.byref(struct)))
    return kind(**{field.name: getattr(struct, field.name) for field in fields(kind)})
