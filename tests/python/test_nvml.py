"""NVML reports the cap, as `cuMemGetInfo` does."""

import pytest
from stub_driver import PROGRAMS, compile_plain
from support import COMMAND, GIB, LIBRARY, SIMULATOR, output, python, simulated

# `show` prints a card's total, free and used MiB, and then the second form's total, reserved, free and used.
READER = """
import ctypes, simulated, vramp
nvml = ctypes.CDLL("libnvidia-ml.so.1")
def show(index):
    first, second = (ctypes.c_uint64 * 3)(), (ctypes.c_uint64 * 5)()
    assert not (nvml.nvmlDeviceGetMemoryInfo(index + 1, first) or nvml.nvmlDeviceGetMemoryInfo_v2(index + 1, second))
    print(*(figure >> 20 for figure in [*first, *second[1:]]))
"""
UNTOUCHED = "1024 960 64 1024 16 960 48"


def capped(mib):
    return f"{mib} {mib} 0 {mib} 0 {mib} 0"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    compile_plain(folder / "libnvidia-ml.so.1", "-shared", "-fPIC", PROGRAMS / "nvml.c")

    def read(start, source, **variables):
        return output(*start, *python(READER + source), LD_LIBRARY_PATH=folder, **variables).splitlines()

    return read


@pytest.mark.parametrize(
    ("cap", "visible", "shown"),
    [
        ("0", None, [UNTOUCHED, UNTOUCHED]),
        ("25%", None, [capped(256), capped(256)]),
        ("1=128M", None, [UNTOUCHED, capped(128)]),
        ("0=128M,1=64M", "1,0", [capped(64), capped(128)]),
        ("128M", "GPU-7672616d-7020-7369-6d75-6c61746f7200", [UNTOUCHED, capped(128)]),
    ],
)
def test_a_server_that_never_loads_cuda_sees_each_cards_cap(read, cap, visible, shown):
    variables = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    assert read([COMMAND, "run", "--max-vram", cap, "--"], "show(0); show(1)", **variables) == shown


def test_it_follows_the_allocations_of_the_device_that_is_that_card(read):
    source = """
cuda = simulated.start()
block = cuda.cuMemAlloc_v2(100 << 20)
show(0), show(1), print(cuda.cuMemGetInfo_v2()[0] >> 20)
cuda.cuMemFree_v2(block)
show(1)
"""
    shown = read(simulated("--max-vram", "0=256M", size="1G,1G"), source)
    assert shown == [UNTOUCHED, "256 156 100 256 0 156 100", "156", capped(256)]


def test_a_cap_that_is_set_after_nvml_was_loaded_shows_and_cuda_is_not_started(read):
    source = "vramp.init(max_vram='128M'); show(0); print(simulated.cuda_driver.Driver().simulator['calls:cuInit'])"
    assert read([], source, LD_PRELOAD=SIMULATOR, VRAMP_LIBRARY=LIBRARY, VRAMP_SIM_DEVICES=GIB) == [capped(128), "0"]


def test_failures_pass_through(read):
    source = "print(nvml.nvmlDeviceGetMemoryInfo(1, None), nvml.nvmlDeviceGetMemoryInfo_v2(0, None))"
    assert read(simulated("--max-vram", "128M"), source) == ["2 2"]
