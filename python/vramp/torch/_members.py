"""Lists a model's parameters and buffers, and refuses those that cannot be offloaded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from .._arguments import invalid
from ._checkpoint import Entry
from ._errors import unsupported
from ._guard import GuardedTensor, has_own_memory
from ._pieces import has_pieces, pieces_of

# A module's table of parameters or of buffers, and a key in it.
Place = tuple[dict[str, torch.Tensor | None], str]
BUFFER, RECURRENT, SMALL = "a buffer", "in a recurrent layer", "smaller than `smallest_streamed`"


@dataclass
class Member:
    """A parameter or buffer. A tied one has several names and places."""

    tensor: torch.Tensor
    smallest_streamed: int
    # Why it becomes an ordinary GPU tensor, whatever its size.
    why_kept: str | None = None
    names: list[str] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    owners: list[nn.Module] = field(default_factory=list)
    # False for a buffer that `state_dict` leaves out.
    saved: bool = False
    entry: Entry | None = None

    def pieces(self) -> list[tuple[str, torch.Tensor]]:
        return pieces_of(self.tensor, self.owners)

    def streams(self, piece: torch.Tensor) -> bool:
        return self.why_kept is None and piece.nbytes >= max(self.smallest_streamed, 1)

    def streamed_pieces(self) -> list[torch.Tensor]:
        return [piece for _, piece in self.pieces() if self.streams(piece)]

    @property
    def streamed_bytes(self) -> int:
        return sum(piece.nbytes for piece in self.streamed_pieces())

    @property
    def streams_from_file(self) -> bool:
        """Whether the file's bytes are just what the GPU needs."""
        as_stored = self.entry is not None and self.entry.dtype == self.tensor.dtype and self.tensor.is_contiguous()
        return as_stored and self.streams(self.tensor)

    def values(self, piece: torch.Tensor, device: torch.device | str, *, copy: bool = False) -> torch.Tensor:
        """With the strides that `Module.to` would give, since kernels are chosen by them."""
        values = piece.detach().resolve_conj().resolve_neg() if self.entry is None else self.entry.read()
        wanted = torch.device(device), piece.dtype, torch.empty_like(piece, device="meta").stride()
        if not copy and (values.device, values.dtype, values.stride()) == wanted:
            return values
        return torch.empty_like(piece, device=device).copy_(values)


def members_of(model: nn.Module, smallest_streamed: int = 0) -> list[Member]:
    members: dict[int, Member] = {}
    for name, module, (table, key), tensor in _tensors_of(model):
        member = members.setdefault(id(tensor), Member(tensor, smallest_streamed))
        if table is module._buffers or not isinstance(tensor, nn.Parameter):
            member.why_kept = BUFFER
        elif isinstance(module, nn.RNNBase):
            # cuDNN moves its weights into a buffer of its own.
            member.why_kept = RECURRENT
        member.saved |= key not in module._non_persistent_buffers_set
        member.names.append(name)
        member.places.append((table, key))
        member.owners.append(module)
    return list(members.values())


def _tensors_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, Place, torch.Tensor]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None:
                    yield f"{prefix}.{key}" if prefix else key, module, (table, key), tensor


def guards_in(model: nn.Module) -> list[GuardedTensor]:
    return [piece for member in members_of(model) for _, piece in member.pieces() if isinstance(piece, GuardedTensor)]


def check_modules(model: nn.Module) -> None:
    for prefix, module in model.named_modules():
        name = prefix or type(model).__name__
        if isinstance(module, torch.jit.ScriptModule):
            raise unsupported(f"`{name}` is TorchScript, whose parameters cannot be replaced")
        if type(module).__module__.startswith("torch.ao.nn.quantized"):
            raise unsupported(f"`{name}` is a quantised module that runs only on the CPU")


def check_member(member: Member, *, has_files: bool) -> None:
    name, kind = member.names[0], type(member.tensor).__name__
    if nn.parameter.is_lazy(member.tensor):
        raise unsupported(f"`{name}` is an {kind}; call the model once first")
    if has_files and has_pieces(member.tensor):
        raise unsupported(f"`{name}` is a {kind}, which `weights=` cannot fill; load the model with `from_pretrained`")
    for _, piece in member.pieces():
        if isinstance(piece, GuardedTensor):
            raise invalid(f"`{name}` is already offloaded")
        if not has_own_memory(piece):
            raise unsupported(
                f"`{name}` is quantised by `torch.ao`, nested or sparse, or a {kind} that hides its bytes"
            )
