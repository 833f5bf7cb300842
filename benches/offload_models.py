"""The models of the offload benchmark. They have random weights, and all but the blocks come from `from_pretrained`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from device import GIB, MIB
from offload import MODELS_VARIABLE
from torch import nn
from torch.nn import functional

WIDTH, HEADS = 3072, 24
Workload = Callable[[nn.Module], torch.Tensor]


@dataclass
class Subject:
    model: nn.Module
    workloads: dict[str, Workload]
    # The passes through the model that one call of a workload makes.
    passes: int = 1
    fixed_cap: int | None = None
    # Where `from_pretrained` finds it.
    folder: Path | None = None

    def __post_init__(self) -> None:
        self.weight_bytes = sum(tensor.nbytes for tensor in self.model.state_dict().values())
        self.kind = type(self.model)

    def from_pretrained(self) -> nn.Module:
        return self.kind.from_pretrained(self.folder, torch_dtype=torch.bfloat16)

    @property
    def cap(self) -> int:
        return self.fixed_cap or self.weight_bytes // 2


class TransformerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.expand = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.contract = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def attend(self, hidden: torch.Tensor) -> torch.Tensor:
        parts = self.attention_in(hidden).chunk(3, dim=-1)
        by_head = [part.unflatten(-1, (HEADS, -1)).transpose(0, 1)[None] for part in parts]
        return self.attention_out(functional.scaled_dot_product_attention(*by_head)[0].transpose(0, 1).flatten(1))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.attend(functional.layer_norm(hidden, [WIDTH]))
        return hidden + self.contract(functional.gelu(self.expand(functional.layer_norm(hidden, [WIDTH]))))


class BlockStack(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(TransformerBlock().bfloat16() for _ in range(depth))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


def blocks() -> Subject:
    def on(tokens: int) -> Workload:
        return lambda model: model(inputs[:tokens])

    torch.manual_seed(0)
    with torch.device("cuda"):
        # The inputs first, or they would keep a segment that the model has used.
        inputs, model = torch.randn(8192, WIDTH, dtype=torch.bfloat16), BlockStack(40)
    return Subject(model, {f"40 blocks, {tokens:,} tokens": on(tokens) for tokens in (1024, 4096, 8192)}, 1, 5 * GIB)


def saved(name: str, build: Callable[[], nn.Module]) -> Path:
    """The first process that needs a model writes it."""
    folder = Path(os.environ[MODELS_VARIABLE], name)
    if not folder.exists():
        with torch.device("cuda"):
            build().bfloat16().save_pretrained(folder, max_shard_size="4GB")
        torch.manual_seed(0)
    return folder


def language_model(name: str, config: object) -> tuple[nn.Module, Path]:
    from transformers import AutoModelForCausalLM

    folder = saved(name, lambda: AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    return AutoModelForCausalLM.from_pretrained(folder).cuda(), folder


def llama(new_tokens: int = 16) -> Subject:
    from transformers import LlamaConfig

    sizes = {"hidden_size": WIDTH, "intermediate_size": 8192, "num_hidden_layers": 20, "num_attention_heads": HEADS}
    model, folder = language_model("llama", LlamaConfig(**sizes, vocab_size=32000, num_key_value_heads=8))
    prompt = torch.randint(3, 32000, (1, 32), device="cuda")

    def decode(model: nn.Module) -> torch.Tensor:
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        outputs = {"output_logits": True, "return_dict_in_generate": True}
        mask = torch.ones_like(prompt)
        result = model.generate(prompt, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths, **outputs)
        return torch.cat(result.logits)

    return Subject(model, {"Llama decoding": decode}, new_tokens, folder=folder)


def experts() -> Subject:
    from transformers import Qwen3MoeConfig

    def on(length: int) -> Workload:
        return lambda model: model(prompt[:, :length], use_cache=False, logits_to_keep=1).logits

    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 12, "num_attention_heads": 16}
    config = Qwen3MoeConfig(**sizes, vocab_size=32000, num_experts=64, num_experts_per_tok=4)
    model, folder = language_model("experts", config)
    prompt = torch.randint(3, 32000, (1, 4096), device="cuda")
    workloads = {f"Experts, {length:,} token{'s' * (length > 1)}": on(length) for length in (1, 512, 4096)}
    return Subject(model, workloads, fixed_cap=3584 * MIB, folder=folder)


def flux(double_blocks: int, single_blocks: int, quantised: str = "") -> Subject:
    from diffusers import BitsAndBytesConfig, FluxTransformer2DModel

    name, sizes = f"Flux, {double_blocks + single_blocks} blocks", (double_blocks, single_blocks)
    folder = saved(name, lambda: FluxTransformer2DModel(**dict(zip(("num_layers", "num_single_layers"), sizes))))
    # Before the model, or they would keep the one segment that `from_pretrained` makes for it.
    image_tokens, text_tokens = 4096, 512
    with torch.device("cuda"):
        inputs = {
            "hidden_states": torch.randn(1, image_tokens, 64).bfloat16(),
            "encoder_hidden_states": torch.randn(1, text_tokens, 4096).bfloat16(),
            "pooled_projections": torch.randn(1, 768).bfloat16(),
            "timestep": torch.tensor([0.5]),
            "img_ids": torch.rand(image_tokens, 3) * 64,
            "txt_ids": torch.zeros(text_tokens, 3),
        }
    options = {"torch_dtype": torch.bfloat16, "device_map": "cuda"}
    if quantised == "NF4":
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **nf4)
    model = FluxTransformer2DModel.from_pretrained(folder, **options)
    if quantised == "int8":
        from optimum import quanto

        quanto.quantize(model, weights=quanto.qint8)
        quanto.freeze(model)
    workloads = {f"{name}, {quantised}".rstrip(", "): lambda model: model(**inputs).sample}
    return Subject(model, workloads, folder=None if quantised else folder)
