"""`vramp run`: what the program receives, and what comes back."""

import json
import signal
import subprocess

import pytest
from support import COMMAND, GIB, LIBRARY, MIB, SIMULATOR, environment, output, python, run, simulated

ALLOCATES = "import simulated; simulated.start().cuMemAlloc_v2(8 * simulated.MIB)"


def variables_under(*options, **variables):
    listing = ["env", "-0", "-u", "VRAMP_WATCH", "-u", "VRAMP_EXPLAIN"]
    lines = output(COMMAND, "run", *options, "--", *listing, **variables).split("\0")
    return dict(line.split("=", 1) for line in lines if line.startswith(("VRAMP_", "LD_PRELOAD=")))


@pytest.mark.parametrize("status", [0, 1, 42, 255])
def test_the_status_passes_through(status):
    assert run(COMMAND, "run", "--", "sh", "-c", f"exit {status}").returncode == status


def test_arguments_and_input_pass_through():
    program = python("import sys; print(sys.argv[1:], input())")
    printed = output(COMMAND, "run", *program, "--mode", "--", "a b", "", "--help", stdin="typed\n")
    assert printed == "['--mode', '--', 'a b', '', '--help'] typed\n"


@pytest.mark.parametrize("name", ["TERM", "KILL", "PIPE"])
def test_death_by_a_signal_passes_through(name):
    assert run(COMMAND, "run", "--", "sh", "-c", f"kill -{name} $$").returncode == -getattr(signal, f"SIG{name}")


def test_a_signal_reaches_the_program():
    program = python("""
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print("ready", flush=True)
        sys.exit(signal.sigwait([signal.SIGUSR1]))
    """)
    with subprocess.Popen([COMMAND, "run", "--", *program], env=environment(), stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGUSR1)
    assert process.returncode == signal.SIGUSR1


def test_commands_that_cannot_run(tmp_path):
    (tmp_path / "text").write_text("not a program")
    for name, status in [("absent", 127), ("text", 126), (".", 126)]:
        result = run(COMMAND, "run", "--", tmp_path / name)
        assert result.returncode == status
        assert result.stderr.startswith("vramp: ") and str(tmp_path / name) in result.stderr


@pytest.mark.parametrize(
    ("option", "value", "hint"),
    [
        ("--max-vram", "10", "did you mean 10G?"),
        ("--max-vram", "lots", "write it like 8G"),
        ("--max-vram", "-1G", "write it like 8G"),
        ("--max-vram", "", "write it like 8G"),
        ("--max-vram", "0=1G,0=2G", "twice"),
        ("--headroom", "120%", "more than 100%"),
        ("--mode", "fast", "use arena, count or off"),
        ("--simulate", "50%", "not the size of a device"),
        ("--simulate", "0", "not the size of a device"),
        ("--simulate", "1G,", "write it like 8G"),
        ("--stats", "absent/stats.json", "there is no folder"),
        ("--stats", ".", "is a folder"),
        ("--stats", "", "not a file name"),
    ],
)
def test_a_bad_value_stops_the_run(option, value, hint, tmp_path):
    result = run(COMMAND, "run", f"{option}={value}", "--", "echo", "ran", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"vramp: {option}: ") and hint in result.stderr


def test_a_bad_inherited_value_stops_the_run_unless_an_option_replaces_it():
    result = run(COMMAND, "run", "--", "true", VRAMP_MAX_VRAM="10")
    assert result.returncode == 2 and result.stderr.startswith("vramp: VRAMP_MAX_VRAM: ")
    assert variables_under("--max-vram", "1G", VRAMP_MAX_VRAM="10")["VRAMP_MAX_VRAM"] == "1G"


@pytest.mark.parametrize("arguments", [[], ["run"], ["run", "--"], ["run", "--fast", "true"], ["paths", "keys"]])
def test_a_bad_command_line_points_to_the_help(arguments):
    result = run(COMMAND, *arguments)
    assert result.returncode == 2 and "--help" in result.stderr


def test_options_become_variables(tmp_path):
    options = ["--max-vram", "0=80%", "--headroom", "1G", "--mode", "count", "--simulate", "1G,512M", "--stats", "s"]
    assert variables_under(*options, cwd=tmp_path) == {
        "VRAMP_MAX_VRAM": "0=80%",
        "VRAMP_HEADROOM": "1G",
        "VRAMP_MODE": "count",
        "VRAMP_SIM_DEVICES": f"{GIB},{512 * MIB}",
        "VRAMP_STATS": str(tmp_path / "s"),
        "LD_PRELOAD": f"{LIBRARY}:{SIMULATOR}",
    }


def test_the_simulator_can_be_asked_for_by_variable():
    program = python("import simulated; print(simulated.start().cuDeviceTotalMem_v2(0))")
    assert output(COMMAND, "run", "--", *program, VRAMP_SIMULATE="3G") == f"{3 * GIB}\n"


def test_earlier_preloads_stay_first_unless_they_are_a_driver_and_none_is_repeated():
    preloads = variables_under(LD_PRELOAD=f"{SIMULATOR}:libm.so.6 {LIBRARY}")
    assert preloads == {"LD_PRELOAD": f"libm.so.6:{LIBRARY}:{SIMULATOR}"}


def test_the_stats_file_shows_what_was_served(tmp_path):
    program = python(f"import os; os.chdir('/'); {ALLOCATES}; print(os.getpid())")
    pid = int(output(*simulated("--max-vram", "50%", "--stats", "stats.json"), *program, cwd=tmp_path))
    stats = json.loads((tmp_path / "stats.json").read_text())
    (device,) = stats.pop("devices")
    assert stats == {"format": "vramp-stats", "version": 1, "pid": pid}
    assert (device["total_bytes"], device["cap_bytes"], device["plain_allocations"]) == (GIB, 512 * MIB, 1)
    assert device["peak_held_bytes"] >= 8 * MIB


def test_each_process_that_uses_the_gpu_can_have_its_own_stats_file(tmp_path):
    twice = ["sh", "-c", '"$@" && "$@" && true', "sh", *python(ALLOCATES)]
    output(*simulated("--stats", tmp_path / "%p.json"), *twice)
    files = list(tmp_path.iterdir())
    assert len(files) == 2
    assert all(json.loads(file.read_text())["pid"] == int(file.stem) for file in files)
