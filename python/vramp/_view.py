"""Device bytes in the form that array libraries can wrap."""

from dataclasses import dataclass, field
from typing import Any

from ._arguments import Size, byte_range, invalid
from ._lender import Lender, Loan
from ._resource import Resource


@dataclass(frozen=True)
class DeviceView:
    """A range of device memory, which `torch.as_tensor(view, device="cuda")` wraps as `uint8` without a copy.

    It keeps its owner from being collected, and a scratch buffer's memory. It neither backs nor pins a weight.
    """

    address: int
    size: int
    _owner: object = field(repr=False, compare=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if isinstance(self._owner, Resource):
            self._owner._check_open()
        return {"version": 3, "shape": (self.size,), "strides": None, "typestr": "|u1", "data": (self.address, False)}


def view_within(owner: Resource, base: int, limit: int, offset: Size, size: Size | None) -> DeviceView:
    owner._check_open()
    offset, length = byte_range(offset, 0 if size is None else size)
    if size is None:
        length = max(limit - offset, 0)
    if length == 0 or offset + length > limit:
        raise invalid(f"{length} bytes at offset {offset} is not a range within {limit} bytes")
    return DeviceView(base + offset, length, Loan(owner, offset + length) if isinstance(owner, Lender) else owner)
