"""The `device` fixture puts a strict fake in the GPU's place, unless VRAMP_TEST_DRIVER is `real`."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
import support

sys.path[:0] = support.IMPORT_PATH
os.environ["HF_HUB_OFFLINE"] = "1"
ON_GPU = os.environ.get("VRAMP_TEST_DRIVER") == "real"

if not importlib.util.find_spec("torch"):
    collect_ignore_glob = ["test_offload_*.py"]
elif ON_GPU:
    import vramp

    vramp.init()


@pytest.fixture
def fake(monkeypatch):
    import torch
    from strict_fake import FakeBackend

    torch.manual_seed(0)
    backend = FakeBackend()
    monkeypatch.setattr("vramp.torch._backend.Backend", lambda device: backend)
    return backend


@pytest.fixture
def device(request):
    import torch

    torch.manual_seed(0)
    return torch.device("cuda", 0) if ON_GPU else request.getfixturevalue("fake").device
