"""The `device` fixture puts the simulator in the GPU's place, unless VRAMP_TEST_DRIVER is `real`."""

import gc
import importlib.util
import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
import support

sys.path[:0] = support.IMPORT_PATH
ON_GPU = os.environ.get("VRAMP_TEST_DRIVER") == "real"

if not importlib.util.find_spec("torch"):
    # `test_import.py` says so, and in CI it fails.
    collect_ignore_glob = ["test_offload_*.py"]
elif ON_GPU:
    import vramp

    vramp.init()


@pytest.fixture(scope="session")
def cuda(tmp_path_factory):
    import torch

    if ON_GPU:
        return None
    # PyTorch cannot use the simulator, and must not start it in another way.
    torch.cuda.is_available = lambda: False
    return support.attach(tmp_path_factory.mktemp("driver"), 8 * support.GIB)


def use(monkeypatch, cuda, backend_name):
    import simulated_gpu
    import torch

    import vramp

    torch.manual_seed(0)
    if not ON_GPU:
        backend = getattr(simulated_gpu, backend_name)(cuda)
        monkeypatch.setattr("vramp.torch._backend.Backend", lambda device: backend)
    yield torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
    gc.collect()
    vramp.init(max_vram=0, max_host=0)
    assert ON_GPU or cuda.simulator["violations"] == 0


@pytest.fixture
def device(monkeypatch, cuda):
    yield from use(monkeypatch, cuda, "StrictBackend")


@pytest.fixture
def lean_device(monkeypatch, cuda):
    """For tests of threads, signals and memory, which the strict stand-in's own books would disturb."""
    yield from use(monkeypatch, cuda, "SimulatedBackend")


@pytest.fixture
def savable(monkeypatch, device):
    """Lets safetensors write the CPU tensors that stand for the GPU's."""
    from simulated_gpu import copy_for_ctypes

    if not ON_GPU:
        monkeypatch.setattr(
            "vramp.torch._weight.OpaqueAddress._as_parameter_", property(copy_for_ctypes), raising=False
        )
