"""Holds weights around the launch of a Triton kernel, which takes addresses and says nothing of what it writes."""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._compiling import copy_of
from ._errors import unsupported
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
    _watch_traced_launches()


def _watch_traced_launches() -> None:
    """In a compiled graph, a kernel reads a copy of each weight."""
    from torch._functorch._aot_autograd.functional_utils import has_data_mutation
    from torch._higher_order_ops.triton_kernel_wrap import TritonKernelWrapperMutation

    trace = TritonKernelWrapperMutation.__call__

    def trace_with_copies(operator: Any, *args: Any, **named: Any) -> Any:
        operands = named.get("kwargs", {})
        # With the `eager` backend the graph itself runs, on real weights.
        if (views := views_in(operands.values())) and views[0]._weight is not None:
            return _launch(lambda **plain: trace(operator, *args, **named | {"kwargs": plain}), **operands)
        copies = {key: copy_of(each) for key, each in operands.items() if isinstance(each, WeightView)}
        result = trace(operator, *args, **named | ({"kwargs": operands | copies} if copies else {}))
        if written := [key for key, each in copies.items() if has_data_mutation(each)]:
            advice = "launch it outside `torch.compile`, or name the weight in `keep=`"
            raise unsupported(f"a compiled Triton kernel cannot write `{written[0]}`, which is offloaded; {advice}")
        return result

    TritonKernelWrapperMutation.__call__ = trace_with_copies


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
