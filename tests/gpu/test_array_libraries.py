from concurrent.futures import ThreadPoolExecutor

import pytest
from on_gpu import both_ways, needs, program, result, under_vramp
from support import GIB, MIB


@needs("jax")
@pytest.mark.parametrize("allocator", ["bfc", "cuda_async"])
def test_jax_gives_the_bare_drivers_results(allocator):
    # Left to itself, JAX takes three quarters of the device from the other tests.
    runs = both_ways(
        program("jax_arrays"), XLA_PYTHON_CLIENT_ALLOCATOR=allocator, XLA_PYTHON_CLIENT_PREALLOCATE="false"
    )
    assert runs.served == runs.bare
    assert runs.stats["peak_held_bytes"] >= 256 * MIB


@needs("jax")
def test_jax_preallocates_its_share_of_the_cap():
    with ThreadPoolExecutor() as threads:
        bare = threads.submit(result, program("jax_arrays"), XLA_PYTHON_CLIENT_PREALLOCATE="false")
        served, [stats] = under_vramp(program("jax_arrays"), "--max-vram", "4G", XLA_PYTHON_CLIENT_PREALLOCATE="true")
    assert served == bare.result()
    assert 2 * GIB < stats["peak_held_bytes"] <= 4 * GIB


@needs("cupy")
def test_cupy_gives_the_bare_drivers_results_with_each_allocator():
    runs = both_ways(program("cupy_arrays"))
    assert runs.served == runs.bare
    assert len(set(runs.served.values())) == 1
    assert runs.stats["plain_allocations"] > 20
    assert runs.stats["ordered_allocations"] + runs.stats["driver_allocations"] > 20
