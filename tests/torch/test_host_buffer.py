"""Tensors over a host buffer."""

import torch
from support import COMPAT, MIB

import vramp


def test_a_tensor_keeps_its_bytes_when_the_buffer_shrinks_and_closes(device):
    with vramp.HostBuffer("8M") as buffer:
        buffer.resize("8M")
        tensor = torch.frombuffer(buffer.view()[1:], dtype=torch.uint8).fill_(7)[5:]
        buffer.resize(0)
    assert tensor.min() == 7


def test_comfyuis_tensor_is_the_buffers_own_bytes(device, monkeypatch):
    monkeypatch.syspath_prepend(COMPAT)
    from comfy_aimdo.host_buffer import HostBuffer
    from comfy_aimdo.torch import hostbuf_to_tensor

    buffer = HostBuffer(0, max_grow_size=8 * MIB)
    assert hostbuf_to_tensor(buffer).shape == (0,)
    buffer.extend(MIB + 3, register=False)
    first = hostbuf_to_tensor(buffer).fill_(7)
    assert (first.data_ptr(), first.shape, first.dtype) == (buffer.get_raw_address(), (MIB + 3,), torch.uint8)
    buffer.extend(MIB, register=False)
    grown = hostbuf_to_tensor(buffer)
    assert grown.shape == (2 * MIB + 3,) and grown[: MIB + 3].eq(7).all()
