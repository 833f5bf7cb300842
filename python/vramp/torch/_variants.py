"""Guards for subclasses of `Parameter` that keep their own methods and attributes, such as those of bitsandbytes.

A *variant* is a class that derives from both the guard and such a subclass.
"""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch
from torch import nn

from . import _compiling
from ._guard import GuardedTensor
from ._identity import attributes_of
from ._view import views_in

CONSTANTS = (type(None), int, float, str, enum.Enum, torch.dtype)
_make_subclass = torch.Tensor._make_subclass


class _Variant(GuardedTensor):
    _plain_class: type[torch.Tensor]
    # PyTorch 2.11 leaves an override of `__torch_function__` to the later stages of compiling, and 2.16 does not.
    is_followed_by_dynamo = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._plain_class(*args, **kwargs)

    @classmethod
    def kind_of_views(cls) -> type[GuardedTensor]:
        return GuardedTensor

    def _context(self) -> Any:
        """The subclass's own code may run on the traced tensor too, and look at its constants."""
        return super()._context(), {name: value for name, value in attributes_of(self).items() if _is_constant(value)}

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, torch.Tensor], context: Any, shape: Any, strides: Any) -> Any:
        view = _compiling.rebuilt(cls, inner["_ticket"], context[0], shape, strides)
        for name, value in context[1].items():
            setattr(view, name, value)
        return view


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, CONSTANTS)


@torch.compiler.assume_constant_result
def _note_that_dynamo_follows_overrides() -> None:
    _Variant.is_followed_by_dynamo = True


def _override_function(cls: type[_Variant], function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if torch.compiler.is_dynamo_compiling():
        _note_that_dynamo_follows_overrides()
    elif cls.is_followed_by_dynamo and any(view._weight is None for view in views_in((args, *(kwargs or {}).values()))):
        # Dynamo has followed the override, so the graph that is being traced has its work in it already.
        return torch._C._disabled_torch_function_impl(function, types, args, kwargs or {})
    plain_types = tuple(cls._plain_class if each is cls else each for each in types)
    return cls._plain_class.__torch_function__(function, plain_types, args, kwargs)


@functools.cache
def variant_of(plain_class: Any) -> type[GuardedTensor]:
    if plain_class in (torch.Tensor, nn.Parameter):
        return GuardedTensor
    # A library makes one such parameter from another in these two ways, which know nothing of guards.
    torch.Tensor._make_subclass = staticmethod(_subclass_over)
    GuardedTensor.as_subclass = lambda self, cls: _subclass_over(cls, self, self.requires_grad)
    members: dict[str, Any] = {"__module__": __name__, "_plain_class": plain_class}
    if plain_class.__torch_function__ is not torch._C._disabled_torch_function_impl:
        members["__torch_function__"] = classmethod(_override_function)
    # Libraries tell their parameters by the class's name.
    return type(plain_class)(plain_class.__name__, (_Variant, plain_class), members)  # type: ignore[no-any-return]


def _subclass_over(cls: Any, data: torch.Tensor, require_grad: bool = False, **options: Any) -> torch.Tensor:
    plain_class = getattr(cls, "_plain_class", cls)
    if not isinstance(data, GuardedTensor):
        return _make_subclass(plain_class, data, require_grad, **options)
    with torch._C.DisableTorchFunctionSubclass():
        kind, facts = variant_of(plain_class), _compiling.facts_of(data)
        guarded = _compiling.rebuilt(kind, data._ticket, facts, data.shape, data.stride())
        guarded.requires_grad = require_grad
    if plain_class is nn.Parameter:
        guarded._is_param = True
    return guarded
