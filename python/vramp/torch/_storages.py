"""Plain tensors over storages."""

from __future__ import annotations

import torch


def view_of(storage: torch.UntypedStorage, like: torch.Tensor, offset: int = 0) -> torch.Tensor:
    """`storage`, seen with the type, shape and strides of `like`."""
    view = torch.empty(0, dtype=like.dtype, device=storage.device).set_(storage, offset, like.shape, like.stride())
    return with_flags_of(like, view)


def with_flags_of(like: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(view, like.is_conj())
        torch._C._set_neg(view, like.is_neg())
    return view


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def have_same_bytes(one: torch.UntypedStorage, other: torch.UntypedStorage) -> bool:
    # The comparison takes a byte for each element.
    word = torch.uint8 if one.nbytes() % 8 else torch.int64
    return bool(torch.equal(bytes_of(one).view(word), bytes_of(other).view(word)))
