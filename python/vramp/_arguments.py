"""Checks for what ctypes would otherwise truncate without a word."""

import ctypes
import operator
import sys
from typing import Protocol, SupportsInt, TypeAlias

from ._errors import Error, ErrorCode
from ._library import last_message, library


class TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


# `SupportsInt` covers raw handles and the `CUstream` of cuda-bindings.
Stream: TypeAlias = TorchStream | SupportsInt | ctypes.c_void_p
# A number of bytes, or text such as "6G".
Size: TypeAlias = int | str


def invalid(message: str) -> Error:
    return Error(ErrorCode.INVALID_ARGUMENT, message)


def byte_count(value: Size, name: str) -> int:
    if isinstance(value, float):
        raise TypeError(f'`{name}` must be an integer, or text such as "6G", not {value!r}')
    if not isinstance(value, str):
        return whole_number(value, name, bits=64)
    count = ctypes.c_size_t()
    if code := library().vramp_parse_size(c_string(value, name), count):
        raise Error(code, f"`{name}`: {last_message()}")
    return count.value


def address_number(address: int) -> int:
    return whole_number(address, "address", bits=64)


def device_number(device: int) -> int:
    return whole_number(device, "device", bits=31)


def system_descriptor(fileno: int) -> int:
    """The C runtime numbers its files itself on Windows, and the library takes the handle behind them."""
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.get_osfhandle(fileno)
    else:
        return fileno


def whole_number(value: int, name: str, bits: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {value!r}") from None
    if number >> bits:
        raise invalid(f"`{name}` is {number}, which is {'negative' if number < 0 else 'too large'}")
    return number


def byte_range(offset: Size, size: Size) -> tuple[int, int]:
    return byte_count(offset, "offset"), byte_count(size, "size")


def stream_handle(stream: Stream) -> int:
    handle = getattr(stream, "cuda_stream", stream)
    if type(handle) is not int:
        if isinstance(handle, ctypes.c_void_p):
            return handle.value or 0
        if isinstance(handle, bool | float) or not isinstance(handle, SupportsInt):
            raise TypeError(f"a stream must be a torch.cuda.Stream or a raw handle, not {stream!r}")
        handle = int(handle)
    if handle >> 64:
        raise invalid(f"{handle} is not a stream handle")
    return handle


def c_string(text: str, name: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"`{name}` must be a string, not {text!r}")
    if "\0" in text:
        raise invalid(f"`{name}` contains a null character")
    return text.encode()
