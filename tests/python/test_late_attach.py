"""Loading vramp into a process that already has threads. `programs/late_attach.c` holds the scenarios."""

import os
import re

import pytest
import stub_driver
from support import LIBRARY, SIMULATOR, output

# Each is a fresh process, since a process attaches once.
ATTEMPTS = int(os.environ.get("VRAMP_TEST_SEEDS", 20))


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    folder = tmp_path_factory.mktemp("late_attach")
    program, obstacles = stub_driver.late_attach_program(folder), stub_driver.obstacles(folder)

    def play(scenario, driver=SIMULATOR, **variables):
        return output(program, LIBRARY, scenario, LD_PRELOAD=f"{obstacles}:{driver}", **variables).splitlines()

    return play


@pytest.mark.parametrize("prologue", ["NVIDIA's", "slow instructions"])
def test_threads_that_are_calling_the_driver_carry_on_and_are_served(play, prologue, tmp_path):
    driver = stub_driver.build(tmp_path, stub_driver.PROLOGUES[prologue])
    for _ in range(ATTEMPTS):
        assert play("calling", driver) == ["attached"]


def test_patching_needs_no_lock_that_a_paused_thread_may_hold(play):
    assert play("holding_locks", FORBID_MALLOC=1, MALLOC_ARENA_MAX=1) == ["attached"]


def test_sleepers_sleep_on_unless_that_would_stretch_a_long_timeout(play):
    if not os.path.exists("/proc/self/syscall"):
        pytest.skip("this kernel does not say which call a thread is in")
    assert play("sleeping") == ["attached", "in_long_poll"]


def test_it_attaches_where_the_kernel_does_not_say_which_call_a_thread_is_in(play):
    outcome, *woken = play("sleeping", HIDE="/syscall")
    # Which other waits can be repeated then depends on the C library's code.
    assert outcome == "attached" and "in_raw_poll" in woken and "in_read" not in woken


def test_the_hosts_handlers_stay_and_see_no_stray_signal(play):
    assert play("handling_signals") == ["attached"]


def test_a_sleeper_that_no_signal_reaches_is_no_obstacle(play):
    assert play("unreachable_and_asleep") == ["attached"]


def test_a_running_thread_that_no_signal_reaches_is_named_and_the_program_goes_on(play):
    (message,) = play("unreachable_and_calling")
    assert re.search(r"thread \d+ did not pause", message)


def test_a_main_thread_that_has_ended_is_not_waited_for(play):
    (message,) = play("main_ended")
    # Linux then shows no mappings in /proc/self, and retour needs them.
    assert message == "attached" or re.match(r"cu\w+ cannot be detoured", message)


def test_a_process_with_one_thread_gets_no_signal_handler(play):
    assert play("alone") == ["attached"]


def test_a_missing_proc_is_named_and_the_program_goes_on(play):
    (message,) = play("alone", HIDE="/proc/")
    assert "/proc/self/task" in message
