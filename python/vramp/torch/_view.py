"""A tensor that names some of a weight's bytes, and has no memory of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from ._storages import view_of, with_flags_of
from ._weight import StreamedWeight

View = TypeVar("View", bound="WeightView")
Arguments = tuple[Sequence[Any], dict[str, Any]]


class WeightView(torch.Tensor):
    """No operator takes it as it is. `GuardedTensor` is the kind that programs get."""

    _weight: StreamedWeight
    # All that a compiled graph knows of the weight.
    _ticket: torch.Tensor
    # The same view of the weight's declared addresses, once that has been needed.
    _unguarded: torch.Tensor | None = None
    # Likewise for `nn.Linear`, which uses it above autograd.
    _operand: torch.Tensor | None = None
    # This is how a subclass passes `isinstance(parameter, nn.Parameter)`.
    _is_param = False

    # Code such as `nn.MultiheadAttention` picks other kernels for a tensor that overrides functions.
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator: object, types: object, args: object = (), kwargs: object = None) -> Any:
        return NotImplemented

    @classmethod
    def of(cls: type[View], weight: StreamedWeight, layout: torch.Tensor) -> View:
        """With the type, shape, strides and offset of `layout`."""
        view = cls.at(weight, layout.dtype, layout.shape, layout.stride(), layout.storage_offset())
        return with_flags_of(layout, view)  # type: ignore[no-any-return]

    @classmethod
    def at(
        cls: type[View],
        weight: StreamedWeight,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int,
    ) -> View:
        if torch.is_inference_mode_enabled():
            # A view shares its base's version counter, which an inference tensor cannot.
            with torch.inference_mode(False):
                return cls.at(weight, dtype, shape, strides, offset)
        view: View = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=weight.backend.device
        )
        # With an empty storage, a C++ extension would launch its kernel on a null pointer. The profiler asks for the
        # address in any storage, so there must be none.
        torch._C._set_storage_access_error_msg(view, weight.no_address)
        view._weight, view._ticket = weight, weight.ticket
        return view

    @classmethod
    def kind_of_views(cls) -> type[WeightView]:
        return cls

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """The same view of a storage that has the weight's bytes."""
        if storage is not self._weight.mapped:
            return view_of(storage, self, self.storage_offset())
        if self._unguarded is None:
            self._unguarded = view_of(storage, self, self.storage_offset())
        return self._unguarded


def views_in(values: Iterable[object]) -> list[WeightView]:
    found: list[WeightView] = []
    for value in values:
        if isinstance(value, WeightView):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += views_in(value)
    return found


def weights_of(views: list[WeightView]) -> list[StreamedWeight]:
    return [views[0]._weight] if len(views) == 1 else list(dict.fromkeys(view._weight for view in views))


def call_with(function: Callable[..., Any], arguments: Arguments, replace: Callable[[WeightView], Any]) -> Any:
    """Calls with something else in the place of each view."""
    args, kwargs = arguments
    named = dict(zip(kwargs, _replaced(kwargs.values(), replace))) if kwargs else kwargs
    return function(*_replaced(args, replace), **named)


def _replaced(values: Iterable[Any], replace: Callable[[WeightView], Any]) -> list[Any]:
    return [
        replace(value)
        if isinstance(value, WeightView)
        else type(value)(_replaced(value, replace))
        if type(value) in (list, tuple)
        else value
        for value in values
    ]
