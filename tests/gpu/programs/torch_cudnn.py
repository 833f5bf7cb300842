"""Trains through cuDNN's convolutions, batch normalisation and recurrent layers, with workspaces of changing sizes."""

import json
import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch
from digests import digest
from torch import nn


def gradients(model, output):
    output.float().square().sum().backward()
    torch.cuda.empty_cache()
    return digest(output, *(parameter.grad for parameter in model.parameters()))


torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
results = {"convolution": [], "recurrent": []}

model = nn.Sequential(nn.Conv2d(8, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.ConvTranspose2d(64, 8, 4, 2)).cuda()
for side, layout in ((96, torch.contiguous_format), (57, torch.channels_last)):
    images = torch.randn(16, 8, side, side, device="cuda").contiguous(memory_format=layout)
    assert torch.backends.cudnn.is_acceptable(images)
    results["convolution"].append(gradients(model, model(images)))

model = nn.LSTM(256, 256, 2).cuda()
for length in (64, 17):
    results["recurrent"].append(gradients(model, model(torch.randn(length, 32, 256, device="cuda"))[0]))
print(json.dumps(results))
