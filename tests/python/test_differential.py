"""Random call sequences give the same codes, answers and bytes with and without vramp, on the simulator."""

import os

import pytest
from support import GIB, MIB, SIMULATOR
from transcripts import check_both_modes, explain, needs_cuda_bindings, play

pytestmark = needs_cuda_bindings

SEEDS = int(os.environ.get("VRAMP_TEST_SEEDS", 3))
SEEDS_IN_A_PROCESS = 20
MACHINES = {
    "one device": {"VRAMP_SIM_DEVICES": 4 * GIB},
    "per-thread default streams": {"VRAMP_SIM_DEVICES": 4 * GIB, "CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": 1},
    "a device that is short of memory": {"VRAMP_SIM_DEVICES": 320 * MIB},
    "two devices": {"VRAMP_SIM_DEVICES": f"{4 * GIB},{2 * GIB}"},
}


@pytest.mark.parametrize("machine", MACHINES)
def test_random_calls_get_the_bare_drivers_answers(machine):
    first = list(MACHINES).index(machine) * 1_000_000
    seeds = range(first, first + SEEDS)
    for start in range(0, SEEDS, SEEDS_IN_A_PROCESS):
        arguments = ["--renew-contexts", *seeds[start : start + SEEDS_IN_A_PROCESS]]
        bare = check_both_modes(arguments, LD_PRELOAD=SIMULATOR, **MACHINES[machine])
        assert bare.lines[-1] == "violations and lost captures -> 0 0"


def test_a_real_difference_is_found_and_its_line_named():
    bare, capped = (play([0], options, LD_PRELOAD=SIMULATOR) for options in (None, ["--max-vram", "8M"]))
    report = explain(bare, capped)
    assert "The first difference is at line" in report and "-> OUT_OF_MEMORY" in report
