"""What it costs to start a process that never uses the GPU, with and without vramp preloaded."""

from __future__ import annotations

import json
import os
import shutil
import time

BATCHES, CHILDREN = 5, 100


def milliseconds_each(**variables: str) -> float:
    program, environment, times = shutil.which("true") or "/bin/true", os.environ | variables, []
    for _ in range(BATCHES):
        start = time.perf_counter()
        for _ in range(CHILDREN):
            os.waitpid(os.posix_spawn(program, [program], environment), 0)
        times.append(time.perf_counter() - start)
    return 1000 * min(times) / CHILDREN


if __name__ == "__main__":
    preloaded = milliseconds_each(LD_PRELOAD=os.environ["VRAMP_LIBRARY"])
    print(json.dumps({"without vramp, ms": milliseconds_each(), "preloaded, ms": preloaded}))
