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
from . import _accelerate, _backend, _host, _linear, _loans, _offloaded, _progress, _targets, _training, _triton
from ._errors import listed
from ._guard import GuardedTensor
from ._identity import become, check_can_become
from ._matching import generation_settings
from ._members import Member, guards_in
from ._pieces import convert_pieces, has_pieces, is_wrapper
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
        for member in self.members:
            if member.streamed_bytes or member.tensor.is_meta or has_pieces(member.tensor):
                check_can_become(member.tensor)
        self._generation = None if options.weights is None else generation_settings(model, options.weights)
        self._replacements: list[tuple[Member, torch.Tensor]] = []

    def open_store(self, backend: _backend.Backend, budget: Size | None) -> Model:
        return backend.open_store(_capacity(self.members), budget, name=type(self.model).__name__[:64])

    def new_host_bytes(self) -> int:
        """What taking the weights adds to the host memory in use."""
        copied = [member for member in self.members if not member.streams_from_file]
        if converted := [member for member in copied if member.entry and member.streamed_bytes]:
            warnings.warn(
                f"{streamed_bytes(converted) / 2**20:,.0f} MiB of weights, such as `{converted[0].names[0]}`, are "
                "copied into host memory, since their dtype or layout is not the file's",
                RuntimeWarning,
                stacklevel=4,
            )
        pieces = (piece for member in copied if not member.entry for piece in member.streamed_pieces())
        return streamed_bytes(converted) + _host.mapped_bytes(pieces)

    def take_weights(
        self, store: Model, backend: _backend.Backend, undo: contextlib.ExitStack
    ) -> Iterator[tuple[int, int]]:
        done, trimmed, total = 0, 0, streamed_bytes(self.members)
        # Two components of a pipeline may share a parameter.
        for member in (member for member in self.members if not _is_offloaded(member)):
            size, tensor = member.streamed_bytes, member.tensor
            if has_pieces(tensor):
                undo.callback(_offloaded.move_out, member, tensor.device)
                _take_pieces(member, store, backend)
            elif not size:
                self._replacements.append((member, _moved(member, tensor, backend)))
                continue
            elif member.entry is not None:
                self._replacements.append((member, _guarded_parameter(member, store, backend)))
            else:
                undo.callback(_offloaded.move_out, member, tensor.device)
                _replace(member, _guarded_parameter(member, store, backend))
            done += size
            if done - trimmed >= MOVED_BETWEEN_TRIMS or done == total:
                _host.return_freed_memory()
                trimmed = done
            yield done, total

    def finish(self) -> None:
        for member, tensor in self._replacements:
            if not _is_offloaded(member):
                _replace(member, tensor)
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):
                module._init_flat_weights()
        if self._generation is not None:
            self.model.generation_config = self._generation


def _is_offloaded(member: Member) -> bool:
    return any(isinstance(piece, GuardedTensor) for _, piece in member.pieces())


def _moved(member: Member, piece: torch.Tensor, backend: _backend.Backend) -> torch.Tensor:
    # On the CPU it may be part of a mapped file.
    return member.values(piece, backend.device, copy=piece.is_cpu or piece.is_inference())


def _guarded(member: Member, name: str, piece: torch.Tensor, store: Model, backend: _backend.Backend) -> GuardedTensor:
    weight = StreamedWeight(member.names[0] + name, piece.nbytes, store, backend, is_piece=piece is not member.tensor)
    if member.entry is not None and member.streams_from_file:
        weight.borrow(member.entry)
        _loans.begin(weight)
    else:
        weight.take_copy(member.values(piece, "cpu"))
    weight.make_fit()
    return GuardedTensor.of(weight, torch.empty_like(piece, device="meta"))


def _take_pieces(member: Member, store: Model, backend: _backend.Backend) -> None:
    def take(name: str, piece: torch.Tensor) -> torch.Tensor:
        return (
            _guarded(member, name, piece, store, backend) if member.streams(piece) else _moved(member, piece, backend)
        )

    tensor = member.tensor
    if not is_wrapper(tensor) and tensor.is_floating_point() and type(tensor).to is not torch.Tensor.to:
        # bitsandbytes quantises a parameter, in place, when it is first sent to a device.
        tensor.to(backend.device)
    convert_pieces(tensor, member.owners, take)


def _guarded_parameter(member: Member, store: Model, backend: _backend.Backend) -> GuardedTensor:
    guarded = _guarded(member, "", member.tensor, store, backend)
    guarded.requires_grad = member.tensor.requires_grad and not member.tensor.is_inference()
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
    if isinstance(tensor, GuardedTensor):
        become(original, tensor)
    elif original.is_meta or original.is_inference():
        become(original, nn.Parameter(tensor, original.requires_grad))
    else:
        original.data = tensor
    original.grad = gradient


def _capacity(members: list[Member]) -> int:
    count = sum(len(member.pieces()) for member in members)
    return ADDRESSES_PER_BYTE * streamed_bytes(members) + ADDRESSES_PER_WEIGHT * count + SPARE_ADDRESSES


def offload(target: object, options: Options, device: Device, budget: Size | None, progress: bool) -> None:
    # Tensors made in inference mode could never be used outside it.
    with torch.inference_mode(False), torch.no_grad():
        with contextlib.ExitStack() as undo:
            for model in _targets.models_in(target).values():
                _accelerate.remove_hooks(model, undo)
            changes = [_Change(model, own_options) for model, own_options in _targets.to_offload(target, options)]
            backend = _backend.Backend(device)
            stores = {change.model: undo.enter_context(change.open_store(backend, budget)) for change in changes}
            advice = "raise `max_host`, or stream it from its safetensors files with `weights=`, in their dtype"
            _host.require_room(backend, sum(map(_Change.new_host_bytes, changes)), "a copy of the weights", advice)
            for change in changes:
                store, name = stores[change.model], type(change.model).__name__
                _progress.follow(f"Reading {name}", change.take_weights(store, backend, undo), progress)
                # A model that was on the GPU has left its memory in PyTorch's cache.
                torch.cuda.empty_cache()
                _progress.follow(f"Loading {name}", _progress.loading(store), progress)
            undo.pop_all()
        for change in changes:
            change.finish()
    _offloaded.stores.update(stores)
    for change in changes:
        parameters = (member for member in change.members if isinstance(member.tensor, nn.Parameter))
        _offloaded.reasons[stores[change.model]] = {id(member.tensor): member.why_kept for member in parameters}
    _linear.take_short_way()
    _triton.watch_launches()
    _training.watch_optimisers()
    _targets.note_device(target, backend.device)


def estimate(target: object, options: Options, device: Device, budget: Size | None, seconds: float) -> Estimate:
    model = _targets.only_model(target)
    if guards_in(model):
        return _offloaded.store_of(model).estimate(budget, compute_seconds=seconds)
    members = select(model, options)
    # They come out of what the cap leaves, but a budget is for the streamed parameters alone.
    all_bytes = sum(piece.nbytes for member in members for _, piece in member.pieces())
    ordinary_bytes = all_bytes - streamed_bytes(members) if budget is None else 0
    with _backend.Backend(device).open_store(_capacity(members), None, ordinary_bytes) as store:
        streamed = [(member, piece.nbytes) for member in members for piece in member.streamed_pieces()]
        # Nothing is loaded, so untouched memory can stand for every source on the host.
        stand_in = torch.empty(max((size for _, size in streamed), default=0), dtype=torch.uint8, device="cpu")
        for member, size in streamed:
            entry = member.entry if member.streams_from_file else None
            source = FileSource(entry.shard.path, entry.offset) if entry else HostSource(stand_in.data_ptr(), stand_in)
            store.declare(size, source)
        return store.estimate(budget, compute_seconds=seconds)
