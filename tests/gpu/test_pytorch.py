import pytest
from on_gpu import ALLOCATORS, both_ways, program, result, under_vramp
from support import GIB, LIBRARY, MIB


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_models_give_the_bare_drivers_results(allocator):
    runs = both_ways(program("torch_models"), PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert runs.served == runs.bare
    assert runs.stats["ordered_allocations" if "Async" in allocator else "plain_allocations"] > 50
    assert runs.stats["peak_held_bytes"] > GIB // 2


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_over_the_cap_pytorch_raises_its_usual_error_and_carries_on(allocator):
    printed, [stats] = under_vramp(program("torch_over_cap"), "--max-vram", "2100M", PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert printed == {"total": 2100 * MIB, "fills": [list(range(8))] * 2}
    assert stats["peak_held_bytes"] <= 2100 * MIB


def test_the_package_pages_weights_and_replays_activations():
    printed = result(program("torch_with_package"), VRAMP_LIBRARY=LIBRARY)
    assert printed["equal"] == [True] * 7
    assert printed["replays"] == [True] * 3
    earlier, last = printed["figures"][-3], printed["figures"][-1]
    assert [last[name] - earlier[name] for name in ("breaks", "maps", "placed")] == [0, 0, 0]
    assert last["replayed"] > earlier["replayed"] and 0 < last["misses"] < last["faults"]
    assert last["peak_held_bytes"] <= 512 * MIB
