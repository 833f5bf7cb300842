"""Fork, exec, exit and repeated initialisation, with memory in use."""

import json

import pytest
from cuda_driver import NOT_INITIALIZED
from support import LIBRARY, MIB, SECONDS_BEFORE_HUNG, SIMULATOR, output, python, run, simulated, tool

pytestmark = pytest.mark.usefixtures("watched")

FORKS_BESIDE_BUSY_THREADS = f"""
    import contextlib, json, os, signal, sys, threading, warnings
    import simulated, vramp
    from simulated import MIB

    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    cuda = simulated.start()
    context, stream = cuda.cuCtxGetCurrent(), cuda.cuStreamCreate(1)
    plain, ordered, region = cuda.cuMemAlloc_v2(3 * MIB), cuda.cuMemAllocAsync(1000, 0), vramp.Region(MIB)
    with region.pinned(0, MIB) as signature:
        for address in (plain, ordered, region.base):
            cuda.write(address, b"parent")
    finished = threading.Event()

    def churn():
        cuda.cuCtxSetCurrent(context)
        while not finished.is_set():
            # Many pages to map and unmap keep the device's lock held for most of the time.
            for block in [cuda.cuMemAllocAsync(30 * MIB, 2) for _ in range(4)]:
                cuda.cuMemFreeAsync(block, 2)
            cuda.cuMemFree_v2(cuda.cuMemAlloc_v2(4 * MIB))
            vramp.trim()

    def be_the_child():
        signal.alarm({SECONDS_BEFORE_HUNG // 5})
        status = cuda.status
        codes = [
            status.cuMemAlloc_v2(1000), status.cuMemAllocAsync(1000, stream), status.cuMemFree_v2(plain),
            status.cuMemFreeAsync(ordered, stream), status.cuMemGetAddressRange_v2(plain), status.cuMemGetInfo_v2(),
            status.cuStreamDestroy_v2(stream), status.cuDevicePrimaryCtxReset_v2(0),
        ]
        for call in (vramp.init, vramp.stats, vramp.trim, region.evict, region.close):
            with contextlib.suppress(vramp.Error):
                call()
        sys.exit(0 if set(codes) == {{{NOT_INITIALIZED}}} else f"the child got {{codes}}")

    cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(1000, stream), stream)
    threads = [threading.Thread(target=churn) for _ in range(2)]
    for thread in threads:
        thread.start()
    statuses = []
    while len(statuses) < 25 and not any(statuses):
        if (child := os.fork()) == 0:
            be_the_child()
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finished.set()
    for thread in threads:
        thread.join()
    print(json.dumps({{
        "pid": os.getpid(),
        "children": statuses,
        "files": os.listdir(os.path.dirname(os.environ["VRAMP_STATS"])),
        "bytes": [cuda.read(address, 6).decode() for address in (plain, ordered, region.base)],
        "same signature": region.fault(0, MIB) == signature,
        "violations": cuda.simulator["violations"],
    }}))
"""

FREES_WHEN_UNLOADED = r"""
#include <stdio.h>
int cuMemFree_v2(unsigned long long);
int cuMemFreeAsync(unsigned long long, void *);
unsigned long long plain, ordered;
__attribute__((destructor)) static void free_both(void) {
    if (plain) printf("freed: %d %d\n", cuMemFree_v2(plain), cuMemFreeAsync(ordered, 0));
}
"""

LEAVES_EVERYTHING_OPEN = """
    import ctypes, os, sys, threading
    import simulated, vramp
    from simulated import MIB

    cuda = simulated.start()
    stream = cuda.cuStreamCreate(1)
    region, scratch, graph = vramp.Region(64 * MIB), vramp.ScratchBuffer(8 * MIB), vramp.MallocGraph(stream)
    region.fault(0, 64 * MIB)
    scratch.grow(MIB)
    graph.begin()
    graph.push("left open")
    for address in (region.base, scratch.base, cuda.cuMemAllocAsync(MIB, stream)):
        cuda.cuMemsetD8Async(address, 1, MIB, stream)
    region.unpin(0, 64 * MIB, stream)
    region.fault(0, MIB)
"""


def stats_files(folder):
    return {int(file.name): json.loads(file.read_text())["devices"][0] for file in folder.iterdir()}


def test_a_child_forked_beside_busy_threads_neither_hangs_nor_disturbs_its_parent(tmp_path):
    printed = json.loads(output(*simulated("--stats", tmp_path / "%p"), *python(FORKS_BESIDE_BUSY_THREADS)))
    parent = printed.pop("pid")
    assert printed == {
        "children": [0] * 25,
        "files": [],
        "bytes": ["parent"] * 3,
        "same signature": True,
        "violations": 0,
    }
    assert {pid: stats["live_allocations"] for pid, stats in stats_files(tmp_path).items()} == {parent: 2}


@pytest.mark.parametrize("preloaded", [True, False], ids=["preloaded", "loaded late"])
def test_a_child_forked_before_cuda_starts_has_its_own_instance(tmp_path, preloaded):
    program = """
        import os, simulated, vramp
        vramp.init(max_vram="64M")
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        cuda = simulated.start()
        for _ in range(1 if child else 3):
            block = cuda.cuMemAlloc_v2(20 * simulated.MIB)
            cuda.write(block, b"own")
            assert cuda.read(block, 3) == b"own"
        print(os.getpid(), cuda.status.cuMemAlloc_v2(50 * simulated.MIB))
    """
    launcher = simulated() if preloaded else []
    variables = {"LD_PRELOAD": SIMULATOR, "VRAMP_LIBRARY": LIBRARY, "VRAMP_STATS": tmp_path / "%p"}
    child, child_code, parent, parent_code = map(int, output(*launcher, *python(program), **variables).split())
    assert (child_code, parent_code) == (2, 2)
    assert {pid: stats["plain_allocations"] for pid, stats in stats_files(tmp_path).items()} == {child: 3, parent: 1}


def test_exec_starts_afresh_under_the_same_cap():
    successor = """
        import simulated, vramp
        cuda = simulated.start()
        cuda.cuMemAlloc_v2(120 * simulated.MIB)
        stats = vramp.stats()
        print(stats.cap_bytes, stats.held_bytes, stats.live_allocations)
    """
    program = f"{LEAVES_EVERYTHING_OPEN}\n    os.execv(sys.executable, {python(successor)!r})"
    assert output(*simulated("--max-vram", "128M"), *python(program)) == f"{128 * MIB} {120 * MIB} 1\n"


@pytest.mark.parametrize("ending", ["sys.exit(7)", "ctypes.CDLL(None).exit(7)"], ids=["from Python", "from C"])
def test_exit_does_not_wait_for_work_that_never_finishes(tmp_path, ending):
    program = f"""{LEAVES_EVERYTHING_OPEN}
    flag = cuda.cuMemHostAlloc(4, 2)
    ctypes.memset(flag, 0, 4)
    cuda.cuStreamWaitValue32_v2(stream, cuda.cuMemHostGetDevicePointer_v2(flag, 0), 1, 0)
    cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(MIB, stream), stream)
    {ending}
    """
    finished = run(*simulated("--stats", tmp_path / "%p"), *python(program), VRAMP_SIM_LOG=1)
    assert (finished.returncode, finished.stdout, finished.stderr) == (7, "", "")
    [stats] = stats_files(tmp_path).values()
    assert stats["graph_allocations"] == 2


def test_exit_is_quiet_while_another_thread_allocates():
    program = f"""{LEAVES_EVERYTHING_OPEN}
    context, busy = cuda.cuCtxGetCurrent(), threading.Event()

    def churn():
        cuda.cuCtxSetCurrent(context)
        while True:
            cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(30 * MIB, 2), 2)
            vramp.trim()
            busy.set()

    threading.Thread(target=churn, daemon=True).start()
    busy.wait()
    ctypes.CDLL(None).exit(7)
    """
    finished = run(*simulated(), *python(program), VRAMP_SIM_LOG=1)
    assert (finished.returncode, finished.stdout, finished.stderr) == (7, "", "")


@pytest.mark.parametrize("last", [False, True], ids=["before vramp's own", "after vramp's own"])
def test_a_static_destructor_can_free(tmp_path, last):
    source, library = tmp_path / "holder.c", tmp_path / "libholder.so"
    source.write_text(FREES_WHEN_UNLOADED)
    output(tool("cc"), "-shared", "-fPIC", source, "-o", library)
    program = f"""{LEAVES_EVERYTHING_OPEN}
    holder = ctypes.CDLL({str(library)!r})
    for name, block in (("plain", cuda.cuMemAlloc_v2(3 * MIB)), ("ordered", cuda.cuMemAllocAsync(MIB, 0))):
        cuda.cuMemsetD8Async(block, 2, MIB, 0)
        ctypes.c_uint64.in_dll(holder, name).value = block
    sys.exit(7)
    """
    # Preloaded libraries are finalised from first to last.
    order = [LIBRARY, library] if last else [library, LIBRARY]
    finished = run(*python(program), LD_PRELOAD=":".join(map(str, [*order, SIMULATOR])), VRAMP_SIM_LOG=1)
    assert (finished.returncode, finished.stdout, finished.stderr) == (7, "freed: 0 0\n", "")


def test_repeating_init_keeps_the_commands_settings_and_all_that_is_live(tmp_path):
    program = """
        import json, simulated, vramp
        from simulated import MIB
        cuda = simulated.start()
        region, graph = vramp.Region(MIB), vramp.MallocGraph(0)
        with graph.step(), region.pinned(0, MIB) as signature:
            blocks = [cuda.cuMemAlloc_v2(MIB), cuda.cuMemAllocAsync(MIB, 0)]
            for address in (*blocks, region.base):
                cuda.write(address, b"kept")
            for megabytes in (8, 16, 32):
                vramp.init(headroom=megabytes * MIB)
                cuda.cuMemFree_v2(cuda.cuMemAlloc_v2(MIB))
            found = [cuda.read(address, 4).decode() for address in (*blocks, region.base)]
            for block in blocks:
                cuda.cuMemFreeAsync(block, 0)
        print(json.dumps([found, region.fault(0, MIB) == signature, graph.stats().passes]))
    """
    printed = output(*simulated("--max-vram", "128M", "--stats", tmp_path / "%p"), *python(program))
    assert json.loads(printed) == [["kept"] * 3, True, 1]
    [stats] = stats_files(tmp_path).values()
    figures = ("cap_bytes", "headroom_bytes", "plain_allocations", "graph_allocations", "live_allocations")
    assert [stats[figure] for figure in figures] == [128 * MIB, 32 * MIB, 4, 1, 0]
