"""The descriptor behind a file object, if it holds the same bytes as that object does."""

import inspect
import io
import tempfile
from typing import Any

from ._arguments import system_descriptor, whole_number
from ._errors import Error, ErrorCode


def descriptor_number(file: Any) -> int:
    """It flushes a buffered file, which then has nothing to write later and nothing read ahead that could go stale."""
    if not hasattr(file, "fileno"):
        return whole_number(file, "file", bits=63)
    try:
        number = system_descriptor(file.fileno())
        if hasattr(file, "read") or hasattr(file, "write"):
            plain = _plain_file(file)
            # The library refuses a pipe, whose flush could block.
            if plain.seekable():
                plain.flush()
    except (ValueError, OSError) as error:
        raise Error(ErrorCode.FILE, f"{file!r} has no usable descriptor: {error}") from None
    return whole_number(number, "file", bits=63)


def _plain_file(file: Any) -> io.IOBase:
    """Looks through wrappers that only pass calls on, as those of `tempfile` do."""
    if isinstance(file, tempfile.SpooledTemporaryFile):
        file = file._file
    methods = [inspect.unwrap(getattr(file, name)) for name in ("read", "readinto", "write") if hasattr(file, name)]
    match list({method.__self__ if inspect.isbuiltin(method) else None for method in methods}):
        case [io.FileIO() as plain]:
            return plain
        case [io.BufferedReader() | io.BufferedWriter() | io.BufferedRandom() as buffered]:
            _plain_file(buffered.raw)
            return buffered
    raise ValueError(
        "it is not a plain binary file, so its content may not be the bytes on disk; "
        'open the file with "rb" or "r+b", or pass `fileno()` for those bytes as they are'
    )
