"""Drives a ComfyUI checkout's loader and sampler, on whichever `comfy_aimdo` is importable."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable
from typing import Any

CHECKOUT_VARIABLE = "COMFYUI_CHECKOUT"


def start(paging: bool) -> None:
    """Call it before PyTorch is imported. It follows the order of ComfyUI's own start-up."""
    from comfy_aimdo import control

    control.init()
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
    sys.path.insert(0, os.environ[CHECKOUT_VARIABLE])
    import comfy.memory_management
    import comfy.model_patcher
    import comfy.model_prefetch
    import comfy.sample
    import comfy.sd

    if paging:
        if not control.init_devices([(0, 0)]):
            raise RuntimeError("paging did not start")
        control.set_log_warning()
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True


def load(path: str, options: dict[str, Any] | None = None) -> Any:
    import comfy.sd
    import torch

    with torch.inference_mode():
        return comfy.sd.load_diffusion_model(path, options or {})


def sample(
    model: Any, shape: tuple[int, ...], prompt: list[Any], steps: int, after_step: Callable[[int], object] = id
) -> str:
    """One sampler node, with the clean-up that follows every node. Gives a digest of the result."""
    import comfy.sample
    import torch

    latent, noise = torch.zeros(shape), torch.randn(shape, generator=torch.Generator().manual_seed(1))
    options = {"disable_pbar": True, "seed": 0, "callback": lambda step, *_: after_step(step)}
    try:
        with torch.inference_mode():
            result = comfy.sample.sample(model, noise, steps, 1.0, "euler", "simple", prompt, prompt, latent, **options)
    finally:
        end_node()
    if not result.isfinite().all():
        raise RuntimeError("the result is not finite")
    return hashlib.sha256(result.float().cpu().numpy().tobytes()).hexdigest()[:12]


def end_node() -> None:
    import comfy.memory_management
    import comfy.model_management
    import comfy.model_prefetch
    from comfy_aimdo import model_vbar

    if comfy.memory_management.aimdo_enabled:
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy.model_management.reset_cast_buffers()
        model_vbar.vbars_reset_watermark_limits()


def unload_everything() -> None:
    """Drop the models first."""
    import gc

    import comfy.model_management

    comfy.model_management.unload_all_models()
    gc.collect()
    comfy.model_management.cleanup_models()
    comfy.model_management.soft_empty_cache(force=True)
