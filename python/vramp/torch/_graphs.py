"""Refuses to replay a CUDA graph once the weights that it reads are no longer held. A replay passes no guard."""

from __future__ import annotations

import functools
from typing import Any

import torch

from . import _holds
from ._errors import unsupported


@functools.cache
def watch_graphs() -> None:
    end_capture, replay = torch.cuda.CUDAGraph.capture_end, torch.cuda.CUDAGraph.replay

    @functools.wraps(end_capture)
    def end_capture_noting_holds(graph: Any) -> None:
        graph._vramp_holds = _holds.take_captured()
        end_capture(graph)

    @functools.wraps(replay)
    def replay_if_held(graph: Any) -> None:
        if not all(hold.locked() for hold in getattr(graph, "_vramp_holds", ())):
            raise unsupported("this CUDA graph reads offloaded weights, and its `vramp.torch.held` block has ended")
        replay(graph)

    torch.cuda.CUDAGraph.capture_end, torch.cuda.CUDAGraph.replay = end_capture_noting_holds, replay_if_held
