"""Holds weights around the launch of a Triton kernel, which takes addresses and says nothing of what it writes."""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._guard import GuardedTensor
from ._view import WeightView, views_in, weights_of
from ._writes import run_writing


@functools.cache
def watch_launches() -> None:
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime.jit import KernelInterface

    with_grid = KernelInterface.__getitem__

    # Every kind of kernel is launched through this, so the trials of an autotuner are all inside one hold.
    @functools.wraps(with_grid)
    def with_grid_and_holds(kernel: Any, grid: Any) -> Callable[..., Any]:
        return functools.partial(_launch, with_grid(kernel, grid))

    KernelInterface.__getitem__ = with_grid_and_holds


def _launch(launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    values = (*args, *kwargs.values())
    # A tensor descriptor, and a tensor that is reinterpreted, keep the tensor as their `base`.
    bases = [getattr(value, "base", None) for value in values]
    if not (views := views_in((*values, *bases))):
        return launch(*args, **kwargs)
    return _launch_holding(launch, views, (values, bases), list(kwargs))


@torch.compiler.disable
def _launch_holding(
    launch: Callable[..., Any], views: list[WeightView], operands: Sequence[Any], keys: list[str]
) -> Any:
    def launch_plain(values: Sequence[Any], bases: Sequence[Any]) -> Any:
        values = [_rebased(value, base) for value, base in zip(values, bases)]
        first_named = len(values) - len(keys)
        return launch(*values[:first_named], **dict(zip(keys, values[first_named:])))

    return run_writing(launch_plain, (operands, {}), views, suspected=weights_of(views))[0]


def _rebased(value: Any, base: torch.Tensor | None) -> Any:
    if isinstance(getattr(value, "base", None), GuardedTensor):
        value = copy.copy(value)
        value.base = base
    return value
