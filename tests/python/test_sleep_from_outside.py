"""`vramp sleep` and `vramp wake`, on a program that knows nothing of them."""

import itertools
import subprocess

import pytest
import worker
from running import eventually, launcher
from support import MIB

WOKEN = "vramp: process {} has more work, so it has woken again\n"


@pytest.fixture
def start():
    with launcher(worker.SOURCE, size="256M", VRAMP_HEADROOM="8M") as start:
        yield start


@pytest.fixture
def program(start):
    program = start("--spill")
    program.do("it.hold(96)")
    return program


def is_empty(program):
    return program.do("it.mebibytes()") == "0" and program.figures("state", "held_bytes") == ["asleep", 0]


def leave_free(program, mebibytes):
    program.do(f"cuda.simulator.__setitem__('foreign_bytes:0', (256 - {mebibytes}) * MIB)")


@pytest.mark.parametrize("flag", ["--spill", "--share"])
def test_it_is_emptied_and_woken_from_outside(start, flag, tmp_path):
    program = start(flag, VRAMP_SIM_SHARED=tmp_path)
    program.do("it.hold(96)")
    before = program.do("cuda.cuMemGetInfo_v2()")
    for _ in range(2):
        assert program.obeys("sleep") and program.obeys("sleep") and is_empty(program)
        assert program.row()[10] == "96M" and program.do("cuda.cuMemGetInfo_v2()") == before and is_empty(program)
        assert program.obeys("wake") and program.obeys("wake") and program.do("it.mebibytes()") == "96"
        assert program.do("it.step(), it.is_whole()") == "(0, True)"


@pytest.mark.parametrize(
    "work",
    [
        "it.step()",
        "it.replay()",
        "it.check()",
        "cuda.cuMemAlloc_v2(2 * MIB)",
        "cuda.cuMemAllocAsync(8 * MIB, it.stream)",
        "it.begin_capture(), it.end_capture()",
        "cuda.cuMemGetAddressRange_v2(it.arrays[0].address)",
        "vramp.Region(2 * MIB).fault(0, 1)",
        "vramp.sleep(), vramp.wake()",
        "vramp.wake()",
    ],
)
def test_its_next_work_wakes_it_and_finds_every_byte(program, work):
    program.do("it.begin_capture(), it.end_capture()")
    assert program.obeys("sleep") and is_empty(program)
    assert "Error" not in program.do(work) and program.figures("state", "sleeping_bytes") == ["awake", 0]
    assert program.do("it.replay(), it.step(), it.is_whole()") == "(None, 0, True)"


def test_a_page_can_be_mapped_a_second_time_in_its_sleep(program):
    assert program.obeys("sleep") and program.do("it.map_twice(), it.is_whole()") == "(True, True)"


def test_memory_that_outlives_its_context_keeps_its_bytes(start):
    program = start("--spill")
    program.do("(page := it.create())")
    assert program.obeys("sleep")
    program.do("cuda.cuDevicePrimaryCtxRelease_v2(0)")
    assert program.do("cuda.status.cuMemUnmap(page.address, page.size)") == "0"
    program.do("cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0))")
    assert program.do("cuda.read(it.map(page.handle, page.size), page.size) == page.expected()") == "True"


def test_seconds_of_queued_work_are_waited_for(program):
    program.do("it.hang(), worker.threading.Timer(2.5, it.go_on).start()")
    assert program.obeys("sleep") and is_empty(program)


def test_it_does_not_disturb_the_programs_own_sleep(program):
    program.do("it.keep_busy(lambda: (vramp.sleep(), vramp.wake(), it.step()))")
    assert all(program.tell("sleep").returncode == 0 for _ in range(40))
    assert program.do("it.stop()") == "True"


def test_what_it_frees_in_its_sleep_is_not_brought_back(program):
    assert program.obeys("sleep")
    program.do("cuda.cuMemFree_v2(it.arrays.pop(0).address), cuda.cuMemFreeAsync(it.arrays.pop(1).address, it.stream)")
    assert is_empty(program)
    program.do("it.hold(12), vramp.trim()")
    assert program.do("it.step(), it.is_whole(), it.mebibytes()") == "(0, True, 100)"


def test_weights_are_dropped_and_loaded_again(program):
    assert program.do("it.run_region(32), it.run_model(32)") == "(0, 0)"
    assert program.obeys("sleep") and is_empty(program) and program.figures("sleeping_bytes") == [96 * MIB]
    assert program.do("it.run_model(32), it.run_region(32), it.is_whole()") == "(0, 0, True)"


@pytest.mark.parametrize("max_host", ["1G", "96M"])
def test_on_a_device_that_has_filled_up_it_goes_on_in_host_memory(program, max_host):
    assert program.obeys("set", "--max-host", max_host) and program.obeys("sleep")
    leave_free(program, 48)
    woken = program.tell("wake")
    assert woken.returncode == 0 and "does not fit on device 0" in woken.stderr
    assert program.do("it.mebibytes() <= 48, it.step() > 0, it.is_whole()") == "(True, True, True)"
    leave_free(program, 256)
    assert program.obeys("wake") and program.do("it.step(), it.is_whole()") == "(0, True)"


def test_with_no_room_anywhere_its_work_waits_and_says_why(start):
    program = start("--spill", "--max-host", "96M", stderr=subprocess.PIPE)
    program.do("it.hold(96)")
    assert program.obeys("sleep")
    leave_free(program, 0)
    refused = program.tell("wake")
    assert refused.returncode == 1 and "cannot wake on device 0" in refused.stderr
    program.begin("it.step(), it.is_whole()")
    assert f"`vramp set {program.pid} --max-host" in program.process.stderr.readline()
    assert program.obeys("set", "--max-host", "1G") and program.answer() == "(96, True)"


def test_a_busy_program_can_be_put_to_sleep_at_any_moment(program):
    program.do("it.keep_busy(it.churn)")
    for subcommand in ["sleep", "sleep", "wake"] * 10:
        told = program.tell(subcommand)
        # It may be caught between creating a page and mapping it.
        is_expected = told.stderr in ("", WOKEN.format(program.pid)) or told.stderr.startswith("vramp: 4 MiB stays")
        assert told.returncode == 0 and is_expected, told.stderr
    assert eventually(lambda: program.tell("sleep").stderr == WOKEN.format(program.pid))
    assert program.do("it.stop(), it.steps > 0") == "(True, True)"


def test_memory_that_must_stay_is_named(program):
    program.do("(scratch := vramp.ScratchBuffer(64 * MIB)).grow(32 * MIB)")
    slept = program.tell("sleep")
    assert slept.returncode == 0 and "32 MiB stays on device 0" in slept.stderr


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("it.begin_capture()", "it.end_capture(), it.replay()", "a stream is being captured"),
        ("it.hang()", "it.go_on()", "GPU work does not come to an end"),
        ("vramp.init(max_host='32M')", "0", "--max-host"),
    ],
)
def test_a_sleep_that_cannot_be_is_refused_by_name_and_loses_nothing(program, before, after, cause):
    program.do(before)
    refused = program.tell("sleep")
    assert refused.returncode == 1 and cause in refused.stderr and program.figures("state") == ["awake"]
    assert "Error" not in program.do(after) and program.do("it.step(), it.is_whole()") == "(0, True)"


@pytest.mark.parametrize("subcommand", ["sleep", "wake"])
def test_any_other_program_is_refused_with_the_flags_that_it_lacks(start, subcommand):
    refused = start().tell(subcommand)
    assert refused.returncode == 1 and "--share or --spill" in refused.stderr


def test_its_own_sleep_is_its_own_to_end(program):
    program.do("vramp.sleep()")
    assert program.tell("sleep").returncode == 0 and "must wake itself" in program.tell("wake").stderr
    assert program.do("vramp.wake(), it.is_whole()") == "(None, True)"


@pytest.mark.parametrize("subcommand", ["sleep", "wake"])
def test_whichever_driver_call_fails_nothing_is_lost(start, subcommand):
    program = start("--spill")
    program.do("it.hold(12), cuda.simulator.__setitem__('fail_count', 3)")
    for k in itertools.count(1):
        assert subcommand == "sleep" or program.obeys("sleep")
        injected = program.do(f"(cuda.simulator['injected'], cuda.simulator.__setitem__('fail_call', {k}))[0]")
        program.tell(subcommand)
        if program.do("(cuda.simulator.__setitem__('fail_call', 0), cuda.simulator['injected'])[1]") == injected:
            break
        assert program.do("it.step(), it.is_whole()").endswith("True)"), k
        assert eventually(lambda: program.do("vramp.stats().held_bytes == it.mebibytes() * MIB") == "True")
    assert k > 10
