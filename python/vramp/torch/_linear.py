"""A short way through `nn.Linear`, whose two operators would each pass through the guard."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn
from torch._C import _has_torch_function_unary, _is_tracing, _len_torch_dispatch_stack
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.nn import functional as F

from ._guard import GuardedTensor
from ._holds import holding
from ._storages import view_of
from ._weight import IS_GRANTED, USERS, Storages, ordinary_weights, settle_some

_forward, _linear = nn.Linear.forward, torch._C._nn.linear
_is_compiling, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled


@functools.cache
def take_short_way() -> None:
    """Not if the program has a `forward` of its own there."""
    if nn.Linear.forward is _forward and _forward.__globals__ is vars(nn.modules.linear):
        # TorchScript finds the source through `__wrapped__`, and `F` and `Tensor` in this module.
        nn.Linear.forward = functools.wraps(_forward)(forward)
        # As with PyTorch's own, Dynamo inlines it but never starts a graph at it.
        torch._dynamo.eval_frame.skip_code(forward.__code__)


def forward(self: nn.Linear, input: Tensor) -> Tensor:
    # Whatever could keep an operand, such as autograd or a tracer, must get the guard.
    if (
        not _is_compiling()
        and type(guarded := self._parameters.get("weight")) is GuardedTensor
        and type(self) is nn.Linear
        and type(input) is Tensor
        and not (_is_grad_enabled() or _has_torch_function_unary(input) or _len_torch_dispatch_stack() or _is_tracing())
        and F.linear is _linear
    ):
        compiler = set_eval_frame(None)
        try:
            weight, operand = guarded._weight, guarded._operand
            if weight.habit.is_settled and weight.ordinary is None and guarded._is_param and "bias" in self._parameters:
                # `matmul` chooses its kernel by whether the matrix requires a gradient.
                if operand is None or operand.requires_grad != guarded.requires_grad:
                    operand = guarded._operand = _over(guarded, weight.mapped)
                bias = self._parameters["bias"]
                # No other thread can run between finding the lease and counting this use.
                if (lease := weight.lease) is not None:
                    lease[USERS] += 1
                    try:
                        if lease[IS_GRANTED]:
                            return _linear(input, operand, bias)
                    except RuntimeError:
                        pass  # The hold meets it again, and makes room if that is what it lacks.
                    finally:
                        lease[USERS] -= 1
                return _holding(guarded, operand, input, bias)
        finally:
            set_eval_frame(compiler)
    return F.linear(input, self.weight, self.bias)


def _holding(guarded: GuardedTensor, operand: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
    weight = guarded._weight

    def run(storages: Storages) -> Tensor:
        weight.ask_for_lease()
        return _linear(input, operand if storages[weight] is weight.mapped else _over(guarded, storages[weight]), bias)

    if ordinary_weights:
        settle_some()
    return holding((weight,), run, may_repeat=True)


def _over(guarded: GuardedTensor, storage: torch.UntypedStorage) -> Tensor:
    with torch.inference_mode(False):
        return view_of(storage, guarded, guarded.storage_offset()).requires_grad_(guarded.requires_grad)
