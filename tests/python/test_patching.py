"""Entry points of many shapes are hooked, all of them or none, and a failure leaves a working program."""

import json
import re
from types import SimpleNamespace

import pytest
import stub_driver
from stub_driver import IMMOVABLE, PROLOGUES
from support import LIBRARY, output, python

FREES = {"cuMemFree_v2", "cuMemFreeAsync", "cuMemFreeAsync_ptsz"}
ALLOCATIONS = {"cuMemAlloc_v2", "cuMemAllocAsync", "cuMemAllocAsync_ptsz"}

PROGRAM = """
    import ctypes, json, sys, simulated, vramp
    cuda = simulated.start()
    def entries():
        return {name: ctypes.string_at(cuda.library[name], 5) for name in sys.argv[1:]}
    before, refusal = entries(), None
    try:
        vramp.init()
    except vramp.Error as error:
        refusal = f"{error.code.name}: {error}"
    blocks = cuda.cuMemAlloc_v2(4096), cuda.cuMemAllocAsync(4096, 0)
    for block in blocks:
        cuda.write(block, b"intact")
        assert cuda.read(block, 6) == b"intact"
    cuda.cuMemFree_v2(blocks[0])
    rival_calls = cuda.library.count_rival_calls()
    cuda.cuMemPoolTrimTo(cuda.cuDeviceGetDefaultMemPool(0), 0)
    rival_calls = cuda.library.count_rival_calls() - rival_calls
    cuda.cuMemFreeAsync(blocks[1], 0)
    assert cuda.simulator["violations"] == 0
    print(json.dumps({
        "refusal": refusal,
        "patched": [name for name, code in entries().items() if code != before[name]],
        "served": None if refusal else [vramp.stats().plain_allocations, vramp.stats().ordered_allocations],
        "rival_calls": rival_calls,
        "mappings": cuda.simulator["mappings"],
    }))
"""


def attach(*libraries, **variables):
    command = *python(PROGRAM), *stub_driver.simulator_exports()
    printed = output(*command, LD_PRELOAD=":".join(map(str, libraries)), VRAMP_LIBRARY=LIBRARY, **variables)
    return SimpleNamespace(**json.loads(printed))


@pytest.fixture(scope="module")
def obstructed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("obstructed")
    return stub_driver.obstacles(folder), stub_driver.build(folder, PROLOGUES["NVIDIA's"])


@pytest.mark.parametrize("prologue", PROLOGUES)
def test_an_entry_is_hooked_whatever_it_begins_with(prologue, tmp_path):
    outcome = attach(stub_driver.build(tmp_path, PROLOGUES[prologue]))
    assert (outcome.refusal, outcome.served) == (None, [1, 1])
    assert set(outcome.patched) >= FREES | ALLOCATIONS
    # A hook that was there first still sees both calls, of which vramp hooks one.
    assert (outcome.rival_calls >= 2) == prologue.startswith("another hook")


@pytest.mark.parametrize("name", ["cuMemFreeAsync", "cuMemAllocAsync_ptsz"])
def test_one_entry_that_cannot_be_moved_leaves_all_alone(name, tmp_path):
    outcome = attach(stub_driver.build(tmp_path, PROLOGUES["NVIDIA's"], **{name: IMMOVABLE}))
    assert outcome.refusal.startswith(f"UNSUPPORTED: {name} cannot be detoured")
    assert outcome.patched == []


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [({"REFUSE_FIRST": 30, "REFUSE_LAST": 30}, "Permission denied"), ({"UNDO": 30}, "does not lead to the hook")],
    ids=["a refused protection change", "a patch that does not hold"],
)
def test_a_failure_half_way_leaves_every_call_to_the_driver(obstructed, obstacle, cause):
    outcome = attach(*obstructed, **obstacle)
    assert re.match(rf"UNSUPPORTED: cu\w+ cannot be detoured: .*{cause}", outcome.refusal)
    assert outcome.patched and outcome.mappings == 0


def test_a_place_that_another_thread_has_taken_meanwhile_is_never_mapped_over(obstructed):
    assert attach(*obstructed, FORBID_FIXED=1).served == [1, 1]


def test_the_mappings_are_not_read_once_for_each_of_them(obstructed):
    obstacles, driver = obstructed
    program = f"""
        import ctypes, mmap, vramp
        crowd = [mmap.mmap(-1, 4096) for _ in range(3000)]
        ctypes.CDLL({str(driver)!r})
        vramp.init()
        print("attached")
    """
    assert output(*python(program), LD_PRELOAD=obstacles, VRAMP_LIBRARY=LIBRARY, MOST_MAP_READS=600) == "attached\n"
