import pytest
import support
from on_gpu import allocator, both_ways, needs, program, under_vramp
from support import GIB

pytestmark = [needs("torch"), pytest.mark.parametrize("name", ["native", "async"])]


def test_weights_of_twice_the_cap_need_spill_and_then_give_the_bare_drivers_results(name):
    command = program("torch_large_weights")
    failed = support.run(support.COMMAND, "run", "--max-vram", "1G", "--", *command, **allocator(name))
    assert "OutOfMemoryError" in failed.stderr
    runs = both_ways(command, "--max-vram", "1G", "--spill", **allocator(name))
    assert runs.served == runs.bare
    assert runs.stats["spills"] > 0 and runs.stats["peak_held_bytes"] <= GIB


def test_sleep_holds_nothing_and_a_cuda_graph_replays_after_it(name):
    printed, _ = under_vramp(program("torch_sleep"), **allocator(name))
    assert printed == {"held": [0, 0], "ranges": [[value, value] for value in [200, *range(1, 16)]]}
