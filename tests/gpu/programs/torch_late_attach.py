"""Trains a model. Given `attach`, it attaches vramp halfway, with tensors live and work queued."""

import dataclasses
import json
import os
import sys

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch
from digests import digest
from torch import nn

import vramp


def train(*batch_sizes):
    for rows in batch_sizes:
        model(torch.randn(rows, 1024, device="cuda")).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                # New storage, so that memory from before the attach is freed after it.
                parameter.data = parameter - 0.01 * parameter.grad
        model.zero_grad()


attaching = sys.argv[1] == "attach"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1024, 4096), nn.Tanh(), nn.Linear(4096, 1024)).cuda()
train(512, 2048)
if attaching:
    vramp.init(max_vram="4G")
train(8192, 100)
torch.cuda.empty_cache()
train(4096, 16384)
stats = dataclasses.asdict(vramp.stats()) if attaching else None
print(json.dumps({"weights": digest(*model.parameters()), "total": torch.cuda.mem_get_info()[1], "stats": stats}))
