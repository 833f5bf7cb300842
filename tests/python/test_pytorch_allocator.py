"""PyTorch's allocator changes only when the program asks."""

import os
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
from support import output, python, raises, simulated

import vramp
from vramp import _pytorch

CUDA_CONF, CONF = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
ASYNC, PINNED = "backend:cudaMallocAsync", "pinned_num_register_threads:8"


def settings():
    return {name: text for name, text in os.environ.items() if name.startswith("PYTORCH_")}


@pytest.fixture(autouse=True)
def before_pytorch(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(_pytorch, "vendor", lambda: "cuda")
    with mock.patch.dict(os.environ):
        for name in settings():
            del os.environ[name]
        yield


def import_pytorch(monkeypatch, backend):
    torch = SimpleNamespace(cuda=SimpleNamespace(get_allocator_backend=lambda: backend))
    monkeypatch.setitem(sys.modules, "torch", torch)


@pytest.mark.parametrize("options", [[], ["--comfyui"]])
def test_neither_the_command_nor_init_sets_a_variable_of_pytorchs(options):
    program = """
        import os, vramp
        vramp.init(max_vram="512M")
        print([name for name in os.environ if name.startswith("PYTORCH")])
    """
    assert output(*simulated(*options), *python(program)) == "[]\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {CUDA_CONF: ASYNC}),
        ({CUDA_CONF: " "}, {CUDA_CONF: ASYNC}),
        ({CUDA_CONF: "expandable_segments:True,"}, {CUDA_CONF: f"expandable_segments:True,{ASYNC}"}),
        ({CUDA_CONF: f"{ASYNC},{PINNED}"}, {CUDA_CONF: f"{ASYNC},{PINNED}"}),
        ({CONF: ASYNC}, {CUDA_CONF: ASYNC, CONF: ASYNC}),
        ({CONF: ASYNC, CUDA_CONF: PINNED}, {CUDA_CONF: f"{PINNED},{ASYNC}", CONF: ASYNC}),
        ({CONF: PINNED, CUDA_CONF: ""}, {CUDA_CONF: f"{PINNED},{ASYNC}", CONF: f"{PINNED},{ASYNC}"}),
    ],
)
def test_asking_names_the_backend_once_and_keeps_the_other_options(before, after):
    os.environ.update(before)
    for _ in range(2):
        vramp.use_stream_ordered_allocator()
        assert settings() == after


@pytest.mark.parametrize("name", [CUDA_CONF, CONF])
@pytest.mark.parametrize("text", ["backend:native", f"{PINNED}, backend : native", f"{ASYNC},backend:native"])
def test_a_variable_that_names_another_backend_is_not_overridden(name, text):
    os.environ[name] = text
    with raises("UNSUPPORTED", f"{name}={text} chooses another"):
        vramp.use_stream_ordered_allocator()
    assert settings() == {name: text}


def test_after_the_import_it_succeeds_only_if_pytorch_has_that_allocator(monkeypatch):
    import_pytorch(monkeypatch, "cudaMallocAsync")
    vramp.use_stream_ordered_allocator()
    import_pytorch(monkeypatch, "native")
    with raises("UNSUPPORTED", "chose its 'native' allocator when it was imported"):
        vramp.use_stream_ordered_allocator()
    del sys.modules["torch"].cuda.get_allocator_backend
    with raises("UNSUPPORTED", "built without CUDA"):
        vramp.use_stream_ordered_allocator()
    assert settings() == {}


def test_on_rocm_the_user_must_name_the_backend(monkeypatch):
    monkeypatch.setattr(_pytorch, "vendor", lambda: "rocm")
    with raises("UNSUPPORTED", f"ROCm.*{CUDA_CONF}={ASYNC}"):
        vramp.use_stream_ordered_allocator()
    assert settings() == {}
    os.environ[CUDA_CONF] = ASYNC
    vramp.use_stream_ordered_allocator()


@pytest.mark.parametrize(("backend", "expected"), [("native", 1), ("cudaMallocAsync", 0)])
def test_a_malloc_graph_warns_when_pytorch_is_on_another_allocator(cuda, monkeypatch, backend, expected):
    import_pytorch(monkeypatch, backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        vramp.MallocGraph(0).close()
    assert [warning.filename for warning in caught] == [__file__] * expected
    assert all("vramp.use_stream_ordered_allocator()" in str(warning.message) for warning in caught)
