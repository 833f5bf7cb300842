"""Runs a kernel that writes weights, or may. Declared pages are read-only, so it gets a copy to write."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from . import _holds
from ._errors import unsupported
from ._results import guard_views
from ._storages import bytes_of, have_same_bytes, view_of
from ._view import Arguments, WeightView, call_with, weights_of
from ._weight import Storages, StreamedWeight


def run_writing(
    kernel: Callable[..., Any],
    arguments: Arguments,
    views: list[WeightView],
    *,
    written: Collection[StreamedWeight] = (),
    suspected: Collection[StreamedWeight] = (),
    may_repeat: bool = False,
) -> tuple[Any, list[StreamedWeight]]:
    """Gives the result, and those of `suspected` that it changed. A copy becomes its weight only on success."""
    with _holds.changes:
        weights = weights_of(views)
        ordinary = {weight: weight.writable() for weight in weights if weight in written or weight.ordinary is not None}
        for weight in ordinary:
            if weight.backend.is_capturing():
                weight.anchor()
        declared = [weight for weight in weights if weight not in ordinary]
        checked = [weight for weight in declared if weight in suspected and not weight.expose_if_held()]
        # The device has no room for a copy of these, so the kernel gets the weight itself.
        snapshots = {weight: weight.snapshot() for weight in checked if not weight.can_stream()}
        copied = [weight for weight in checked if weight not in snapshots]
        rewritten: dict[StreamedWeight, torch.Tensor] = {}
        stand_ins: list[tuple[torch.Tensor, WeightView]] = []

        def run(held: Storages) -> tuple[Any, Storages, list[StreamedWeight]]:
            storages = held | ordinary | {weight: bytes_of(held[weight]).clone().untyped_storage() for weight in copied}

            def stand_in(view: WeightView) -> torch.Tensor:
                stand_ins.append((view_of(storages[view._weight], view, view.storage_offset()), view))
                return stand_ins[-1][0]

            result = call_with(kernel, arguments, stand_in)
            for weight, before in snapshots.items():
                if not torch.equal(before, present := weight.bytes_in(held[weight])):
                    rewritten[weight] = present
            return result, storages, [each for each in copied if not have_same_bytes(held[each], storages[each])]

        result, storages, changed = _holds.holding(declared, run, may_repeat=may_repeat)
        for weight, values in rewritten.items():
            weight.take_copy(values)
        if resized := [view._weight.name for stand_in, view in stand_ins if stand_in.shape != view.shape]:
            raise unsupported(f"`{resized[0]}` is offloaded, so {kernel} cannot resize it")
        for weight in changed:
            weight.check_room_for_a_copy(weight.size)
        for weight in (*written, *changed):
            weight.make_ordinary(storages[weight])
        result = guard_views(_with_originals(result, stand_ins if written else []), storages, views[0].kind_of_views())
        # A weight cannot be declared again while a tensor shares its storage.
        stand_ins.clear()
        for weight in (*written, *changed):
            weight.settle()
        return result, [*changed, *rewritten]


def _with_originals(result: Any, stand_ins: list[tuple[torch.Tensor, WeightView]]) -> Any:
    if isinstance(result, tuple):
        return tuple(_with_originals(item, stand_ins) for item in result)
    return next((view for stand_in, view in stand_ins if stand_in is result), result)
