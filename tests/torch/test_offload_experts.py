"""Weights that are read across the link: experts, embeddings, and those that are too large to stream."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from small_models import assert_nothing_is_held, differing_layers, empty_stack, logits, pair, places, same, stack
from support import MIB, raises, required
from torch import nn

import vramp.torch
from vramp.torch._habit import UNKNOWN, Habit


def copied_by(model, work):
    before = vramp.torch.stats(model).copied_bytes
    work()
    return vramp.torch.stats(model).copied_bytes - before


@pytest.fixture(params=["grouped_mm", "batched_mm", "eager"])
def mixture(request, device):
    """Offloaded with room for half of its experts, and resident."""
    transformers = required("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 4}
    config = transformers.Qwen3MoeConfig(**sizes, num_attention_heads=4, num_experts=64, num_experts_per_tok=2)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.set_experts_implementation(request.param)
    return pair(model, device, budget="16M")


def test_decoding_copies_no_experts(mixture, device):
    (model, resident), prompt = mixture, torch.randint(64, (1, 3), device=device)
    expected = logits(resident, prompt)
    assert all(same(logits(model, prompt), expected) for _ in range(2))
    assert copied_by(model, lambda: logits(model, prompt)) == 0
    stats = vramp.torch.stats(model)
    assert {tensor.place for tensor in stats.tensors if "experts" in tensor.name} == {"stays", "on the host"}
    assert 12 * MIB <= stats.resident_bytes <= 16 * MIB and "each use reads little of it" in str(stats)


@pytest.mark.parametrize("mixture", ["grouped_mm"], indirect=True)
@torch.no_grad()
def test_experts_stream_for_repeated_long_prompts_and_not_for_one(mixture, device):
    model, resident = mixture

    def run(*lengths):
        for prompt in (torch.randint(64, (1, length), device=device) for length in lengths):
            assert same(model(prompt).logits, resident(prompt).logits)
        return {place for name, place in places(model).items() if "experts" in name} - {"stays"}

    assert run(1, 1, 1) == run(256, 1, 1, 256, 1) == {"on the host"}
    assert run(256, 256, 256) == {"streams"} and run(*[1] * 6) == {"on the host"}


@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_an_embedding_stays_on_the_host_unless_it_is_the_output_layer_too(device, tied):
    model = nn.Sequential(nn.Embedding(1024, 1024), *stack(), nn.Linear(1024, 1024))
    model[-1].weight = model[0].weight if tied else model[-1].weight
    (model, resident), x = pair(model, device, budget="8M"), torch.randint(1024, (2, 5), device=device)
    assert all(same(model(x), resident(x)) for _ in range(6))
    assert (places(model)["0.weight"] == "on the host") != tied


@pytest.mark.parametrize("later", [False, True])
def test_a_weight_larger_than_the_budget_runs_forward_and_backward(device, later):
    model = nn.Sequential(*stack(layers=2), nn.Linear(1024, 4096), nn.Linear(4096, 8)).requires_grad_(False)
    (model, resident), x = pair(model, device, budget=None if later else "6M"), torch.randn(3, 1024, device=device)
    vramp.torch.set_budget(model, "6M")
    for _ in range(40):
        assert same(*(torch.autograd.grad(each(x.requires_grad_()).square().sum(), x)[0] for each in (model, resident)))
    assert places(model)["2.weight"] == "on the host" and vramp.stats().weight_bytes <= 6 * MIB
    with raises("OUT_OF_MEMORY"), vramp.torch.held(model):
        pass
    model[2].weight.mul_(2), resident[2].weight.mul_(2)
    assert same(model(x), resident(x))
    vramp.torch.set_budget(model, None)
    assert any(same(model(x), resident(x)) and places(model)["2.weight"] == "stays" for _ in range(100))
    assert_nothing_is_held(model)


def test_a_lent_weight_larger_than_the_budget_is_copied_first(device, tmp_path):
    save_file(stack().state_dict(), tmp_path / "model.safetensors")
    model = vramp.torch.offload(empty_stack(), weights=tmp_path, budget="2M")
    assert differing_layers(model, stack(), device) == [] and places(model)["0.weight"] == "on the host"


@torch.no_grad()
def test_a_weight_that_is_read_from_the_host_follows_writes(device):
    model = nn.Sequential(nn.Embedding(4096, 1024), *stack(layers=2))
    (model, resident), x = pair(model, device, budget="8M"), torch.randint(4096, (5,), device=device)
    for _ in range(3):
        assert same(model(x), resident(x)) and same(copy.deepcopy(model)(x), resident(x))
        model[0].weight.add_(1), resident[0].weight.add_(1)


def test_uses_that_keep_alternating_change_a_weights_place_ever_less_often():
    habit, changes = Habit(), 0
    for crossings in [0.1, 0.1, 0.1, 0.1, UNKNOWN] * 1000:
        if habit.note(crossings):
            habit.stream() if habit.share else habit.read_in_place(crossings)
            changes += 1
    assert changes <= 4 and not habit.share


@torch.no_grad()
def test_a_table_that_once_had_no_room_becomes_resident_when_it_has(device):
    model, x = vramp.torch.offload(nn.Embedding(4096, 1024), budget="4M"), torch.arange(5, device=device)
    expected = model(x)
    vramp.torch.set_budget(model, None)
    assert any(same(model(x), expected) and places(model)["weight"] == "stays" for _ in range(100))
