"""The examples and the demo. Each checks its own bytes, and fails if they are wrong."""

import json
import re
import sys

import pytest
from support import COMMAND, MIB, ROOT, SIMULATOR, compile_c, compile_cpp, output, python, run, simulated


@pytest.mark.parametrize("language", ["c", "py"])
def test_an_example_pages_weights_and_replays_allocations(language, tmp_path):
    source = ROOT / "examples" / f"page_weights.{language}"
    program = [compile_c(source, tmp_path / "example")] if language == "c" else [sys.executable, source]
    # The C program attaches by being linked, so it gets the simulator alone.
    launcher = [] if language == "c" else simulated()
    printed = output(*launcher, *program, LD_PRELOAD=SIMULATOR, VRAMP_STATS=tmp_path / "stats.json")

    first, *later = map(int, re.findall(r"uploaded (\d+) of 12", printed))
    assert first == 12 and 0 < later[-1] < 12
    assert int(re.search(r"replayed (\d+)", printed)[1]) > 0
    (device,) = json.loads((tmp_path / "stats.json").read_text())["devices"]
    assert device["faults"] > device["misses"] > 0
    assert device["peak_held_bytes"] <= 128 * MIB
    assert device["live_allocations"] == device["weight_bytes"] == 0


def test_the_engine_streams_a_model_from_a_file(tmp_path):
    engine = compile_cpp(ROOT / "examples" / "stream_engine.cpp", tmp_path / "engine")
    printed = output(engine, tmp_path / "weights", LD_PRELOAD=SIMULATOR, VRAMP_STATS=tmp_path / "stats.json")
    passes = re.findall(r"verified: copied (\d+) MiB, (\d+) weights", printed)
    # The first pass loads everything, and from the third on the measured times may bring a new plan.
    _, (copied, late), _, _ = ([int(figure) for figure in figures] for figures in passes)
    assert 128 <= copied < 170 and late == 0
    (device,) = json.loads((tmp_path / "stats.json").read_text())["devices"]
    assert device["peak_held_bytes"] <= (64 + 2) * MIB


def test_the_demo_pages_a_model_larger_than_the_cap(tmp_path):
    printed = output(COMMAND, "demo", "--simulate", VRAMP_STATS=tmp_path / "stats.json")
    assert printed.startswith("Running on the simulated driver.") and "Verified " in printed

    rows = re.findall(r"^ +\d+ +(\d+) +(\d+) +(\d+) +(\d+) of (\d+)", printed, re.MULTILINE)
    passes = [[int(figure) for figure in row] for row in rows]
    kept, loaded, streamed, replayed, allocations = passes[-1]
    assert kept > 0 and loaded == 0 and streamed > 0 and replayed == allocations
    (device,) = json.loads((tmp_path / "stats.json").read_text())["devices"]
    assert device["faults"] == sum(sum(row[:3]) for row in passes)
    assert device["misses"] == sum(row[2] for row in passes)
    assert device["plain_allocations"] == 1 and device["evicted_bytes"] > 0
    assert device["peak_held_bytes"] <= device["cap_bytes"] < device["faults"] * 16 * MIB / len(passes)


def test_the_demo_falls_back_to_the_simulator_and_says_so():
    if run(*python("import cuda_driver; cuda_driver.Driver().cuInit(0)")).returncode == 0:
        pytest.skip("this machine has a GPU")
    why, where, *_, summary = output(COMMAND, "demo").splitlines()
    assert why.startswith("No GPU is usable") and "simulated driver" in where and summary.startswith("Verified ")


def test_the_demo_reports_a_device_that_is_too_small():
    result = run(COMMAND, "demo", "--simulate", VRAMP_SIM_DEVICES=8 * MIB)
    assert result.returncode == 1 and result.stderr.startswith("vramp: ") and "Verified" not in result.stdout


def test_the_planner_runs_with_no_driver(tmp_path):
    *layers, summary = output(compile_c(ROOT / "examples" / "plan_only.c", tmp_path / "plan")).splitlines()
    buffers = [line.split()[-1] for line in layers if "streams" in line]
    assert len(layers) == 12 and len(layers) - len(buffers) + len(set(buffers)) <= 8
    assert summary == f"{256 * len(buffers)} MiB are copied in each pass of 100 ms"
