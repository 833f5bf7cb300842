"""Loads the shared library, and turns its result codes into exceptions."""

import ctypes
import functools
import os
import sys
import threading
from pathlib import Path

from . import _abi, _pytorch
from ._errors import Error, ErrorCode

NAME = "vramp.dll" if sys.platform == "win32" else "libvramp.so"
# These two are needed before the library, which reads every other setting, is loaded.
PATH_VARIABLE = "VRAMP_LIBRARY"
DRIVER_VARIABLE = "VRAMP_DRIVER"

_this_thread = threading.local()


@functools.cache
def library() -> ctypes.CDLL:
    if _pytorch.vendor() == "rocm":
        prefer_hip()
    loaded = _open()
    try:
        _abi.declare(loaded)
    except AttributeError as error:
        raise OSError(f"the library that was loaded is not vramp, or is older than this package: {error}") from None
    return loaded


def _variable(name: str) -> str:
    """Without the space and the quotes that an env file leaves around it."""
    return os.environ.get(name, "").strip().strip("\"'").strip()


def prefer_hip() -> None:
    """It must be the very copy that PyTorch will load."""
    if _variable(DRIVER_VARIABLE).lower() in ("", "auto"):
        os.environ[DRIVER_VARIABLE] = str(_pytorch.bundled_hip() or "hip")


def _already_loaded() -> ctypes.CDLL | None:
    if sys.platform == "win32":
        find = ctypes.WINFUNCTYPE(ctypes.c_void_p, ctypes.c_wchar_p)(("GetModuleHandleW", ctypes.windll.kernel32))
        handle = find(NAME)
        return ctypes.CDLL(NAME, handle=handle) if handle else None
    else:
        try:
            return ctypes.CDLL(NAME, mode=os.RTLD_NOLOAD)
        except OSError:
            return None


def _open() -> ctypes.CDLL:
    # A process has one instance, so a preloaded, injected or linked copy comes first.
    if (loaded := _already_loaded()) is not None:
        return loaded
    chosen = os.path.expanduser(_variable(PATH_VARIABLE))
    try:
        return ctypes.CDLL(os.path.abspath(chosen or Path(__file__).with_name(NAME)))
    except OSError as error:
        advice = f"check {PATH_VARIABLE}" if chosen else f"install the package with pip, or set {PATH_VARIABLE}"
        raise OSError(f"cannot load vramp's library ({error}); {advice}") from None


def check(code: int) -> None:
    if code:
        raise failure(code)


def last_message() -> str:
    message: bytes = library().vramp_last_error()
    return message.decode(errors="replace")


def failure(code: int) -> BaseException:
    """The exception for a call that has just failed on this thread."""
    error = Error(code, last_message())
    cause = take_callback_exception() if code == ErrorCode.CALLBACK_FAILED else None
    return error if cause is None else caused_by(error, cause)


def caused_by(error: Error, cause: BaseException) -> BaseException:
    # KeyboardInterrupt and SystemExit must stay themselves.
    if not isinstance(cause, Exception):
        return cause
    error.__cause__ = cause
    return error


def keep_callback_exception(exception: BaseException) -> None:
    """An exception cannot pass through C, so it waits here for the call that ran the callback."""
    _this_thread.exception = exception


def take_callback_exception() -> BaseException | None:
    exception: BaseException | None = vars(_this_thread).pop("exception", None)
    return exception
