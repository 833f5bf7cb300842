"""Writes random-weight models that ComfyUI's loaders accept: python comfyui_models.py FOLDER NAME...

FOLDER is laid out as ComfyUI's `models`. Tensors have the names and types of the published checkpoints.
"""

from __future__ import annotations

import json
import math
import os
import sys
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

# PyTorch is imported late throughout, because `comfy_aimdo` must start before it.

FP8 = "float8_e4m3fn"
# The name in a safetensors header, and the size.
TYPES = {"float32": ("F32", 4), "bfloat16": ("BF16", 2), "float16": ("F16", 2), FP8: ("F8_E4M3", 1)}
# The width, then the count of each kind of block.
SIZES = {"flux": (3072, 6, 12), "wan": (5120, 10)}
# 1024 by 1024 is 4,096 tokens. Nine frames of 832 by 480 are 4,680.
LATENTS: dict[str, tuple[int, ...]] = {"flux": (1, 16, 128, 128), "wan": (1, 16, 3, 60, 104)}
VARIANTS = ("", "_fp8", "_scaled_fp8", "_lora")
NAMES = (*(family + variant for family in SIZES for variant in VARIANTS), "t5xxl", "clip_l", "flux_vae")
TEXT_WIDTH, POOLED_WIDTH, LORA_RANK = 4096, 768, 32
STAGING_BYTES = 32 << 20


@dataclass(frozen=True)
class Normal:
    """A tensor of normally distributed values."""

    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0
    dtype: str = "float16"

    @property
    def size(self) -> int:
        return math.prod(self.shape) * TYPES[self.dtype][1]


Tensors = dict[str, Normal]


def matrix(*shape: int, gain: float = 1.0) -> Normal:
    """Scaled to keep the variance of its input, so that a model of any depth stays finite."""
    return Normal(shape, gain / math.sqrt(math.prod(shape[1:])))


def layer(name: str, *shape: int) -> Tensors:
    return {f"{name}.weight": matrix(*shape), f"{name}.bias": Normal(shape[:1], 0.02)}


def scale(width: int) -> Normal:
    return Normal((width,), 0.02, mean=1.0)


def norm(name: str, width: int) -> Tensors:
    return {f"{name}.weight": scale(width), f"{name}.bias": Normal((width,), 0.02)}


def stored_as(dtype: str, tensors: Tensors) -> Tensors:
    return {name: replace(tensor, dtype=dtype) for name, tensor in tensors.items()}


def flux(width: int, double_blocks: int, single_blocks: int) -> Tensors:
    def head_norms(name: str) -> Tensors:
        return {f"{name}.norm.{part}_norm.scale": scale(128) for part in ("query", "key")}

    tensors = layer("img_in", width, 64) | layer("txt_in", width, TEXT_WIDTH)
    for name, inputs in (("time_in", 256), ("guidance_in", 256), ("vector_in", POOLED_WIDTH)):
        tensors |= layer(f"{name}.in_layer", width, inputs) | layer(f"{name}.out_layer", width, width)
    for name in (f"double_blocks.{index}.{stream}" for index in range(double_blocks) for stream in ("img", "txt")):
        tensors |= layer(f"{name}_mod.lin", 6 * width, width) | head_norms(f"{name}_attn")
        tensors |= layer(f"{name}_attn.qkv", 3 * width, width) | layer(f"{name}_attn.proj", width, width)
        tensors |= layer(f"{name}_mlp.0", 4 * width, width) | layer(f"{name}_mlp.2", width, 4 * width)
    for name in (f"single_blocks.{index}" for index in range(single_blocks)):
        tensors |= layer(f"{name}.modulation.lin", 3 * width, width) | head_norms(name)
        tensors |= layer(f"{name}.linear1", 7 * width, width) | layer(f"{name}.linear2", width, 5 * width)
    tensors |= layer("final_layer.adaLN_modulation.1", 2 * width, width) | layer("final_layer.linear", 64, width)
    return stored_as("bfloat16", tensors)


def wan(width: int, blocks: int) -> Tensors:
    hidden = width * 27 // 10 // 128 * 128
    tensors = layer("patch_embedding", width, 16, 1, 2, 2) | layer("time_projection.1", 6 * width, width)
    for name, inputs in (("text_embedding", TEXT_WIDTH), ("time_embedding", 256)):
        tensors |= layer(f"{name}.0", width, inputs) | layer(f"{name}.2", width, width)
    for name in (f"blocks.{index}" for index in range(blocks)):
        for attention in (f"{name}.self_attn", f"{name}.cross_attn"):
            for part in "qkvo":
                tensors |= layer(f"{attention}.{part}", width, width)
            tensors |= {f"{attention}.norm_{part}.weight": scale(width) for part in "qk"}
        tensors |= layer(f"{name}.ffn.0", hidden, width) | layer(f"{name}.ffn.2", width, hidden)
        tensors |= norm(f"{name}.norm3", width) | {f"{name}.modulation": Normal((1, 6, width), 0.02)}
    return tensors | layer("head.head", 64, width) | {"head.modulation": Normal((1, 2, width), 0.02)}


def t5xxl() -> Tensors:
    width, hidden = TEXT_WIDTH, 10240
    tensors = {"shared.weight": Normal((32128, width), 1.0), "encoder.final_layer_norm.weight": scale(width)}
    tensors["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = Normal((32, 64), 1.0)
    for name in (f"encoder.block.{index}.layer" for index in range(24)):
        for part in "qkvo":
            # T5 does not scale its attention scores, so its queries must be small.
            tensors[f"{name}.0.SelfAttention.{part}.weight"] = matrix(width, width, gain=1 / 8 if part == "q" else 1)
        for part, shape in (("wi_0", (hidden, width)), ("wi_1", (hidden, width)), ("wo", (width, hidden))):
            tensors[f"{name}.1.DenseReluDense.{part}.weight"] = matrix(*shape)
        tensors |= {f"{name}.{half}.layer_norm.weight": scale(width) for half in (0, 1)}
    return tensors


def clip_l() -> Tensors:
    width = POOLED_WIDTH
    tensors = norm("text_model.final_layer_norm", width) | {"text_projection.weight": matrix(width, width)}
    for name, rows in (("token", 49408), ("position", 77)):
        tensors[f"text_model.embeddings.{name}_embedding.weight"] = Normal((rows, width), 1.0)
    for name in (f"text_model.encoder.layers.{index}" for index in range(12)):
        for part in ("q", "k", "v", "out"):
            tensors |= layer(f"{name}.self_attn.{part}_proj", width, width)
        tensors |= layer(f"{name}.mlp.fc1", 4 * width, width) | layer(f"{name}.mlp.fc2", width, 4 * width)
        tensors |= norm(f"{name}.layer_norm1", width) | norm(f"{name}.layer_norm2", width)
    return tensors


def flux_vae() -> Tensors:
    def residual(name: str, inputs: int, outputs: int) -> Tensors:
        first = norm(f"{name}.norm1", inputs) | layer(f"{name}.conv1", outputs, inputs, 3, 3)
        second = norm(f"{name}.norm2", outputs) | layer(f"{name}.conv2", outputs, outputs, 3, 3)
        return first | second | (layer(f"{name}.nin_shortcut", outputs, inputs, 1, 1) if inputs != outputs else {})

    levels = list(enumerate((128, 256, 512, 512)))
    halves = (("encoder", "down", 2, levels, 3, 32), ("decoder", "up", 3, levels[::-1], 16, 3))
    tensors: Tensors = {}
    for half, way, blocks, order, inputs, outputs in halves:
        width = order[0][1]
        tensors |= layer(f"{half}.conv_in", width, inputs, 3, 3)
        for level, level_width in order:
            for block in range(blocks):
                tensors |= residual(f"{half}.{way}.{level}.block.{block}", width, level_width)
                width = level_width
            if level != order[-1][0]:
                tensors |= layer(f"{half}.{way}.{level}.{way}sample.conv", width, width, 3, 3)
        tensors |= residual(f"{half}.mid.block_1", 512, 512) | residual(f"{half}.mid.block_2", 512, 512)
        for part in ("q", "k", "v", "proj_out"):
            tensors |= layer(f"{half}.mid.attn_1.{part}", 512, 512, 1, 1)
        tensors |= norm(f"{half}.mid.attn_1.norm", 512) | norm(f"{half}.norm_out", width)
        tensors |= layer(f"{half}.conv_out", outputs, width, 3, 3)
    return stored_as("float32", tensors)


def block_linears(model: Tensors) -> Tensors:
    return {
        name.removesuffix(".weight"): tensor
        for name, tensor in model.items()
        if "blocks." in name and len(tensor.shape) == 2
    }


def scaled_fp8(model: Tensors, multiplies_in_fp8: bool) -> Tensors:
    """Both kinds are published. A marker of two elements asks for weights to be widened before each product."""
    tensors = model | {"scaled_fp8": Normal((0 if multiplies_in_fp8 else 2,), 0.0, dtype=FP8)}
    for name, weight in block_linears(model).items():
        # The type's largest value is 448, or seven deviations.
        tensors[f"{name}.weight"] = Normal(weight.shape, 64.0, dtype=FP8)
        step = weight.deviation / 64
        tensors[f"{name}.scale_weight"] = Normal((), step / 10, mean=step, dtype="float32")
        if multiplies_in_fp8:
            tensors[f"{name}.scale_input"] = Normal((), 0.0, mean=0.25, dtype="float32")
    return tensors


def mixed(model: Tensors) -> Tensors:
    """The ends, the norms and one large layer are in float32, some beside a bias that is not."""
    ends = ("img_in.", "final_layer.", "patch_embedding.", "head.")
    large = ("single_blocks.1.linear2.weight", "blocks.1.self_attn.o.weight")
    wide = {name: tensor for name, tensor in model.items() if name.startswith(ends) or "norm" in name or name in large}
    return model | stored_as("float32", wide)


def lora(model: Tensors, kohya: bool) -> Tensors:
    """Its keys are those of kohya's trainer, as is usual for Flux, or else of PEFT, as for Wan."""
    tensors: Tensors = {}
    for name, weight in block_linears(model).items():
        if name.endswith(".lin"):
            continue
        down, up = matrix(LORA_RANK, weight.shape[1]), matrix(weight.shape[0], LORA_RANK, gain=0.2)
        if kohya:
            key = "lora_unet_" + name.replace(".", "_")
            alpha = Normal((), 0.0, mean=LORA_RANK)
            tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": alpha}
        else:
            tensors |= {f"diffusion_model.{name}.lora_A.weight": down, f"diffusion_model.{name}.lora_B.weight": up}
    return stored_as("bfloat16", tensors)


def describe(name: str) -> tuple[str, Tensors]:
    """A model's path within the folder, and its tensors. ComfyUI fixes the sizes of the encoders and the VAE."""
    if name not in NAMES:
        raise ValueError(f"{name} is none of {', '.join(NAMES)}")
    if name in ("t5xxl", "clip_l"):
        return f"text_encoders/{name}.safetensors", t5xxl() if name == "t5xxl" else clip_l()
    if name == "flux_vae":
        return f"vae/{name}.safetensors", flux_vae()
    family, _, variant = name.partition("_")
    width, *blocks = SIZES[family]
    # With twice the blocks, a file in fp8 is as large as the others.
    blocks = [2 * count if "fp8" in variant else count for count in blocks]
    tensors = flux(width, *blocks) if family == "flux" else wan(width, *blocks)
    file = f"{name}.safetensors"
    if variant == "lora":
        return f"loras/{file}", lora(tensors, kohya=family == "flux")
    if variant == "fp8":
        tensors = stored_as(FP8, tensors)
    elif variant == "scaled_fp8":
        tensors = scaled_fp8(tensors, multiplies_in_fp8=family == "flux")
    return f"diffusion_models/{file}", tensors


def header(tensors: Tensors) -> bytes:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.size
        entries[name] = {"dtype": TYPES[tensor.dtype][0], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_file(path: str | Path, tensors: Tensors, seed: int = 0) -> None:
    """Streams the tensors through one buffer. The safetensors package would hold the whole file in memory first."""
    import torch

    # The package's own order, which aligns each tensor to its type.
    tensors = dict(sorted(tensors.items(), key=lambda item: (-TYPES[item[1].dtype][1], item[0])))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    random = torch.Generator(device)
    staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=device == "cuda")
    partial = f"{path}.{os.getpid()}.partial"
    with open(partial, "wb") as file:
        file.write(header(tensors))
        for name, tensor in tensors.items():
            random.manual_seed(zlib.crc32(name.encode(), seed))
            dtype = getattr(torch, tensor.dtype)
            for start in range(0, tensor.size, STAGING_BYTES):
                piece = staging[: tensor.size - start]
                values = torch.randn(len(piece) // dtype.itemsize, device=device, generator=random)
                # Beyond 448, fp8 has only NaN.
                values.mul_(tensor.deviation).add_(tensor.mean).clamp_(-448, 448)
                file.write(piece.copy_(values.to(dtype).view(torch.uint8)).numpy().data)
    os.replace(partial, path)


def write(folder: str | Path, names: Iterable[str]) -> dict[str, Path]:
    """Writes those that are missing, all at once. Gives the path of each."""
    import torch

    # One thread starts CUDA before the others use it.
    torch.empty(1, device="cuda" if torch.cuda.is_available() else "cpu")

    def write_one(name: str) -> tuple[str, Path]:
        file, tensors = describe(name)
        if not (path := Path(folder, file)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, tensors)
        return name, path

    with ThreadPoolExecutor(len(NAMES)) as threads:
        return dict(threads.map(write_one, dict.fromkeys(names)))


def sampler_inputs(family: str) -> tuple[tuple[int, ...], list[Any]]:
    """The latent's shape and the conditioning, for `comfy.sample.sample`."""
    import torch

    random = torch.Generator().manual_seed(1)
    text = torch.randn(1, 512, TEXT_WIDTH, generator=random)
    extras = {"pooled_output": torch.randn(1, POOLED_WIDTH, generator=random)} if family == "flux" else {}
    return LATENTS[family], [[text, extras]]


if __name__ == "__main__":
    write(sys.argv[1], sys.argv[2:])
