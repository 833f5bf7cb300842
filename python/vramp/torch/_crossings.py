"""Estimates a use's crossings, as `_habit` defines them, from shapes alone. The routing is on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ._habit import UNKNOWN
from ._view import WeightView

# Each takes its table first. The number is the position of the indexes, and that of the dimension that they run along.
GATHERS = {
    "aten::embedding": (1, None),
    "aten::_embedding_bag": (1, None),
    "aten::_embedding_bag_forward_only": (1, None),
    "aten::index_select": (2, 1),
}
# Each takes rows that are sorted by expert, and then a matrix for every expert.
GROUPED_PRODUCTS = {
    "aten::_grouped_mm",
    "aten::_scaled_grouped_mm",
    "aten::_scaled_grouped_mm_v2",
    "transformers::grouped_mm_fallback",
}
# A product reads its matrix again for about this many rows, since the GPU does not cache the host's memory.
ROWS_PER_READING = 256
# Past this many rows for each, nearly every expert has some.
ROWS_THAT_REACH_AN_EXPERT = 2
LARGEST_SMALL_PART = 1 / 8


def crossings_of(operator: str, args: Sequence[Any], view: WeightView) -> float:
    part = view.nbytes / view._weight.size
    if operator in GROUPED_PRODUCTS and view is args[1] and (args[0].dim(), view.dim()) == (2, 3):
        rows: float = args[0].shape[0] / max(view.shape[0], 1)
        return 1 - math.exp(-rows) if rows <= ROWS_THAT_REACH_AN_EXPERT else 1 + rows / ROWS_PER_READING
    if args and view is args[0] and (gathered := _gathered(operator, args)) is not None:
        return float(part * gathered)
    if part > LARGEST_SMALL_PART:
        return UNKNOWN
    # Such as one expert's matrix. With many rows, the other experts will be read several times as well.
    others = (arg for arg in args if isinstance(arg, torch.Tensor) and arg is not view and arg.dim() > 1)
    return 1.0 if any(math.prod(other.shape[:-1]) > ROWS_PER_READING for other in others) else float(part)


def _gathered(operator: str, args: Sequence[Any]) -> float | None:
    """How much of its table the operator copies, if it is one that picks by index."""
    table = args[0]
    if not table.numel() or not table.dim():
        return None
    if operator in GATHERS:
        indexes, dimension = GATHERS[operator]
        return float(args[indexes].numel() / table.shape[0 if dimension is None else args[dimension]])
    if operator != "aten::index":
        return None
    used = [(index, length) for index, length in zip(args[1], table.shape) if index is not None]
    if not used or any(index.dtype in (torch.bool, torch.uint8) for index, _ in used):
        return None
    return float(max(index.numel() for index, _ in used) / math.prod(length for _, length in used))
