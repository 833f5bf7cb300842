"""`x @ weight.t()` in Triton, for 16 rows: with pointers, with an autotuner, and with a tensor descriptor."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

ROWS, TILE = 16, 64


@triton.jit
def by_pointer(x, weight, result, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr):
    rows, columns, along = tl.arange(0, 16), tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    total = tl.zeros((16, 64), tl.float32)
    for start in range(0, WIDTH, 64):
        tile = tl.load(weight + columns[None, :] * WIDTH + start + along[:, None])
        total = tl.dot(tl.load(x + rows[:, None] * WIDTH + start + along[None, :]), tile, total, "ieee")
    tl.store(result + rows[:, None] * OUTPUTS + columns[None, :], total)


@triton.jit
def by_descriptor(x, weight, result, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr):
    rows, first, along = tl.arange(0, 16), tl.program_id(0) * 64, tl.arange(0, 64)
    total = tl.zeros((16, 64), tl.float32)
    for start in range(0, WIDTH, 64):
        tile = weight.load([first, start]).T
        total = tl.dot(tl.load(x + rows[:, None] * WIDTH + start + along[None, :]), tile, total, "ieee")
    tl.store(result + rows[:, None] * OUTPUTS + first + along[None, :], total)


tuned = triton.autotune([triton.Config({}, num_stages=stages) for stages in (1, 2)], key=[])(by_pointer)


def launch(kernel, x, weight, operand):
    result = torch.empty(ROWS, len(weight), device=x.device)
    kernel[(len(weight) // TILE,)](x, operand, result, weight.shape[1], len(weight))
    return result


PRODUCTS = [
    lambda x, weight: launch(by_pointer, x, weight, weight),
    lambda x, weight: launch(tuned, x, weight, weight),
    lambda x, weight: launch(by_descriptor, x, weight, TensorDescriptor.from_tensor(weight, [TILE, TILE])),
]
