"""Every use of a streamed parameter either sees its bytes or raises."""

import contextlib
import copy
import ctypes
import io

import pytest
import torch
from small_models import WIDTH, Mixed, fingerprint, is_streamed, offload, pair, same, same_state, stack, tokens
from support import raises
from torch import nn
from torch.autograd import forward_ad

import vramp.torch

MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]
VIEWS = {
    "t": lambda w: w.t(),
    "slice": lambda w: w[3:9, ::2],
    "data": lambda w: w.data,
    "reshape": lambda w: w.reshape(-1),
    "chunk": lambda w: w.chunk(2)[1],
    "unsafe_split": lambda w: w.unsafe_split(4)[1],
    "as bytes": lambda w: w.detach().view(torch.uint8),
    "narrow": lambda w: w.narrow(1, 2, 3),
    "to": lambda w: w.to(w.device, w.dtype),
    "contiguous": lambda w: w.contiguous(),
    "expand": lambda w: w[None].expand(2, -1, -1),
    "parameter": nn.Parameter,
}
COPIES = {
    "reshape": lambda w: w.t().reshape(-1),
    "contiguous": lambda w: w.t().contiguous(),
    "double": lambda w: w.double(),
    "cat": lambda w: torch.cat([w, w.t()]),
    "index": lambda w: w[torch.tensor([4, 1], device=w.device)],
    "keyword": lambda w: torch.add(torch.ones_like(w), other=w),
    "into another": lambda w: torch.empty_like(w).copy_(w),
    "item": lambda w: torch.tensor(w[1, 2].item()),
    "tolist": lambda w: torch.tensor(w.tolist()),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("frozen", [False, True])
def test_results_are_the_resident_models(device, mode, frozen):
    model, resident = pair(Mixed().requires_grad_(not frozen), device)
    assert is_streamed(model.head.weight) and model.head.weight is model.embed.weight
    assert model.head.weight.data_ptr() == model.embed.weight[0].data_ptr() != model.embed.weight[1].data_ptr()
    assert not is_streamed(model.hidden.bias) and model.shift.device == model.head.weight.device == device
    with mode():
        for x in [tokens(device) for _ in range(3)]:
            assert same(model(x), resident(x))


@pytest.mark.parametrize("mode", MODES)
def test_views_stay_guarded_and_copies_are_ordinary(device, mode):
    model, resident = pair(nn.Linear(WIDTH, WIDTH), device)
    with mode():
        views = {name: view(model.weight) for name, view in VIEWS.items()}
        assert [name for name, view in views.items() if not is_streamed(view)] == []
        assert [name for name, view in views.items() if not same(view.clone(), VIEWS[name](resident.weight))] == []
        copies = {name: make(model.weight) for name, make in COPIES.items()}
        assert [name for name, made in copies.items() if is_streamed(made)] == []
        assert [name for name, made in copies.items() if not same(made, COPIES[name](resident.weight))] == []


def test_views_and_shapes_acquire_nothing(device):
    model = offload(nn.Linear(WIDTH, WIDTH))
    assert torch.zeros_like(model.weight.t()[2:].detach()).shape == (WIDTH - 2, WIDTH)
    assert "weight" in repr(model.weight) and model.state_dict()
    assert vramp.torch.stats(model).acquires == 0


@pytest.mark.parametrize(
    "build, shape",
    [
        (lambda: nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True), (2, 5, WIDTH)),
        (lambda: nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last), (2, 8, 6, 6)),
        (lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GRU(WIDTH, WIDTH)), (5, 2, WIDTH)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)), (2, WIDTH)),
    ],
    ids=["fused encoder", "channels last", "recurrent", "parametrised"],
)
def test_layers_with_special_paths(device, build, shape):
    model, resident = pair(build().eval(), device)
    x = torch.randn(shape, device=device)
    assert [p.stride() for p in model.parameters()] == [p.stride() for p in resident.parameters()]
    with torch.no_grad():
        assert all(same(model(x)[0], resident(x)[0]) for _ in range(3))


def test_autocast(device):
    model, resident = pair(Mixed().requires_grad_(False), device)
    x = tokens(device)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        assert all(same(model(x), resident(x)) for _ in range(3))


def test_integer_and_8_bit_parameters(device):
    values = [torch.randint(-9, 9, (64, 64)).to(dtype) for dtype in (torch.int8, torch.float8_e4m3fn)]
    model, resident = pair(nn.ParameterList(nn.Parameter(value, requires_grad=False) for value in values), device)
    assert all(is_streamed(left) and same(left.float(), right.float()) for left, right in zip(model, resident))


def test_adapters_train_through_frozen_weights(device):
    model = Mixed().requires_grad_(False)
    model.hidden.requires_grad_(True)
    optimiser = torch.optim.SGD(model.hidden.parameters(), 0.1)
    model, resident = pair(model, device)
    assert not is_streamed(model.hidden.weight) and is_streamed(model.conv.weight)
    x = tokens(device)
    for each, its_optimiser in ((model, optimiser), (resident, torch.optim.SGD(resident.hidden.parameters(), 0.1))):
        for _ in range(2):
            with torch.backends.cudnn.flags(enabled=True, deterministic=True):
                each(x).square().mean().backward()
            its_optimiser.step()
    assert same(model.hidden.weight.grad, resident.hidden.weight.grad)
    assert same_state(model.state_dict(), resident.state_dict())


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x.detach(), x))).tangent


@pytest.mark.parametrize("transform", [tangent, lambda model, x: torch.vmap(model)(x)], ids=["dual", "vmap"])
def test_backward_through_an_input_that_hides_its_gradient(device, transform):
    models = pair(nn.Linear(WIDTH, WIDTH).requires_grad_(False), device)
    x = torch.randn(4, WIDTH, device=device, requires_grad=True)
    assert same(*(torch.autograd.grad(transform(model, x).square().sum(), x)[0] for model in models))


def test_running_statistics_in_a_streamed_parameter_are_updated(device):
    models, x = pair(nn.Linear(WIDTH, WIDTH).requires_grad_(False), device), torch.randn(4, WIDTH, device=device)
    for model in models:
        nn.functional.batch_norm(x, model.weight[0], model.weight[1], training=True)
    assert same_state(*(model.state_dict() for model in models)) and same(*(model(x) for model in models))


@pytest.mark.parametrize("foreach", [False, True])
def test_streamed_parameters_can_be_trained(device, foreach):
    model, resident = pair(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)), device)
    x = torch.randn(4, WIDTH, device=device)
    for each in (model, resident):
        optimiser = torch.optim.AdamW(each.parameters(), foreach=foreach)
        for _ in range(2):
            each(x).square().mean().backward()
            optimiser.step()
    assert is_streamed(model[0].weight) and same_state(model.state_dict(), resident.state_dict())


def test_writes_reach_the_weight_and_its_views_but_not_the_original(device):
    model = Mixed()
    original = model.hidden.weight.detach()
    before = original.clone()
    model, resident = pair(model, device)
    view, other, x = model.hidden.weight.detach().t(), Mixed().state_dict(), tokens(device)
    for each in (model, resident):
        each.load_state_dict(other)
        each.hidden.weight.data += 1
        each.hidden.weight.data[2:4].mul_(3)
        torch.neg(each.conv.weight.data, out=each.conv.weight.data)
    assert same(model(x), resident(x)) and same(view.clone(), resident.hidden.weight.t()) and same(original, before)


def test_a_write_through_the_state_dict_is_followed(device):
    model, resident = pair(Mixed(), device)
    x = tokens(device)
    with torch.no_grad():
        for _ in range(3):
            assert same(model(x), resident(x))
            for each in (model, resident):
                each.state_dict()["hidden.weight"].mul_(2)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model: int(model.hidden.weight.data_ptr()),
        lambda model: torch.from_dlpack(model.hidden.weight.detach()),
        lambda model: model.hidden.weight.detach().t_(),
        lambda model: model.hidden.weight.detach().resize_(3),
        lambda model: model.shift.clone().set_(model.hidden.weight.detach()),
        lambda model: int(model.hidden.weight.untyped_storage().data_ptr()),
        lambda model: setattr(model.hidden.weight, "data", model.hidden.weight.detach().to_sparse()),
        lambda model: torch.add(model.shift, 1, out=model.hidden.weight.detach()),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with")
def test_what_cannot_work_is_refused_and_changes_nothing(device, misuse):
    model, resident = pair(Mixed(), device)
    before, x = fingerprint(model), tokens(device)
    with raises("UNSUPPORTED", "weight` is offloaded"):
        misuse(model)
    assert fingerprint(model.to(device).float()) == before and same(model(x), resident(x))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda values, count: torch.sparse_coo_tensor(count[None, :-1], values),
        lambda values, count: torch.sparse_csr_tensor(count, count[:-1], values),
        lambda values, count: torch.nested.nested_tensor_from_jagged(values, count),
        lambda values, count: torch.nested.as_nested_tensor(values[None]),
    ],
    ids=["coo", "csr", "jagged", "nested"],
)
def test_a_weight_cannot_hide_inside_another_tensor(device, wrap):
    values, count = (
        offload(nn.ParameterDict({"weight": torch.randn(256)})).weight.detach(),
        torch.arange(257).to(device),
    )
    with raises("UNSUPPORTED", "weight` is offloaded.*clone"):
        wrap(values, count)
    wrap(values.clone(), count)
    assert same(values.to_sparse().to_dense(), values.clone())


def test_a_lazily_conjugated_parameter(device):
    model, resident = pair(nn.ParameterList([torch.randn(WIDTH, WIDTH, dtype=torch.cfloat).conj()]), device)
    assert same(model[0].clone(), resident[0].clone())


def test_a_copy_or_a_pickle_is_an_ordinary_model(device):
    model, resident = pair(Mixed(), device)
    file, x = io.BytesIO(), tokens(device)
    torch.save(model, file)
    file.seek(0)
    for duplicate in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert not any(map(is_streamed, duplicate.parameters())) and same(duplicate(x), resident(x))


@pytest.mark.parametrize("mode", MODES)
def test_compiling_works_with_every_release(device, mode):
    torch.compiler.reset()
    (model, resident), x = pair(Mixed(), device), tokens(device)
    with mode():
        torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), resident(x))


def test_native_code_cannot_reach_a_weights_memory(device):
    weight = offload(Mixed()).hidden.weight.detach()
    for reach in (
        torch.Tensor.data_ptr,
        lambda tensor: torch.Tensor.untyped_storage(tensor).data_ptr(),
        torch.to_dlpack,
    ):
        with pytest.raises(RuntimeError, match="weight` is offloaded"):
            reach(weight)


def test_a_raw_address_is_refused_with_the_ways_that_work(device):
    weight = offload(Mixed()).hidden.weight
    assert (weight.data_ptr() % 16, weight[0, 1:].data_ptr() % 16) == (0, 4)
    with pytest.raises((vramp.Error, ctypes.ArgumentError), match=r"`hidden.weight` is offloaded.*keep=.*--spill"):
        ctypes.CDLL(None).strlen(weight.data_ptr())


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_linear_layers_pick_the_resident_models_kernels(device, mode, frozen):
    model, resident = pair(stack(layers=2, width=WIDTH).requires_grad_(not frozen), device)
    model[1].bias = resident[1].bias = None
    x = torch.randn(3, 5, WIDTH, device=device)

    def kernels(each):
        # The profiler shows an operator twice if it passes the guard, as the first pass and the first layer do.
        each(x)
        with mode(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results = [each[1](part) for part in (x, x[:, -1:], x.transpose(0, 1), x[0, 0])]
        return results, [event.name for event in profile.events() if event.name.endswith(("mm", "mv"))]

    (results, names), (expected, expected_names) = kernels(model), kernels(resident)
    assert names == expected_names and all(map(same, results, expected))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@torch.no_grad()
def test_whatever_could_keep_a_linear_layers_operand_gets_the_guard(device):
    model, x, kept = offload(nn.Linear(WIDTH, WIDTH)), torch.ones(1, WIDTH, device=device), []

    class Keeping(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kept.append(args[1])
            return function(*args)

    with Keeping():
        expected = model(x)
    assert kept[0] is model.weight and same(model(x), expected)
    other = nn.Linear(WIDTH, WIDTH).to(device)
    assert same(torch.jit._script.script(other)(x), other(x))
