"""The bytes of one streamed parameter, which last for as long as it or any view of it does.

They are usually *declared*: the store has them on the host, and the GPU sees them while they are held. For a write, and
while the program shares them through a tensor that it assigned, they are *ordinary*: in a storage on the GPU.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch

from .. import Error, ErrorCode, FileSource, HostSource, Model, Weight, WeightReader
from .._arguments import invalid
from . import _holds, _host
from ._backend import Backend
from ._cache import CacheTidier, tidiers
from ._checkpoint import Entry, Shard
from ._errors import explained, no_address, unsupported
from ._habit import Habit
from ._storages import bytes_of

Storages = dict["StreamedWeight", torch.UntypedStorage]
USERS, IS_GRANTED = 0, 1
PAGE = 2 << 20
# The least that the store gives a weight's address.
ALIGNMENT = 256
# Converting a model assigns one weight for each operation, so this keeps up, and bounds what shared ones cost.
SETTLED_BY_AN_OPERATION = 4

# The ordinary weights by their storage, in the order in which to ask whether they can be declared.
ordinary_weights: OrderedDict[int, weakref.ref[StreamedWeight]] = OrderedDict()
_by_ticket: weakref.WeakValueDictionary[int, StreamedWeight] = weakref.WeakValueDictionary()


@dataclass(frozen=True, order=True)
class OpaqueAddress:
    """Libraries compare addresses to find tied weights, and test their alignment. Taking one as a number is refused."""

    weight: StreamedWeight
    offset: int

    def __add__(self, distance: int) -> OpaqueAddress:
        return OpaqueAddress(self.weight, self.offset + distance)

    def __mod__(self, alignment: int) -> int:
        return self.offset % alignment if ALIGNMENT % alignment == 0 else self.__index__()

    def __index__(self) -> NoReturn:
        raise unsupported(self.weight.no_address)

    @property
    def _as_parameter_(self) -> NoReturn:
        self.__index__()


class StreamedWeight:
    def __init__(self, name: str, size: int, store: Model, backend: Backend, *, is_piece: bool = False) -> None:
        self.name, self.size, self.store, self.backend = name, size, store, backend
        # It is one of the tensors of a quantised parameter.
        self.is_piece = is_piece
        self.no_address, self.habit, self.ticket = no_address(name), Habit(), _new_ticket(self)
        self._tidier = tidiers.setdefault(store, CacheTidier())
        self.declared: Weight | None = None
        self._reader: WeightReader | None = None
        # The words of `vramp_model_lease`, once it has been asked for. They go with the declared weight.
        self.lease: memoryview | None = None
        self._undeclare: weakref.finalize[..., StreamedWeight] | None = None
        # Over the declared addresses.
        self.mapped: torch.UntypedStorage | None = None
        # Over the store's copy, with its address, once that has been read across the link.
        self._on_host: tuple[int, torch.UntypedStorage | None] = 0, None
        self.ordinary: torch.UntypedStorage | None = None
        # The file that the store reads, for as long as it has no copy of its own.
        self.lender: Shard | None = None
        # A use of the ordinary storage that never ends.
        self._anchor: torch.Tensor | None = None
        self.why_ordinary = "other code has its address"
        # For each kind of call of a custom operator that has been checked, whether it wrote more than its schema says.
        self.is_written_by: dict[Hashable, bool] = {}
        # While it is held, a kernel that may write has been given its declared addresses.
        self.is_exposed = False

    @property
    def is_anchored(self) -> bool:
        return self._anchor is not None

    def acquire(self, stream: int) -> torch.UntypedStorage:
        if self._reader is None or self.declared is None:
            # It has left the store since its user looked.
            return self.ordinary
        try:
            address = self._reader.acquire(stream)
        except Error as error:
            raise explained(error, f"`{self.name}`") from error.__cause__
        if address == self.declared.address:
            return self.mapped
        if (on_host := self._on_host)[0] != address:
            on_host = self._on_host = address, self.backend.storage_at(address, self.size)
        return on_host[1]

    def release(self, stream: int) -> None:
        if self._reader is not None:
            self._reader.release(stream)

    def release_wholly(self) -> None:
        try:
            while self._reader is not None:
                self._reader.release(self.backend.stream())
        except Error as error:
            if error.code != ErrorCode.NOT_PINNED:
                raise

    def note_use(self, crossings: float) -> None:
        is_worth_changing = self.habit.note(crossings)
        if self._tidier.first_weight in (None, id(self)):
            self._tidier.first_weight, self.habit.is_settled = id(self), False
            self._tidier.begin_pass(self.store, self.backend)
        if not is_worth_changing:
            return
        if self.habit.share and self.can_stream():
            self.habit.stream()
        # A file could change under a kernel that reads it.
        elif not self.habit.share and self.lender is None:
            self.habit.read_in_place(crossings)
        else:
            return
        self.tell_store_of_habit()

    def can_stream(self, budget: float | None = None) -> bool:
        """Whether all its pages fit at once, in this budget or else in the model's."""
        stats, address = self.backend.stats(), self.declared.address if self.declared else 0
        room = min(budget or self.store.budget or math.inf, stats.cap_bytes or stats.total_bytes or math.inf)
        return math.ceil((address % PAGE + self.size) / PAGE) * PAGE <= room

    def stop_streaming(self) -> bool:
        """For want of room. Says whether it could take any until now."""
        if self.habit.share == 1 or self.declared is None:
            return False
        if self.lender is not None:
            purpose = f"`{self.name}` does not fit on the device, and reading it from the host"
            _host.require_room(self.backend, self.size, purpose, "raise `max_host`")
            self.take_copy(self.read(0, self.size))
        self.habit.force()
        self.tell_store_of_habit()
        return True

    def tell_store_of_habit(self) -> None:
        if self.declared is not None:
            self.store.set_share(self.declared, self.habit.share)

    def note_checked(self, call: Hashable, *, was_written: bool) -> None:
        if not self.is_exposed:
            self.is_written_by[call] = was_written or self.is_written_by.get(call, False)

    def expose_if_held(self) -> bool:
        """A capture cannot check what a kernel wrote, so a held weight is checked when its hold ends."""
        self.is_exposed = _holds.is_lasting(self)
        return self.is_exposed

    def written_while_held(self) -> torch.Tensor | None:
        """Its bytes, if they are no longer the store's. It must still be held."""
        present, self.is_exposed = self.bytes_in(self.mapped), False
        return None if torch.equal(present, self.read(0, self.size)) else present

    def snapshot(self) -> torch.Tensor:
        """Its bytes, to compare with `bytes_in` after a kernel has run."""
        purpose = f"checking whether a kernel writes `{self.name}`"
        _host.require_room(self.backend, 2 * self.size, purpose, "raise `max_host`")
        return self.read(0, self.size)

    def bytes_in(self, held: torch.UntypedStorage) -> torch.Tensor:
        """What all queued work leaves in the storage that `acquire` gave."""
        self.backend.finish()
        return bytes_of(held)[: self.size].to("cpu", copy=True) if held is self.mapped else self.read(0, self.size)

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
                self._wait_for_users()
                self.store.redeclare(self.declared, self.size, source)
            return
        declared = self.store.declare(self.size, source)
        self._undeclare = weakref.finalize(self, _undeclare, self.store, declared, os.getpid())
        self._undeclare.atexit = False
        self.mapped, self._reader = self.backend.storage(declared), self.store.reader(declared)
        self.declared = declared

    def _wait_for_users(self) -> None:
        """Call it with `_holds.changes`."""
        if (lease := self.lease) is not None:
            lease[IS_GRANTED] = 0
        _holds.wait_for_others(lambda: lease is not None and lease[USERS] > 0)

    def ask_for_lease(self) -> None:
        """It must be held. Counting a use is not atomic where threads run Python side by side."""
        if self.declared is not None and getattr(sys, "_is_gil_enabled", lambda: True)():
            self.lease = self.store._lease(self.declared)

    def make_fit(self, budget: int | None = None) -> None:
        """A weight that cannot stream would stop every other from streaming."""
        # A budget of less than a page is a slip, which the store refuses.
        if self.declared is not None and (budget or self.store.budget or PAGE) >= PAGE and not self.can_stream(budget):
            self.stop_streaming()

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
        if self.is_exposed and _holds.is_lasting(self):
            return bytes_of(self.mapped)[offset : offset + size].to("cpu", copy=True)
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
            self._anchor = bytes_of(storage)
            self.make_ordinary(storage)
            return self._anchor

    def leave_store(self) -> None:
        """Anchors it, and frees the store's copy."""
        with _holds.changes:
            self.anchor()
            self.why_ordinary = "being trained, so spill pages it"
            if self._undeclare is not None:
                self._wait_for_users()
                self.declared = self._reader = self.lease = None
                self._undeclare()

    def address(self, offset: int) -> OpaqueAddress | int:
        has_address = self.is_anchored or self.backend.is_read_by_address
        return self.anchor().data_ptr() + offset if has_address else OpaqueAddress(self, offset)

    def settle(self) -> None:
        """Declares an ordinary weight, unless a tensor still shares its storage. Call it with `_holds.changes`."""
        if (storage := self.ordinary) is None or torch._C._storage_Use_Count(storage._cdata) > 1:
            return
        if self.backend.is_capturing() or _holds.is_lasting(self):
            return
        # Any stream may have written it.
        self.backend.finish()
        try:
            self.take_copy(bytes_of(storage)[: self.size].cpu())
            self.make_fit()
        except Error as error:
            if error.code not in (ErrorCode.OUT_OF_ADDRESSES, ErrorCode.OUT_OF_HOST_MEMORY):
                raise
            self.anchor()
            self.why_ordinary = "it has changed, and there was no room to offload it again"
        else:
            self.ordinary = None
            ordinary_weights.pop(storage._cdata, None)


def _new_ticket(weight: StreamedWeight) -> torch.Tensor:
    """A tensor on the CPU that a compiled graph takes in the weight's place. Savers take its size for the weight's."""
    with torch.inference_mode(False):
        ticket = torch.zeros(1, dtype=torch.uint8, device="cpu").expand(weight.size).detach()
    ticket.untyped_storage().nbytes = partial(int, weight.size)
    _by_ticket[ticket.data_ptr()] = weight
    return ticket


def weight_with(ticket: torch.Tensor) -> StreamedWeight:
    if (weight := _by_ticket.get(ticket.data_ptr())) is None:
        raise unsupported("this tensor was taken from inside an offloaded weight, and has none of its values")
    return weight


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


def settle_some() -> None:
    settle(SETTLED_BY_AN_OPERATION)


def _undeclare(store: Model, declared: Weight, owner: int) -> None:
    # If it fails, as in a page-out callback, the weight goes with its store.
    if os.getpid() == owner:
        with contextlib.suppress(Error):
            store.undeclare(declared)
