"""Custom operators and Triton kernels get a weight's bytes, and what they write is kept."""

import contextlib
import os

import pytest
import torch
from conftest import ON_GPU
from small_models import WIDTH, assert_nothing_is_held, is_streamed, pair, same
from support import required
from torch import nn

import vramp.torch

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
triton, tl = required("triton"), required("triton.language")
COUNT = WIDTH * WIDTH


@pytest.fixture
def models(device):
    return pair(nn.Linear(WIDTH, WIDTH).requires_grad_(False), device)


def assert_alike(models):
    x = torch.ones(1, WIDTH, device=models[1].weight.device)
    assert same(*(model(x) for model in models)) and same(*(model.weight for model in models))
    assert is_streamed(models[0].weight) and models[0].weight._weight.ordinary is None
    assert_nothing_is_held(models[0])


@triton.jit
def scale(source, target, factor, COUNT: tl.constexpr):
    offsets = tl.arange(0, COUNT)
    tl.store(target + offsets, tl.load(source + offsets) * factor)


def scaled(kernel, weight, **options):
    result = torch.empty(weight.numel(), device=weight.device)
    kernel[(1,)](weight, target=result, factor=3.0, **options)
    return result


def test_triton_reads_a_weight_and_its_views(models):
    guessing = triton.heuristics({"COUNT": lambda arguments: arguments["source"].numel()})(scale)
    assert same(*(scaled(scale, model.weight, COUNT=COUNT) for model in models))
    assert same(*(scaled(guessing, model.weight[4:8]) for model in models))
    as_integers = (triton.reinterpret(model.weight, tl.int32) for model in models)
    results = [torch.empty(COUNT, device=models[1].weight.device) for _ in models]
    for source, result in zip(as_integers, results):
        scale[(1,)](source, result, 1, COUNT)
    assert same(*results)
    assert_alike(models)


@pytest.mark.parametrize("held", [False, True])
def test_what_triton_writes_is_kept(models, held):
    with vramp.torch.held(models[0]) if held else contextlib.nullcontext():
        for model in models * 2:
            scale[(1,)](model.weight[:4], model.weight[8:], 2.0, 4 * WIDTH)
        assert same(*(model.weight for model in models))
    assert_alike(models)


SCHEMAS = {
    "declares it": "(Tensor(a!) weight, bool writes) -> Tensor",
    "denies it": "(Tensor weight, bool writes) -> Tensor",
    "returns nothing": "(Tensor weight, int writes) -> ()",
    "inferred from C++": "(Tensor _0, int _1) -> Tensor",
}


@pytest.mark.parametrize("state", ["streamed", "too large to stream", "still resident under a lower cap"])
@pytest.mark.parametrize("kind", SCHEMAS)
def test_what_a_custom_operator_writes_is_kept(device, monkeypatch, kind, state):
    models = pair(nn.Linear(WIDTH, (5 << 20) // 4 // WIDTH).requires_grad_(False), device)
    assert_alike(models)
    vramp.torch.set_budget(models[0], "2M" if state == "too large to stream" else None)
    if "cap" in state:
        monkeypatch.setattr(type(models[0].weight._weight), "can_stream", lambda *_: False)

    def bump(weight, writes):
        if writes:
            weight.data[1].add_(1)
        return None if kind == "returns nothing" else weight.sum()

    library = torch.library.Library("writing", "FRAGMENT")
    library.define(f"bump{SCHEMAS[kind]}")
    library.impl("bump", bump, "CUDA" if ON_GPU else "CPU")
    try:
        for writes in map(bool if "bool" in SCHEMAS[kind] else int, [0, 0, 1, 0, 1]):
            for model in models:
                torch.ops.writing.bump(model.weight, writes)
    finally:
        library._destroy()
    assert_alike(models)
    vramp.torch.set_budget(models[0], None)
    with vramp.torch.held(models[0]):
        assert same(*(model.weight + 0 for model in models))


@torch.library.custom_op("reading::tripled", mutates_args=[])
def tripled(weight: torch.Tensor) -> torch.Tensor:
    return scaled(scale, weight, COUNT=COUNT)


@tripled.register_fake
def _(weight):
    return weight.new_empty(COUNT)


def test_a_custom_operator_is_checked_once_and_then_reads_the_weight_itself(models, monkeypatch):
    assert same(*(tripled(model.weight) for model in models))
    monkeypatch.delattr("vramp.torch._dispatch.run_writing")
    assert same(*(tripled(model.weight) for model in models))
    torch.compiler.reset()
    compiled = torch.compile(lambda model: tripled(model.weight) + 1, fullgraph=True, backend="aot_eager")
    assert same(compiled(models[0]), tripled(models[1].weight) + 1)


@pytest.mark.skipif(not ON_GPU, reason="Dynamo compiles no Triton kernel without a GPU")
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_compiled_graph_launches_triton_on_a_weight_but_does_not_write_it(models, backend):
    torch.compiler.reset()
    reading = torch.compile(lambda weight: scaled(scale, weight, COUNT=COUNT), fullgraph=True, backend=backend)
    assert same(*(reading(model.weight) for model in models))
    if backend == "inductor":
        with pytest.raises(Exception, match="cannot write `target`, which is offloaded"):
            torch.compile(lambda weight: scale[(1,)](weight, weight, 2.0, COUNT))(models[0].weight)
    assert_alike(models)
