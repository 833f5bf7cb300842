"""Starting and stopping, headroom, usage and logging."""

import logging
import operator
from collections.abc import Iterable
from types import SimpleNamespace

import vramp
from vramp._library import prefer_hip
from vramp._pytorch import vendor

from . import _lib, _session
from .malloc_graph import record as record

# Clients may assign to these, so the package reads only `_session`.
lib: SimpleNamespace | None = _session.lib
devctxs: list[int] = [_session.devctx(device) for device in _session.devices]


def detect_vendor() -> str | None:
    return vendor()


def init(
    implementation: str | None = None, simple_vram_headroom: int | None = None, nvml_pressure: bool = False
) -> bool:
    """Loads vramp. It neither starts CUDA nor imports PyTorch.

    `nvml_pressure` has no effect, since vramp learns of other programs' memory from the driver.
    """
    global lib
    if _session.lib is None:
        if implementation not in (None, "cuda", "rocm"):
            _session.log.error("vramp supports cuda and rocm, not %s", implementation)
            return False
        if implementation == "rocm":
            prefer_hip()
        try:
            _session.lib = _lib.members()
        except OSError as error:
            _session.log.error("%s", error)
            return False
    lib = _session.lib
    if simple_vram_headroom is not None:
        _session.set_simple_headroom(simple_vram_headroom)
    return True


def _with_headroom(device: int | tuple[int, int]) -> tuple[int, int]:
    if not isinstance(device, tuple):
        return operator.index(device), 0
    if len(device) != 2:
        raise ValueError(f"a device is an index or (index, extra headroom), not {device!r}")
    return operator.index(device[0]), _session.checked_headroom(device[1])


def init_devices(device_ids: Iterable[int | tuple[int, int]]) -> bool:
    global devctxs
    if _session.lib is None:
        return False
    devices = dict(map(_with_headroom, device_ids))
    if _session.devices:
        _session.log.warning("the devices are initialised already, and stay as they are")
        return False
    if not devices:
        return False
    try:
        vramp.init()
        for device in devices:
            vramp.stats(device)
    except vramp.Error as error:
        _session.log.error("vramp cannot manage the GPU: %s", error)
        return False
    _session.devices = devices
    _session.apply_headroom()
    devctxs = [_session.devctx(device) for device in devices]
    # Through the root logger, so that no `set_log_` call can hide it.
    logging.getLogger().info("vramp %s is active in place of comfy-aimdo", vramp.version())
    return True


def init_device(device_id: int, extra_vram_headroom: int = 0) -> bool:
    return init_devices([(device_id, extra_vram_headroom)])


def deinit() -> None:
    """vramp stays attached, since live tensors are in its memory. Objects that exist keep working."""
    global lib, devctxs
    if any(_session.devices.values()):
        vramp.init(extra_headroom=0)
    lib, devctxs = None, []
    _session.lib, _session.devices = None, {}


def get_devctx(device_id: int) -> int:
    return _session.devctx(device_id)


def set_simple_vram_headroom(headroom: int) -> None:
    _session.checked_headroom(headroom)
    _session.require_init()
    _session.set_simple_headroom(headroom)


def get_simple_vram_headroom() -> int:
    _session.require_init()
    return _session.DEFAULT_HEADROOM if _session.simple_headroom is None else _session.simple_headroom


def get_total_vram_usage() -> int:
    return sum(map(_session.usage, _session.devices))


def analyze() -> None:
    for device in _session.devices:
        _session.log.debug("%s", vramp.stats(device))


def set_log_none() -> None:
    _session.log.setLevel(logging.CRITICAL + 1)


def set_log_critical() -> None:
    _session.log.setLevel(logging.CRITICAL)


def set_log_error() -> None:
    _session.log.setLevel(logging.ERROR)


def set_log_warning() -> None:
    _session.log.setLevel(logging.WARNING)


def set_log_info() -> None:
    _session.log.setLevel(logging.INFO)


def set_log_debug() -> None:
    _session.log.setLevel(logging.DEBUG)


set_log_verbose = set_log_vverbose = set_log_debug
