"""Fills the device until PyTorch raises, lets go, and does the same again."""

import json

import torch


def fill():
    held = []
    try:
        while len(held) < 64:
            held.append(torch.full((256 << 20,), len(held), dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        return [int(tensor[-1]) for tensor in held]


print(json.dumps({"total": torch.cuda.mem_get_info()[1], "fills": [fill(), fill()]}))
