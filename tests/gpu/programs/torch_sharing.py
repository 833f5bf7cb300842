"""Shares CUDA tensors with another `process`, or receives them from a data `loader`. It knows nothing of vramp."""

import json
import sys

import torch
from torch import multiprocessing
from torch.utils.data import DataLoader, Dataset

# PyTorch puts the first inside a segment that it shares with others, and gives the second its own.
LENGTHS = (1000, 10 << 20)
SECONDS_BEFORE_HUNG = 60


def filled(value, length):
    return torch.full((length,), value, dtype=torch.int32, device="cuda")


def only_value(tensor):
    low, high = int(tensor.min()), int(tensor.max())
    return low if low == high else [low, high]


def lend(pipe, value):
    """Returns what the other side read, and what it left in the tensors."""
    neighbour = filled(-1, LENGTHS[0])
    tensors = [filled(value, length) for length in LENGTHS]
    pipe.send(tensors)
    seen = pipe.recv()
    assert only_value(neighbour) == -1
    return seen, [only_value(tensor) for tensor in tensors]


def borrow(pipe):
    tensors = pipe.recv()
    seen = [only_value(tensor) for tensor in tensors]
    for index in range(len(tensors)):
        tensors[index].mul_(11)
    torch.cuda.synchronize()
    # The lender must outlive every reference.
    del tensors
    pipe.send(seen)


def child(pipe):
    borrow(pipe)
    pipe.send(lend(pipe, 2))


def share_with_a_process():
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    process = context.Process(target=child, args=(other_end,), daemon=True)
    process.start()
    other_end.close()
    child_read, child_wrote = lend(pipe, 1)
    borrow(pipe)
    parent_read, parent_wrote = pipe.recv()
    process.join()
    assert process.exitcode == 0
    return {
        "child read": child_read,
        "child wrote": child_wrote,
        "parent read": parent_read,
        "parent wrote": parent_wrote,
    }


class MadeOnTheDevice(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return filled(index, LENGTHS[index % 2])


def receive_from_a_loader():
    # A worker that ended with its pass would take the last tensors with it.
    loader = DataLoader(
        MadeOnTheDevice(),
        batch_size=None,
        num_workers=1,
        multiprocessing_context="spawn",
        persistent_workers=True,
        timeout=SECONDS_BEFORE_HUNG,
    )
    return list(map(only_value, loader))


if __name__ == "__main__":
    print(json.dumps({"process": share_with_a_process, "loader": receive_from_a_loader}[sys.argv[1]]()))
