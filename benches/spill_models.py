"""Ordinary PyTorch programs, which know nothing of vramp. They print the time and a digest of every pass."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
)

Pass = Callable[[], torch.Tensor]
Rows = Iterator[tuple[str, Pass]]
VOCABULARY, CLASSES, IMAGES = 32000, 1000, 96
# A row that is very slow stops early, with at least this many passes.
FEWEST_PASSES, SECONDS_FOR_EACH_PASS = 4, 0.6


def on_the_device(config: LlamaConfig | Qwen3MoeConfig, dtype: torch.dtype) -> LlamaForCausalLM | Qwen3MoeForCausalLM:
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def some_tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(3, VOCABULARY, (batch, length)).to("cuda")


def prompts(model: nn.Module, *lengths: int) -> Rows:
    def reading(tokens: torch.Tensor) -> Pass:
        return lambda: model(tokens, use_cache=False, logits_to_keep=1).logits

    model.eval().requires_grad_(False)
    for length in lengths:
        yield f"{length:,} token{'s' * (length > 1)}", reading(some_tokens(1, length))


def llama(layers: int = 16) -> Rows:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    return prompts(on_the_device(config, torch.bfloat16), 1, 512, 4096)


def moe() -> Rows:
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=12,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_attention_heads=16,
        num_experts=64,
        num_experts_per_tok=4,
    )
    return prompts(on_the_device(config, torch.bfloat16), 1, 512)


def step(optimiser: torch.optim.Optimizer, loss: torch.Tensor) -> torch.Tensor:
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    return loss.detach()


def train() -> Rows:
    """The optimiser's state is what overflows."""
    torch.use_deterministic_algorithms(True)
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=12, hidden_size=2048, intermediate_size=5632, num_attention_heads=16
    )
    model, batch = on_the_device(config, torch.float32), some_tokens(2, 512)
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
    forward = torch.autocast("cuda", dtype=torch.bfloat16)(model)
    yield "AdamW", lambda: step(adamw, forward(input_ids=batch, labels=batch, use_cache=False).loss)


def resnet() -> Rows:
    """Activations are what overflows."""
    torch.use_deterministic_algorithms(True)
    model = ResNetForImageClassification(ResNetConfig(num_labels=CLASSES)).cuda()
    images, labels = torch.randn(IMAGES, 3, 224, 224).cuda(), torch.randint(CLASSES, (IMAGES,)).cuda()
    sgd = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    yield f"{IMAGES} images", lambda: step(sgd, model(images, labels=labels).loss)


def measure(one_pass: Pass, passes: int) -> dict[str, object]:
    seconds: list[float] = []
    digests = []
    torch.cuda.synchronize()
    while len(seconds) < passes and (len(seconds) < FEWEST_PASSES or sum(seconds) < passes * SECONDS_FOR_EACH_PASS):
        start = time.perf_counter()
        answer = one_pass().cpu()
        seconds.append(time.perf_counter() - start)
        digests.append(hashlib.sha256(answer.float().numpy().tobytes()).hexdigest())
    return {"seconds": seconds, "digests": digests, "peak_bytes": torch.cuda.max_memory_reserved()}


def main() -> None:
    workloads: dict[str, Callable[[], Rows]] = {each.__name__: each for each in (llama, moe, train, resnet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("passes", type=int)
    parser.add_argument("--on-cue", action="store_true", help="after the imports, print a line and wait for one")
    options = parser.parse_args()
    torch.manual_seed(0)
    # cuDNN's attention plans again for every length, which takes longer than a short pass.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if options.on_cue:
        print("ready", flush=True)
        if not sys.stdin.readline():
            return
    print(json.dumps({row: measure(one_pass, options.passes) for row, one_pass in workloads[options.workload]()}))


if __name__ == "__main__":
    main()
