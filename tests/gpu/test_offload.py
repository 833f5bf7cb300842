import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from on_gpu import needs, program, result
from support import IMPORT_PATH, LIBRARY, ROOT, run

pytestmark = [needs("torch"), needs("transformers")]
# Each list is one process. Those that import or compile much run beside the others.
PROCESSES = [
    [
        "every_grad_mode",
        "out_of_order_and_written",
        "two_models_share_the_cap",
        "backward_through_frozen_weights",
        "from_a_file_with_an_estimate",
        "a_model_that_fits_gives_way",
        "an_allocation_evicts_a_model_that_fitted",
        "another_stream",
        "cuda_graphs",
    ],
    ["generating_while_the_cache_grows"],
    ["compiled", "compiled_training"],
    ["compiled_to_reduce_overhead"],
    ["generating_with_a_static_cache"],
    ["a_weight_larger_than_the_cap", "a_weight_that_fits_only_without_the_activations", "triton_kernels"],
    ["merging_an_adapter", "memory_that_pytorch_only_caches"],
    ["threads_with_a_stream_each"],
    ["a_published_checkpoint_under_half_its_size", "a_published_checkpoint_in_nf4"],
]
SUITES = sorted(path.name for path in (ROOT / "tests" / "torch").glob("test_offload_*.py"))
VARIABLES = {
    "VRAMP_LIBRARY": LIBRARY,
    "OMP_NUM_THREADS": 2,
    "PYTHONPATH": os.pathsep.join(filter(None, [*IMPORT_PATH, os.environ.get("PYTHONPATH")])),
}


@pytest.fixture(scope="module")
def started():
    """Every process at once, since most of their time goes on imports."""
    with ThreadPoolExecutor(len(PROCESSES) + len(SUITES)) as threads:
        futures = {}
        for checks in PROCESSES:
            futures |= dict.fromkeys(checks, threads.submit(result, program("torch_offload", *checks), **VARIABLES))
        for suite in SUITES:
            command = [sys.executable, "-m", "pytest", "-q", "-rs", "--tb=short", ROOT / "tests" / "torch" / suite]
            futures[suite] = threads.submit(run, *command, VRAMP_TEST_DRIVER="real", **VARIABLES)
        yield futures


@pytest.mark.parametrize("check", [check for checks in PROCESSES for check in checks])
def test_under_a_cap(started, check):
    if failure := started[check].result()[check]:
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize("suite", SUITES)
def test_the_cpu_suite_passes_on_the_gpu(started, suite):
    finished = started[suite].result()
    if finished.returncode:
        pytest.fail(finished.stdout + finished.stderr, pytrace=False)
    print(finished.stdout)


def test_threads_share_a_model_with_the_stream_ordered_allocator():
    check, backend = "threads_with_a_stream_each", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert result(program("torch_offload", check), **VARIABLES, **backend) == {check: None}


def test_fine_tuning_goes_through_spill():
    check = "fine_tuning_with_spill"
    assert result(program("torch_offload", check), **VARIABLES, VRAMP_SPILL=1) == {check: None}
