"""An ordinary PyTorch server of 6 GiB, which knows nothing of vramp: python turn_taker.py reads|writes

For each line of its input it works for that many seconds, or once, and prints its passes and a digest of the last.
"""

from __future__ import annotations

import hashlib
import sys
import time

import torch
from spill_models import Pass, llama

GIB = 1 << 30


def reads() -> Pass:
    return dict(llama(layers=13))["512 tokens"]


def writes() -> Pass:
    """Every byte changes in every pass, so each page that leaves must be copied."""
    tensors = [torch.zeros(GIB // 16, dtype=torch.int32, device="cuda") for _ in range(24)]

    def one_pass() -> torch.Tensor:
        ends = torch.stack([tensor.add_(1)[-1] for tensor in tensors])
        return ends - ends[0]

    return one_pass


def main() -> None:
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)
    one_pass = None
    for line in sys.stdin:
        one_pass = one_pass or {"reads": reads, "writes": writes}[sys.argv[1]]()
        end, passes = time.perf_counter() + float(line), 0
        while not passes or time.perf_counter() < end:
            answer, passes = one_pass().cpu(), passes + 1
        print(passes, hashlib.sha256(answer.float().numpy().tobytes()).hexdigest(), flush=True)


if __name__ == "__main__":
    main()
