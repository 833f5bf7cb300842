"""The differential test on the real driver."""

import os

import pytest
from transcripts import check_both_modes, needs_cuda_bindings

pytestmark = needs_cuda_bindings

SEEDS = int(os.environ.get("VRAMP_TEST_SEEDS", 10))
# Making a context takes up to a second.
SEEDS_FOR_EACH_RENEWAL = 5
# After `cuMemFree` of pool memory, driver 580 counts the block as still in use, and can later hang or crash.
SPARING_THE_DRIVER = ["--matching-frees"]


@pytest.mark.parametrize("per_thread", [0, 1], ids=["legacy", "per-thread"])
def test_random_calls_get_the_bare_drivers_answers(per_thread):
    arguments = [*SPARING_THE_DRIVER, *range(per_thread, 2 * SEEDS, 2)]
    check_both_modes(arguments, CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=per_thread)


def test_random_calls_across_destroyed_and_reset_contexts():
    check_both_modes([*SPARING_THE_DRIVER, "--renew-contexts", *range(max(SEEDS // SEEDS_FOR_EACH_RENEWAL, 1))])
