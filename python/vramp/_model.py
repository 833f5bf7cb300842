"""Weights with sources, which vramp loads and streams by itself."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from ctypes import c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from . import _abi, _stats
from ._arguments import Size, Stream, address_number, byte_count, c_string, device_number, invalid, stream_handle
from ._library import check, failure, library
from ._region import Region
from ._resource import Resource
from ._stats import Estimate, ModelStats
from ._transfer import borrowed
from ._view import DeviceView, view_within

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


@dataclass(frozen=True)
class HostSource:
    """Host memory that stays valid and unchanged for as long as it is a source. The model keeps `owner` alive.

    With `copy`, vramp takes a copy when the weight is declared, and the memory is free after that.
    Without `may_lock`, vramp leaves page-locking to the program, and what is not locked is copied slowly.
    """

    address: int
    owner: object = field(default=None, repr=False, compare=False)
    may_lock: bool = True
    copy: bool = False


@dataclass(frozen=True)
class FileSource:
    """A place in a file, which must not change while it is a source. With `copy`, it is read once and for all."""

    path: str | os.PathLike[str]
    offset: Size = 0
    copy: bool = False


@dataclass(frozen=True)
class Weight:
    """One of a model's weights. Its address holds its bytes only while it is acquired."""

    index: int
    address: int
    size: int
    _model: Model = field(repr=False)

    def view(self) -> DeviceView:
        """The weight for an array library to wrap, which it can do at any time."""
        return view_within(self._model, self.address, self.size, 0, None)


class WeightGroup:
    """Weights that are acquired together, in a form that is cheap to acquire again and again."""

    __slots__ = ("_acquire", "_count", "_handle", "_indexes", "_model", "_release")

    def __init__(self, model: Model, indexes: list[int]) -> None:
        self._model, self._handle = model, model._handle
        self._indexes, self._count = (c_size_t * len(indexes))(*indexes), len(indexes)
        self._acquire, self._release = library().vramp_model_acquire, library().vramp_model_release

    def acquire(self, stream: Stream) -> None:
        if code := self._acquire(self._handle, self._indexes, self._count, stream_handle(stream)):
            raise failure(code)

    def release(self, stream: Stream) -> None:
        if code := self._release(self._handle, self._indexes, self._count, stream_handle(stream)):
            raise failure(code)


class WeightReader:
    """One weight that is acquired in place, in a form that is cheap to acquire again and again."""

    __slots__ = ("_acquire", "_handle", "_index", "_indexes", "_model", "_release")

    def __init__(self, model: Model, index: int) -> None:
        self._model, self._handle, self._index, self._indexes = model, model._handle, index, (c_size_t * 1)(index)
        self._acquire, self._release = library().vramp_model_acquire_in_place, library().vramp_model_release

    def acquire(self, stream: Stream) -> int:
        """Returns the address at which kernels read it until its release."""
        address = c_uint64()
        if code := self._acquire(self._handle, self._index, stream_handle(stream), address):
            raise failure(code)
        return address.value

    def release(self, stream: Stream) -> None:
        if code := self._release(self._handle, self._indexes, 1, stream_handle(stream)):
            raise failure(code)


@dataclass(frozen=True)
class _Acquired:
    group: WeightGroup
    stream: int

    def __enter__(self) -> None:
        self.group.acquire(self.stream)

    def __exit__(self, *exception: object) -> None:
        self.group.release(self.stream)


class Model(Resource):
    """Read-only weights at fixed addresses. As many as fit stay resident, and the rest are streamed ahead of their use.

    `capacity` is in bytes of addresses, which cost nothing. `budget` limits the device memory that the model plans
    for, and `activation_bytes` of it are left free. Without them, it adapts to what the rest of the program takes.

    In place of a capacity it takes a `Region` with no pins, and has its device, addresses and priority until it is
    closed. Meanwhile the region has no pages, and its faults miss.

    `name` is for out-of-memory messages and traces.
    """

    def __init__(
        self,
        capacity: Size | Region,
        *,
        device: int = 0,
        budget: Size | None = None,
        activation_bytes: Size = 0,
        name: str | None = None,
    ) -> None:
        options = _abi.ModelOptions(
            ctypes.sizeof(_abi.ModelOptions), _budget(budget), byte_count(activation_bytes, "activation_bytes")
        )
        owners: dict[int | Region, object] = {}
        handle = c_void_p()
        if isinstance(capacity, Region):
            self._device, owners[capacity] = capacity.device, None
            check(library().vramp_model_create_in_region(capacity._handle, options, handle))
        else:
            self._device = device_number(device)
            check(library().vramp_model_create(self._device, byte_count(capacity, "capacity"), options, handle))

        # The region and the sources must outlive the copies, so this holds them even when the model is collected.
        def destroy(handle: c_void_p) -> int:
            code: int = library().vramp_model_destroy(handle)
            if not code:
                owners.clear()
            return code

        super().__init__(handle, destroy)
        self._owners, self._budget = owners, options.budget
        if name is not None:
            check(library().vramp_model_set_name(handle, c_string(name, "name")))

    @property
    def device(self) -> int:
        return self._device

    @property
    def budget(self) -> int | None:
        """The limit that was set, if any."""
        return self._budget or None

    def declare(self, size: Size, source: HostSource | FileSource, *, offset: Size | None = None) -> Weight:
        """Adds a weight, at `offset` from the model's base if that is given. It loads nothing."""
        size, index, address = byte_count(size, "size"), c_size_t(), c_uint64()
        check(library().vramp_model_declare(self._handle, size, _describe(source), _offset(offset), index, address))
        self._owners[index.value] = None if source.copy else source
        return Weight(index.value, address.value, size, self)

    def redeclare(
        self, weight: Weight, size: Size, source: HostSource | FileSource, *, offset: Size | None = None
    ) -> Weight:
        """Gives a weight other bytes or another size, after its last use. It moves only if it no longer fits."""
        (index,), size, address = self._indexes([weight]), byte_count(size, "size"), c_uint64()
        check(library().vramp_model_redeclare(self._handle, index, size, _describe(source), _offset(offset), address))
        self._owners[index] = None if source.copy else source
        return Weight(index, address.value, size, self)

    def undeclare(self, weight: Weight) -> None:
        """Removes a weight, after its last use. A later one may get its index and its addresses."""
        (index,) = self._indexes([weight])
        owner = self._owners.get(index)
        check(library().vramp_model_undeclare(self._handle, index))
        # Another thread may have been given the index already.
        if owner is not None and self._owners.get(index) is owner:
            del self._owners[index]

    def read(self, weight: Weight, into: WriteableBuffer, *, offset: Size = 0) -> None:
        """Fills a contiguous buffer from `offset` in a weight's source. It uses no device memory."""
        (index,), start = self._indexes([weight]), byte_count(offset, "offset")
        with borrowed(into, "into", writable=True) as buffer:
            check(library().vramp_model_read(self._handle, index, start, buffer.size, buffer.address))

    def set_order(self, steps: Iterable[Iterable[Weight]]) -> None:
        """Declares the steps of a pass. With none, the order is learned from the acquires, which is the default."""
        listed = [self._indexes(step) for step in steps]
        indexes = [index for step in listed for index in step]
        arrays = (c_size_t * len(indexes))(*indexes), (c_size_t * len(listed))(*map(len, listed))
        check(library().vramp_model_set_order(self._handle, *arrays, len(listed)))

    def set_budget(self, budget: Size | None) -> None:
        """Changes or removes the budget, and plans for it at once."""
        limit = _budget(budget)
        check(library().vramp_model_set_budget(self._handle, limit))
        self._budget = limit

    def estimate(
        self, budget: Size | None = None, *, compute_seconds: float = 0.0, link_bytes_per_second: float | None = None
    ) -> Estimate:
        """Whether it would fit and how fast it would run. `compute_seconds` is for a pass with all weights resident."""
        inputs = _budget(budget), float(compute_seconds), float(link_bytes_per_second or 0)
        estimate = library().vramp_model_estimate
        return _stats.read(Estimate, lambda handle, out: estimate(handle, *inputs, out), self._handle)

    def load(self, most_bytes: Size | None = None) -> int:
        """Loads the weights that will stay resident, or about `most_bytes` of them. Returns how many bytes are left."""
        most, remaining = 2**64 - 1 if most_bytes is None else byte_count(most_bytes, "most_bytes"), c_size_t()
        check(library().vramp_model_load(self._handle, most, remaining))
        return remaining.value

    def group(self, *weights: Weight) -> WeightGroup:
        return WeightGroup(self, self._indexes(weights))

    def reader(self, weight: Weight) -> WeightReader:
        return WeightReader(self, *self._indexes([weight]))

    def set_share(self, weight: Weight, share: float) -> None:
        """Stops streaming a copied weight of which a use reads this share. Its `reader` then reads it where it lies.

        Zero makes it stream again, and so does `acquire`.
        """
        check(library().vramp_model_set_share(self._handle, *self._indexes([weight]), float(share)))

    def _lease(self, weight: Weight) -> memoryview:
        """The two words of `vramp_model_lease`. It is not public, since they must not be touched after the weight."""
        words = c_void_p()
        check(library().vramp_model_lease(self._handle, weight.index, words))
        return memoryview((ctypes.c_uint32 * 2).from_address(words.value or 0)).cast("B").cast("I")

    def resident_bytes(self, weight: Weight) -> int:
        resident = c_size_t()
        check(library().vramp_model_resident_bytes(self._handle, *self._indexes([weight]), resident))
        return resident.value

    def acquire(self, weights: Iterable[Weight], stream: Stream) -> None:
        """One step: the weights hold their bytes for the work queued on `stream` until they are released."""
        self.group(*weights).acquire(stream)

    def release(self, weights: Iterable[Weight], stream: Stream) -> None:
        """Undoes one acquire of each weight. The work on them need only be queued, on `stream`."""
        self.group(*weights).release(stream)

    def acquired(self, weights: Iterable[Weight], stream: Stream) -> _Acquired:
        """Acquires for the length of a `with` block."""
        return _Acquired(self.group(*weights), stream_handle(stream))

    def stats(self) -> ModelStats:
        return _stats.read(ModelStats, library().vramp_model_stats, self._handle)

    def _indexes(self, weights: Iterable[Weight]) -> list[int]:
        listed = list(weights)
        for weight in listed:
            if not isinstance(weight, Weight) or weight._model is not self:
                raise invalid(f"{weight!r} is not a weight of this model")
        return [weight.index for weight in listed]


def _budget(budget: Size | None) -> int:
    # To the library zero is no budget, and one byte is refused with the least that works.
    return 0 if budget is None else max(byte_count(budget, "budget"), 1)


def _offset(offset: Size | None) -> int:
    return _abi.ANY_OFFSET if offset is None else byte_count(offset, "offset")


def _describe(source: HostSource | FileSource) -> _abi.Source:
    described = _abi.Source(ctypes.sizeof(_abi.Source))
    if isinstance(source, HostSource):
        described.host = address_number(source.address)
        described.flags = 0 if source.may_lock else _abi.SOURCE_NEVER_LOCK
    elif isinstance(source, FileSource):
        described.path = c_string(os.fspath(source.path), "path")
        described.file_offset = byte_count(source.offset, "offset")
    else:
        raise TypeError(f"a source must be a HostSource or a FileSource, not {source!r}")
    described.flags |= _abi.SOURCE_COPY if source.copy else 0
    return described
