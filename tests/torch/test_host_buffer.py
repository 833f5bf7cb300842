"""Tensors over a host buffer."""

import torch

import vramp


def test_a_tensor_keeps_its_bytes_when_the_buffer_shrinks_and_closes(device):
    with vramp.HostBuffer("8M") as buffer:
        buffer.resize("8M")
        tensor = torch.frombuffer(buffer.view()[1:], dtype=torch.uint8).fill_(7)[5:]
        buffer.resize(0)
    assert tensor.min() == 7
