"""`torch.compile` on offloaded models."""

import copy

import pytest
import torch
from small_models import WIDTH, Mixed, is_streamed, logits, offload, pair, same, small_llama, tokens
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import vramp.torch

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="each use of a weight breaks the graph there")


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def whole(model, **options):
    return torch.compile(model, fullgraph=True, **{"backend": "aot_eager"} | options)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compile_first", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_model_is_one_graph_for_every_length(device, backend, compile_first, mode):
    model, counter = Mixed(), CompileCounterWithBackend(backend)
    resident = copy.deepcopy(model).to(device)
    compiled = offload(whole(model, backend=counter)) if compile_first else whole(offload(model), backend=counter)
    with mode():
        assert all(same(compiled(x), resident(x)) for x in (tokens(device, length) for length in (7, 7, 5, 9)))
    assert counter.frame_count == 2


@torch.no_grad()
def test_inductor_follows_changes_to_weights(device, capfd):
    (model, resident), x = pair(Mixed(), device), tokens(device)
    compiled = whole(model, backend="inductor")
    for _ in range(2):
        torch.testing.assert_close(compiled(x), resident(x), atol=1e-3, rtol=1e-3)
        for each in (model, resident):
            each.hidden.weight.mul_(2)
            each.conv.weight.data = each.conv.weight.data + 1
            each.to(device)
    assert is_streamed(model.hidden.weight) and "Traceback" not in capfd.readouterr().err


@torch.no_grad()
def test_blocks_share_one_graph(device):
    model, resident = pair(
        nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(12))), device
    )
    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(4, WIDTH, device=device)
    for index, block in enumerate(model):
        model[index] = whole(block, backend=counter)
    assert same(model(x), resident(x)) and counter.frame_count == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_backward_saves_no_weight(device, frozen):
    (model, resident), x, saved = pair(Mixed(), device), tokens(device), []
    for each in (model, resident):
        each.requires_grad_(not frozen).hidden.bias.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = whole(model)(x)
    output.square().sum().backward()
    resident(x).square().sum().backward()
    for one, other in zip(model.parameters(), resident.parameters()):
        torch.testing.assert_close(one.grad, other.grad)
    assert not {tuple(tensor.shape) for tensor in saved} & {(WIDTH, WIDTH), (WIDTH, WIDTH, 3)}


def test_gradient_checkpointing_inside_the_graph(device):
    models, x = pair(nn.Linear(WIDTH, WIDTH).requires_grad_(False), device), torch.randn(4, WIDTH, device=device)
    compiled = whole(lambda model, x: checkpoint(lambda x: model(x).tanh(), x, use_reentrant=False))
    outputs = compiled(models[0], x.requires_grad_()), models[1](x).tanh()
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), x) for output in outputs))


@pytest.mark.parametrize(
    "work",
    [
        lambda weight: weight.mul_(2).sum(),
        lambda weight: torch.ones_like(weight).add_(weight[:, :1]),
        lambda weight: weight[weight > 0].sum() + weight[0, 0].item(),
        lambda weight: torch.cat([weight, *weight.t().chunk(2)]).max(0).indices,
        lambda weight: weight.view(torch.int16)[3:, 1::2] + 1,
        lambda weight: weight.t()[2:],
    ],
    ids=["write", "write to another", "data-dependent", "lists", "other type", "returns a view"],
)
@torch.no_grad()
def test_unusual_uses_of_a_weight(device, work):
    models, compiled = (
        pair(nn.Linear(WIDTH, WIDTH).requires_grad_(False), device),
        torch.compile(work, backend="aot_eager"),
    )
    for _ in range(2):
        assert same(compiled(models[0].weight), work(models[1].weight)) and same(*(each.weight for each in models))


@pytest.mark.parametrize("tied", [False, True])
def test_generating_with_a_static_cache(device, savable, tmp_path, tied):
    (model, resident), prompt = pair(small_llama(tie_word_embeddings=tied), device), tokens(device)
    model.forward = whole(model.forward)
    options = {"cache_implementation": "static", "disable_compile": True}
    torch.testing.assert_close(logits(model, prompt, **options), logits(resident, prompt, **options))
    for each, name in ((model, "offloaded"), (resident, "resident")):
        each.save_pretrained(tmp_path / name, max_shard_size="100KB")
    assert len({tuple(sorted(path.name for path in folder.iterdir())) for folder in tmp_path.iterdir()}) == 1
    assert vramp.torch.stats(model).acquires > 0
