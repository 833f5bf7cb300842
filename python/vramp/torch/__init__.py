"""Runs PyTorch models on the GPU whatever their size, by streaming the weights that do not fit.

Importing this package does not import PyTorch, so its allocator can still be chosen afterwards.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeVar

from ._report import OffloadStats, Placement

if TYPE_CHECKING:
    import torch

    from .. import Estimate
    from .._arguments import Size

__all__ = [
    "OffloadStats",
    "Placement",
    "estimate",
    "held",
    "meta_parameters",
    "offload",
    "restore",
    "set_budget",
    "stats",
]

ModelOrPipeline = TypeVar("ModelOrPipeline")
_SMALLEST_STREAMED = 128 << 10


def offload(
    model: ModelOrPipeline,
    *,
    weights: str | os.PathLike[str] | None = None,
    rename: Callable[[str], str | None] | None = None,
    device: torch.device | str | int | None = None,
    budget: Size | None = None,
    keep: Collection[str] = (),
    smallest_streamed: Size = _SMALLEST_STREAMED,
    progress: bool = True,
) -> ModelOrPipeline:
    """Makes an `nn.Module`, or a transformers or diffusers pipeline, run on the GPU. It changes and returns `model`.

    `budget` limits the device memory for the streamed parameters, as in "6G". For a model that RAM cannot hold,
    `weights` is a safetensors file, an index of shards, or a `save_pretrained` folder, and `rename` turns a name in
    the model into the key there, or into `None` for a tensor that keeps its value.

    Buffers, parameters under `smallest_streamed` bytes, and the parameters and submodules named in `keep` become
    ordinary GPU tensors. If this raises, the model has the values and the device that it had.
    """
    from . import _offload
    from ._selection import Options

    _offload.offload(model, Options(weights, rename, keep, smallest_streamed), device, budget, progress)
    return model


def restore(model: ModelOrPipeline) -> ModelOrPipeline:
    """Undoes `offload`: the model is an ordinary one on the CPU, with its present values."""
    from . import _offloaded

    _offloaded.restore(model)
    return model


def estimate(
    model: torch.nn.Module,
    budget: Size | None = None,
    *,
    compute_seconds: float = 0.0,
    weights: str | os.PathLike[str] | None = None,
    rename: Callable[[str], str | None] | None = None,
    device: torch.device | str | int | None = None,
    keep: Collection[str] = (),
    smallest_streamed: Size = _SMALLEST_STREAMED,
) -> Estimate:
    """What `offload` would keep and stream, and how long a pass would take. It loads and changes nothing.

    `compute_seconds` is the time of a pass with everything resident. The model may be on the meta device with no
    `weights`, or already offloaded.
    """
    from . import _offload
    from ._selection import Options

    return _offload.estimate(model, Options(weights, rename, keep, smallest_streamed), device, budget, compute_seconds)


def stats(model: torch.nn.Module) -> OffloadStats:
    """An offloaded model's figures. Print them to see what stays on the GPU, what streams, and why."""
    from . import _offloaded

    return _offloaded.stats(model)


def set_budget(model: torch.nn.Module, budget: Size | None) -> None:
    """Changes an offloaded model's budget. `None` is whatever the cap leaves."""
    from . import _offloaded

    _offloaded.set_budget(model, budget)


def held(model: torch.nn.Module) -> AbstractContextManager[None]:
    """Keeps all of an offloaded model's weights on the GPU for a `with` block, as a CUDA graph needs."""
    from ._offloaded import held

    return held(model)


def meta_parameters() -> AbstractContextManager[None]:
    """Modules built in this `with` block, on any thread, get meta parameters and real buffers."""
    from ._meta import meta_parameters

    return meta_parameters()
