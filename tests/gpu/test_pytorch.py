from concurrent.futures import ThreadPoolExecutor

import pytest
from on_gpu import ALLOCATORS, allocator, both_ways, needs, program, result, under_vramp
from support import GIB, LIBRARY, MIB

pytestmark = needs("torch")


@pytest.mark.parametrize("name", ALLOCATORS)
def test_models_give_the_bare_drivers_results(name):
    runs = both_ways(program("torch_models"), **allocator(name))
    assert runs.served == runs.bare
    assert runs.stats[ALLOCATORS[name].counter] > 50
    assert runs.stats["peak_held_bytes"] > GIB // 2


@pytest.mark.parametrize("name", ALLOCATORS)
def test_over_the_cap_pytorch_raises_its_usual_error_and_carries_on(name):
    printed, [stats] = under_vramp(program("torch_over_cap"), "--max-vram", "2100M", **allocator(name))
    assert printed == {"total": 2100 * MIB, "fills": [list(range(8))] * 2}
    assert 2048 * MIB <= stats["peak_held_bytes"] <= 2100 * MIB


@needs("triton")
def test_compiled_code_and_its_cuda_graphs_give_the_bare_drivers_results():
    runs = both_ways(program("torch_compile"), TORCHINDUCTOR_COMPILE_THREADS=1)
    assert runs.served == runs.bare
    assert runs.served["compiled"] == runs.served["eager"] and runs.served["graphs_skipped"] == 0
    assert runs.stats["plain_allocations"] > 2


@pytest.mark.parametrize("name", ["native", "async"])
def test_cudnn_gives_the_bare_drivers_results(name):
    runs = both_ways(program("torch_cudnn"), **allocator(name))
    assert runs.served == runs.bare
    assert runs.stats[ALLOCATORS[name].counter] > 5


@needs("transformers")
def test_a_llama_generates_the_bare_drivers_tokens():
    runs = both_ways(program("transformers_generate"), HF_HUB_OFFLINE=1, **allocator("async"))
    assert runs.served == runs.bare
    assert runs.stats["ordered_allocations"] > 1000


@pytest.mark.parametrize("name", ["native", "async"])
def test_attaching_in_the_middle_of_training_changes_no_result(name):
    def train(way):
        return result(program("torch_late_attach", way), VRAMP_LIBRARY=LIBRARY, **allocator(name))

    with ThreadPoolExecutor() as threads:
        bare, attached = threads.map(train, ["bare", "attach"])
    assert attached["weights"] == bare["weights"]
    assert attached["total"] == attached["stats"]["cap_bytes"] == 4 * GIB
    assert attached["stats"][ALLOCATORS[name].counter] > 2 and attached["stats"]["driver_fallbacks"] == 0


def test_a_range_that_is_not_resident_can_be_wrapped_as_a_tensor():
    printed = result(program("torch_region_view"), VRAMP_LIBRARY=LIBRARY)
    wrapped = {"device": "cuda:0", "in_place": True, "resident_when_wrapped": 0, "equal": True}
    assert printed == {"never backed": wrapped, "evicted": wrapped}


def test_init_leaves_pytorch_its_own_allocator_and_what_needs_it():
    printed = result(program("torch_after_init"), VRAMP_LIBRARY=LIBRARY)
    assert "'native' allocator" in printed.pop("refusal") and "use_stream_ordered_allocator" in printed.pop("warning")
    assert printed == {"backend": "native", "served": True, "in_snapshot": True, "shared_sum": 1 << 20}


def test_the_package_pages_weights_and_replays_activations():
    printed = result(program("torch_with_package"), VRAMP_LIBRARY=LIBRARY)
    assert printed["equal"] == [True] * 7
    assert printed["replays"] == [True] * 3
    earlier, last = printed["figures"][-3], printed["figures"][-1]
    assert [last[name] - earlier[name] for name in ("breaks", "maps", "placed")] == [0, 0, 0]
    assert last["replayed"] > earlier["replayed"] and 0 < last["misses"] < last["faults"]
    assert last["peak_held_bytes"] <= 512 * MIB
