"""Turns a model into an offloaded one and back. All that can fail is done before the model is touched."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
import weakref
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from .. import Estimate, Model
from .._arguments import invalid
from . import _backend, _modules, _progress
from ._guard import GuardedTensor, guarded_parameter
from ._passes import Passes
from ._selection import Member, Options, check_all_have_values, select, streamed_bytes
from ._weight import StreamedWeight, source_of

Device: TypeAlias = torch.device | str | int | None
# Addresses cost nothing, and a weight may be given pages of its own.
ADDRESSES_PER_WEIGHT = 4 << 20
SPARE_ADDRESSES = 1 << 30

_offloads: weakref.WeakKeyDictionary[nn.Module, Offload] = weakref.WeakKeyDictionary()


class Offload:
    """One model's streamed weights. It must not refer to the model, which could then never be collected."""

    def __init__(self, store: Model, backend: _backend.Backend, members: list[Member]) -> None:
        self.store, self.backend = store, backend
        self._replacements = [(member, self._replacement(member)) for member in members]
        streamed = [(tensor, member.places) for member, tensor in self._replacements if member.streamed]
        self.weights = {tensor._weight for tensor, _ in streamed}
        self.passes = Passes(store, backend, streamed)

    def _replacement(self, member: Member) -> torch.Tensor:
        if not member.streamed:
            ordinary = member.values(self.backend.device)
            return ordinary.clone() if ordinary.is_inference() else ordinary
        values = member.entry if member.streams_from_file else member.values("cpu")
        weight = StreamedWeight(member.names[0], values, self.store, self.backend)
        return guarded_parameter(weight, member.tensor.requires_grad and not member.tensor.is_inference())

    def install(self, model: nn.Module) -> None:
        for member, tensor in self._replacements:
            _replace(member, tensor)
        self._replacements.clear()
        if self.weights:
            _modules.override(model, "forward", _as_one_pass(type(model).forward))
        for module in model.modules():
            _modules.adapt(module)
            if isinstance(module, nn.RNNBase):
                module._init_flat_weights()
        _offloads[model] = self


def _replace(member: Member, tensor: torch.Tensor) -> None:
    original = member.tensor
    if isinstance(original, nn.Parameter):
        if member.streamed:
            _inherit(tensor, original)
        elif original.is_meta or original.is_inference():
            tensor = _parameter_like(original, tensor)
        else:
            # The same object, as with `Module.to`, so that an optimiser made earlier still works.
            original.data, tensor = tensor, original
        if original.grad is not None:
            tensor.grad = original.grad.to(tensor.device)
    for table, key in member.places:
        table[key] = tensor


def _parameter_like(original: torch.Tensor, values: torch.Tensor) -> nn.Parameter:
    parameter = nn.Parameter(values, original.requires_grad)
    _inherit(parameter, original)
    return parameter


def _inherit(parameter: torch.Tensor, original: torch.Tensor) -> None:
    guard = ("_weight", "_unguarded", "_is_whole", "_is_param")
    vars(parameter).update({name: value for name, value in vars(original).items() if name not in guard})
    # The same tables, so that the hooks' handles still remove them.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(original, name):
            setattr(parameter, name, hooks)


def _as_one_pass(forward: _modules.Method) -> _modules.Method:
    @_modules.replaces(forward)
    def one_pass(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A copy of the model has this method too, and ordinary parameters.
        if torch.compiler.is_compiling() or (state := _offloads.get(model)) is None:
            return forward(model, *args, **kwargs)
        return state.passes.run(functools.partial(forward, model), args, kwargs)

    return one_pass


def _uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, such as one component of a pipeline, not {type(model).__name__}")


def offloaded(model: nn.Module) -> Offload:
    _require_module(model)
    if (state := _offloads.get(_uncompiled(model))) is None:
        raise invalid(f"this {type(model).__name__} was not given to `offload`")
    return state


def _components(pipeline: Any) -> dict[str, nn.Module]:
    components = getattr(pipeline, "components", None)
    if not isinstance(components, dict):
        raise TypeError(f"expected an nn.Module or a diffusers pipeline, not {type(pipeline).__name__}")
    names = {_uncompiled(value): name for name, value in components.items() if isinstance(value, nn.Module)}
    return {name: module for module, name in names.items()}


def _models_in(target: object, options: Options) -> list[tuple[nn.Module, Options]]:
    if isinstance(target, nn.Module):
        if _uncompiled(target) in _offloads:
            raise invalid(f"this {type(target).__name__} is already offloaded")
        return [(_uncompiled(target), options)]
    components = _components(target)
    keep = [name.partition(".") for name in ([options.keep] if isinstance(options.keep, str) else options.keep)]
    if unknown := {component for component, _, _ in keep} - components.keys():
        raise invalid(f"`keep` names `{unknown.pop()}`, which is not a component of the pipeline")
    models = []
    for name, model in components.items():
        # Pipelines often share a text encoder.
        if model not in _offloads:
            kept = [inner for component, _, inner in keep if component == name]
            if "" in kept:
                kept = [inner for inner, _ in model.named_parameters()]
            on_meta = any(parameter.is_meta for parameter in model.parameters())
            weights = Path(options.weights, name) if on_meta and options.weights is not None else None
            models.append((model, dataclasses.replace(options, weights=weights, keep=kept)))
    return models


def _capacity(members: list[Member]) -> int:
    return 2 * streamed_bytes(members) + ADDRESSES_PER_WEIGHT * len(members) + SPARE_ADDRESSES


def _warn_of_conversions(members: list[Member]) -> None:
    if converted := [member for member in members if member.streamed and member.entry and not member.streams_from_file]:
        warnings.warn(
            f"{streamed_bytes(converted) / 2**20:,.0f} MiB of weights, such as `{converted[0].names[0]}`, are copied "
            "into host memory, since their dtype or layout is not the file's",
            RuntimeWarning,
            stacklevel=4,
        )


def offload(target: object, options: Options, device: Device, budget: int | None, progress: bool) -> None:
    # Tensors made in inference mode could never be used outside it.
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as on_failure:
        selections = []
        for model, own_options in _models_in(target, options):
            members = select(model, own_options)
            check_all_have_values(members, own_options)
            _warn_of_conversions(members)
            selections.append((model, members))
        backend, prepared = _backend.Backend(device), []
        for model, members in selections:
            store = on_failure.enter_context(
                backend.open_store(_capacity(members), budget, name=type(model).__name__[:64])
            )
            prepared.append((model, Offload(store, backend, members)))
            _progress.load(store, type(model).__name__, progress)
        on_failure.pop_all()
        for model, state in prepared:
            state.install(model)


def restore(target: object) -> None:
    if isinstance(target, nn.Module):
        models = [_uncompiled(target)]
    else:
        models = [model for model in _components(target).values() if model in _offloads]
    if any(offloaded(model).passes.is_in_use for model in models):
        raise invalid("a model cannot be restored while it is held or running")
    with torch.inference_mode(False), torch.no_grad():
        ordinary = {
            id(parameter): _on_host(parameter)
            for model in models
            for parameter in model.parameters()
            if type(parameter) is GuardedTensor
        }
        for model in models:
            _restore(model, ordinary)


def _on_host(parameter: GuardedTensor) -> nn.Parameter:
    ordinary = _parameter_like(parameter, _modules.host_values(parameter))
    ordinary.grad = None if parameter.grad is None else parameter.grad.cpu()
    return ordinary


def _restore(model: nn.Module, ordinary: dict[int, nn.Parameter]) -> None:
    state = _offloads.pop(model)
    for module in model.modules():
        _modules.undo(module)
        for key, parameter in module._parameters.items():
            if type(parameter) is GuardedTensor:
                module._parameters[key] = ordinary[id(parameter)]
    nn.Module.cpu(model)
    state.passes.review_escapes(state.backend.stream())
    # A bare tensor that is still about keeps the store, which closes when both are collected.
    if not state.passes.escaped:
        state.store.close()


def estimate(model: nn.Module, options: Options, device: Device, budget: int | None, seconds: float) -> Estimate:
    _require_module(model)
    if _uncompiled(model) in _offloads:
        return offloaded(model).store.estimate(budget, compute_seconds=seconds)
    members = select(_uncompiled(model), options)
    # They come out of what the cap leaves, but a budget is for the streamed parameters alone.
    ordinary_bytes = sum(member.tensor.nbytes for member in members if not member.streamed) if budget is None else 0
    with _backend.Backend(device).open_store(_capacity(members), None, ordinary_bytes) as store:
        streamed = [member for member in members if member.streamed]
        # Nothing is loaded, so untouched memory can stand for every source on the host.
        stand_in = torch.empty(max((m.tensor.nbytes for m in streamed), default=0), dtype=torch.uint8, device="cpu")
        for member in streamed:
            store.declare(member.tensor.nbytes, source_of(member.entry if member.streams_from_file else stand_in))
        return store.estimate(budget, compute_seconds=seconds)
