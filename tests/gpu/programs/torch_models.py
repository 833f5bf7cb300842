"""Ordinary PyTorch work, made deterministic. It prints a digest of each result, and knows nothing of vramp."""

import json
import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch
from digests import digest
from torch import nn


def transformer():
    layer = nn.TransformerEncoderLayer(512, 8, 2048, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).cuda()


def inference():
    model = transformer().eval()
    with torch.no_grad():
        return digest(*(model(torch.randn(16, length, 512, device="cuda")) for length in (512, 77, 1024)))


def training():
    model = transformer()
    optimizer = torch.optim.AdamW(model.parameters())
    for length in (256, 100, 512) * 3:
        model(torch.randn(16, length, 512, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if length == 100:
            torch.cuda.empty_cache()
    return digest(*model.parameters())


def convolution():
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3)).cuda()
    model(torch.randn(16, 3, 128, 128, device="cuda")).square().mean().backward()
    return digest(*(parameter.grad for parameter in model.parameters()))


def several_streams():
    main, side, total = torch.cuda.current_stream(), torch.cuda.Stream(), torch.zeros(2048, 2048, device="cuda")
    for _ in range(30):
        with torch.cuda.stream(side):
            product = torch.randn(2048, 2048, device="cuda") @ torch.randn(2048, 2048, device="cuda")
        main.wait_stream(side)
        product.record_stream(main)
        total += product @ product
    return digest(total)


def cuda_graph():
    model, tokens = transformer().eval(), torch.randn(4, 128, 512, device="cuda")
    graph, outputs = torch.cuda.CUDAGraph(), []
    with torch.no_grad():
        model(tokens)
        with torch.cuda.graph(graph):
            output = model(tokens)
        for _ in range(5):
            tokens.normal_()
            bystander = torch.ones(8 << 20, device="cuda")
            graph.replay()
            outputs += [output.clone(), bystander.sum()]
    return digest(*outputs)


torch.use_deterministic_algorithms(True)
results = {}
for work in (inference, training, convolution, several_streams, cuda_graph):
    torch.manual_seed(0)
    results[work.__name__] = work()
print(json.dumps(results))
