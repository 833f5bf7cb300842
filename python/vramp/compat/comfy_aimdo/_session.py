"""The process's state. It is kept here so that reloading a public module loses none of it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar

import vramp

from . import _pytorch

DEFAULT_HEADROOM = 256 << 20
MOST_HEADROOM = 1 << 60
Made = TypeVar("Made")

# Not named after this package, whose loggers a client may have silenced.
log = logging.getLogger("vramp.comfyui")
lib: SimpleNamespace | None = None
# The extra headroom of each device that has been initialised.
devices: dict[int, int] = {}
# `None` leaves vramp's own setting in force.
simple_headroom: int | None = None


def require_init() -> None:
    if lib is None:
        raise RuntimeError("comfy_aimdo.control.init() has not been called")


def devctx(device: int) -> int:
    if device not in devices:
        raise RuntimeError(f"device {device} has not been initialised; call comfy_aimdo.control.init_devices()")
    return device + 1


def device_of(devctx: int) -> int:
    return int(getattr(devctx, "value", devctx)) - 1


def lib_attribute(name: str) -> SimpleNamespace | None:
    """A module's `__getattr__`. Clients test `lib` to see whether the package is ready."""
    if name != "lib":
        raise AttributeError(name)
    return lib


def checked_headroom(size: int) -> int:
    if not 0 <= int(size) <= MOST_HEADROOM:
        raise ValueError(f"a headroom must be from 0 to 2**60 bytes, not {size}")
    return int(size)


def set_simple_headroom(size: int) -> None:
    global simple_headroom
    simple_headroom = checked_headroom(size)
    apply_headroom()


def apply_headroom() -> None:
    if devices:
        extras = ",".join(f"{device}={extra}b" for device, extra in devices.items() if extra)
        vramp.init(reserve=None if simple_headroom is None else f"{simple_headroom}b", extra_headroom=extras or None)


def on_device(device: int, make: Callable[[], Made]) -> Made:
    """vramp starts no context, and ComfyUI initialises devices that PyTorch has not used yet."""
    devctx(device)
    try:
        return make()
    except vramp.Error as error:
        if error.code != vramp.ErrorCode.NO_CONTEXT or not _pytorch.start_context(device):
            raise
    return make()


def usage(device: int) -> int:
    stats = vramp.stats(device)
    return stats.weight_bytes + stats.scratch_bytes + stats.graph_bytes + stats.heap_used_bytes + stats.driver_bytes
