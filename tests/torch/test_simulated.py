import json
import sys
from pathlib import Path

import pytest
from support import required, run, simulated

CHECKS = [
    "every_grad_mode",
    "out_of_order_and_written",
    "two_models_share_the_cap",
    "backward_through_frozen_weights",
    "from_a_file_with_an_estimate",
    "a_model_that_fits_gives_way",
    "merging_an_adapter",
]


@pytest.fixture(scope="module")
def failures():
    required("safetensors.torch")
    finished = run(*simulated(size="4G"), sys.executable, Path(__file__).with_name("on_simulator.py"), *CHECKS)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


@pytest.mark.parametrize("check", CHECKS)
def test_the_real_library_streams_cpu_tensors(failures, check):
    assert failures[check] is None, failures[check]
