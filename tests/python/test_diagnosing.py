"""`vramp doctor`, and the words of an out-of-memory."""

import json
import re

import pytest
import support
from support import COMMAND, HIP_SIMULATOR, MIB, SIMULATOR, output, python, run, simulated

import vramp


def verdicts(**variables):
    result = run(COMMAND, "doctor", "--json", **variables)
    report = json.loads(result.stdout)
    assert (report["format"], report["version"]) == ("vramp-doctor", 1)
    assert all((found["advice"] is None) == (found["verdict"] in ("ok", "skipped")) for found in report["findings"])
    return result.returncode, {(found["check"], found["device"]): found["verdict"] for found in report["findings"]}


@pytest.mark.parametrize("driver", [SIMULATOR, HIP_SIMULATOR], ids=["cuda", "hip"])
def test_the_doctor_tries_each_device_and_gives_no_speed_for_a_simulator(driver):
    status, found = verdicts(VRAMP_DRIVER=driver, VRAMP_SIM_DEVICES=f"{1024 * MIB},{1024 * MIB}")
    assert (status, found["hooks", None]) == (0, "ok")
    assert {found[check, 1] for check in ("device", "cap", "mapping", "locking")} == {"ok"}
    assert found["link", 1] == "skipped"


def test_the_doctors_trial_of_the_cap_does_not_spill():
    assert "over the cap gets no device memory" in output(COMMAND, "doctor", VRAMP_DRIVER=SIMULATOR, VRAMP_SHARE=1)


def test_the_doctor_names_what_does_not_work(tmp_path):
    assert verdicts(VRAMP_DRIVER=tmp_path / "absent")[1]["driver", None] == "failed"
    assert verdicts(VRAMP_DRIVER=SIMULATOR, VRAMP_SIM_DEVICES="none")[1]["driver", None] == "failed"
    assert verdicts(VRAMP_DRIVER=SIMULATOR, VRAMP_MODE="off")[1]["cap", 0] == "failed"
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc" / "meminfo").write_text("MemAvailable: 1048576 kB\n")
    result = run(COMMAND, "doctor", VRAMP_DRIVER=SIMULATOR, VRAMP_TEST_ROOT=tmp_path, VRAMP_EXPLAIN=1)
    assert (result.returncode, result.stderr) == (0, "") and "warning  host memory      1 GiB is" in result.stdout
    assert run(COMMAND, "doctor", VRAMP_DRIVER=tmp_path / "absent").returncode == 1


def test_the_doctor_claims_nothing_that_it_could_not_try(tmp_path):
    (tmp_path / "empty.so").touch()
    assert verdicts(VRAMP_DRIVER=SIMULATOR, VRAMP_LIBRARY=tmp_path / "empty.so")[1]["library", None] == "failed"
    assert verdicts(VRAMP_DRIVER=SIMULATOR, VRAMP_MODE="off")[1]["hooks", None] == "skipped"
    no_room = verdicts(VRAMP_DRIVER=SIMULATOR, VRAMP_MAX_HOST="1M")[1]
    assert no_room["host budget", 0] == no_room["locking", 0] == "warning"
    assert verdicts(VRAMP_DRIVER=SIMULATOR, VRAMP_MAX_LOCKED=0)[1]["locking", 0] == "warning"
    nearly_full = verdicts(VRAMP_DRIVER=SIMULATOR, VRAMP_SIM_DEVICES=300 * MIB)[1]
    assert nearly_full["device", 0] == "failed" and ("mapping", 0) not in nearly_full


@pytest.mark.parametrize(
    "mode, size, advised", [("arena", "100 << 20", ["--max-vram", "--spill"]), ("count", "100 << 30", [])]
)
def test_only_settings_that_could_help_are_advised(mode, size, advised):
    source = f"import simulated; simulated.start().cuMemAlloc_v2({size})"
    said = run(*simulated("--max-vram", "64M", "--mode", mode), *python(source), VRAMP_EXPLAIN=1).stderr
    assert "what would help" in said and re.findall(r"--[a-z-]+", said) == advised


def test_an_out_of_memory_says_who_holds_what_and_what_would_help(cuda):
    vramp.init(max_vram="128M")
    block, page = cuda.cuMemAlloc_v2(16 * MIB), cuda.cuMemAllocPitch_v2(1024, 8192, 4)[0]
    with vramp.Region(64 * MIB, name='my "unet"\n') as region, vramp.ScratchBuffer(64 * MIB) as scratch:
        region.fault(0, 64 * MIB)
        with support.raises("OUT_OF_MEMORY") as caught:
            scratch.grow(64 * MIB)
    request, held, pinned, outside, advice = str(caught.value).split("\n  ")
    assert "64 MiB" in request and request.endswith("40 MiB is free under the cap of 128 MiB")
    assert held == "vramp holds 88 MiB; heap 16 MiB; weights 64 MiB; allocated by the driver 8 MiB"
    assert pinned.startswith('pinned weights: "my \\"unet\\"\\n #') and pinned.endswith(" 64 MiB")
    assert outside.endswith("of the device's 4 GiB")
    assert "--max-vram (up to 4 GiB)" in advice and "fewer weights pinned" in advice and "--spill" not in advice
    cuda.cuMemFree_v2(block), cuda.cuMemFree_v2(page)


def told(ending, refusals=3, **variables):
    source = f"""
        import os, time, simulated
        cuda = simulated.start()
        first = cuda.cuMemAlloc_v2(40 << 20)
        assert all(cuda.status.cuMemAlloc_v2(40 << 20) == 2 for _ in range({refusals}))
        {ending}
    """
    result = run(*simulated("--max-vram", "64M"), *python(source), **{"VRAMP_EXPLAIN": 1} | variables)
    assert result.returncode == 0, result.stderr
    return result.stderr.count("vramp: cannot allocate 40 MiB on device 0")


def test_an_unmodified_program_is_told_the_first_time_and_whenever_it_does_not_recover():
    assert told("os._exit(0)", refusals=1) == 1
    assert told("") == 2
    assert told("time.sleep(1)", VRAMP_WATCH=1) == 2
    assert told("cuda.cuMemFree_v2(first); cuda.cuMemAlloc_v2(40 << 20)") == 1
    warm = "cuda.cuMemFree_v2(first); block = cuda.cuMemAllocAsync(40 << 20, 0)\n        "
    again = "assert cuda.status.cuMemAllocAsync(40 << 20, 0) == 2\n        "
    assert told(warm + again + "cuda.cuMemFreeAsync(block, 0); cuda.cuMemAllocAsync(40 << 20, 0)") == 1
    assert told("", VRAMP_EXPLAIN=0) == 0


def test_the_doctor_leaves_a_runs_files_alone_and_is_not_stopped_by_its_cap(tmp_path):
    variables = {"VRAMP_STATS": tmp_path / "stats", "VRAMP_TRACE": tmp_path / "trace", "VRAMP_MAX_VRAM": "128M"}
    assert run(COMMAND, "doctor", LD_PRELOAD=SIMULATOR, **variables).returncode == 0
    assert list(tmp_path.iterdir()) == []
