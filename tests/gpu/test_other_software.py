"""NVML, compute-sanitizer, a container's rules, a second copy of the driver, and the driver's rarer features."""

import shutil

from on_gpu import PROGRAMS, allocator, both_ways, needs, program, result, under_vramp
from support import COMMAND, GIB, MIB, output, python, run, tool

ALLOCATES = """
    import ctypes, json, sys, cuda_driver as cu
    cuda = cu.Driver(*sys.argv[1:])
    cuda.cuInit(0)
    cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0))
    block = ctypes.c_uint64()
    if not (code := cuda.raw.cuMemAlloc_v2(block, 256 << 20)):
        cuda.write(block.value + (255 << 20), b"last")
        assert cuda.read(block.value + (255 << 20), 4) == b"last"
    print(code)
"""


def test_the_rarer_features_act_as_on_the_bare_driver():
    runs = both_ways(program("driver_features"))
    assert runs.served == runs.bare == dict.fromkeys(runs.bare, True)
    assert runs.stats["ordered_allocations"] == 3


@needs("pynvml")
def test_nvml_reports_the_cap_before_cuda_starts_and_after():
    source = """
        import json, pynvml, cuda_driver as cu
        pynvml.nvmlInit()
        def figures():
            card = pynvml.nvmlDeviceGetHandleByIndex(0)
            both = pynvml.nvmlDeviceGetMemoryInfo(card), pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2)
            return [[each.free, each.total] for each in both]
        before, cuda = figures(), cu.Driver()
        cuda.cuInit(0)
        cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0))
        cuda.cuMemAlloc_v2(1 << 30)
        print(json.dumps([*before, *figures(), cuda.cuMemGetInfo_v2()]))
    """
    assert under_vramp(python(source), "--max-vram", "4G")[0] == [[4 * GIB] * 2] * 2 + [[3 * GIB, 4 * GIB]] * 3


def test_compute_sanitizer_finds_an_overrun_and_nothing_else(tmp_path):
    output(tool("nvcc"), "-arch=native", PROGRAMS / "overrun.cu", "-o", tmp_path / "program")
    sanitizer, vramp = [tool("compute-sanitizer"), "--target-processes", "all"], [COMMAND, "run", "--"]
    for start in (sanitizer, [*vramp, *sanitizer], [*sanitizer, *vramp]):
        assert "Invalid __global__ write" in run(*start, tmp_path / "program", "overrun").stdout
    clean = run(*vramp, *sanitizer, tmp_path / "program")
    assert "ERROR SUMMARY: 0 errors" in clean.stdout, clean.stdout


def test_spill_works_under_a_default_containers_rules(tmp_path):
    output(tool("cc"), PROGRAMS / "in_container.c", "-o", tmp_path / "in_container")
    code, [stats] = under_vramp([tmp_path / "in_container", *python(ALLOCATES)], "--max-vram", "64M", "--spill")
    assert (code, stats["spilled_bytes"]) == (0, 192 * MIB)


def test_a_programs_own_copy_of_the_driver_is_capped(tmp_path):
    maps = output(*python("import ctypes; ctypes.CDLL('libcuda.so.1'); print(open('/proc/self/maps').read())"))
    system = next(line.split()[-1] for line in maps.splitlines() if "/libcuda.so" in line)
    own = shutil.copy(system, tmp_path / "libcuda.so.1")
    beside = python("import ctypes; ctypes.CDLL('libcuda.so.1')\nif True:" + ALLOCATES)
    assert result([COMMAND, "run", "--max-vram", "64M", "--", *beside, own]) == 2


def test_cudnn_chooses_its_workspace_while_memory_is_spilled():
    source = """
        import torch
        torch.backends.cudnn.benchmark = True
        ballast = torch.ones(768 << 20, dtype=torch.uint8, device="cuda")
        images, kernels = torch.ones(8, 16, 32, 32, device="cuda"), torch.ones(16, 16, 3, 3, device="cuda")
        print(torch.nn.functional.conv2d(images, kernels).mean().round().item())
    """
    mean, [stats] = under_vramp(python(source), "--max-vram", "512M", "--spill", **allocator("async"))
    assert mean == 144 and stats["spills"] > 0
