"""The tensor that stands in for a streamed parameter, and holds its weight around every operation on it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch._dynamo
from torch import nn
from torch._C import DispatchKey
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._ops import OpOverload
from torch.nn.utils import parametrize

from . import _compiling, _dispatch, _holds
from ._errors import unsupported
from ._identity import at_once, attributes_of, become_plain, plain_class_of
from ._storages import view_of
from ._traits import traits_of
from ._view import WeightView, views_in
from ._weight import OpaqueAddress, StreamedWeight, weight_in


class GuardedTensor(WeightView):
    """A streamed weight, or a view of one. It has no memory of its own, so nothing can read it unguarded."""

    @classmethod
    def __torch_dispatch__(cls, operator: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        # Dynamo must not compile what follows. `torch.compiler.disable` does the same, several times as slowly.
        compiler = set_eval_frame(None)
        try:
            traits, kwargs = traits_of(operator), kwargs or {}
            if traits.composite:
                return _dispatch.run_parts(operator, args, kwargs)
            views = [args[0]] if traits.is_simple_view else views_in((*args, *kwargs.values()) if kwargs else args)
            if views[0]._weight is None:
                return _compiling.trace(operator, args, kwargs)
            return _dispatch.run(operator, traits, (args, kwargs), views)
        finally:
            set_eval_frame(compiler)

    if _compiling.CAN_TRACE:

        def __tensor_flatten__(self) -> tuple[list[str], Any]:
            return ["_ticket"], self._context()

    def _context(self) -> Any:
        """What a traced tensor needs beyond its ticket, shape and strides."""
        return _compiling.facts_of(self)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], facts: _compiling.Facts, shape: Sequence[int], strides: Sequence[int]
    ) -> WeightView:
        return _compiling.rebuilt(GuardedTensor, inner["_ticket"], facts, shape, strides)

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
        """An empty stand-in. Savers ask it these two things, to find what is tied."""
        if torch._C._has_storage(self):
            return super().untyped_storage()
        storage = torch.UntypedStorage(0, device="meta")
        storage.data_ptr, storage.nbytes = partial(self._weight.address, 0), partial(getattr, self._weight, "size")
        return storage

    def __dlpack__(self, *args: object, **kwargs: object) -> NoReturn:
        raise unsupported(self._weight.no_address)

    def tolist(self) -> Any:
        return _copy_of(self).tolist()

    def __repr__(self) -> str:
        name = "traced" if self._weight is None else self._weight.name
        return f"{type(self).__name__}({name}, size={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        duplicate = memo[id(self)] = torch.Tensor._make_subclass(
            plain_class_of(self), _copy_of(self), self.requires_grad
        )
        if type(self) is not GuardedTensor:
            vars(duplicate).update(copy.deepcopy(attributes_of(self), memo))
        return duplicate

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._weight is None:
            # The compiler makes the key of its cache so.
            layout = self.shape, self.stride(), self.requires_grad, self._ticket, self._context()
            return tuple, ([type(self).__name__, *layout],)
        values = GuardedTensor.of(self._weight, self).to("cpu", copy=True)
        # A pickled model, or a quantised weight with its scales, must come back on one device.
        on_device = _OnDevice(values, self.device)
        if isinstance(self, nn.Parameter):
            state = attributes_of(self) if type(self) is not GuardedTensor else {}
            return torch._utils._rebuild_parameter_with_state, (on_device, self.requires_grad, {}, state)
        if self._weight.is_piece:
            return on_device.__reduce__()
        return values.requires_grad_(self.requires_grad).__reduce_ex__(protocol)


torch._dynamo.eval_frame.skip_code(GuardedTensor.__torch_dispatch__.__code__)


class _OnDevice:
    """Pickles a CPU tensor so that it is loaded onto a device, or where `map_location` says."""

    def __init__(self, values: torch.Tensor, device: torch.device) -> None:
        self._arguments = values, values.dtype, str(device), False

    def __reduce__(self) -> Any:
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, self._arguments


def _copy_of(guarded: GuardedTensor) -> torch.Tensor:
    return GuardedTensor.of(guarded._weight, guarded).clone()


def _place_of(guarded: GuardedTensor) -> tuple[object, ...]:
    return guarded._weight, guarded.shape, guarded.stride(), _compiling.facts_of(guarded)


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Whether it is dense, and its class leaves operators to PyTorch."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and not torch._C._dispatch_keys(tensor).has(DispatchKey.Python)


def _assign(guarded: GuardedTensor, values: torch.Tensor) -> None:
    """The two share their bytes afterwards, as plain tensors would."""
    old = guarded._weight
    old.check_not_held()
    if isinstance(values, GuardedTensor):
        weight = values._weight
    elif not has_own_memory(values):
        raise unsupported(f"`{old.name}` is offloaded, so only a plain, dense tensor can be assigned to its `.data`")
    elif values.device != old.backend.device or not 0 < values.nbytes == (storage := values.untyped_storage()).nbytes():
        return become_plain(guarded, values)
    elif (sharer := weight_in(storage)) is not None:
        weight = sharer
    else:
        old.check_room_for_a_copy(values.nbytes)
        weight = StreamedWeight(old.name, values.nbytes, old.store, old.backend, is_piece=old.is_piece)
        weight.make_ordinary(storage)
    at_once(
        partial(torch.Tensor.data.__set__, guarded, GuardedTensor.of(weight, values)),
        partial(guarded.__dict__.update, _weight=weight, _ticket=weight.ticket, _unguarded=None, _operand=None),
    )


def _before_data_is_assigned(target: torch.Tensor, values: torch.Tensor) -> Any:
    """`plain.data = guarded` takes the guard's storage, so that becomes a real one. PyTorch asks only this first."""
    if isinstance(values, GuardedTensor) and values._weight is not None and not isinstance(target, GuardedTensor):
        with _holds.changes, torch.inference_mode(False):
            storage = values._weight.writable()
            values._weight.make_ordinary(storage)
            torch.Tensor.data.__set__(values, view_of(storage, values, values.storage_offset()))
    return _CAN_SHARE._op_dk(DispatchKey.CompositeImplicitAutograd, target, values)


# Only tensors that dispatch to Python have this key, and it comes before autograd's, which would answer by itself.
_CAN_SHARE, _library = torch.ops.aten._has_compatible_shallow_copy_type.default, torch.library.Library("aten", "IMPL")
_library.impl(_CAN_SHARE, _before_data_is_assigned, "PythonTLSSnapshot")


def _is_other_wrapper(is_wrapper: Any, tensor: object) -> bool:
    return not isinstance(tensor, GuardedTensor) and bool(is_wrapper(tensor))


# These convert a traceable tensor with `swap_tensors`, which refuses one that is in use. A guard needs only `.data`.
for _module in (nn.modules.module, parametrize):
    _module.is_traceable_wrapper_subclass = partial(_is_other_wrapper, _module.is_traceable_wrapper_subclass)
