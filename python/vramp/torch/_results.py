"""Guards the views that an operation returns."""

from __future__ import annotations

from typing import Any

import torch

from ._errors import unsupported
from ._view import WeightView
from ._weight import Storages

SPARSE_PARTS = {
    torch.sparse_coo: ("_values", "_indices"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("values", "crow_indices", "col_indices")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("values", "ccol_indices", "row_indices")),
}


def guard_views(result: Any, storages: Storages, kind: type[WeightView]) -> Any:
    """It goes by the storage, since some operators return views without saying so."""
    if type(result) in (list, tuple):
        return type(result)(guard_views(item, storages, kind) for item in result)
    if not isinstance(result, torch.Tensor) or isinstance(result, WeightView):
        return result
    for part in _dense_parts(result):
        address = torch._C._storage_address(part) if torch._C._has_storage(part) else None
        for weight, storage in storages.items():
            if address == storage._cdata:
                if part is not result or result.is_nested:
                    raise unsupported(weight.no_address)
                guarded = kind.of(weight, result)
                guarded._unguarded = result if storage is weight.mapped else None
                return guarded
    return result


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A sparse tensor or a wrapper keeps the tensors that it was made from, and reads them with no guard."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for value in inner if isinstance(value, torch.Tensor) for part in _dense_parts(value)]
    if (parts := SPARSE_PARTS.get(tensor.layout)) is not None:
        return [getattr(tensor, name)() for name in parts]
    return [tensor]
