"""Lets `torch.compile` put the uses of a weight into one graph.

A compiled graph never has a weight's address. Its input is the weight's *ticket*, and each operator on the weight
becomes a call of `vramp::run`, which holds the weight around that operator as the guard would.
"""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import UnsupportedOperatorException

from . import _dispatch
from ._traits import traits_of
from ._view import WeightView, call_with, views_in
from ._weight import weight_with

# Older releases trace such tensors only in part. There, each use of a weight breaks the graph.
CAN_TRACE = torch.__version__ >= "2.11"
# A CUDA graph's replay would hold nothing.
TAGS = [torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides] if CAN_TRACE else []
NOT_DEFERRED = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# Its shape depends on the data only with a mask, which it then reads.
INDEX = torch.ops.aten.index.Tensor
Facts = tuple[torch.dtype, torch.device, int, bool, bool]


def facts_of(view: WeightView) -> Facts:
    return view.dtype, view.device, view.storage_offset(), view.is_conj(), view.is_neg()


def rebuilt(
    kind: type[WeightView], ticket: torch.Tensor, facts: Facts, shape: Sequence[int], strides: Sequence[int]
) -> WeightView:
    """From a real ticket it is a real view. While a graph is traced, it has no weight."""
    dtype, device, offset, is_conj, is_neg = facts
    view: WeightView
    if type(ticket) is torch.Tensor and not ticket.is_meta:
        view = kind.at(weight_with(ticket), dtype, shape, strides, offset)
    else:
        view = torch.Tensor._make_wrapper_subclass(kind, shape, strides, offset, dtype=dtype, device=device)
        view._weight, view._ticket = None, ticket  # type: ignore[assignment]
    torch._C._set_conj(view, is_conj)
    torch._C._set_neg(view, is_neg)
    return view


@dataclass(frozen=True)
class _Tensor:
    """In a call's pattern, the next of its tensors."""


@dataclass(frozen=True)
class _Number:
    """The next of its symbolic numbers."""


@dataclass(frozen=True)
class _View:
    """A view of the weight whose ticket is the next tensor."""

    facts: Any
    shape: Any
    strides: Any


def trace(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    traits, arguments = traits_of(operator), (args, kwargs)
    if traits.changes_layout or _dispatch.written_views(traits, args, kwargs):
        # Dynamo then runs it outside the graph.
        raise UnsupportedOperatorException(operator)
    if not traits.reads_values:
        result = call_with(operator, arguments, _placeholder)
        return _as_views_of(args[0], result) if traits.is_view else result
    returns = [str(each.type) for each in operator._schema.returns]
    is_plain = operator is INDEX and all(each is None or each.dtype == torch.int64 for each in args[1])
    is_plain = is_plain or NOT_DEFERRED.isdisjoint(operator.tags)
    if not is_plain or traits.written or traits.is_batch_norm or set(returns) != {"Tensor"}:
        return call_with(operator, arguments, copy_of)
    results = _defer(operator, args, kwargs)
    return results[0] if len(returns) == 1 else tuple(results)


def copy_of(view: WeightView) -> torch.Tensor:
    """While a graph is traced: an ordinary tensor with the view's values and strides."""
    span = torch.ops.aten.as_strided.default(view, [_dispatch.span_of(view)], [1], view.storage_offset())
    return _defer(torch.ops.aten.clone.default, [span], {})[0].as_strided(view.shape, view.stride())


def _placeholder(view: WeightView) -> torch.Tensor:
    """Its values are never read, so the compiler drops it."""
    return _laid_out(view._ticket, facts_of(view), view.shape, view.stride())


def _laid_out(ticket: torch.Tensor, facts: Facts, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    dtype, device, offset, is_conj, is_neg = facts
    whole = ticket.new_empty(ticket.numel() // dtype.itemsize, dtype=dtype, device=device)
    view = whole.as_strided(shape, strides, offset)
    view = view.conj() if is_conj else view
    return torch._neg_view(view) if is_neg else view


def _as_views_of(base: WeightView, result: Any) -> Any:
    if isinstance(result, list | tuple):
        return [_as_views_of(base, item) for item in result]
    return rebuilt(base.kind_of_views(), base._ticket, facts_of(result), result.shape, result.stride())


def _defer(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    numbers: list[torch.SymInt] = []

    def pattern_of(value: Any) -> Any:
        if isinstance(value, WeightView):
            tensors.append(value._ticket)
            return _View(*pattern_of([facts_of(value), value.shape, value.stride()]))
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return _Tensor()
        if isinstance(value, torch.SymInt):
            numbers.append(value)
            return _Number()
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return float(value) if isinstance(value, torch.SymFloat) else bool(value)
        return [pattern_of(item) for item in value] if isinstance(value, list | tuple) else value

    pattern = pickle.dumps((pattern_of([args, list(kwargs.values())]), list(kwargs))).hex()
    results: list[torch.Tensor] = torch.ops.vramp.run(str(operator), pattern, tensors, numbers)
    return results


@functools.cache
def _parsed(name: str, pattern: str) -> tuple[OpOverload, Any, list[str]]:
    return functools.reduce(getattr, name.split("."), torch.ops), *pickle.loads(bytes.fromhex(pattern))


def _call_again(
    make_view: Callable[..., torch.Tensor],
    run: Callable[[OpOverload, Any, Any], Any],
    name: str,
    pattern: str,
    tensors: list[torch.Tensor],
    numbers: list[int],
) -> list[torch.Tensor]:
    operator, values, keys = _parsed(name, pattern)
    next_tensor, next_number = iter(tensors).__next__, iter(numbers).__next__

    def filled(value: Any) -> Any:
        if isinstance(value, _View):
            return make_view(next_tensor(), *filled([value.facts, value.shape, value.strides]))
        if isinstance(value, _Tensor | _Number):
            return next_tensor() if isinstance(value, _Tensor) else next_number()
        return [filled(item) for item in value] if isinstance(value, list) else value

    args, named = filled(values)
    result = run(operator, args, dict(zip(keys, named)))
    # A list cannot have the gradients that nobody asked for.
    return [
        tensors[0].new_empty(0) if each is None else each
        for each in (result if isinstance(result, tuple) else [result])
    ]


def _run_on_views(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _dispatch.run(operator, traits_of(operator), (args, kwargs), views_in((*args, *kwargs.values())))


@torch.compiler.disable
def _run(*call: Any) -> list[torch.Tensor]:
    results, clone = _call_again(functools.partial(rebuilt, WeightView), _run_on_views, *call), torch.ops.aten.clone
    return [_run_on_views(clone.default, [each], {}) if isinstance(each, WeightView) else each for each in results]


def _fake(*call: Any) -> list[torch.Tensor]:
    # Inductor asks for the result's shape as it lowers a graph. It would otherwise make CUDA graphs of the stretches
    # between the calls, which gains nothing while the link is the bound, and which some releases get wrong.
    inductor = sys.modules.get("torch._inductor.virtualized")
    if inductor and hasattr(inductor.V.graph, "disable_cudagraphs_reason"):
        inductor.V.graph.disable_cudagraphs_reason = "it uses weights that vramp offloads"
    return _call_again(_laid_out, lambda operator, args, kwargs: operator(*args, **kwargs), *call)


_library = torch.library.Library("vramp", "DEF")
_library.define("run(str name, str pattern, Tensor[] tensors, SymInt[] numbers) -> Tensor[]", tags=TAGS)
_library.impl("run", _run, DispatchKey.CompositeExplicitAutograd.name)
torch.library.register_fake("vramp::run", _fake, lib=_library)
