"""Offloading, refusing to, and undoing it."""

import copy
import gc
import io
import weakref
from types import SimpleNamespace

import pytest
import torch
from small_models import Mixed, fingerprint, is_streamed, offload, pair, same, same_state, stack, tokens
from support import raises
from torch import nn

import vramp.torch
from vramp.torch import _progress


def test_restoring_gives_the_ordinary_model_back(device):
    model = Mixed()
    original, attributes = copy.deepcopy(model), fingerprint(model)[1]
    stray = offload(model).hidden.weight.detach()
    assert same_state(model.state_dict(), original.state_dict())
    for each in (model, original):
        each.conv.weight.data.mul_(2)
    assert vramp.torch.restore(model) is model and fingerprint(model)[1] == attributes
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    x = tokens("cpu")
    assert model.head.weight is model.embed.weight and same(model(x), original(x))
    assert same(stray, original.hidden.weight)
    assert same(offload(model)(x.to(device)), original.to(device)(x.to(device)))


def test_gradient_hooks_follow_a_parameter(device):
    model, calls = Mixed(), []
    before = model.hidden.weight.register_hook(lambda gradient: calls.append("before"))
    model.hidden.weight.register_post_accumulate_grad_hook(lambda parameter: calls.append("after"))
    offload(model)(tokens(device)).sum().backward()
    before.remove()
    vramp.torch.restore(model)(tokens("cpu")).sum().backward()
    assert calls == ["before", "after", "after"]


def test_meta_parameters_keeps_ties_and_attributes():
    with vramp.torch.meta_parameters():
        model, shared = nn.Module(), nn.Parameter(torch.ones(4))
        shared.no_weight_decay = True
        model.first = model.second = shared
    assert model.first.is_meta and model.first is model.second and model.first.no_weight_decay


def test_several_models_take_turns(device):
    pairs, x = [pair(Mixed(), device) for _ in range(3)], tokens(device)
    with torch.no_grad():
        assert all(same(model(x), resident(x)) for model, resident in pairs * 3)


def test_a_model_made_in_inference_mode(device):
    with torch.inference_mode():
        model, resident = pair(Mixed(), device)
        x = tokens(device)
        assert all(same(model(x), resident(x)) for _ in range(3))


def test_a_model_with_nothing_to_stream(device):
    model, resident = pair(nn.Linear(4, 4), device)
    x = torch.randn(4, device=device)
    assert same(model(x), resident(x)) and vramp.torch.restore(model).weight.is_cpu


def test_a_deleted_model_is_freed_with_no_collection(device):
    with torch.no_grad():
        offload(Mixed())(tokens(device))
    gc.collect()
    gc.disable()
    try:
        before, model = vramp.stats(), offload(Mixed())
        model(tokens(device)).sum().backward()
        model.hidden.double().weight.data.add_(1)
        alive = weakref.ref(model), weakref.ref(model.hidden.weight._weight.store)
        del model
        assert [reference() for reference in alive] == [None, None]
        assert vramp.stats().weight_bytes == before.weight_bytes
    finally:
        gc.enable()


def test_keep(device):
    model = offload(Mixed(), keep=["conv", "head.weight"])
    streamed = [name for name, parameter in model.named_parameters() if is_streamed(parameter)]
    assert streamed == ["hidden.weight", "never_called.weight"]


def test_a_budget_means_the_same_to_estimate_as_to_offload(device):
    model = stack()
    estimate = vramp.torch.estimate(model, "12M", keep=["0"], smallest_streamed="1 MiB")
    stats = vramp.torch.stats(vramp.torch.offload(model, budget=12 << 20, keep=["0"]))
    assert estimate.streamed_bytes == stats.streamed_bytes > 0


class Packed(nn.Parameter):
    """It could keep its bytes anywhere."""

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    "extra, options, code, message",
    [
        (lambda: nn.ParameterList([Packed(torch.ones(4))]), {}, "UNSUPPORTED", "extra.0` is .* a Packed that hides"),
        (lambda: nn.ParameterList([torch.eye(4).to_sparse()]), {}, "UNSUPPORTED", "sparse"),
        (lambda: nn.LazyLinear(4), {}, "UNSUPPORTED", "UninitializedParameter"),
        (
            lambda: nn.Linear(4, 4, device="meta"),
            {},
            "INVALID_ARGUMENT",
            "`extra.weight`, `extra.bias`; pass `weights=`",
        ),
        (lambda: offload(Mixed()), {}, "INVALID_ARGUMENT", "already offloaded"),
        (nn.Identity, {"keep": ["hid"]}, "INVALID_ARGUMENT", "`hid`"),
        (nn.Identity, {"budget": 1000}, "OUT_OF_MEMORY", "budget"),
        (nn.Identity, {"budget": "6"}, "INVALID_ARGUMENT", "`budget`: .* did you mean 6G"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(device, extra, options, code, message):
    model = Mixed()
    model.extra = extra()
    before, values = fingerprint(model), model.hidden.weight.clone()
    with raises(code, message):
        offload(model, **options)
    assert fingerprint(model) == before and type(model.hidden.weight) is nn.Parameter
    assert same(model.hidden.weight, values)


def test_one_bad_component_leaves_a_whole_pipeline_as_it_was(device, monkeypatch):
    small, large = stack(width=512), stack(width=2048, layers=1)
    before, books, declare = fingerprint(small), vramp.stats(), vramp.Model.declare

    def declare_small(store, size, source):
        return declare(store, size if size < large[0].weight.nbytes else 0, source)

    monkeypatch.setattr(vramp.Model, "declare", declare_small)
    with raises("INVALID_ARGUMENT"):
        offload(SimpleNamespace(components={"small": small, "large": large}), budget="4M")
    assert fingerprint(small) == before and same_state(small.state_dict(), stack(width=512).state_dict())
    assert not any(map(is_streamed, small.parameters())) and vramp.stats().weight_bytes == books.weight_bytes


def test_files_that_no_component_would_read_are_refused(tmp_path):
    with raises("INVALID_ARGUMENT", "this pipeline has none"):
        offload(SimpleNamespace(components={"unet": Mixed()}), weights=tmp_path)


def test_wrong_subjects_are_named():
    with pytest.raises(TypeError, match="not str"):
        offload("model.safetensors")
    with raises("INVALID_ARGUMENT", "not given to `offload`"):
        vramp.torch.restore(Mixed())
    with raises("INVALID_ARGUMENT", "not a CUDA device"):
        offload(Mixed(), device="cpu")


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_a_progress_bar(monkeypatch, terminal):
    stderr, left = io.StringIO(), [0, 256 << 20, 512 << 20, 768 << 20]
    stderr.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 0)
    _progress.follow("Model", _progress.loading(SimpleNamespace(load=lambda most: left.pop())), wanted=True)
    drawn = stderr.getvalue()
    assert ("0.5/1.0 GiB" in drawn and drawn.endswith("#] 1.0/1.0 GiB\n")) if terminal else drawn == ""
