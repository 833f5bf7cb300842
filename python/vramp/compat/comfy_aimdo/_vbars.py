"""The VBARs that are alive. They are kept here so that reloading `model_vbar` loses none."""

from __future__ import annotations

import weakref
from typing import Protocol


class Vbar(Protocol):
    device: int

    def set_watermark_limit(self, size_bytes: int) -> None: ...

    def get_residency(self) -> list[int]: ...


by_address: weakref.WeakValueDictionary[int, Vbar] = weakref.WeakValueDictionary()


def reset_limits(device: int | None = None) -> None:
    for vbar in [reference() for reference in by_address.valuerefs()]:
        if vbar is not None and device in (None, vbar.device):
            vbar.set_watermark_limit(0)
