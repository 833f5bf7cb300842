"""The *pieces* of a quantised parameter: the plain tensors that hold its bytes. Parameters come in two shapes.

A *wrapper*, as in torchao, has no memory of its own and lists its inner tensors. The other shape, as in bitsandbytes
and GGUF, has its own memory, and may have more tensors among its attributes or in objects that its module keeps.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ._guard import GuardedTensor, has_own_memory
from ._identity import attributes_of, become, plain_class_of
from ._storages import view_of
from ._variants import variant_of

# It is given what follows the parameter's name in the piece's, and the piece.
Convert = Callable[[str, torch.Tensor], torch.Tensor]
Side = tuple[str, torch.Tensor, Callable[[torch.Tensor], None]]
DEEPEST_ATTRIBUTE = 4
OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def is_wrapper(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, GuardedTensor) and bool(is_traceable_wrapper_subclass(tensor))


def has_pieces(tensor: torch.Tensor) -> bool:
    return type(tensor) not in (torch.Tensor, nn.Parameter, GuardedTensor)


def pieces_of(tensor: torch.Tensor, owners: Iterable[nn.Module] = ()) -> list[tuple[str, torch.Tensor]]:
    """A plain tensor is its only piece. `owners` are the modules that have it."""
    if not has_pieces(tensor):
        return [("", tensor)]
    if is_wrapper(tensor):
        return [(f".{key}{name}", piece) for key, inner in _inner(tensor) for name, piece in pieces_of(inner)]
    if not isinstance(tensor, GuardedTensor) and not has_own_memory(tensor):
        return [("", tensor)]
    own = _own_piece(tensor)
    return [("", own), *((name, side) for name, side, _ in _sides(tensor, owners) if not _share_bytes(side, own))]


def convert_pieces(tensor: torch.Tensor, owners: Iterable[nn.Module], convert: Convert) -> None:
    """The tensor stays the same object."""
    if is_wrapper(tensor):
        converted = _rewrapped(tensor, "", convert)
        vars(converted).update({key: value for key, value in vars(tensor).items() if key not in vars(converted)})
        return become(tensor, converted.requires_grad_(tensor.requires_grad))
    own, new_sides = _own_piece(tensor), {}
    new, sides = convert("", own), list(_sides(tensor, owners))
    for name, side, _ in sides:
        if id(side) not in new_sides:
            new_sides[id(side)] = _same_view(side, own, new) if _share_bytes(side, own) else convert(name, side)
    for _, side, put in sides:
        put(new_sides[id(side)])
    if isinstance(new, GuardedTensor):
        converted = variant_of(plain_class_of(tensor)).of(new._weight, new)
    else:
        converted = torch.Tensor._make_subclass(plain_class_of(tensor), new)
    with torch._C.DisableTorchFunctionSubclass():
        converted.requires_grad = tensor.requires_grad
    converted._is_param = isinstance(tensor, nn.Parameter)
    become(tensor, converted)


def _inner(wrapper: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    return [(key, getattr(wrapper, key)) for key in wrapper.__tensor_flatten__()[0]]


def _rewrapped(tensor: torch.Tensor, name: str, convert: Convert) -> torch.Tensor:
    if not is_wrapper(tensor):
        return convert(name, tensor)
    inner = {key: _rewrapped(value, f"{name}.{key}", convert) for key, value in _inner(tensor)}
    return type(tensor).__tensor_unflatten__(inner, tensor.__tensor_flatten__()[1], tensor.shape, tensor.stride())


def _own_piece(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, GuardedTensor):
        return GuardedTensor.of(tensor._weight, tensor)
    return torch.Tensor._make_subclass(torch.Tensor, tensor)


def _share_bytes(side: torch.Tensor, own: torch.Tensor) -> bool:
    """Whether `side` lies within the parameter's own piece, as bitsandbytes' second name for an int8 matrix does."""
    if isinstance(side, GuardedTensor) or isinstance(own, GuardedTensor):
        return getattr(side, "_weight", None) is getattr(own, "_weight", None)
    return bool(side.device == own.device and side.data_ptr() == own.data_ptr() and 0 < side.nbytes == own.nbytes)


def _same_view(side: torch.Tensor, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    offset = (side.storage_offset() * side.element_size() - old.storage_offset() * old.element_size()) // side.itemsize
    if isinstance(new, GuardedTensor):
        return GuardedTensor.at(new._weight, side.dtype, side.shape, side.stride(), offset)
    return view_of(new.untyped_storage(), side, offset + new.storage_offset() * new.itemsize // side.itemsize)


def _sides(tensor: torch.Tensor, owners: Iterable[nn.Module]) -> Iterator[Side]:
    seen: set[int] = set()
    for key, value in attributes_of(tensor).items():
        yield from _tensors_in(value, f".{key}", partial(setattr, tensor, key), seen, DEEPEST_ATTRIBUTE)
    for owner in owners:
        for key, value in vars(owner).items():
            if key not in OF_EVERY_MODULE and not isinstance(value, torch.Tensor):
                yield from _tensors_in(value, f".{key}", partial(setattr, owner, key), seen, DEEPEST_ATTRIBUTE)


def _tensors_in(value: Any, name: str, put: Callable[[Any], None], seen: set[int], depth: int) -> Iterator[Side]:
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is GuardedTensor or (has_own_memory(value) and not value.is_meta)
        if is_plain and not isinstance(value, nn.Parameter):
            yield name, value, put
    elif depth and id(value) not in seen and not isinstance(value, nn.Module | type | ModuleType | FunctionType):
        seen.add(id(value))
        table = value if isinstance(value, dict | list) else getattr(value, "__dict__", {})
        for key, inner in list(table.items() if isinstance(table, dict) else enumerate(table)):
            yield from _tensors_in(inner, f"{name}.{key}", partial(operator.setitem, table, key), seen, depth - 1)
