"""Assigning `.data` and converting, which libraries do to their own models."""

import dataclasses

import pytest
import torch
from small_models import WIDTH, Mixed, is_streamed, offload, pair, places, same, same_state, stack, tokens
from support import raises
from torch import nn

import vramp.torch


def declared_bytes(model):
    return vramp.torch.stats(model).weight_bytes


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@torch.no_grad()
def test_converting_declares_each_weight_anew(device, mode):
    model, resident = pair(Mixed(), device)
    parameters, x, before = list(model.parameters()), tokens(device), declared_bytes(model)
    for dtype in (torch.float64, torch.bfloat16, torch.float32) * 2:
        with mode():
            model.to(dtype)
        assert same(model(x), resident.to(dtype)(x))
        assert declared_bytes(model) == before * dtype.itemsize // 4
    assert all(now is then for now, then in zip(model.parameters(), parameters))
    assert model.head.weight is model.embed.weight and is_streamed(model.head.weight)


def test_a_weight_that_outgrows_the_budget_is_read_from_the_host(device):
    model, resident = vramp.torch.offload(stack(), budget="6M"), stack()
    for dtype, declared in ((torch.float64, 48 << 20), (torch.float32, 24 << 20)):
        x = torch.ones(1, 1024, dtype=dtype, device=device)
        assert same(model.to(dtype)(x), resident.to(device, dtype)(x)) and declared_bytes(model) == declared
        assert (places(model)["0.weight"] == "on the host") == (dtype == torch.float64)


def test_another_layout_and_gradients_follow_a_conversion(device):
    models, x = pair(nn.Conv2d(8, 8, 3), device), torch.randn(2, 8, 6, 6, device=device)
    for model in models:
        model.weight.grad = torch.ones_like(model.weight)
        model.to(torch.float64, memory_format=torch.channels_last)
    assert same(*(model(x.double()) for model in models)) and same(*(model.weight.grad for model in models))
    assert models[0].weight.stride() == models[1].weight.stride() and declared_bytes(models[0]) == 8 * 8 * 9 * 8


def test_an_assigned_tensor_is_shared_for_as_long_as_the_program_has_it(device):
    models, x = pair(nn.Linear(WIDTH, WIDTH, bias=False), device), torch.randn(4, WIDTH, device=device)
    olds, assigned = [model.weight.data for model in models], [torch.ones(2 * WIDTH, WIDTH).to(device) for _ in models]
    for model, values in zip(models, assigned):
        model.weight.data = values
        model(x)
        values.mul_(3)
        model.weight.data[0].add_(1)
    assert same(*(model(x) for model in models)) and same(*assigned) and same(*olds)
    del olds, assigned, values
    assert declared_bytes(models[0]) == models[0].weight.nbytes and same(*(model(x) for model in models))


@pytest.mark.parametrize("source", [lambda model: model[0].weight.data, lambda model: model[0].weight.data * 2])
def test_parameters_tied_through_data_stay_tied(device, source):
    models = pair(nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))), device)
    for model in models:
        model[0].weight.data = model[1].weight.data = source(model)
    assert declared_bytes(models[0]) == WIDTH * WIDTH * 4
    for model in models:
        model[1].weight.data.add_(1)
    assert same_state(*(model.state_dict() for model in models))


@pytest.mark.parametrize(
    "values",
    [lambda old: old.clone()[:4], lambda old: old.new_empty(0), lambda old: old.data[:, ::2], lambda old: old.data.t()],
    ids=["part of another", "empty", "part of itself", "transposed"],
)
def test_assigning_a_part(device, values):
    models = pair(nn.Linear(WIDTH, WIDTH), device)
    for model in models:
        model.weight.data = values(model.weight)
        model.weight.data.add_(1)
    assert same_state(*(model.state_dict() for model in models)) and isinstance(models[0].weight, nn.Parameter)


def test_swapping_data_with_a_plain_tensor_and_back(device):
    """As a moving average is swapped in for an evaluation."""
    models, x = pair(nn.Linear(WIDTH, WIDTH, bias=False), device), torch.randn(4, WIDTH, device=device)
    averages = [torch.ones(WIDTH, WIDTH, device=device) for _ in models]
    for _ in range(3):
        for model, average in zip(models, averages):
            model.weight.data, average.data = average.data, model.weight.data
            average.mul_(2)
        assert same(*(model(x) for model in models)) and same(*averages)


def test_a_plain_parameter_that_is_given_a_weights_data_shares_it(device):
    model, student = offload(nn.Linear(WIDTH, WIDTH)), nn.Linear(WIDTH, WIDTH).to(device)
    expected = model.weight * 2
    student.weight.data = model.weight.data
    student.weight.data.mul_(2)
    assert same(model.weight, expected)
    del student
    assert declared_bytes(model) == expected.nbytes and model.weight._weight.ordinary is None
    assert same(model.weight, expected)


def test_moving_to_the_cpu_and_offloading_again(device):
    model, resident = pair(Mixed(), device)
    weight, x = model.hidden.weight, tokens(device)
    weight.grad = torch.ones_like(weight)
    # The simulator's stand-in for a GPU is the CPU already.
    model = model.cpu() if device.type == "cuda" else vramp.torch.restore(model)
    assert type(weight) is nn.Parameter and weight.is_cpu and weight.grad.is_cpu
    assert same(offload(model)(x), resident(x)) and is_streamed(weight) and weight.grad.device == device


def test_an_optimiser_made_before_offload_trains_the_model(device):
    models, x = [nn.Linear(WIDTH, WIDTH) for _ in range(2)], torch.randn(4, WIDTH, device=device)
    models[1].load_state_dict(models[0].state_dict())
    optimisers = [torch.optim.Adam(model.parameters(), foreach=False) for model in models]
    for model, optimiser in zip((offload(models[0]), models[1].to(device)), optimisers):
        before = model.weight.clone()
        for _ in range(2):
            model(x).square().sum().backward()
            optimiser.step()
        assert not same(model.weight, before)
    assert is_streamed(models[0].weight) and same_state(*(model.state_dict() for model in models))


def test_a_held_weight_cannot_change(device):
    model, resident = pair(Mixed(), device)
    changes = [model.hidden.weight.data.zero_, model.hidden.double, lambda: vramp.torch.restore(model)]
    with vramp.torch.held(model):
        for change in changes:
            with raises("INVALID_ARGUMENT", "is held"):
                change()
    assert same_state(model.state_dict(), resident.state_dict()) and changes[0]().sum() == 0


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=["default", "foreach", "fused"])
def test_with_spill_the_trained_weights_leave_the_store_and_the_frozen_ones_stay(device, monkeypatch, options):
    models, x = pair(stack(layers=3, width=64), device), torch.randn(4, 64, device=device)
    backend = models[0][0].weight._weight.backend
    with_spill = dataclasses.replace(backend.stats(), can_spill=1)
    monkeypatch.setattr(backend, "stats", lambda: with_spill)
    for model in models:
        model[0].requires_grad_(False)
        optimiser = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(3):
            model(x).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
    assert same_state(*(model.state_dict() for model in models)) and declared_bytes(models[0]) == 64 * 64 * 4
    assert "spill pages it" in str(vramp.torch.stats(models[0])) and int(models[0][1].weight.data_ptr()) > 0
    with torch.no_grad():
        assert same(vramp.torch.restore(models[0])(x.cpu()), models[1].cpu()(x.cpu()))
