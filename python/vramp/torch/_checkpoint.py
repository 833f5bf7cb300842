"""Finds where each tensor lies in safetensors files, without reading the tensors."""

from __future__ import annotations

import json
import math
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import Error, ErrorCode
from ._errors import unsupported

# The format's own limit. An index is held to it too.
LARGEST_HEADER = 100_000_000
LENGTH_BYTES = 8
COMPARED_AT_ONCE = 16 << 20
VERSION = operator.attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
# By name, since an older PyTorch lacks some.
TORCH_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
DTYPES = {stored: getattr(torch, name) for stored, name in TORCH_NAMES.items() if hasattr(torch, name)}
# The file counts these values singly, and PyTorch in pairs along the last dimension.
PAIRED = "F4"


def bad_file(path: Path, problem: object) -> Error:
    return Error(ErrorCode.FILE, f"{path}: {problem}")


class Shard:
    """One file, as it was when its header was read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._status = self._look()
        self.size = self._status.st_size

    def _look(self) -> os.stat_result:
        try:
            return self.path.stat()
        except OSError as error:
            raise bad_file(self.path, error.strerror) from error

    def is_same_file(self, status: os.stat_result) -> bool:
        return os.path.samestat(status, self._status)

    def check_unchanged(self) -> None:
        if VERSION(self._look()) != VERSION(self._status):
            raise bad_file(self.path, "the file has changed since it was opened")

    def read(self, offset: int, size: int) -> bytearray:
        if offset + size > self.size:
            raise bad_file(self.path, f"{size} bytes at offset {offset} pass the end of the file, at {self.size}")
        content = bytearray(size)
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                file.readinto(content)
        except OSError as error:
            raise bad_file(self.path, f"{error.strerror} at offset {offset}") from error
        self.check_unchanged()
        return content


@dataclass(frozen=True)
class Entry:
    key: str
    shard: Shard
    offset: int
    size: int
    type_name: str
    stored_shape: tuple[int, ...]

    @property
    def obstacle(self) -> str | None:
        """Why PyTorch cannot hold it, which is no fault until a model asks for the tensor."""
        if self.type_name not in TORCH_NAMES:
            return "which is unknown"
        if self.type_name not in DTYPES:
            return f"and this PyTorch has no `{TORCH_NAMES[self.type_name]}`"
        if self.type_name == PAIRED and math.prod(self.stored_shape[-1:]) % 2:
            return f"which PyTorch holds in pairs along the last dimension, and the shape {self.stored_shape}"
        return None

    @property
    def dtype(self) -> torch.dtype:
        if obstacle := self.obstacle:
            raise unsupported(f"`{self.key}` in {self.shard.path} has the type {self.type_name}, {obstacle}")
        return DTYPES[self.type_name]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored_shape
        return (*shape[:-1], shape[-1] // 2) if self.type_name == PAIRED else shape

    def read(self) -> torch.Tensor:
        if not self.size:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return torch.frombuffer(self.shard.read(self.offset, self.size), dtype=self.dtype).view(self.shape)

    def has_same_values(self, other: Entry) -> bool:
        def piece(entry: Entry, start: int) -> bytearray:
            return entry.shard.read(entry.offset + start, min(COMPARED_AT_ONCE, entry.size - start))

        alike = (self.type_name, self.shape) == (other.type_name, other.shape)
        return alike and all(
            piece(self, start) == piece(other, start) for start in range(0, self.size, COMPARED_AT_ONCE)
        )


def read_entries(location: str | os.PathLike[str]) -> dict[str, Entry]:
    """The tensors of one file, of the shards that an index names, or of a folder that holds either."""
    path = Path(location).absolute()
    try:
        path.stat()
    except OSError as error:
        raise bad_file(path, f"{error.strerror}; `weights` is a file or folder on this machine") from error
    if os.path.isdir(path):
        path = _only_checkpoint_in(path)
    return _read_index(path) if path.suffix == ".json" else _read_header(Shard(path))


def _only_checkpoint_in(folder: Path) -> Path:
    indexes, files = sorted(folder.glob("*.safetensors.index*.json")), sorted(folder.glob("*.safetensors"))

    def plain(paths: list[Path]) -> list[Path]:
        return [path for path in paths if path.name.partition(".")[2] in ("safetensors", "safetensors.index.json")]

    # A variant, as in model.fp16.safetensors or model.safetensors.index.fp16.json, is used only when named or alone.
    found = plain(indexes) or plain(files) or indexes or files
    # Saving again with other shards leaves both, and either may be the stale one.
    found += [file for file in files if file.with_name(f"{file.name}.index.json") in found]
    if len(found) != 1:
        names = ", ".join(path.name for path in found)
        raise bad_file(
            folder,
            f"there are several checkpoints, so give `weights` the path of one: {names}"
            if found
            else "the folder holds no safetensors file",
        )
    return found[0]


def _read_json(shard: Shard, offset: int, size: int) -> dict[str, Any]:
    if size > LARGEST_HEADER:
        problem = f"not safetensors: a header of {size} bytes is over the limit of {LARGEST_HEADER}"
        raise bad_file(shard.path, f"{problem}; it may be a Git LFS pointer, or a format that needs `from_pretrained`")
    try:
        content = json.loads(shard.read(offset, size))
    except (ValueError, RecursionError) as error:
        raise bad_file(shard.path, f"not safetensors: {error}") from error
    if not isinstance(content, dict):
        raise bad_file(shard.path, "not safetensors: the header is not a JSON object")
    return content


def _read_index(path: Path) -> dict[str, Entry]:
    index = Shard(path)
    files = _read_json(index, 0, index.size).get("weight_map")
    if not isinstance(files, dict):
        raise bad_file(path, "the index has no `weight_map`")
    headers: dict[str, dict[str, Entry]] = {}
    for key, name in files.items():
        if not isinstance(name, str) or "/" in name or name in ("", ".", "..") or not name.isprintable():
            raise bad_file(path, f"the shard {name!r} is not the name of a file beside the index")
        if name not in headers:
            headers[name] = _read_header(Shard(path.parent / name))
        if key not in headers[name]:
            raise bad_file(path, f"`{key}` is not in {name}")
    return {key: headers[name][key] for key, name in files.items()}


def _read_header(shard: Shard) -> dict[str, Entry]:
    length = int.from_bytes(shard.read(0, LENGTH_BYTES), "little")
    header = _read_json(shard, LENGTH_BYTES, length)
    header.pop("__metadata__", None)
    entries = {key: _entry(shard, LENGTH_BYTES + length, key, fields) for key, fields in header.items()}
    _check_packed(shard, LENGTH_BYTES + length, entries.values())
    return entries


def _check_packed(shard: Shard, offset: int, entries: Iterable[Entry]) -> None:
    """The format has no checksum, so this is all that shows bytes that were inserted or an offset that is wrong."""
    for entry in sorted(entries, key=lambda entry: (entry.offset, entry.size)):
        if entry.offset != offset:
            raise bad_file(shard.path, f"`{entry.key}` starts at offset {entry.offset}, but should start at {offset}")
        offset += entry.size
    if offset != shard.size:
        raise bad_file(shard.path, f"the tensors end at offset {offset}, but the file at {shard.size}")


def _entry(shard: Shard, data_offset: int, key: str, fields: object) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if (
            all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, begin, end)) and begin <= end
        ):
            offset, size = data_offset + begin, end - begin
        case _:
            raise bad_file(shard.path, f"the header's entry for `{key}` is malformed")
    entry = Entry(key, shard, offset, size, dtype, tuple(shape))
    if not entry.obstacle and size != math.prod(entry.shape) * entry.dtype.itemsize:
        raise bad_file(shard.path, f"`{key}` has {size} bytes, which is wrong for {dtype} of shape {shape}")
    if offset + size > shard.size:
        raise bad_file(shard.path, f"`{key}` at offset {offset} passes the end of the file, at {shard.size}")
    return entry
