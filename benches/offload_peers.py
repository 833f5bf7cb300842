"""The peers' ways to run a model under a cap. Each takes a model on the CPU and the bytes that its weights may use."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable

import torch
from torch import nn


def with_accelerate(model: nn.Module, room: int) -> nn.Module:
    from accelerate import dispatch_model, infer_auto_device_map

    whole = list(getattr(model, "_no_split_modules", None) or ["TransformerBlock"])
    placement = infer_auto_device_map(model, {0: room, "cpu": 1 << 40}, no_split_module_classes=whole)
    return dispatch_model(model, placement, main_device=0)


def with_diffusers(model: nn.Module, room: int) -> nn.Module:
    """Group offloading has no budget, and streams every block."""
    from diffusers.hooks import apply_group_offloading

    # It looks for blocks only among a model's own children.
    grouping = {"offload_type": "block_level", "num_blocks_per_group": 1}
    if hasattr(model, "generate"):
        grouping = {"offload_type": "leaf_level"}
    apply_group_offloading(model, torch.device("cuda"), use_stream=True, record_stream=True, **grouping)
    return model


def with_mmgp(model: nn.Module, room: int) -> nn.Module:
    from mmgp import offload

    options = {"pinnedMemory": True, "asyncTransfers": True, "quantizeTransformer": False, "verboseLevel": 0}
    with contextlib.redirect_stdout(sys.stderr):
        offload.all({"transformer": model}, budgets={"transformer": room >> 20}, **options)
    return model


class StagingSlot:
    def __init__(self, size: int) -> None:
        self.bytes = torch.empty(size, dtype=torch.uint8, device="cuda")
        self.filled, self.consumed = torch.cuda.Event(), torch.cuda.Event()


class AimdoStack(nn.Module):
    """Blocks below the watermark stay resident, and the others pass through two staging slots on a second stream."""

    def __init__(self, stack: nn.Module, room: int) -> None:
        from comfy_aimdo import model_vbar
        from comfy_aimdo.torch import aimdo_to_tensor

        super().__init__()
        self.api, self.wrap = model_vbar, aimdo_to_tensor
        self.layers = stack.layers
        flat = (nn.utils.parameters_to_vector(layer.parameters()) for layer in self.layers)
        self.sources = [weights.view(torch.uint8).pin_memory() for weights in flat]
        size = self.sources[0].nbytes
        self.slots, self.copies = [StagingSlot(size), StagingSlot(size)], torch.cuda.Stream()
        self.region = model_vbar.ModelVBAR(2 * size * len(self.layers), 0)
        self.ranges = [self.region.alloc(size) for _ in self.layers]
        self.region.set_watermark(room - len(self.slots) * size)
        self.loaded: dict[int, tuple[object, torch.Tensor]] = {}

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        for index in range(len(self.layers)):
            signature = self.api.vbar_fault(self.ranges[index])
            hidden = self.staged(index, hidden) if signature is None else self.resident(index, signature, hidden)
        return hidden

    def resident(self, index: int, signature: object, hidden: torch.Tensor) -> torch.Tensor:
        if index not in self.loaded or not self.api.vbar_signature_compare(signature, self.loaded[index][0]):
            weights = self.wrap(self.ranges[index], torch.device("cuda", 0))
            self.loaded[index] = signature, weights.copy_(self.sources[index])
        hidden = self.run_layer(index, self.loaded[index][1], hidden)
        self.api.vbar_unpin(self.ranges[index])
        return hidden

    def staged(self, index: int, hidden: torch.Tensor) -> torch.Tensor:
        self.slots.reverse()
        slot = self.slots[0]
        with torch.cuda.stream(self.copies):
            slot.consumed.wait()
            slot.bytes.copy_(self.sources[index], non_blocking=True)
            slot.filled.record()
        slot.filled.wait()
        hidden = self.run_layer(index, slot.bytes, hidden)
        slot.consumed.record()
        return hidden

    def run_layer(self, index: int, weights: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        nn.utils.vector_to_parameters(weights.view(torch.bfloat16), self.layers[index].parameters())
        return self.layers[index](hidden)


PEERS: dict[str, Callable[[nn.Module, int], nn.Module]] = {
    "accelerate": with_accelerate,
    "diffusers": with_diffusers,
    "mmgp": with_mmgp,
    "comfy-aimdo": AimdoStack,
    # The process has spill on, and the cap.
    "spill": lambda model, room: model.cuda(),
}
