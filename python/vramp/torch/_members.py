"""Lists a model's parameters and buffers, and refuses those that cannot be offloaded."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import nn

from .._arguments import invalid
from ._checkpoint import Entry
from ._errors import unsupported
from ._guard import GuardedTensor

# A module's table of parameters or of buffers, and a key in it.
Place = tuple[dict[str, torch.Tensor | None], str]


@dataclass
class Member:
    """A parameter or buffer. A tied one has several names and places."""

    tensor: torch.Tensor
    streamed: bool
    names: list[str] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    # False for a buffer that `state_dict` leaves out.
    saved: bool = False
    entry: Entry | None = None

    @property
    def streams_from_file(self) -> bool:
        """Whether the file's bytes are just what the GPU needs."""
        as_stored = self.entry is not None and self.entry.dtype == self.tensor.dtype and self.tensor.is_contiguous()
        return self.streamed and as_stored

    def values(self, device: torch.device | str, *, copy: bool = False) -> torch.Tensor:
        """With the strides that `Module.to` would give, since kernels are chosen by them."""
        values = self.tensor.detach().resolve_conj().resolve_neg() if self.entry is None else self.entry.read()
        wanted = torch.device(device), self.tensor.dtype, torch.empty_like(self.tensor, device="meta").stride()
        if not copy and (values.device, values.dtype, values.stride()) == wanted:
            return values
        return torch.empty_like(self.tensor, device=device).copy_(values)


def members_of(model: nn.Module, smallest_streamed: int) -> list[Member]:
    members: dict[int, Member] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        _check_module(prefix or type(model).__name__, module)
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is None:
                    continue
                name = f"{prefix}.{key}" if prefix else key
                _check_tensor(name, tensor)
                member = members.setdefault(id(tensor), Member(tensor, tensor.nbytes >= max(smallest_streamed, 1)))
                # cuDNN moves a recurrent layer's weights into a buffer of its own.
                may_stream = table is module._parameters and not isinstance(module, nn.RNNBase)
                member.streamed &= may_stream and isinstance(tensor, nn.Parameter)
                member.saved |= key not in module._non_persistent_buffers_set
                member.names.append(name)
                member.places.append((table, key))
    return list(members.values())


def _check_module(name: str, module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise unsupported(f"`{name}` is TorchScript, whose parameters cannot be replaced")
    if type(module).__module__.startswith("torch.ao.nn.quantized"):
        raise unsupported(f"`{name}` is a quantised module that runs only on the CPU")
    if hasattr(module, "_hf_hook"):
        raise unsupported(f"accelerate already moves the weights of `{name}`; remove its hooks first")


def _check_tensor(name: str, tensor: torch.Tensor) -> None:
    if isinstance(tensor, GuardedTensor):
        raise invalid(f"`{name}` is already offloaded")
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        raise unsupported(f"`{name}` is a {type(tensor).__name__}, and only plain tensors can be offloaded")
    if tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided:
        raise unsupported(f"`{name}` is quantised, nested or sparse, and only plain tensors can be offloaded")
