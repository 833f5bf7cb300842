import re
import sys

import pytest
from on_gpu import PROGRAMS, both_ways, under_vramp
from support import COMMAND, LIBRARY, MIB, ROOT, compile_c, compile_cpp, output, tool


@pytest.mark.parametrize("default_stream", ["legacy", "per-thread"])
def test_a_statically_linked_runtime_is_served(tmp_path, default_stream):
    options = ["-cudart=static", "-arch=native", f"-default-stream={default_stream}"]
    output(tool("nvcc"), *options, PROGRAMS / "static_runtime.cu", "-o", tmp_path / "program")
    runs = both_ways([tmp_path / "program"])
    assert runs.served == runs.bare
    assert (runs.stats["plain_allocations"], runs.stats["ordered_allocations"], runs.stats["frees"]) == (41, 40, 80)


def test_a_program_that_allocates_as_ggml_does_is_served_and_capped(tmp_path):
    output(tool("nvcc"), "-arch=native", PROGRAMS / "ggml_style.cu", "-lcuda", "-o", tmp_path / "program")
    runs = both_ways([tmp_path / "program"])
    assert runs.served == runs.bare
    assert runs.bare["pool_mib"] == [1024] * 3
    assert runs.stats["plain_allocations"] == 7
    assert 2048 * MIB <= runs.stats["peak_held_bytes"] < 2100 * MIB

    # Each round has as much room as the first, so unmapping and the reset gave everything back.
    capped, [stats] = under_vramp([tmp_path / "program"], "--max-vram", "1500M")
    assert capped == {"sums": runs.bare["sums"], "pool_mib": [448] * 3, "total_mib": 1500}
    assert stats["peak_held_bytes"] <= 1500 * MIB


def test_the_demo_uses_the_gpu():
    printed = output(COMMAND, "demo")
    assert "NVIDIA" in printed and "simulat" not in printed


def test_the_examples_verify_their_bytes(tmp_path):
    assert output(compile_c(ROOT / "examples" / "page_weights.c", tmp_path / "example"))
    assert output(sys.executable, ROOT / "examples" / "page_weights.py", VRAMP_LIBRARY=LIBRARY)


def test_the_engine_streams_a_model_from_a_file(tmp_path):
    engine = compile_cpp(ROOT / "examples" / "stream_engine.cpp", tmp_path / "engine")
    # The first pass loads everything, and from the third on the measured times may bring a new plan.
    _, second, _, _ = re.findall(r"verified: copied \d+ MiB, (\d+) weights", output(engine, tmp_path / "weights"))
    assert second == "0"
