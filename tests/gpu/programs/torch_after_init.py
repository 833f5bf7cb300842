"""Attaches before PyTorch is imported, and then uses what only PyTorch's native allocator has."""

import json
import warnings

import vramp

vramp.init()
import torch  # noqa: E402


def add_up(tensor, sums):
    sums.put(int(tensor.sum()))


def main():
    tensor = torch.ones(1 << 20, device="cuda")
    torch.cuda.synchronize()
    found = {"backend": torch.cuda.get_allocator_backend(), "served": vramp.stats().plain_allocations > 0}
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    found["in_snapshot"] = any(block["address"] == tensor.data_ptr() for block in blocks)

    processes = torch.multiprocessing.get_context("spawn")
    sums = processes.Queue()
    child = processes.Process(target=add_up, args=(tensor, sums))
    child.start()
    found["shared_sum"] = sums.get(timeout=120)
    child.join()

    try:
        vramp.use_stream_ordered_allocator()
    except vramp.Error as error:
        found["refusal"] = error.message
    with warnings.catch_warnings(record=True) as caught:
        vramp.MallocGraph(torch.cuda.current_stream()).close()
    print(json.dumps(found | {"warning": str(caught[0].message)}))


if __name__ == "__main__":
    main()
