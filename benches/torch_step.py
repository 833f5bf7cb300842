"""Step time and peak device memory of an unmodified PyTorch program. It knows nothing of vramp."""

from __future__ import annotations

import json
import statistics
import time

import torch
from smi import device_memory

WIDTH, LAYERS, BATCH, VOCABULARY = 2048, 8, 16, 32000
LENGTHS = (1024, 384, 896, 512, 1000, 700)
WARM_UP_ROUNDS, TIMED_ROUNDS = 2, 5


def measure() -> dict[str, float]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        layer = torch.nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, dropout=0.0, batch_first=True)
        blocks = torch.nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
        model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, WIDTH), blocks, torch.nn.Linear(WIDTH, VOCABULARY))
        batches = [torch.randint(VOCABULARY, (BATCH, length)) for length in LENGTHS]
    optimizer = torch.optim.AdamW(model.parameters())

    def step(tokens: torch.Tensor, task: str) -> None:
        with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(task == "training"):
            loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        if task == "training":
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    figures = {}
    for task in ("inference", "training"):
        peak, rounds = 0, []
        for _ in range(WARM_UP_ROUNDS + TIMED_ROUNDS):
            start = time.perf_counter()
            for tokens in batches:
                step(tokens, task)
            torch.cuda.synchronize()
            rounds.append((time.perf_counter() - start) / len(batches))
            peak = max(peak, device_memory("used"))
        figures[f"{task} step, ms"] = statistics.median(rounds[WARM_UP_ROUNDS:]) * 1e3
        figures[f"{task} peak, MiB"] = peak / 2**20
        torch.cuda.empty_cache()
    return figures


if __name__ == "__main__":
    print(json.dumps(measure()))
