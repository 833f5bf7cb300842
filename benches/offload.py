"""Models larger than the cap, for one contender: python offload.py CONTENDER CASE..."""

from __future__ import annotations

import json
import sys
import time
import traceback

import contenders

CASES = ("blocks", "llama", "flux", "small-flux", "llama-fits", "blocks-fit", "from-pretrained", "file")
CASES_OF = {"accelerate": CASES[:4], "diffusers": CASES[:4], "comfy-aimdo": CASES[:1], "vramp": CASES}
FAILED = "failed cases"


def measure(name: str, cases: list[str]) -> dict[str, float]:
    contender = contenders.start(name if name in ("vramp", "comfy-aimdo") else "driver")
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
        if name == "vramp":
            contender.limit(0)
        print(f"{name}: {case} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2:])))
