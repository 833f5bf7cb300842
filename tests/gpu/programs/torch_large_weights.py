"""Decodes a few tokens through 2 GiB of weights, and knows nothing of vramp."""

import json

import torch
from digests import digest

torch.manual_seed(0)
layers = [torch.nn.Linear(8192, 8192, device="cuda", dtype=torch.float16) for _ in range(16)]
token = torch.ones(1, 8192, device="cuda", dtype=torch.float16)
with torch.inference_mode():
    for layer in layers * 4:
        token = torch.nn.functional.layer_norm(layer(token), [8192])
print(json.dumps({"token": digest(token)}))
