"""Getting into a process, and staying out of the way where there is nothing to do."""

import json

import pytest
from support import COMMAND, LIBRARY, MIB, SIMULATOR, compile_c, install, output, python, run, simulated

SERVES_THE_PROGRAM = """
    import simulated
    cuda = simulated.start()
    block = cuda.cuMemAlloc_v2(simulated.MIB)
    import vramp
    vramp.init()
    print(vramp.stats().plain_allocations, vramp.stats().live_allocations)
"""

ENGINE = """
#include <vramp.h>
long engine_counts(void) {
    vramp_stats_t stats = {.struct_size = sizeof stats};
    return vramp_stats(0, &stats) == VRAMP_OK ? (long)stats.plain_allocations : -1;
}
"""


@pytest.fixture
def second_copy(tmp_path):
    return install(tmp_path / "second", LIBRARY)[0]


@pytest.fixture
def no_driver():
    if run(*python("import ctypes; ctypes.CDLL('libcuda.so.1')")).returncode == 0:
        pytest.skip("this machine has a driver")


@pytest.mark.parametrize("order", [(LIBRARY, SIMULATOR), (SIMULATOR, LIBRARY)], ids=["first", "last"])
def test_a_bare_preload_serves_a_program_before_it_asks(order):
    assert output(*python(SERVES_THE_PROGRAM), LD_PRELOAD=":".join(map(str, order))) == "1 1\n"


@pytest.mark.parametrize("first", ["preloaded", "linked", "loaded late"])
def test_the_three_ways_share_one_instance(first, tmp_path, second_copy):
    (tmp_path / "engine.c").write_text(ENGINE)
    engine = compile_c(tmp_path / "engine.c", tmp_path / "libengine.so", "-shared", "-fPIC")
    program = f"""
        import ctypes, simulated, vramp
        cuda = simulated.start()
        if {first == "loaded late"}:
            vramp.init()
        engine = ctypes.CDLL({str(engine)!r})
        cuda.cuMemAlloc_v2(4096)
        vramp.init()
        cuda.cuMemAlloc_v2(4096)
        copies = {{line.split(maxsplit=5)[-1] for line in open("/proc/self/maps") if line.endswith("libvramp.so\\n")}}
        print(engine.engine_counts(), vramp.stats().plain_allocations, *copies, end="")
    """
    preload = f"{second_copy}:{SIMULATOR}" if first == "preloaded" else SIMULATOR
    winner = LIBRARY if first == "linked" else second_copy
    assert output(*python(program), LD_PRELOAD=preload, VRAMP_LIBRARY=second_copy) == f"2 2 {winner}\n"


def test_a_second_copy_opened_by_path_refuses_to_work(second_copy):
    program = f"""
        import ctypes
        copy = ctypes.CDLL({str(second_copy)!r})
        copy.vramp_last_error.restype = ctypes.c_char_p
        print(copy.vramp_init(None), copy.vramp_last_error().decode())
    """
    assert output(*simulated(), *python(program)).startswith("5 another copy of vramp is loaded")


def test_allocations_made_before_a_late_load_stay_valid():
    program = """
        import json, simulated, vramp
        cuda = simulated.start()
        plain, ordered = cuda.cuMemAlloc_v2(simulated.MIB), cuda.cuMemAllocAsync(simulated.MIB, 0)
        cuda.write(plain, b"plain")
        cuda.write(ordered, b"order")
        vramp.init(max_vram="64M")
        later = cuda.cuMemAlloc_v2(simulated.MIB)
        cuda.write(later, b"later")
        found = [cuda.read(block, 5).decode() for block in (plain, ordered, later)]
        cuda.cuMemFree_v2(plain)
        cuda.cuMemFreeAsync(ordered, 0)
        cuda.cuMemFree_v2(later)
        vramp.trim()
        books = cuda.simulator["used_bytes:0"], cuda.simulator["violations"]
        print(json.dumps([found, vramp.stats().plain_allocations, cuda.cuMemGetInfo_v2()[1], books]))
    """
    printed = output(*python(program), LD_PRELOAD=SIMULATOR, VRAMP_LIBRARY=LIBRARY)
    assert json.loads(printed) == [["plain", "order", "later"], 1, 64 * MIB, [0, 0]]


def test_a_driver_loaded_after_a_failed_init_is_picked_up(no_driver):
    program = f"""
        import ctypes, simulated, vramp
        try:
            vramp.init()
        except vramp.Error as error:
            print(error.code.name)
        ctypes.CDLL({str(SIMULATOR)!r})
        vramp.init()
        simulated.start().cuMemAlloc_v2(4096)
        print(vramp.stats().plain_allocations)
    """
    assert output(*python(program), VRAMP_LIBRARY=LIBRARY) == "NO_DRIVER\n1\n"


def test_it_is_silent_with_no_driver(no_driver, tmp_path):
    assert output(COMMAND, "run", "--stats", tmp_path / "stats.json", "--", "echo", "hello") == "hello\n"
    assert list(tmp_path.iterdir()) == []


def test_it_is_silent_and_calls_no_driver_in_a_program_that_never_uses_cuda():
    program = "import cuda_driver; print(cuda_driver.Driver().simulator['calls'])"
    assert output(*python(program), LD_PRELOAD=f"{LIBRARY}:{SIMULATOR}", VRAMP_MAX_VRAM="nonsense") == "0\n"


def test_the_api_starts_neither_cuda_nor_a_context():
    program = """
        import cuda_driver, vramp
        cuda = cuda_driver.Driver()
        def ask():
            vramp.init(max_vram="80%")
            vramp.trim()
            try:
                vramp.Region(4096)
            except vramp.Error as error:
                print(error.code.name, vramp.stats().total_bytes, end=" ")
            print(cuda.simulator["calls:cuInit"], cuda.simulator["contexts"])
        ask()
        cuda.cuInit(0)
        ask()
    """
    assert output(*simulated(), *python(program)) == "NO_CONTEXT 0 0 0\nNO_CONTEXT 0 1 0\n"


def test_a_bad_variable_is_reported_once_at_first_use():
    result = run(*python(SERVES_THE_PROGRAM), LD_PRELOAD=f"{LIBRARY}:{SIMULATOR}", VRAMP_MAX_VRAM="10")
    (line,) = result.stderr.splitlines()
    assert "VRAMP_MAX_VRAM" in line and "10G" in line
    assert result.stdout == "1 1\n"


@pytest.mark.parametrize(
    "defect", [{"vmm_supported": 0}, {"fail:cuMemSetAccess": 2**64 - 1}, {"driver_version": 11020}], ids=str
)
def test_unusable_vmm_is_explained_once_and_the_driver_serves(defect):
    program = f"""
        import simulated, vramp
        cuda = simulated.start(**{defect})
        for _ in range(3):
            plain, ordered = cuda.cuMemAlloc_v2(simulated.MIB), cuda.cuMemAllocAsync(simulated.MIB, 0)
            cuda.write(plain, b"intact")
            assert cuda.read(plain, 6) == b"intact"
            cuda.cuMemFree_v2(plain)
            cuda.cuMemFreeAsync(ordered, 0)
        try:
            vramp.Region(4096)
        except vramp.Error as error:
            print(error.code.name, vramp.stats().driver_allocations, cuda.simulator["handles"])
    """
    result = run(*simulated(), *python(program))
    (line,) = result.stderr.splitlines()
    assert line.startswith("vramp: device 0 is left to the driver's own allocator: ")
    assert result.stdout == "UNSUPPORTED 6 0\n"


@pytest.mark.parametrize(
    ("mode", "mapped", "total", "over_the_cap"),
    [("arena", True, 64 * MIB, 2), ("count", False, 64 * MIB, 2), ("off", False, 1024 * MIB, 0)],
)
def test_modes(mode, mapped, total, over_the_cap):
    program = """
        import simulated
        cuda = simulated.start()
        cuda.cuMemAlloc_v2(48 * simulated.MIB)
        print(cuda.simulator["mappings"] > 0, cuda.cuMemGetInfo_v2()[1], cuda.status.cuMemAlloc_v2(48 * simulated.MIB))
    """
    printed = output(*simulated("--mode", mode, "--max-vram", "64M"), *python(program))
    assert printed == f"{mapped} {total} {over_the_cap}\n"


def test_a_program_that_calls_vramp_still_runs_when_it_is_switched_off():
    source = """
        import simulated, vramp
        vramp.init(max_vram="2M")
        cuda = simulated.start()
        graph = vramp.MallocGraph(0)
        with graph.step():
            cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(64 << 20, 0), 0)
        print(graph.stats().peak_used_bytes, vramp.Region(1 << 20).fault(0, 4) is not None)
    """
    assert output(*simulated("--mode", "off"), *python(source)) == "0 True\n"
