"""The tensor that stands in for a streamed parameter, and holds its weight around every operation on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from ._errors import unsupported
from ._weight import StreamedWeight, view_of

READS_NO_VALUES = {
    *(f"aten::{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"aten::new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full")),
}
# They write their running statistics in training without saying so.
BATCH_NORMS = {"aten::native_batch_norm", "aten::cudnn_batch_norm"}
STATISTICS, IS_TRAINING = slice(3, 5), 5
SPARSE_PARTS = {
    torch.sparse_coo: ("_values", "_indices"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("values", "crow_indices", "col_indices")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("values", "ccol_indices", "row_indices")),
}
OWN_KERNELS = (DispatchKey.CUDA, DispatchKey.CPU, DispatchKey.CompositeExplicitAutograd)


def _no_address(weight: StreamedWeight) -> str:
    return f"`{weight.name}` is offloaded, so it has no lasting address; pass a `clone()`, or name it in `keep=`"


@dataclass(frozen=True)
class OpaqueAddress:
    """Libraries compare addresses to find tied weights, which works. Taking one as a number is refused."""

    weight: StreamedWeight
    offset: int

    def __index__(self) -> NoReturn:
        raise unsupported(_no_address(self.weight))


class GuardedTensor(torch.Tensor):
    """A streamed weight, or a view of one. It has no memory of its own, so nothing can read it unguarded."""

    _weight: StreamedWeight
    _unguarded: torch.Tensor
    # True of the parameter that `offload` made, and not of its views.
    _is_whole = False

    # Code such as `nn.MultiheadAttention` picks other kernels for a tensor that overrides functions.
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, weight: StreamedWeight, unguarded: torch.Tensor) -> GuardedTensor:
        if torch.is_inference_mode_enabled():
            # A view shares its base's version counter, which an inference tensor cannot.
            with torch.inference_mode(False):
                return cls(weight, unguarded)
        guarded: GuardedTensor = torch.Tensor._make_wrapper_subclass(
            cls,
            unguarded.shape,
            strides=unguarded.stride(),
            storage_offset=unguarded.storage_offset(),
            dtype=unguarded.dtype,
            device=unguarded.device,
        )
        if unguarded.is_conj() or unguarded.is_neg():
            torch._C._set_conj(guarded, unguarded.is_conj())
            torch._C._set_neg(guarded, unguarded.is_neg())
        # Otherwise a C++ extension would launch its kernel on a null pointer.
        torch._C._set_storage_data_ptr_access_error_msg(torch._C._storage_address(guarded), _no_address(weight))
        guarded._weight, guarded._unguarded = weight, unguarded
        return guarded

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(
        cls, operator: OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch(operator, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        # `Module.to` and `weight.data += delta` assign what is there already.
        if not self.is_same_view(values):
            raise unsupported(f"`{self._weight.name}` is offloaded, so `.data` cannot be assigned; use `copy_()`")

    def is_same_view(self, other: object) -> bool:
        return isinstance(other, GuardedTensor) and _place_of(other) == _place_of(self)

    def data_ptr(self) -> OpaqueAddress:
        return OpaqueAddress(self._weight, self.storage_offset() * self.element_size())

    def __dlpack__(self, *args: object, **kwargs: object) -> NoReturn:
        self.data_ptr().__index__()

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __repr__(self) -> str:
        return f"GuardedTensor({self._weight.name}, size={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self._ordinary_copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary_copy().__reduce_ex__(protocol)

    def _ordinary_copy(self) -> torch.Tensor:
        values = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)


def guarded_parameter(weight: StreamedWeight, requires_grad: bool) -> GuardedTensor:
    parameter = GuardedTensor(weight, view_of(weight.storage, weight.bare))
    parameter.requires_grad = requires_grad
    # The first is how a subclass passes `isinstance(parameter, nn.Parameter)`.
    parameter._is_param = parameter._is_whole = True
    return parameter


def _place_of(guarded: GuardedTensor) -> tuple[object, ...]:
    return guarded._weight, guarded.dtype, guarded.shape, guarded.stride(), guarded.storage_offset()


@dataclass(frozen=True)
class Traits:
    composite: bool
    # PyTorch has already arranged to link its result to the base, and its parts must not do so again.
    links_views: bool
    reads_values: bool
    changes_layout: bool
    is_batch_norm: bool
    # The position and name of each argument that it writes.
    written: tuple[tuple[int, str], ...]


@functools.cache
def _traits(operator: OpOverload) -> Traits:
    schema, has_kernel = operator._schema, torch._C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    return Traits(
        composite=has_kernel(name, DispatchKey.CompositeImplicitAutograd)
        and not any(has_kernel(name, key) for key in OWN_KERNELS),
        links_views=has_kernel(name, DispatchKey.ADInplaceOrView),
        reads_values=not (operator.is_view and operator.namespace == "aten") and schema.name not in READS_NO_VALUES,
        changes_layout=torch.Tag.inplace_view in operator.tags or schema.name == "aten::set_",
        is_batch_norm=schema.name in BATCH_NORMS,
        written=tuple(
            (position, argument.name)
            for position, argument in enumerate(schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ),
    )


def _dispatch(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    traits = _traits(operator)
    if traits.composite:
        # Only inference mode sends these whole. Their parts show which are views, and pick the usual kernels.
        with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, traits.links_views):
            return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    weights = _weights_in((*args, *kwargs.values()))
    if traits.changes_layout:
        raise unsupported(f"`{weights[0].name}` is offloaded, so {operator} cannot change a layout or storage with it")
    if traits.written:
        targets = [args[position] if position < len(args) else kwargs.get(name) for position, name in traits.written]
        if written := _weights_in(targets):
            return _write(operator, args, kwargs, weights, written)
    if traits.is_batch_norm and args[IS_TRAINING] and (written := _weights_in(args[STATISTICS])):
        return _write(operator, args, kwargs, weights, written)
    run = functools.partial(_call, operator, args, kwargs, _unguarded)
    return _guard_views(_holding(weights, run) if traits.reads_values else run(), weights)


def _unguarded(guarded: GuardedTensor) -> torch.Tensor:
    return guarded._unguarded


def _weights_in(values: Iterable[object]) -> list[StreamedWeight]:
    found: list[StreamedWeight] = []
    for value in values:
        if type(value) is GuardedTensor:
            found.append(value._weight)
        elif isinstance(value, list | tuple):
            found += _weights_in(value)
    return found if len(found) < 2 else list(dict.fromkeys(found))


def _call(
    operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], unwrap: Callable[[GuardedTensor], torch.Tensor]
) -> Any:
    def plain(value: Any) -> Any:
        if type(value) is GuardedTensor:
            return unwrap(value)
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    return operator(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})


def _holding(weights: list[StreamedWeight], run: Callable[[], Any]) -> Any:
    held = []
    try:
        for weight in weights:
            stream = weight.stream()
            weight.acquire(stream)
            held.append((weight, stream))
        return run()
    finally:
        for weight, stream in held:
            weight.release(stream)


def _guard_views(result: Any, weights: list[StreamedWeight]) -> Any:
    """It goes by the storage, since some operators return views without saying so."""
    if isinstance(result, list | tuple):
        return type(result)(_guard_views(item, weights) for item in result)
    if not isinstance(result, torch.Tensor):
        return result
    for part in _dense_parts(result):
        storage = torch._C._storage_address(part) if torch._C._has_storage(part) else None
        for weight in weights:
            if storage == weight.storage._cdata:
                if part is not result or result.is_nested:
                    raise unsupported(_no_address(weight))
                return GuardedTensor(weight, result)
    return result


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A sparse tensor or a wrapper keeps the tensors that it was made from, and reads them with no guard."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for value in inner if isinstance(value, torch.Tensor) for part in _dense_parts(value)]
    if (parts := SPARSE_PARTS.get(tensor.layout)) is not None:
        return [getattr(tensor, name)() for name in parts]
    return [tensor]


def _write(
    operator: OpOverload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    weights: list[StreamedWeight],
    written: list[StreamedWeight],
) -> Any:
    """A weight's pages are read-only, so the operator runs on a copy, which then becomes the source."""
    copies = {weight: _holding([weight], weight.bare.detach().clone).untyped_storage() for weight in written}
    stand_ins: list[tuple[torch.Tensor, GuardedTensor]] = []

    def unwrap(guarded: GuardedTensor) -> torch.Tensor:
        if guarded._weight not in copies:
            return guarded._unguarded
        stand_ins.append((view_of(copies[guarded._weight], guarded, guarded.storage_offset()), guarded))
        return stand_ins[-1][0]

    def original(result: Any) -> Any:
        return next((guarded for stand_in, guarded in stand_ins if stand_in is result), result)

    only_read = [weight for weight in weights if weight not in copies]
    result = _holding(only_read, functools.partial(_call, operator, args, kwargs, unwrap))
    if any(stand_in.shape != guarded.shape for stand_in, guarded in stand_ins):
        raise unsupported(f"`{written[0].name}` is offloaded, so {operator} cannot resize it")
    for weight, storage in copies.items():
        weight.write(storage)
    return tuple(map(original, result)) if isinstance(result, tuple) else original(result)
