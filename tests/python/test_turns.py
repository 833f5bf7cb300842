"""`vramp run --share`, with real processes on one simulated device."""

import os
import signal
import subprocess
import time

import pytest
import worker
from running import eventually, launcher, linux_only
from support import COMMAND, MIB, run

CARD, HEADROOM = 128, 8
# Two programs of this size lack 40 MiB.
LARGE = 80


@pytest.fixture
def launch(tmp_path):
    common = {"VRAMP_HEADROOM": f"{HEADROOM}M", "VRAMP_SIM_SHARED": tmp_path}
    with launcher(worker.SOURCE, size=f"{CARD}M,{CARD}M", **common) as launch:
        yield launch


@pytest.fixture
def start(launch):
    def start(mebibytes, *options, **variables):
        program = launch("--share", *options, **variables)
        assert program.do(f"it.hold({mebibytes})") == "None"
        return program

    return start


def on_device(*programs):
    return [int(program.do("it.mebibytes()")) for program in programs]


def free(program):
    return int(program.do("cuda.cuMemGetInfo_v2()[0] // MIB"))


def steps(program):
    return int(program.do("it.steps"))


def gets_on(program):
    before = steps(program)
    return eventually(lambda: steps(program) > before + 1)


def test_programs_that_fit_together_move_nothing(start):
    programs = start(60), start(60)
    assert [program.do("it.step()") for program in programs * 2] == ["0"] * 4
    assert [program.figures("page_moves", "spills") for program in programs] == [[0, 0]] * 2


def test_each_sees_free_memory_as_if_the_others_were_not_there(start, launch):
    outsider = launch()
    outsider.do("it.allocate(16 * MIB)")
    first, second = start(LARGE), start(0)
    assert [free(first), free(second), free(outsider)] == [CARD - 16 - LARGE, CARD - 16, CARD - 16 - LARGE]
    second.do("it.hold(60)")
    assert [free(first), free(second)] == [CARD - 16 - LARGE, CARD - 16 - 60]
    assert first.do("cuda.cuMemGetInfo_v2()[1] // MIB") == str(CARD)


@linux_only
def test_the_flag_alone_puts_simulated_programs_on_one_device(tmp_path):
    with launcher(worker.SOURCE, size=f"{CARD}M", VRAMP_HEADROOM=f"{HEADROOM}M", TMPDIR=tmp_path) as launch:
        programs = launch("--share"), launch("--share")
        assert [program.do(f"it.hold({LARGE})") for program in programs] and on_device(*programs) == [40, LARGE]
        programs[0].process.communicate()
        later = launch("--share")
        assert {int(file.name) for file in tmp_path.glob("*/simulated/*/0/*")} == {programs[1].pid, later.pid}
        assert (later.row()[11], launch().row()[11]) == ("yes", "no")


def test_an_idle_program_gives_up_only_what_is_needed_and_gets_it_back(start):
    first, second = start(LARGE), start(LARGE)
    assert second.figures("spills") == [0] and on_device(first, second) == [40, LARGE]
    for running, idle in [(first, second), (second, first)] * 3:
        assert running.do("it.step()") == "0" and on_device(running, idle) == [LARGE, 40]
    assert [program.do("it.is_whole()") for program in (first, second)] == ["True"] * 2


def test_only_a_program_that_does_not_fit_alone_is_told_that_it_spills(start):
    programs = [start(size, stderr=subprocess.PIPE) for size in (LARGE, LARGE, 160)]
    assert all(program.do("it.step()").isdigit() for program in programs * 2)
    assert ["now spills" in program.process.communicate()[1] for program in programs] == [False, False, True]


def test_memory_that_has_not_changed_is_not_copied_out_again(start):
    programs = start(LARGE), start(LARGE)
    copied = []
    for _ in range(5):
        assert [program.do("it.step(0)") for program in programs] == ["0", "0"]
        copied.append([program.figures("paged_out_bytes") for program in programs])
    assert copied[2] == copied[4]


def test_a_cuda_graph_replays_after_its_memory_has_been_away(start):
    first = start(LARGE)
    first.do("it.begin_capture(), it.end_capture()")
    start(LARGE)
    assert first.do("it.replay(), it.mebibytes(), it.is_whole()") == f"(None, {LARGE}, True)"


def test_the_idle_one_gives_way_before_a_busy_one(start):
    busy, idle = start(48), start(48)
    busy.do("it.keep_busy()")
    assert gets_on(busy)
    time.sleep(1)
    assert on_device(start(48), busy, idle) == [48, 48, 24]


@pytest.mark.parametrize("count", [2, 3])
def test_busy_programs_all_get_on_and_never_run_in_host_memory(start, count):
    programs = [start(LARGE, stderr=subprocess.PIPE) for _ in range(count)]
    for program in programs:
        program.do("it.keep_busy()")
    assert all(gets_on(program) for program in programs * 3)
    for program in programs:
        assert program.do("it.stop(), cuda.simulator['kernel_host_bytes']") == "(True, 0)"
    assert [program.process.communicate()[1] for program in programs] == [""] * count


def test_a_program_that_loads_in_pieces_beside_busy_ones_gets_several_pieces_in_a_turn(start):
    busy, loader = [start(CARD - HEADROOM) for _ in range(2)], start(0)
    for program in busy:
        program.do("it.keep_busy()")
    loader.do("(time := __import__('time'))")
    steps_meanwhile = []
    for _ in range(16):
        assert loader.do("it.hold(4), time.sleep(0.15)") == "(None, None)"
        steps_meanwhile.append(sum(map(steps, busy)))
    assert len(set(steps_meanwhile)) < 12


def test_a_program_that_is_larger_than_the_card_takes_turns_too(start):
    small, large = start(32), start(160)
    assert on_device(small, large) == [0, CARD - HEADROOM]
    assert small.do("it.step()") == "0" and large.do("it.step(), it.is_whole()").endswith("True)")
    assert on_device(small) == [0] and small.do("it.is_whole()") == "True"


def test_a_cap_takes_nothing_from_a_neighbour(start):
    first, second = start(LARGE), start(LARGE, "--max-vram", "32M")
    assert second.do("it.step() > 0") == "True" and on_device(first, second) == [LARGE, 32]


def test_a_new_context_gets_room_even_from_a_busy_program(start):
    first = start(CARD - HEADROOM)
    first.do("it.keep_busy()")
    assert start(4, CONTEXT_BYTES=64 * MIB).do("it.step()") == "0" and first.do("it.stop()") == "True"


def test_a_module_gets_room(start):
    first, second = start(CARD - HEADROOM), start(0)
    second.do("cuda.simulator.__setitem__('module_bytes', 32 * MIB)")
    assert second.do("cuda.cuModuleLoadData(worker.launching.PTX)").isdigit() and first.do("it.is_whole()") == "True"


@pytest.mark.parametrize("one_pass", ["run_region", "run_model"])
def test_weights_get_room_give_way_and_come_back(start, one_pass):
    other, weights = start(LARGE), start(0)
    for _ in range(2):
        assert weights.do(f"[it.{one_pass}({LARGE}) for _ in range(3)][-1]") == "0" and on_device(other)[0] <= 40
        assert other.do("it.step()") == "0" and on_device(weights)[0] <= 40
    assert weights.figures("spilled_bytes") == [0]


@pytest.mark.parametrize("is_its_own", [False, True])
def test_a_sleeper_wakes_into_its_neighbours_room(start, is_its_own):
    first = start(0)
    first.do(f"it.allocate({LARGE} * MIB)")
    assert first.do("vramp.sleep()") == "None" if is_its_own else first.obeys("sleep")
    second = start(LARGE)
    assert not is_its_own or first.do("vramp.wake()") == "None"
    assert first.do("it.is_whole(), it.step()") == "(True, 0)" and on_device(first, second) == [LARGE, 40]


def test_the_copy_of_an_earlier_sleep_does_not_keep_it_from_giving_way(start):
    first = start(LARGE, "--max-host", "96M")
    assert first.obeys("sleep") and first.obeys("wake") and on_device(start(LARGE), first) == [LARGE, 40]


def test_a_neighbours_long_step_is_waited_for(start):
    first, slow = start(LARGE), start(LARGE)
    slow.begin("it.step_slowly(2.5)")
    time.sleep(0.2)
    assert first.do("it.step()") == "0" and slow.answer() == "0"


def test_only_programs_with_the_flag_and_on_the_same_card_give_way(start, launch):
    elsewhere, here = start(LARGE), start(48, CUDA_VISIBLE_DEVICES=1)
    outsider = launch("--spill", CUDA_VISIBLE_DEVICES=1)
    outsider.do("it.hold(48)")
    newcomer = start(LARGE, CUDA_VISIBLE_DEVICES="1,0")
    assert on_device(elsewhere, here, outsider, newcomer) == [LARGE, 0, 48, 72]


def test_a_full_host_budget_is_an_ordinary_out_of_memory_for_the_one_that_asks(start):
    holder, asker = start(LARGE, "--max-host", "8M"), start(0, "--max-host", "8M")
    assert asker.do(f"cuda.status.cuMemAlloc_v2({LARGE} * MIB)") == "2"
    for program in (holder, asker):
        assert program.do("it.hold(4), it.step(), it.is_whole()") == "(None, 0, True)"


@pytest.mark.parametrize(
    ("hold_up", "let_go"), [("it.hang()", "it.go_on()"), ("it.begin_capture()", "it.end_capture(), it.replay()")]
)
def test_beside_a_program_that_cannot_give_way_the_other_runs_in_host_memory(start, hold_up, let_go):
    first, stuck = start(LARGE), start(LARGE)
    stuck.do(hold_up)
    assert first.do("it.step() > 0, it.is_whole()") == "(True, True)"
    assert "Error" not in stuck.do(let_go)
    assert eventually(lambda: first.do("it.step()") == "0") and stuck.do("it.is_whole()") == "True"


@linux_only
@pytest.mark.parametrize("end", ["SIGCONT", "SIGKILL"])
def test_beside_a_stopped_program_the_other_runs_in_host_memory(start, end):
    first, stopped = start(LARGE), start(LARGE)
    stopped.process.send_signal(signal.SIGSTOP)
    assert first.do("it.step() > 0, it.hold(8), it.is_whole()") == "(True, None, True)" and free(first) <= HEADROOM
    stopped.process.send_signal(getattr(signal, end))
    assert eventually(lambda: first.do("it.step()") == "0")
    assert end == "SIGKILL" or stopped.do("it.step(), it.is_whole()") == "(0, True)"


@linux_only
@pytest.mark.parametrize("stop", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("is_giving", [True, False])
@pytest.mark.parametrize("unmaps", [1, 6])
def test_a_program_can_be_killed_or_stopped_in_mid_swap(start, stop, is_giving, unmaps):
    survivor, victim = start(LARGE), start(LARGE)
    assert is_giving or survivor.do("it.step()") == "0"
    victim.do(f"it.signal_in_mid_swap({getattr(signal, stop):d}, {unmaps})")
    (survivor if is_giving else victim).begin("it.step()")
    os.waitid(os.P_PID, victim.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    assert (survivor.answer() if is_giving else survivor.do("it.step()")).isdigit()
    assert survivor.do("it.is_whole()") == "True"
    if stop == "SIGSTOP":
        victim.process.send_signal(signal.SIGCONT)
        assert (is_giving or victim.answer().isdigit()) and victim.do("it.is_whole()") == "True"
    assert eventually(lambda: survivor.do("it.step()") == "0")


def test_sharing_with_spill_switched_off_is_refused():
    refused = run(COMMAND, "run", "--share", "--spill=off", "--", "true")
    assert refused.returncode == 2 and "--spill: it cannot be off, since --share" in refused.stderr
