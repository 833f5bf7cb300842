"""Turns models into offloaded ones. If any of that fails, they all go back to what they were."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import TypeAlias

import torch
from torch import nn

from .. import Estimate, FileSource, HostSource, Model
from .._arguments import Size, invalid
from . import _backend, _host, _loans, _offloaded, _progress, _targets
from ._errors import listed
from ._guard import GuardedTensor
from ._identity import become
from ._matching import generation_settings
from ._members import Member
from ._selection import Options, select, streamed_bytes
from ._weight import StreamedWeight

Device: TypeAlias = torch.device | str | int | None
# Addresses cost nothing. A weight may be converted to a wider type, and may be given pages of its own.
ADDRESSES_PER_BYTE = 5
ADDRESSES_PER_WEIGHT = 4 << 20
SPARE_ADDRESSES = 1 << 30
MOVED_BETWEEN_TRIMS = 32 << 20


class _Change:
    """One model on its way. Only the weights whose memory must be let go are changed before `finish`."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model, self.members = model, select(model, options)
        if empty := [member.names[0] for member in self.members if member.tensor.is_meta and member.entry is None]:
            raise invalid(f"the meta device has no values for {listed(empty)}; pass `weights=`")
        self._generation = None if options.weights is None else generation_settings(model, options.weights)
        self._replacements: list[tuple[Member, torch.Tensor]] = []

    def open_store(self, backend: _backend.Backend, budget: Size | None) -> Model:
        return backend.open_store(_capacity(self.members), budget, name=type(self.model).__name__[:64])

    def new_host_bytes(self) -> int:
        """What taking the weights adds to the host memory in use."""
        copied = [member for member in self.members if member.streamed and not member.streams_from_file]
        if converted := [member for member in copied if member.entry]:
            warnings.warn(
                f"{streamed_bytes(converted) / 2**20:,.0f} MiB of weights, such as `{converted[0].names[0]}`, are "
                "copied into host memory, since their dtype or layout is not the file's",
                RuntimeWarning,
                stacklevel=4,
            )
        return streamed_bytes(converted) + _host.mapped_bytes(member.tensor for member in copied if not member.entry)

    def take_weights(
        self, store: Model, backend: _backend.Backend, undo: contextlib.ExitStack
    ) -> Iterator[tuple[int, int]]:
        done, trimmed, total = 0, 0, streamed_bytes(self.members)
        # Two components of a pipeline may share a parameter.
        for member in (member for member in self.members if type(member.tensor) is not GuardedTensor):
            if not member.streamed:
                # On the CPU it may be part of a mapped file.
                copy = member.tensor.is_cpu or member.tensor.is_inference()
                self._replacements.append((member, member.values(backend.device, copy=copy)))
                continue
            if member.entry is not None:
                self._replacements.append((member, _guarded(member, store, backend)))
            else:
                undo.callback(_move_back, member.tensor, member.tensor.device)
                _replace(member, _guarded(member, store, backend))
            done += member.tensor.nbytes
            if done - trimmed >= MOVED_BETWEEN_TRIMS or done == total:
                _host.return_freed_memory()
                trimmed = done
            yield done, total

    def finish(self) -> None:
        for member, tensor in self._replacements:
            if type(member.tensor) is not GuardedTensor:
                _replace(member, tensor)
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):
                module._init_flat_weights()
        if self._generation is not None:
            self.model.generation_config = self._generation


def _guarded(member: Member, store: Model, backend: _backend.Backend) -> GuardedTensor:
    weight = StreamedWeight(member.names[0], member.tensor.nbytes, store, backend)
    if member.entry is not None and member.streams_from_file:
        weight.borrow(member.entry)
        _loans.begin(weight)
    else:
        weight.take_copy(member.values("cpu"))
    guarded = GuardedTensor(weight, torch.empty_like(member.tensor, device="meta"))
    guarded.requires_grad = member.tensor.requires_grad and not member.tensor.is_inference()
    # This is how a subclass passes `isinstance(parameter, nn.Parameter)`.
    guarded._is_param = True
    return guarded


def _replace(member: Member, tensor: torch.Tensor) -> None:
    """As with `Module.to`, a parameter stays the same object and a buffer does not."""
    original = member.tensor
    if not isinstance(original, nn.Parameter):
        for table, key in member.places:
            table[key] = tensor
        return
    gradient = None if original.grad is None else original.grad.to(tensor.device)
    if member.streamed:
        become(original, tensor)
    elif original.is_meta or original.is_inference():
        become(original, nn.Parameter(tensor, original.requires_grad))
    else:
        original.data = tensor
    original.grad = gradient


def _move_back(parameter: torch.Tensor, device: torch.device) -> None:
    if isinstance(parameter, GuardedTensor):
        _offloaded.move_out(parameter, device)


def _capacity(members: list[Member]) -> int:
    return ADDRESSES_PER_BYTE * streamed_bytes(members) + ADDRESSES_PER_WEIGHT * len(members) + SPARE_ADDRESSES


def offload(target: object, options: Options, device: Device, budget: Size | None, progress: bool) -> None:
    # Tensors made in inference mode could never be used outside it.
    with torch.inference_mode(False), torch.no_grad():
        changes = [_Change(model, own_options) for model, own_options in _targets.to_offload(target, options)]
        backend = _backend.Backend(device)
        with contextlib.ExitStack() as undo:
            stores = {change.model: undo.enter_context(change.open_store(backend, budget)) for change in changes}
            advice = "raise `max_host`, or stream it from its safetensors files with `weights=`, in their dtype"
            _host.require_room(backend, sum(map(_Change.new_host_bytes, changes)), "a copy of the weights", advice)
            for change in changes:
                store, name = stores[change.model], type(change.model).__name__
                _progress.follow(f"Reading {name}", change.take_weights(store, backend, undo), progress)
                _progress.follow(f"Loading {name}", _progress.loading(store), progress)
            undo.pop_all()
        for change in changes:
            change.finish()
    _offloaded.stores.update(stores)
    _targets.note_device(target, backend.device)


def estimate(target: object, options: Options, device: Device, budget: Size | None, seconds: float) -> Estimate:
    model = _targets.only_model(target)
    if _targets.guarded_parameters(model):
        return _offloaded.store_of(model).estimate(budget, compute_seconds=seconds)
    members = select(model, options)
    # They come out of what the cap leaves, but a budget is for the streamed parameters alone.
    ordinary_bytes = sum(member.tensor.nbytes for member in members if not member.streamed) if budget is None else 0
    with _backend.Backend(device).open_store(_capacity(members), None, ordinary_bytes) as store:
        streamed = [member for member in members if member.streamed]
        # Nothing is loaded, so untouched memory can stand for every source on the host.
        stand_in = torch.empty(max((m.tensor.nbytes for m in streamed), default=0), dtype=torch.uint8, device="cpu")
        for member in streamed:
            entry = member.entry if member.streams_from_file else None
            source = FileSource(entry.shard.path, entry.offset) if entry else HostSource(stand_in.data_ptr(), stand_in)
            store.declare(member.tensor.nbytes, source)
        return store.estimate(budget, compute_seconds=seconds)
