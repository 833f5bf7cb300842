import logging
import random
import sys

from comfy_aimdo import control

from .client import MIB, ask, cuda, note, outcome


def start():
    ask("usage before init", control.get_total_vram_usage)
    ask("headroom before init", control.get_simple_vram_headroom)
    ask("devices before init", control.init_devices, [0])
    ask("init", control.init, "cuda")
    cuda.cuInit(0)
    cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0))
    earlier = cuda.cuMemAlloc_v2(MIB)
    for devices in ([], [(0, 0, 0)], [(0, -1)]):
        ask("init_devices", control.init_devices, devices)
    ask("context of no device", control.get_devctx, 0)
    note("init_devices", control.init_devices((index, 0) for index in [0]))
    control.set_log_none()
    ask("init_devices again", control.init_devices, [0])
    note("contexts", (bool(control.get_devctx(0)), len(control.devctxs), outcome(control.get_devctx, 1)))
    for size in (-1, (1 << 60) + 1, 300 * MIB, 256 * MIB):
        ask("set headroom", control.set_simple_vram_headroom, size)
        ask("headroom", control.get_simple_vram_headroom)
    note("frees of null and of an earlier block", [cuda.status.cuMemFree_v2(block) for block in (0, earlier)])


def main(seeds):
    logging.disable()
    start()
    # The original binds its library when these are imported.
    from . import buffers, graphs, vbars

    for script in (*vbars.FIXED, *buffers.FIXED, *graphs.FIXED):
        print(f"seed none, {script.__name__}")
        script()
    for seed in seeds:
        for script in (vbars.play, buffers.play, graphs.play):
            print(f"seed {seed}, {script.__module__}")
            script(random.Random(seed))


main(map(int, sys.argv[1:]))
