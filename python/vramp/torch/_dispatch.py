"""Runs an operator on views of weights."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from . import _holds, _loans
from ._crossings import crossings_of
from ._errors import unsupported
from ._results import guard_views
from ._storages import view_of
from ._traits import Traits, traits_of
from ._view import Arguments, WeightView, call_with, views_in, weights_of
from ._weight import Storages, StreamedWeight, ordinary_weights, settle_some
from ._writes import run_writing

STATISTICS, IS_TRAINING = slice(3, 5), 5


def run_parts(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Only inference mode sends a composite whole. Its parts show which are views, and pick the usual kernels."""
    with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, traits_of(operator).links_views):
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def run(operator: OpOverload, traits: Traits, arguments: Arguments, views: list[WeightView]) -> Any:
    """`views` are those among the arguments."""
    (args, kwargs), weights = arguments, weights_of(views)
    if traits.is_simple_view and weights[0].ordinary is None and not (views[0].is_conj() or views[0].is_neg()):
        layout = operator._op(views[0].over(weights[0].mapped), *args[1:], **kwargs)
        view = (
            views[0]
            .kind_of_views()
            .at(weights[0], layout.dtype, layout.shape, layout.stride(), layout.storage_offset())
        )
        view._unguarded = layout
        return view
    if traits.is_foreach and len(args[0]) > 1 and any(weight.ordinary is None for weight in weights):
        return _one_by_one(operator, args, kwargs)
    if traits.changes_layout:
        raise unsupported(f"`{weights[0].name}` is offloaded, so {operator} cannot change a layout or storage with it")
    if ordinary_weights:
        settle_some()
    may_repeat = not (traits.written or traits.is_batch_norm)
    written = [] if may_repeat else weights_of(written_views(traits, args, kwargs))
    call = _kind_of_call(traits, arguments) if traits.is_custom else None
    suspected = [each for each in weights if _is_suspected(traits, call, each)] if call else []
    if written or suspected or (ordinary_weights and any(weight.ordinary is not None for weight in weights)):
        result, changed = run_writing(
            operator, arguments, views, written=written, suspected=suspected, may_repeat=may_repeat
        )
        for weight in suspected:
            weight.note_checked(call, was_written=weight in changed)
        return result
    if traits.copies and _copies_to_host(args, kwargs):
        return _copy_to_host(operator, args, kwargs)

    def on(storages: Storages) -> Any:
        result = call_with(operator._op, arguments, lambda view: view.over(storages[view._weight]))
        return guard_views(result, storages, views[0].kind_of_views())

    if not traits.reads_values:
        return on({weight: weight.mapped for weight in weights})
    for view in views:
        view._weight.note_use(crossings_of(traits.name, args, view))
    return _holds.holding(weights, on, may_repeat=may_repeat)


def _kind_of_call(traits: Traits, arguments: Arguments) -> Hashable:
    """The operator, with the arguments that could switch a write on."""
    values = (*arguments[0], *arguments[1].values())
    return traits.name, *(value if value is None or isinstance(value, bool | str) else ... for value in values)


def _is_suspected(traits: Traits, call: Hashable, weight: StreamedWeight) -> bool:
    """A custom operator may write more than its schema says."""
    return traits.hides_writes or weight.is_written_by.get(call, True)


def _one_by_one(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Together its operands may be the whole model."""

    def element(index: int, value: Any) -> Any:
        return value[index : index + 1] if isinstance(value, list | tuple) else value

    results = [
        operator(*(element(index, arg) for arg in args), **{key: element(index, arg) for key, arg in kwargs.items()})
        for index in range(len(args[0]))
    ]
    return None if results[0] is None else list(itertools.chain.from_iterable(results))


def written_views(traits: Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> list[WeightView]:
    targets = [args[position] if position < len(args) else kwargs.get(name) for position, name in traits.written]
    return views_in([targets, args[STATISTICS] if traits.is_batch_norm and args[IS_TRAINING] else ()])


def _copies_to_host(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    target = args[0].device if len(args) > 1 else kwargs.get("device")
    return target is not None and target.type == "cpu"


def _copy_to_host(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 or kwargs.get("dtype") not in (None, args[0].dtype):
        return call_with(operator, (args, kwargs), _on_host)
    (view,) = args
    # Every save begins this way, and may go on to replace files whose weights it has not asked for yet.
    if view._weight.lender is not None:
        _loans.end_for(view._weight.store, "copying a model that was given `weights=` to the CPU")
    values = _on_host(view)
    # It is a copy already, and a second would leave a hole of its size in the C heap.
    is_as_asked = values.is_contiguous() and not (values.is_conj() or values.is_neg() or kwargs.get("pin_memory"))
    if is_as_asked and kwargs.get("memory_format") in (None, torch.preserve_format):
        return values
    return operator(values, **kwargs)


def _on_host(view: WeightView) -> torch.Tensor:
    """Reads a view's span from the store, which takes no room on the device."""
    item = view.element_size()
    span = view._weight.read(view.storage_offset() * item, span_of(view) * item)
    return view_of(span.untyped_storage(), view)


def span_of(view: torch.Tensor) -> int:
    """How many elements lie from its first to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(view.shape, view.stride())) if view.numel() else 0
