"""What concerns the whole process: attaching, settings, statistics and sleep."""

import ctypes

from . import _abi, _stats
from ._arguments import byte_count, c_string, device_number
from ._errors import Error, ErrorCode
from ._library import caused_by, check, library, take_callback_exception
from ._stats import Stats


def init(
    *, max_vram: int | str | None = None, headroom: int | str | None = None, max_host: int | str | None = None
) -> None:
    """Attaches vramp to this process, and changes the settings given. It may be repeated, and does not start CUDA.

    A size is a number of bytes, or text such as "8G", "80%" or "0=8G,1=20G". A `max_vram` of 0 removes the cap,
    and a `max_host` of 0 restores the default.
    """
    sizes = _text(max_vram, "max_vram"), _text(headroom, "headroom"), _text(max_host, "max_host")
    settings = _abi.Settings(ctypes.sizeof(_abi.Settings), *sizes)
    take_callback_exception()
    check(library().vramp_init(settings))
    # A lower cap evicts as far as it can, and to the library that is success.
    if (cause := take_callback_exception()) is not None:
        message = "the settings were changed, but a page-out callback failed"
        raise caused_by(Error(ErrorCode.CALLBACK_FAILED, message), cause)


def _text(size: int | str | None, name: str) -> bytes | None:
    if size is None:
        return None
    return c_string(size if isinstance(size, str) else str(byte_count(size, name)), name)


def stats(device: int = 0) -> Stats:
    """A device's figures. They are zero until vramp has been used on it."""
    return _stats.read(Stats, library().vramp_stats, device_number(device))


def trim() -> None:
    """Returns all idle memory to the driver, on every device."""
    check(library().vramp_trim())


def sleep() -> None:
    """Gives all of vramp's device memory back, on every device. Queue no work from now until `wake()`.

    Weights that can be loaded again are dropped, and the rest is kept on the host.
    """
    check(library().vramp_sleep())


def wake() -> None:
    """Restores the memory at the same addresses. A device that has no room stays asleep, and this can be repeated."""
    check(library().vramp_wake())


def version() -> str:
    """The version of the library that is loaded."""
    return str(library().vramp_version().decode())
