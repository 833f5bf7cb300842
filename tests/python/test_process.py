"""`init`, `stats`, `trim` and errors."""

import pickle

import pytest
from support import GIB, LIBRARY, MIB, SIMULATOR, output, python, raises

import vramp


def test_importing_loads_no_library_and_nothing_imports_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    program = """
        import simulated, vramp
        print("libvramp.so" in open("/proc/self/maps").read())
        vramp.init()
        simulated.start()
        print(vramp.MallocGraph(0).stats().passes)
    """
    assert output(*python(program), cwd=tmp_path, LD_PRELOAD=SIMULATOR, VRAMP_LIBRARY=LIBRARY) == "False\n0\n"


def test_init_changes_only_what_it_is_given(cuda):
    cuda.cuMemGetInfo_v2()
    vramp.init(max_vram="25%", headroom=64 * MIB)
    vramp.init()
    assert (vramp.stats().cap_bytes, vramp.stats().headroom_bytes) == (GIB, 64 * MIB)
    vramp.init(max_vram="0=2G,1=512M")
    assert (cuda.cuMemGetInfo_v2()[1], vramp.stats().headroom_bytes) == (2 * GIB, 64 * MIB)
    vramp.init(max_vram=0)
    assert cuda.cuMemGetInfo_v2()[1] == 4 * GIB


@pytest.mark.parametrize(("size", "hint"), [(8, "8G"), ("8X", "unit"), (-1, "negative"), ("1G\0", "null")])
def test_a_bad_size_changes_nothing(cuda, size, hint):
    with raises("INVALID_ARGUMENT", hint):
        vramp.init(max_vram="1G", headroom=size)
    assert cuda.cuMemGetInfo_v2()[1] == 4 * GIB


def test_a_float_is_not_a_size(cuda):
    with pytest.raises(TypeError, match="max_vram"):
        vramp.init(max_vram=0.8)


def test_stats_follow_an_allocation_and_trim_returns_its_memory(cuda):
    before = vramp.stats()
    block = cuda.cuMemAlloc_v2(8 * MIB)
    during = vramp.stats()
    cuda.cuMemFree_v2(block)
    assert (during.plain_allocations - before.plain_allocations, during.live_allocations) == (1, 1)
    assert vramp.stats().idle_bytes == cuda.simulator["used_bytes:0"] >= 8 * MIB
    vramp.trim()
    assert cuda.simulator["used_bytes:0"] == 0


def test_stats_of_other_devices(cuda):
    assert (vramp.stats(1).device, vramp.stats(1).total_bytes) == (1, 0)
    for absent in (2, -1, 1 << 32):
        with raises("INVALID_ARGUMENT", "device"):
            vramp.stats(absent)


def test_an_error_can_cross_to_another_process():
    error = pickle.loads(pickle.dumps(vramp.Error(6, "no room")))
    assert (error.code, error.message, str(error)) == (
        vramp.ErrorCode.OUT_OF_MEMORY,
        "no room",
        "no room (OUT_OF_MEMORY)",
    )


def test_a_code_from_a_newer_library_is_kept():
    error = vramp.Error(99, "new")
    assert (error.code, str(error)) == (99, "new (CODE_99)")
