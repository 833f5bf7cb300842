"""Finds the models in what the user gave: a module, a compiled one, or a transformers or diffusers pipeline."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._arguments import invalid
from ._members import guards_in
from ._selection import Options


def _is_transformers_pipeline(target: object) -> bool:
    return not isinstance(target, nn.Module) and hasattr(target, "task") and hasattr(target, "model")


def only_model(target: Any) -> nn.Module:
    model = target.model if _is_transformers_pipeline(target) else target
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, such as one component of a pipeline, not {type(target).__name__}")
    return getattr(model, "_orig_mod", model)


def models_in(target: Any) -> dict[str, nn.Module]:
    """The main model's name is empty. A diffusers pipeline has none."""
    if isinstance(target, nn.Module) or _is_transformers_pipeline(target):
        assistant = getattr(target, "assistant_model", None) if _is_transformers_pipeline(target) else None
        return {"": only_model(target)} | ({} if assistant is None else {"assistant_model": only_model(assistant)})
    components = getattr(target, "components", None)
    if not isinstance(components, dict):
        raise TypeError(f"expected an nn.Module or a pipeline, not {type(target).__name__}")
    names = {only_model(value): name for name, value in components.items() if isinstance(value, nn.Module)}
    return {name: model for model, name in names.items()}


def to_offload(target: object, options: Options) -> list[tuple[nn.Module, Options]]:
    models = models_in(target)
    if "" in models:
        others = dataclasses.replace(options, weights=None, keep=())
        return [(model, others if name else options) for name, model in models.items()]
    keep = [name.partition(".") for name in ([options.keep] if isinstance(options.keep, str) else options.keep)]
    if unknown := {component for component, _, _ in keep} - models.keys():
        raise invalid(f"`keep` names `{unknown.pop()}`, which is not a component of the pipeline")
    chosen = []
    for name, model in models.items():
        # Pipelines often share a text encoder.
        if not guards_in(model):
            kept = [inner for component, _, inner in keep if component == name]
            if "" in kept:
                kept = [inner for inner, _ in model.named_parameters()]
            on_meta = any(parameter.is_meta for parameter in model.parameters())
            weights = Path(options.weights, name) if on_meta and options.weights is not None else None
            chosen.append((model, dataclasses.replace(options, weights=weights, keep=kept)))
    if options.weights is not None and all(own.weights is None for _, own in chosen):
        raise invalid(
            "`weights=` is for components with meta parameters, and this pipeline has none; use `from_config`"
        )
    return chosen


def note_device(target: Any, device: torch.device) -> None:
    """A transformers pipeline sends its inputs to the device that it was built with."""
    if _is_transformers_pipeline(target):
        target.device = device
