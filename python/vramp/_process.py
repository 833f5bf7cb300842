"""What concerns the whole process: attaching, settings, statistics and sleep."""

import ctypes

from . import _abi, _stats
from ._arguments import byte_count, c_string, device_number
from ._errors import Error, ErrorCode
from ._library import caused_by, check, library, take_callback_exception
from ._stats import Stats


def init(**settings: int | str | None) -> None:
    """Attaches vramp to this process, and changes the settings given. It may be repeated, and does not start CUDA.

    A setting has the name of its option of `vramp run`, as in `max_vram="8G"`, and `None` leaves it as it is. A size is
    a number of bytes, or text such as "80%" or "0=8G,1=20G". If one is refused, none changes.
    """
    entries = [_entry(name, value) for name, value in settings.items() if value is not None]
    named = (ctypes.c_char_p * (len(entries) + 1))(*entries)
    take_callback_exception()
    check(library().vramp_init(_abi.Settings(ctypes.sizeof(_abi.Settings), named=named)))
    # A lower cap evicts as far as it can, and to the library that is success.
    if (cause := take_callback_exception()) is not None:
        message = "the settings were changed, but a page-out callback failed"
        raise caused_by(Error(ErrorCode.CALLBACK_FAILED, message), cause)


def _entry(name: str, value: int | str) -> bytes:
    return c_string(f"{name}={value if isinstance(value, str | bool) else byte_count(value, name)}", name)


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
