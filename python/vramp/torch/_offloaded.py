"""What can be done with a model once it is offloaded."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from .. import Error, Model
from .._arguments import invalid
from . import _holds, _loans, _weight
from ._errors import explained
from ._graphs import watch_graphs
from ._guard import GuardedTensor
from ._identity import become_plain
from ._targets import guarded_parameters, models_in, note_device, only_model

# A store must not refer to its model, which could then never be collected.
stores: weakref.WeakKeyDictionary[nn.Module, Model] = weakref.WeakKeyDictionary()


def _not_offloaded(model: nn.Module) -> Error:
    return invalid(f"this {type(model).__name__} was not given to `offload`")


def store_of(target: object) -> Model:
    """A wrapper, such as peft's, has the store of the model inside it."""
    model = only_model(target)
    found = {stores[model]} if model in stores else {each._weight.store for each in guarded_parameters(model)}
    if len(found) != 1:
        raise _not_offloaded(model)
    _weight.settle()
    return found.pop()


@contextlib.contextmanager
def held(target: object) -> Iterator[None]:
    store_of(target)
    watch_graphs()
    weights = list(dict.fromkeys(parameter._weight for parameter in guarded_parameters(only_model(target))))
    with _holds.lasting(weights, partial(_acquire_together, weights)):
        yield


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
    models = [model for model in found.values() if model in stores or guarded_parameters(model)]
    if "" in found and found[""] not in models:
        raise _not_offloaded(found[""])
    with torch.inference_mode(False), torch.no_grad(), _holds.changes:
        _holds.clear_abandoned()
        for model in models:
            for parameter in guarded_parameters(model):
                parameter._weight.check_not_held()
            for store in {parameter._weight.store for parameter in guarded_parameters(model)}:
                _loans.end_for(store, "restoring a model that was given `weights=`")
        for model in models:
            for parameter in guarded_parameters(model):
                move_out(parameter, torch.device("cpu"))
            nn.Module.cpu(model)
            stores.pop(model, None)
    note_device(target, torch.device("cpu"))


def move_out(parameter: GuardedTensor, device: torch.device) -> None:
    """Makes it a plain parameter. Its weight goes with the last view."""
    become_plain(parameter, parameter.detach().to("cpu", copy=True).to(device))
    if parameter.grad is not None:
        parameter.grad.data = parameter.grad.to(device)
