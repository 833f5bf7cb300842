"""Wraps part of a region as a tensor while no memory is behind it, and uses that tensor after a fault."""

import json

import torch

import vramp

OFFSET, SIZE = 40 << 20, 30 << 20

vramp.init()
expected = torch.randint(256, (SIZE,), dtype=torch.uint8, device="cuda")
region, results = vramp.Region(128 << 20), {}
for state in ("never backed", "evicted"):
    tensor = torch.as_tensor(region.view(OFFSET, SIZE), device="cuda")
    resident = region.stats().resident_bytes
    with region.pinned(OFFSET, SIZE, torch.cuda.current_stream()) as signature:
        assert signature is not None
        equal = torch.equal(tensor.copy_(expected), expected)
    in_place = tensor.data_ptr() == region.base + OFFSET
    results[state] = {
        "device": str(tensor.device),
        "in_place": in_place,
        "resident_when_wrapped": resident,
        "equal": equal,
    }
    region.evict()
    region.prioritize()
print(json.dumps(results))
