"""Sleeps and wakes twice with 16 GiB live, and replays a CUDA graph after each."""

import json

import torch

import vramp

tensors = [torch.full((1 << 28,), index, dtype=torch.int32, device="cuda") for index in range(16)]
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    tensors[0].add_(100)
held = []
for _ in range(2):
    torch.cuda.synchronize()
    vramp.sleep()
    held.append(vramp.stats().held_bytes)
    vramp.wake()
    graph.replay()
print(json.dumps({"held": held, "ranges": [[int(end) for end in tensor.aminmax()] for tensor in tensors]}))
