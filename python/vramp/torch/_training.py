"""Hands the weights that are being trained over to spill, which pages their gradients and optimiser state too."""

from __future__ import annotations

import functools

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils

from ._guard import GuardedTensor


@functools.cache
def watch_optimisers() -> None:
    optimizer.register_optimizer_step_pre_hook(_before_step)


@torch.compiler.disable
def _before_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
    parameters = (parameter for group in optimiser.param_groups for parameter in group["params"])
    trained = [each._weight for each in parameters if isinstance(each, GuardedTensor) and each.grad is not None]
    streaming = [weight for weight in trained if weight.declared is not None]
    if streaming and streaming[0].backend.stats().can_spill:
        _choose_the_usual_kernels()
        for weight in streaming:
            weight.leave_store()


@functools.cache
def _choose_the_usual_kernels() -> None:
    """An optimiser takes another way, which rounds differently, for a class that these lists lack."""
    for module in (optimizer, _foreach_utils):
        module._foreach_supported_types.append(GuardedTensor)
