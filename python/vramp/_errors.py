"""The one exception that the library's failures become."""

from __future__ import annotations

import enum


class ErrorCode(enum.IntEnum):
    """The numbers of `vramp_error_t`. They never change, and a later library may add more."""

    OK = 0
    INVALID_ARGUMENT = 1
    INVALID_HANDLE = 2
    NO_DRIVER = 3
    NO_CONTEXT = 4
    UNSUPPORTED = 5
    OUT_OF_MEMORY = 6
    OUT_OF_ADDRESSES = 7
    DRIVER = 8
    NOT_PINNED = 9
    GRAPH_STATE = 10
    GRAPH_BREAK = 11
    CALLBACK_FAILED = 12
    IN_CALLBACK = 13
    LIMIT_EXCEEDED = 14
    TIMEOUT = 15
    INTERNAL = 16
    FILE = 17
    OUT_OF_HOST_MEMORY = 18
    ASLEEP = 19

    @classmethod
    def _missing_(cls, value: object) -> ErrorCode | None:
        # A preloaded library may be newer than this package.
        if not isinstance(value, int):
            return None
        code = int.__new__(cls, value)
        code._name_, code._value_ = f"CODE_{value}", value
        return code


class Error(RuntimeError):
    """A failed call. `code` is for programs, and `message` gives the particulars."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(code, message)
        self.code = ErrorCode(code)
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} ({self.code.name})"
