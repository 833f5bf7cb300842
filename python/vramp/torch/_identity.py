"""Changes what a tensor is while it stays the same object, so that optimisers and other holders follow."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ._errors import unsupported

# They belong to what a tensor is. Any other attribute is the program's, and stays with the object.
OWN_ATTRIBUTES = ("_weight", "_ticket", "_unguarded", "_operand", "_is_param")


def at_once(*steps: Callable[[], object]) -> None:
    """Runs calls into C with no Python between them, where a signal or another thread could come."""
    list(map(operator.methodcaller("__call__"), steps))


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in OWN_ATTRIBUTES}


def plain_class_of(tensor: torch.Tensor) -> Any:
    """The class that it would have without a guard."""
    usual = nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor
    return getattr(type(tensor), "_plain_class", usual if "_weight" in vars(tensor) else type(tensor))


def check_can_become(tensor: torch.Tensor) -> None:
    try:
        torch._C._swap_tensor_impl(tensor, tensor)
    except RuntimeError as error:
        holders = "a `torch.profiler` result with `record_shapes=True`, or an open `autocast` block"
        raise unsupported(f"a parameter cannot be replaced while PyTorch tracks it for {holders}; drop that") from error


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Like `torch.utils.swap_tensors`, which refuses a tensor that a view, a graph or a weak reference has seen."""
    check_can_become(tensor)
    kept = attributes_of(tensor)
    # The same tables, so that the hooks' handles still remove them.
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    at_once(
        partial(torch._C._swap_tensor_impl, tensor, other),
        partial(setattr, tensor, "__class__", type(other)),
        partial(setattr, other, "__class__", type(tensor)),
        partial(setattr, tensor, "__dict__", kept | vars(other)),
        partial(setattr, other, "__dict__", vars(tensor)),
        *(partial(setattr, tensor, name, table) for name, table in hooks.items() if table),
    )


def become_plain(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """As assigning `.data` does to a plain tensor, which keeps its gradient whatever the new device, type and shape."""
    with torch.inference_mode(False), torch._C.DisableTorchFunctionSubclass():
        stand_in = torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
        plain = torch.Tensor._make_subclass(plain_class_of(tensor), stand_in, tensor.requires_grad)
        plain.grad = tensor.grad
        plain.data = values
    become(tensor, plain)
