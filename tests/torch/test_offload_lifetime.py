"""Offloading, refusing to, and undoing it."""

import copy
import gc
import io
import weakref
from types import SimpleNamespace

import pytest
import torch
from small_models import SMALLEST_STREAMED, Mixed, fingerprint, is_streamed, offload, pair, same, same_state, tokens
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
    with raises("INVALID_HANDLE"):
        stray.sum()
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


def test_a_dropped_model_is_collected(device):
    model = offload(Mixed())
    weight = weakref.ref(model.hidden.weight._weight)
    del model
    gc.collect()
    gc.collect()
    assert weight() is None


def test_keep(device):
    model = offload(Mixed(), keep=["conv", "head.weight"])
    streamed = [name for name, parameter in model.named_parameters() if is_streamed(parameter)]
    assert streamed == ["hidden.weight", "never_called.weight"]


def test_a_budget_means_the_same_to_estimate_as_to_offload(fake):
    model = Mixed()
    estimate = vramp.torch.estimate(model, 20_000, keep=["hidden"], smallest_streamed=SMALLEST_STREAMED)
    offload(model, budget=20_000, keep=["hidden"])
    assert estimate.resident_bytes == vramp.torch.stats(model).resident_bytes


class Packed(nn.Parameter):
    pass


@pytest.mark.parametrize(
    "extra, options, code, message",
    [
        (lambda: nn.ParameterList([Packed(torch.ones(4))]), {}, "UNSUPPORTED", "extra.0` is a Packed"),
        (lambda: nn.ParameterList([torch.eye(4).to_sparse()]), {}, "UNSUPPORTED", "sparse"),
        (lambda: nn.LazyLinear(4), {}, "UNSUPPORTED", "UninitializedParameter"),
        (lambda: nn.Linear(4, 4, device="meta"), {}, "INVALID_ARGUMENT", "extra.weight` and 1 more .* `weights=`"),
        (lambda: offload(Mixed()), {}, "INVALID_ARGUMENT", "already offloaded"),
        (nn.Identity, {"keep": ["hid"]}, "INVALID_ARGUMENT", "`hid`"),
        (nn.Identity, {"budget": 1000}, "OUT_OF_MEMORY", "budget"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(device, extra, options, code, message):
    model = Mixed()
    model.extra = extra()
    before = fingerprint(model)
    with raises(code, message):
        offload(model, **options)
    assert fingerprint(model) == before


def test_one_bad_component_leaves_a_whole_pipeline_as_it_was(fake):
    small, large = nn.Linear(32, 32), nn.Linear(64, 64)
    before = fingerprint(small)
    with raises("OUT_OF_MEMORY"):
        offload(SimpleNamespace(components={"small": small, "large": large}), budget=small.weight.nbytes)
    assert fingerprint(small) == before and [store.closed for store in fake.stores] == [True, True]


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
    _progress.load(SimpleNamespace(load=lambda most=None: left.pop()), "Model", progress=True)
    drawn = stderr.getvalue()
    assert ("0.5/1.0 GiB" in drawn and drawn.endswith("#] 1.0/1.0 GiB\n")) if terminal else drawn == ""
