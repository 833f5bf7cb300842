"""What the guard must know about an operator."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

READS_NO_VALUES = {
    *(f"aten::{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"aten::new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full")),
}
SIMPLE_VIEWS = {f"aten::{name}" for name in ("t", "transpose", "view", "select", "detach")}
UNMARKED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}
BATCH_NORMS = {"aten::native_batch_norm", "aten::cudnn_batch_norm"}
OWN_KERNELS = (DispatchKey.CUDA, DispatchKey.CPU, DispatchKey.CompositeExplicitAutograd)


@dataclass(frozen=True)
class Traits:
    name: str
    composite: bool
    # PyTorch has already arranged to link its result to the base, and its parts must not do so again.
    links_views: bool
    is_view: bool
    # It takes one tensor and gives one dense view of it.
    is_simple_view: bool
    reads_values: bool
    changes_layout: bool
    # It writes its running statistics in training without saying so.
    is_batch_norm: bool
    # It does the same to each element of its lists.
    is_foreach: bool
    copies: bool
    # The position and name of each argument that it writes.
    written: tuple[tuple[int, str], ...]
    is_custom: bool
    # A schema that was inferred from C++ cannot name a write, and one with no result must have left some out.
    hides_writes: bool


# By the operator's `id`, since its own hash is slow. Each entry keeps its operator alive.
_known: dict[int, tuple[Traits, OpOverload]] = {}


def traits_of(operator: OpOverload) -> Traits:
    if (known := _known.get(id(operator))) is None:
        known = _known[id(operator)] = _find_traits(operator), operator
    return known[0]


def _find_traits(operator: OpOverload) -> Traits:
    schema, has_kernel = operator._schema, torch._C._dispatch_has_kernel_for_dispatch_key
    name, is_custom = operator.name(), operator.namespace not in ("aten", "prims", "prim")
    is_view = (operator.is_view and operator.namespace == "aten") or schema.name in UNMARKED_VIEWS
    aliases = ((position, argument.name, argument.alias_info) for position, argument in enumerate(schema.arguments))
    written = tuple((position, name) for position, name, alias in aliases if alias is not None and alias.is_write)
    return Traits(
        name=schema.name,
        composite=has_kernel(name, DispatchKey.CompositeImplicitAutograd)
        and not any(has_kernel(name, key) for key in OWN_KERNELS),
        links_views=has_kernel(name, DispatchKey.ADInplaceOrView),
        is_view=is_view,
        is_simple_view=schema.name in SIMPLE_VIEWS,
        reads_values=not is_view and schema.name not in READS_NO_VALUES,
        changes_layout=torch.Tag.inplace_view in operator.tags or schema.name == "aten::set_",
        is_batch_norm=schema.name in BATCH_NORMS,
        is_foreach=schema.name.startswith("aten::_foreach_") and "Tensor scalars" not in str(schema),
        copies=schema.name in ("aten::_to_copy", "aten::copy_"),
        written=written,
        is_custom=is_custom,
        hides_writes=any(argument.name == "_0" for argument in schema.arguments) or not (schema.returns or written),
    )
