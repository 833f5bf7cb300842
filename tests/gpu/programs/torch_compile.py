"""Runs a function as Triton kernels inside CUDA graphs. Small whole numbers keep it exact, whatever is autotuned."""

import json

import torch
from digests import digest
from torch._dynamo.utils import counters


def layer(x, weight):
    return (torch.relu(x @ weight) % 7 + x).sum(dim=1)


def whole_numbers():
    return torch.randint(-3, 4, (2048, 2048), device="cuda").float()


torch.manual_seed(0)
compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
weight, results = whole_numbers(), {"compiled": [], "eager": []}
# The first call warms up, the second captures, and the rest replay.
for _ in range(5):
    x = whole_numbers()
    torch.compiler.cudagraph_mark_step_begin()
    results["compiled"].append(digest(compiled(x, weight)))
    results["eager"].append(digest(layer(x, weight)))
    torch.cuda.empty_cache()
print(json.dumps(results | {"graphs_skipped": counters["inductor"]["cudagraph_skips"]}))
