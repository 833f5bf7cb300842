"""What the modules of an offloaded model do differently. None of it has state, so a module can still be copied."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

from ._errors import unsupported
from ._guard import GuardedTensor

Method = Callable[..., Any]


def adapt(module: nn.Module) -> None:
    if any(type(parameter) is GuardedTensor for parameter in module.parameters()):
        override(module, "_apply", _apply_unless_it_converts)
    if any(type(parameter) is GuardedTensor for parameter in module._parameters.values()):
        module._register_state_dict_hook(_state_on_host)
        if type(module).forward is nn.Linear.forward:
            override(module, "forward", _linear)


def replaces(original: Method) -> Callable[[Method], Method]:
    """Gives a method the name that pickle looks up, and the signature that transformers inspects."""

    def mark(method: Method) -> Method:
        vars(method)["vramp_override"] = True
        return functools.update_wrapper(method, original)

    return mark


def override(module: nn.Module, name: str, method: Method) -> None:
    """Someone else's override is left in place, and the guard covers it."""
    vars(module).setdefault(name, MethodType(method, module))


def undo(module: nn.Module) -> None:
    for name in ("_apply", "forward"):
        if hasattr(vars(module).get(name), "vramp_override"):
            del vars(module)[name]
    for key in [key for key, hook in module._state_dict_hooks.items() if hook is _state_on_host]:
        del module._state_dict_hooks[key]


@replaces(nn.Linear.forward)
def _linear(module: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    """It spares the commonest use of a weight two trips through the guard, one for `t` and one for `mm`."""
    try:
        parameter, bias = module._parameters["weight"], module._parameters["bias"]
    except KeyError:
        return nn.Linear.forward(module, input)  # Pruning or a parametrisation computes them.
    if type(parameter) is not GuardedTensor or _may_keep_operands(input, parameter, bias):
        return functional.linear(input, parameter, bias)
    return _linear_while_held(input, parameter, bias)


@torch._disable_dynamo
def _linear_while_held(input: torch.Tensor, parameter: GuardedTensor, bias: torch.Tensor | None) -> torch.Tensor:
    weight = parameter._weight
    # `matmul` picks its kernel by this even when no gradient is wanted.
    if weight.bare.requires_grad != parameter.requires_grad:
        weight.bare.requires_grad = parameter.requires_grad
    stream = weight.stream()
    weight.acquire(stream)
    try:
        return functional.linear(input, weight.bare, bias)
    finally:
        weight.release(stream)


def _may_keep_operands(input: torch.Tensor, parameter: GuardedTensor, bias: torch.Tensor | None) -> bool:
    return bool(
        torch.compiler.is_compiling()
        or type(input) is not torch.Tensor
        or not parameter._is_whole
        or (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (input, parameter, bias)))
        # A batched or dual tensor does not show that what it wraps requires a gradient.
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
    )


@replaces(nn.Module._apply)
def _apply_unless_it_converts(
    module: nn.Module, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
) -> nn.Module:
    """`to`, `cuda` and `half` come here. Refusing before any starts leaves no model half converted."""
    for name, parameter in module.named_parameters(recurse=recurse):
        if type(parameter) is GuardedTensor:
            sample = torch.empty_like(parameter._unguarded[(slice(2),) * parameter.dim()])
            if fn(sample) is not sample:
                raise unsupported(
                    f"`{name}` is offloaded, so its device, dtype and layout are fixed; convert the model before "
                    "`offload`, or `restore` it first"
                )
    return type(module)._apply(module, fn) if recurse else type(module)._apply(module, fn, recurse)


def _state_on_host(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """Writers such as safetensors take addresses, and the host has these values already."""
    for name, parameter in module._parameters.items():
        value = state.get(prefix + name)
        # With `keep_vars` it is the parameter itself.
        if type(value) is GuardedTensor and value is not parameter and value.is_same_view(parameter):
            state[prefix + name] = host_values(parameter)


def host_values(parameter: GuardedTensor) -> torch.Tensor:
    return parameter._weight.host().detach() if parameter._is_whole else parameter.detach().to("cpu", copy=True)
