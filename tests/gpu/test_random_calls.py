"""The differential test on the real driver."""

import os

import pytest
from transcripts import check_both_modes, needs_cuda_bindings

pytestmark = needs_cuda_bindings

SEEDS = int(os.environ.get("VRAMP_TEST_SEEDS", 10))
# Making a context takes up to a second.
SEEDS_FOR_EACH_RENEWAL = 5
# docs/internals/testing.md says what driver 580 does with these. The simulator's test has them all.
UNSOUND = ["free_pooled_at_once", "outlive_a_graph", "destroy_pool", "use_a_short_lived_thread"]
SPARING_THE_DRIVER = [f"--without={name}" for name in UNSOUND]


@pytest.mark.parametrize("per_thread", [0, 1], ids=["legacy", "per-thread"])
def test_random_calls_get_the_bare_drivers_answers(per_thread):
    arguments = [*SPARING_THE_DRIVER, *range(per_thread, 2 * SEEDS, 2)]
    check_both_modes(arguments, CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=per_thread)


def test_random_calls_across_destroyed_and_reset_contexts():
    check_both_modes([*SPARING_THE_DRIVER, "--renew-contexts", *range(max(SEEDS // SEEDS_FOR_EACH_RENEWAL, 1))])
