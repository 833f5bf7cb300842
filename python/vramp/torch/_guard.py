"""The tensor that stands in for a streamed parameter, and holds its weight around every operation on it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from . import _holds, _loans
from ._errors import no_address, unsupported
from ._identity import at_once, become_plain
from ._traits import Traits, traits_of
from ._weight import OpaqueAddress, StreamedWeight, ordinary_weights, settle, view_of, weight_in, with_flags_of

STATISTICS, IS_TRAINING = slice(3, 5), 5
SPARSE_PARTS = {
    torch.sparse_coo: ("_values", "_indices"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("values", "crow_indices", "col_indices")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("values", "ccol_indices", "row_indices")),
}
# Converting a model assigns one weight for each operation, so this keeps up, and bounds what shared ones cost.
SETTLED_BY_AN_OPERATION = 4
PAGES_AT_THE_ENDS = 4 << 20


class GuardedTensor(torch.Tensor):
    """A streamed weight, or a view of one. It has no memory of its own, so nothing can read it unguarded."""

    _weight: StreamedWeight
    # The same view of the weight's declared addresses, once that has been needed.
    _unguarded: torch.Tensor | None

    # Code such as `nn.MultiheadAttention` picks other kernels for a tensor that overrides functions.
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, weight: StreamedWeight, layout: torch.Tensor) -> GuardedTensor:
        if torch.is_inference_mode_enabled():
            # A view shares its base's version counter, which an inference tensor cannot.
            with torch.inference_mode(False):
                return cls(weight, layout)
        guarded: GuardedTensor = torch.Tensor._make_wrapper_subclass(
            cls,
            layout.shape,
            strides=layout.stride(),
            storage_offset=layout.storage_offset(),
            dtype=layout.dtype,
            device=weight.backend.device,
        )
        with_flags_of(layout, guarded)
        # Otherwise a C++ extension would launch its kernel on a null pointer.
        torch._C._set_storage_data_ptr_access_error_msg(torch._C._storage_address(guarded), no_address(weight.name))
        guarded._weight, guarded._unguarded = weight, None
        return guarded

    @classmethod
    # Not the lazy form, whose long import a Ctrl-C in the first call would leave half done.
    @torch.compiler.disable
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
        if not (isinstance(values, GuardedTensor) and _place_of(values) == _place_of(self)):
            with _holds.changes:
                _assign(self, values)

    def data_ptr(self) -> OpaqueAddress | int:
        return self._weight.address(self.storage_offset() * self.element_size())

    def untyped_storage(self) -> torch.UntypedStorage:
        """Each view has an empty storage of its own. Savers ask it these two things, to find what is tied."""
        storage = super().untyped_storage()
        if storage is not self._weight.ordinary:
            storage.data_ptr, storage.nbytes = partial(self._weight.address, 0), partial(getattr, self._weight, "size")
        return storage

    def __dlpack__(self, *args: object, **kwargs: object) -> NoReturn:
        raise unsupported(no_address(self._weight.name))

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __repr__(self) -> str:
        return f"GuardedTensor({self._weight.name}, size={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        values = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self.detach().to("cpu", copy=True)
        if not isinstance(self, torch.nn.Parameter):
            return values.requires_grad_(self.requires_grad).__reduce_ex__(protocol)
        # A pickled model must come back on one device.
        return torch._utils._rebuild_parameter, (_OnDevice(values, self.device), self.requires_grad, {})


class _OnDevice:
    """Pickles a CPU tensor so that it is loaded onto a device, or where `map_location` says."""

    def __init__(self, values: torch.Tensor, device: torch.device) -> None:
        self._arguments = values, values.dtype, str(device), False

    def __reduce__(self) -> Any:
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, self._arguments


def _place_of(guarded: GuardedTensor) -> tuple[object, ...]:
    layout = guarded.dtype, guarded.shape, guarded.stride(), guarded.storage_offset()
    return guarded._weight, layout, guarded.is_conj(), guarded.is_neg()


def _assign(guarded: GuardedTensor, values: torch.Tensor) -> None:
    """The two share their bytes afterwards, as plain tensors would."""
    old = guarded._weight
    old.check_not_held()
    if isinstance(values, GuardedTensor):
        weight = values._weight
    elif type(values) not in (torch.Tensor, torch.nn.Parameter) or values.layout != torch.strided or values.is_nested:
        raise unsupported(f"`{old.name}` is offloaded, so only a plain, dense tensor can be assigned to its `.data`")
    elif values.device != old.backend.device or not 0 < values.nbytes == (storage := values.untyped_storage()).nbytes():
        return become_plain(guarded, values)
    elif (sharer := weight_in(storage)) is not None:
        weight = sharer
    else:
        old.check_room_for_a_copy(values.nbytes)
        weight = StreamedWeight(old.name, values.nbytes, old.store, old.backend)
        weight.make_ordinary(storage)
        # A weight that has outgrown the budget would stop every other from streaming.
        if old.store.budget is not None and weight.size > max(old.size, old.store.budget - PAGES_AT_THE_ENDS):
            weight.anchor()
    at_once(
        partial(torch.Tensor.data.__set__, guarded, GuardedTensor(weight, values)),
        partial(guarded.__dict__.update, _weight=weight, _unguarded=None),
    )


def _before_data_is_assigned(target: torch.Tensor, values: torch.Tensor) -> Any:
    """`plain.data = guarded` takes the guard's storage, so that becomes a real one. PyTorch asks only this first."""
    if type(values) is GuardedTensor and type(target) is not GuardedTensor:
        with _holds.changes, torch.inference_mode(False):
            storage = values._weight.writable()
            values._weight.make_ordinary(storage)
            torch.Tensor.data.__set__(values, view_of(storage, values, values.storage_offset()))
    return _CAN_SHARE._op_dk(DispatchKey.CompositeImplicitAutograd, target, values)


# Only tensors that dispatch to Python have this key, and it comes before autograd's, which would answer by itself.
_CAN_SHARE, _library = torch.ops.aten._has_compatible_shallow_copy_type.default, torch.library.Library("aten", "IMPL")
_library.impl(_CAN_SHARE, _before_data_is_assigned, "PythonTLSSnapshot")


def _dispatch(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    traits = traits_of(operator)
    if traits.composite:
        # Only inference mode sends these whole. Their parts show which are views, and pick the usual kernels.
        with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, traits.links_views):
            return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if traits.is_foreach and len(args[0]) > 1:
        return _one_by_one(operator, args, kwargs)
    weights = _weights_in((*args, *kwargs.values()))
    if traits.changes_layout:
        raise unsupported(f"`{weights[0].name}` is offloaded, so {operator} cannot change a layout or storage with it")
    if ordinary_weights:
        settle(SETTLED_BY_AN_OPERATION)
    written = _written(traits, args, kwargs) if traits.written or traits.is_batch_norm else []
    if written or (ordinary_weights and any(weight.ordinary is not None for weight in weights)):
        with _holds.changes:
            result = _run_on_ordinary(operator, args, kwargs, weights, written)
            for weight in written:
                weight.settle()
            return result
    if traits.copies and _copies_to_host(args, kwargs):
        return _copy_to_host(operator, args, kwargs)
    run = partial(_call, operator, args, kwargs, _unguarded)
    result = (
        _holds.holding(weights, run, may_repeat=not (traits.written or traits.is_batch_norm))
        if traits.reads_values
        else run()
    )
    return _guard_views(result, {weight: weight.mapped for weight in weights})


def _one_by_one(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Together its operands may be the whole model."""

    def element(index: int, value: Any) -> Any:
        return value[index : index + 1] if isinstance(value, list | tuple) else value

    results = [
        operator(*(element(index, arg) for arg in args), **{key: element(index, arg) for key, arg in kwargs.items()})
        for index in range(len(args[0]))
    ]
    return None if results[0] is None else list(itertools.chain.from_iterable(results))


def _written(traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[StreamedWeight]:
    targets = [args[position] if position < len(args) else kwargs.get(name) for position, name in traits.written]
    return _weights_in([targets, args[STATISTICS] if traits.is_batch_norm and args[IS_TRAINING] else ()])


def _copies_to_host(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    target = args[0].device if len(args) > 1 else kwargs.get("device")
    return target is not None and target.type == "cpu"


def _copy_to_host(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 or kwargs.get("dtype") not in (None, args[0].dtype):
        return _call(operator, args, kwargs, _on_host)
    (guarded,) = args
    # Every save begins this way, and may go on to replace files whose weights it has not asked for yet.
    if guarded._weight.lender is not None:
        _loans.end_for(guarded._weight.store, "copying a model that was given `weights=` to the CPU")
    values = _on_host(guarded)
    # It is a copy already, and a second would leave a hole of its size in the C heap.
    is_as_asked = values.is_contiguous() and not (values.is_conj() or values.is_neg() or kwargs.get("pin_memory"))
    if is_as_asked and kwargs.get("memory_format") in (None, torch.preserve_format):
        return values
    return operator(values, **kwargs)


def _on_host(guarded: GuardedTensor) -> torch.Tensor:
    """Reads a view's span from the store, which takes no room on the device."""
    weight, item = guarded._weight, guarded.element_size()
    last = sum((length - 1) * stride for length, stride in zip(guarded.shape, guarded.stride()))
    span = weight.read(guarded.storage_offset() * item, (last + 1) * item if guarded.numel() else 0)
    return view_of(span.untyped_storage(), guarded)


def _unguarded(guarded: GuardedTensor) -> torch.Tensor:
    if guarded._unguarded is None:
        guarded._unguarded = view_of(guarded._weight.mapped, guarded, guarded.storage_offset())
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
    named = dict(zip(kwargs, _plain(kwargs.values(), unwrap))) if kwargs else kwargs
    return operator(*_plain(args, unwrap), **named)


def _plain(values: Iterable[Any], unwrap: Callable[[GuardedTensor], torch.Tensor]) -> list[Any]:
    return [
        unwrap(value)
        if type(value) is GuardedTensor
        else _plain(value, unwrap)
        if isinstance(value, list | tuple)
        else value
        for value in values
    ]


def _guard_views(result: Any, storages: dict[StreamedWeight, torch.UntypedStorage]) -> Any:
    """It goes by the storage, since some operators return views without saying so."""
    if isinstance(result, list | tuple):
        return type(result)(_guard_views(item, storages) for item in result)
    if not isinstance(result, torch.Tensor) or type(result) is GuardedTensor:
        return result
    for part in _dense_parts(result):
        address = torch._C._storage_address(part) if torch._C._has_storage(part) else None
        for weight, storage in storages.items():
            if address == storage._cdata:
                if part is not result or result.is_nested:
                    raise unsupported(no_address(weight.name))
                guarded = GuardedTensor(weight, result)
                guarded._unguarded = result if storage is weight.mapped else None
                return guarded
    return result


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A sparse tensor or a wrapper keeps the tensors that it was made from, and reads them with no guard."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for value in inner if isinstance(value, torch.Tensor) for part in _dense_parts(value)]
    if (parts := SPARSE_PARTS.get(tensor.layout)) is not None:
        return [getattr(tensor, name)() for name in parts]
    return [tensor]


def _run_on_ordinary(
    operator: OpOverload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    weights: list[StreamedWeight],
    written: list[StreamedWeight],
) -> Any:
    """Declared pages are read-only, so an operator writes a copy, which becomes the weight only if it succeeds."""
    ordinary = {weight: weight.writable() for weight in weights if weight in written or weight.ordinary is not None}
    declared = [weight for weight in weights if weight not in ordinary]
    for weight in ordinary:
        if weight.backend.is_capturing():
            weight.anchor()
    stand_ins: list[tuple[torch.Tensor, GuardedTensor]] = []

    def unwrap(guarded: GuardedTensor) -> torch.Tensor:
        if guarded._weight not in ordinary:
            return _unguarded(guarded)
        stand_ins.append((view_of(ordinary[guarded._weight], guarded, guarded.storage_offset()), guarded))
        return stand_ins[-1][0]

    def original(result: Any) -> Any:
        return next((guarded for stand_in, guarded in stand_ins if written and stand_in is result), result)

    result = _holds.holding(declared, partial(_call, operator, args, kwargs, unwrap), may_repeat=False)
    if any(stand_in.shape != guarded.shape for stand_in, guarded in stand_ins):
        raise unsupported(f"`{written[0].name}` is offloaded, so {operator} cannot resize it")
    for weight in written:
        weight.make_ordinary(ordinary[weight])
    result = tuple(map(original, result)) if isinstance(result, tuple) else original(result)
    return _guard_views(result, {weight: weight.mapped for weight in declared} | ordinary)
