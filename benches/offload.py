"""Models larger than the cap, for one contender: python offload.py CONTENDER CASE..."""

from __future__ import annotations

import json
import sys
import time
import traceback

import contenders

PLAIN, QUANTISED = ("blocks", "llama", "flux", "small-flux"), ("flux-nf4", "flux-int8")
CASES = (*PLAIN, *QUANTISED, "experts", "llama-fits", "blocks-fit", "file")
CASES_OF = {
    "accelerate": PLAIN,
    # Its group offloading ends in an illegal memory access on the NF4 model.
    "diffusers": (*PLAIN, "flux-int8"),
    "mmgp": ("flux-int8",),
    "comfy-aimdo": ("blocks",),
    "spill": ("experts",),
    "vramp": CASES,
}
# The folder in which the processes of one run share the models that they write.
MODELS_VARIABLE = "BENCH_MODELS"
FAILED = "failed cases"


def measure(name: str, cases: list[str]) -> dict[str, float]:
    contender = contenders.start({"vramp": "vramp", "spill": "vramp", "comfy-aimdo": name}.get(name, "driver"))
    import offload_cases
    import torch

    torch.set_grad_enabled(False)
    figures: dict[str, float] = {}
    for case in cases:
        start = time.perf_counter()
        torch.manual_seed(0)
        try:
            for row, figure in offload_cases.CASES[case](name):
                figures[row] = figure
                print(f"{name}: {row} = {figure:.3f}", file=sys.stderr)
        except Exception:
            traceback.print_exc()
            figures[FAILED] = figures.get(FAILED, 0) + 1
        offload_cases.release_memory()
        if name in ("vramp", "spill"):
            contender.limit(0)
        print(f"{name}: {case} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2:])))
