"""The bytes of one streamed parameter, which last for as long as it or any view of it does.

They are usually *declared*: the store has them on the host, and the GPU sees them while they are held. For a write, and
while the program shares them through a tensor that it assigned, they are *ordinary*: in a storage on the GPU.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import NoReturn

import torch

from .. import Error, ErrorCode, FileSource, HostSource, Model, Weight, WeightGroup
from .._arguments import invalid
from . import _holds, _host
from ._backend import Backend
from ._checkpoint import Entry, Shard
from ._errors import explained, no_address, unsupported

# The ordinary weights by their storage, in the order in which to ask whether they can be declared.
ordinary_weights: OrderedDict[int, weakref.ref[StreamedWeight]] = OrderedDict()


def view_of(storage: torch.UntypedStorage, like: torch.Tensor, offset: int = 0) -> torch.Tensor:
    """`storage`, seen with the type, shape and strides of `like`."""
    view = torch.empty(0, dtype=like.dtype, device=storage.device).set_(storage, offset, like.shape, like.stride())
    return with_flags_of(like, view)


def with_flags_of(like: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(view, like.is_conj())
        torch._C._set_neg(view, like.is_neg())
    return view


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@dataclass(frozen=True, order=True)
class OpaqueAddress:
    """Libraries compare addresses to find tied weights, which works. Taking one as a number is refused."""

    weight: StreamedWeight
    offset: int

    def __add__(self, distance: int) -> OpaqueAddress:
        return OpaqueAddress(self.weight, self.offset + distance)

    def __index__(self) -> NoReturn:
        raise unsupported(no_address(self.weight.name))


class StreamedWeight:
    def __init__(self, name: str, size: int, store: Model, backend: Backend) -> None:
        self.name, self.size, self.store, self.backend = name, size, store, backend
        self.declared: Weight | None = None
        self._group: WeightGroup | None = None
        # Over the declared addresses.
        self.mapped: torch.UntypedStorage | None = None
        self.ordinary: torch.UntypedStorage | None = None
        # The file that the store reads, for as long as it has no copy of its own.
        self.lender: Shard | None = None
        # A use of the ordinary storage that never ends.
        self._anchor: torch.Tensor | None = None

    def acquire(self, stream: int) -> None:
        assert self._group is not None
        try:
            self._group.acquire(stream)
        except Error as error:
            raise explained(error, f"`{self.name}`") from error.__cause__

    def release(self, stream: int) -> None:
        assert self._group is not None
        self._group.release(stream)

    def release_wholly(self) -> None:
        try:
            while self._group is not None:
                self._group.release(self.backend.stream())
        except Error as error:
            if error.code != ErrorCode.NOT_PINNED:
                raise

    def borrow(self, entry: Entry) -> None:
        self._declare(FileSource(entry.shard.path, entry.offset))
        self.lender = entry.shard
        # The store has opened the file anew, and the offset is from an earlier look at it.
        entry.shard.check_unchanged()

    def take_copy(self, values: torch.Tensor) -> None:
        """`values` is on the CPU, with no gaps."""
        self._declare(HostSource(values.data_ptr(), copy=True))
        self.lender = None

    def _declare(self, source: HostSource | FileSource) -> None:
        if self.declared is not None:
            with _holds.changes:
                self.check_not_held()
                _holds.wait_for_others()
                self.store.redeclare(self.declared, self.size, source)
            return
        declared = self.store.declare(self.size, source)
        weakref.finalize(self, _undeclare, self.store, declared, os.getpid()).atexit = False
        self.mapped, self._group = self.backend.storage(declared), self.store.group(declared)
        self.declared = declared

    def check_not_held(self) -> None:
        if _holds.is_lasting(self):
            raise invalid(f"`{self.name}` is held, so it cannot change until the `with vramp.torch.held` block ends")

    def check_room_for_a_copy(self, size: int) -> None:
        """Changing a lent weight takes host memory, and frees none."""
        if self.lender is not None:
            _host.require_room(self.backend, size, f"changing `{self.name}`, which is lent,", "raise `max_host`")

    def read(self, offset: int, size: int) -> torch.Tensor:
        """Some of the declared bytes, in a new tensor on the CPU."""
        assert self.declared is not None
        content = torch.empty(size, dtype=torch.uint8, device="cpu")
        if size:
            self.store.read(self.declared, content.numpy(), offset=offset)
        return content

    def writable(self) -> torch.UntypedStorage:
        """The ordinary storage, or a copy to give to `make_ordinary` once it has been written."""
        if self.ordinary is not None:
            return self.ordinary
        self.check_not_held()
        self.check_room_for_a_copy(self.size)
        if self.backend.is_capturing():
            raise unsupported(f"`{self.name}` is offloaded, so a CUDA graph cannot write to it; name it in `keep=`")
        return self.read(0, self.size).to(self.backend.device).untyped_storage()

    def make_ordinary(self, storage: torch.UntypedStorage) -> None:
        ordinary_weights[storage._cdata] = weakref.ref(self)
        self.ordinary, self.lender = storage, None

    def anchor(self) -> torch.Tensor:
        """Makes it ordinary for good, for a user that keeps its address."""
        with _holds.changes:
            storage = self.writable()
            self._anchor = _bytes_of(storage)
            self.make_ordinary(storage)
            return self._anchor

    def address(self, offset: int) -> OpaqueAddress | int:
        return self.anchor().data_ptr() + offset if self.backend.is_read_by_address else OpaqueAddress(self, offset)

    def settle(self) -> None:
        """Declares an ordinary weight, unless a tensor still shares its storage. Call it with `_holds.changes`."""
        if (storage := self.ordinary) is None or torch._C._storage_Use_Count(storage._cdata) > 1:
            return
        if self.backend.is_capturing() or _holds.is_lasting(self):
            return
        # Any stream may have written it.
        self.backend.finish()
        try:
            self.take_copy(_bytes_of(storage)[: self.size].cpu())
        except Error as error:
            if error.code not in (ErrorCode.OUT_OF_ADDRESSES, ErrorCode.OUT_OF_HOST_MEMORY):
                raise
            self.anchor()
        else:
            self.ordinary = None
            ordinary_weights.pop(storage._cdata, None)


def weight_in(storage: torch.UntypedStorage) -> StreamedWeight | None:
    """The ordinary weight that has this storage."""
    reference = ordinary_weights.get(storage._cdata)
    weight = reference() if reference else None
    return weight if weight is not None and weight.ordinary is storage else None


def settle(most: int | None = None) -> None:
    """Gives that many of the ordinary weights, in turn, a chance to be declared."""
    with _holds.changes:
        for key, reference in list(itertools.islice(ordinary_weights.items(), most)):
            if (weight := reference()) is None or weight.ordinary is None:
                del ordinary_weights[key]
            else:
                ordinary_weights.move_to_end(key)
                weight.settle()


def _undeclare(store: Model, declared: Weight, owner: int) -> None:
    # If it fails, as in a page-out callback, the weight goes with its store.
    if os.getpid() == owner:
        with contextlib.suppress(Error):
            store.undeclare(declared)
