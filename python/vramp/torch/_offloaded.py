"""What can be done with a model once it is offloaded."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from .. import Error, Model
from .._arguments import Size, byte_count, invalid
from . import _holds, _loans, _weight
from ._errors import explained
from ._graphs import watch_graphs
from ._guard import GuardedTensor
from ._identity import become_plain, check_can_become
from ._members import SMALL, Member, guards_in, members_of
from ._pieces import convert_pieces, has_pieces
from ._report import STAYS, OffloadStats, Placement, placement_of
from ._targets import models_in, note_device, only_model

# A store must not refer to its model, which could then never be collected.
stores: weakref.WeakKeyDictionary[nn.Module, Model] = weakref.WeakKeyDictionary()
# For each parameter that `offload` saw, by its `id`: why it was kept on the GPU whatever its size.
reasons: weakref.WeakKeyDictionary[Model, dict[int, str | None]] = weakref.WeakKeyDictionary()


def _not_offloaded(model: nn.Module) -> Error:
    return invalid(f"this {type(model).__name__} was not given to `offload`")


def weights_in(model: nn.Module) -> list[_weight.StreamedWeight]:
    return list(dict.fromkeys(guarded._weight for guarded in guards_in(model)))


def store_of(target: object) -> Model:
    """A wrapper, such as peft's, has the store of the model inside it."""
    model = only_model(target)
    found = {stores[model]} if model in stores else {weight.store for weight in weights_in(model)}
    if len(found) != 1:
        raise _not_offloaded(model)
    _weight.settle()
    return found.pop()


def stats(target: object) -> OffloadStats:
    store, tensors = store_of(target), []
    known = reasons.get(store, {})
    for member in members_of(only_model(target)):
        reason = member.why_kept or known.get(id(member.tensor), "added after `offload`") or SMALL
        for suffix, piece in member.pieces():
            name = member.names[0] + suffix
            if isinstance(piece, GuardedTensor):
                tensors.append(placement_of(name, piece._weight))
            elif not piece.is_sparse:
                tensors.append(Placement(name, piece.nbytes, piece.nbytes, STAYS, reason))
    return OffloadStats(**dataclasses.asdict(store.stats()), tensors=tuple(tensors))


def set_budget(target: object, budget: Size | None) -> None:
    store = store_of(target)
    if budget is not None:
        for weight in weights_in(only_model(target)):
            weight.make_fit(max(byte_count(budget, "budget"), 1))
    store.set_budget(budget)


@contextlib.contextmanager
def held(target: object) -> Iterator[None]:
    store_of(target)
    watch_graphs()
    weights = weights_in(only_model(target))
    outermost, written = [weight for weight in weights if not _holds.is_lasting(weight)], {}
    try:
        with _holds.lasting(weights, partial(_acquire_together, weights)):
            try:
                yield
            finally:
                written = {weight: weight.written_while_held() for weight in outermost if weight.is_exposed}
    finally:
        for weight in outermost:
            if (values := written.get(weight)) is not None:
                weight.take_copy(values)
            # Holding them together has made them all stream.
            weight.tell_store_of_habit()


def _acquire_together(weights: list[_weight.StreamedWeight]) -> None:
    """In one step, so that a store does not learn it as the order of use."""
    for store, backend in {weight.store: weight.backend for weight in weights}.items():
        own = [each.declared for each in weights if each.store is store and each.declared and each.ordinary is None]
        try:
            store.group(*own).acquire(backend.stream())
        except Error as error:
            raise explained(error, "holding every weight") from error.__cause__


def restore(target: object) -> None:
    found = models_in(target)
    models = [model for model in found.values() if model in stores or guards_in(model)]
    if "" in found and found[""] not in models:
        raise _not_offloaded(found[""])
    with torch.inference_mode(False), torch.no_grad(), _holds.changes:
        _holds.clear_abandoned()
        for model in models:
            for weight in weights_in(model):
                weight.check_not_held()
            for member in members_of(model):
                if has_pieces(member.tensor) or isinstance(member.tensor, GuardedTensor):
                    check_can_become(member.tensor)
            for store in {weight.store for weight in weights_in(model)}:
                _loans.end_for(store, "restoring a model that was given `weights=`")
        for model in models:
            for member in members_of(model):
                move_out(member, torch.device("cpu"))
            nn.Module.cpu(model)
            stores.pop(model, None)
    note_device(target, torch.device("cpu"))


def move_out(member: Member, device: torch.device) -> None:
    """Takes its guards away, if it has any. Each weight goes with its last view."""

    def plain(name: str, piece: torch.Tensor) -> torch.Tensor:
        return (piece.detach().to("cpu", copy=True) if isinstance(piece, GuardedTensor) else piece).to(device)

    parameter = member.tensor
    if has_pieces(parameter):
        convert_pieces(parameter, member.owners, plain)
    elif isinstance(parameter, GuardedTensor):
        become_plain(parameter, plain("", parameter))
        if parameter.grad is not None:
            parameter.grad.data = parameter.grad.to(device)
