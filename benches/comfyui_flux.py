"""Drives a ComfyUI checkout with a random-weight Flux, on whichever `comfy_aimdo` is importable."""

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


def limit(size: int) -> None:
    """Bounds what weights, buffers and tensors take together. Zero lifts the bound."""
    import torch
    from comfy_aimdo import control

    if "vramp" in sys.modules:
        sys.modules["vramp"].init(max_vram=size)
    else:
        # The original takes its headroom from the device's capacity, and does not count the context.
        control.set_simple_vram_headroom(torch.cuda.get_device_properties(0).total_memory - size if size else 1 << 28)


def write_model(path: str, width: int, double_blocks: int, single_blocks: int, seed: int = 0) -> None:
    import torch
    from comfy.ldm.flux.model import Flux
    from comfy.ops import manual_cast
    from safetensors.torch import save_file

    shape = {
        "hidden_size": width,
        "num_heads": width // 128,
        "depth": double_blocks,
        "depth_single_blocks": single_blocks,
    }
    inputs = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "patch_size": 2}
    details = {"mlp_ratio": 4.0, "axes_dim": [16, 56, 56], "theta": 10000, "txt_ids_dims": []}
    network = Flux(
        **shape, **inputs, **details, qkv_bias=True, guidance_embed=True, device="meta", operations=manual_cast
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    random = torch.Generator(device).manual_seed(seed)
    sizes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    save_file(
        {
            name: torch.randn(size, device=device, generator=random).mul_(0.02).to("cpu", torch.bfloat16)
            for name, size in sizes.items()
        },
        path,
    )


def load(path: str) -> Any:
    import comfy.sd

    return comfy.sd.load_diffusion_model(path)


def sample(model: Any, pixels: int, steps: int, after_step: Callable[[int], object] = id) -> str:
    """One sampler node, with the clean-up that follows every node. Gives a digest of the result."""
    import comfy.sample
    import torch

    random = torch.Generator().manual_seed(1)
    latent = torch.zeros(1, 16, pixels // 8, pixels // 8)
    noise, text, pooled = (torch.randn(size, generator=random) for size in (latent.shape, (1, 512, 4096), (1, 768)))
    prompt = [[text, {"pooled_output": pooled}]]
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
        comfy.model_management.reset_cast_buffers()
        comfy.model_prefetch.cleanup_prefetch_queues()
        model_vbar.vbars_reset_watermark_limits()


def unload_everything() -> None:
    """Drop the models first."""
    import gc

    import comfy.model_management

    comfy.model_management.unload_all_models()
    gc.collect()
    comfy.model_management.cleanup_models()
    comfy.model_management.soft_empty_cache(force=True)
