"""Nothing stays held, and nothing runs out while weights could give way."""

import contextlib
import inspect
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from small_models import Mixed, assert_nothing_is_held, differing_layers, offload, same, stack, tokens
from support import MIB, raises

import vramp.torch
from vramp.torch import _graphs


@contextlib.contextmanager
def interrupted_at(count):
    """Raises where Python could run a signal's handler: as a function of vramp's starts, or a C call returns."""
    seen, raised = itertools.count(), []

    def watch(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("vramp")
        # An exception at a generator's `call` would skip its handlers, which a signal cannot.
        may_come = event == "c_return" or (event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR)
        if is_ours and may_come and next(seen) == count:
            raised.append(True)
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(watch)
        try:
            yield raised
        finally:
            sys.setprofile(None)


def hold_and_run(model, x):
    with vramp.torch.held(model):
        model(x)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "work",
    [
        lambda model, x: model(x),
        hold_and_run,
        lambda model, x: model[0].weight.mul_(1),
        lambda model, x: setattr(model[0].weight, "data", model[0].weight.clone()),
        lambda model, x: vramp.torch.restore(model),
    ],
    ids=["call", "held", "write", "assignment", "restore"],
)
@torch.no_grad()
def test_an_interrupt_at_any_point_leaves_a_model_that_works(lean_device, work):
    reference, x = stack(layers=2, width=64), torch.ones(1, 64, device=lean_device)
    expected = stack(layers=2, width=64).to(lean_device)(x)
    for count in itertools.count():
        model = offload(stack(layers=2, width=64))
        with interrupted_at(count) as raised:
            work(model, x)
        assert same(model.to(lean_device)(x), expected), count
        model.load_state_dict(reference.state_dict())
        assert_nothing_is_held(model)
        if not raised:
            break
    assert count > 20


def test_a_failed_operation_releases_its_weights(device):
    model = offload(Mixed())
    for failing in (model.hidden, model.conv, lambda x: torch.cat([model.hidden.weight, model.conv.weight, x])):
        with torch.no_grad(), pytest.raises(RuntimeError):
            failing(torch.zeros(1, 5, 5, device=device))
    assert vramp.torch.stats(model).acquires >= 3
    assert_nothing_is_held(model)


def cap_to_spare(size):
    torch.cuda.empty_cache()
    vramp.trim()
    vramp.init(max_vram=vramp.stats().held_bytes + size)


def test_an_operation_on_more_than_fits_reads_from_the_host_and_one_on_a_list_takes_turns(device):
    model, result = vramp.torch.offload(stack(), budget="8M"), torch.ones(6 * MIB, device=device)
    weights, originals = ([layer.weight.detach() for layer in each] for each in (model, stack()))
    expected = torch.stack(torch._foreach_norm([weight.to(device) for weight in originals]))
    cap_to_spare(4 * MIB)
    assert same(torch.stack(torch._foreach_norm(weights)), expected)
    assert {tensor.place for tensor in vramp.torch.stats(model).tensors} == {"stays", "streams"}
    torch.cat([weight.view(-1) for weight in weights], out=result)
    assert same(result, torch.cat(originals).view(-1))
    assert_nothing_is_held(model)


def test_threads_take_turns_when_their_weights_do_not_fit_together(lean_device):
    model, reference = vramp.torch.offload(stack(), budget="4M"), stack().to(lean_device)

    def run(index):
        with torch.no_grad():
            return all(same(model[index].weight.amax(), expected[index]) for _ in range(50))

    expected = [layer.weight.amax() for layer in reference]
    assert run(0)
    cap_to_spare(2 * MIB)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(run, range(4)))
    assert_nothing_is_held(model)


def test_held_keeps_every_weight_until_its_outermost_block_ends(device):
    model, x = offload(Mixed()), tokens(device)
    expected, weight = model(x), model.hidden.weight._weight
    with vramp.torch.held(model):
        with vramp.torch.held(model):
            assert same(model(x), expected)
        with raises("INVALID_ARGUMENT", "acquired"):
            weight.store.undeclare(weight.declared)
    assert_nothing_is_held(model)


def test_a_model_that_fitted_gives_way_in_the_middle_of_a_call(device, cuda):
    model = vramp.torch.offload(stack())
    assert all(differing_layers(model, stack(), device) == [] for _ in range(2))
    cap_to_spare(4 * MIB)
    taken = []

    def allocate(*_):
        taken.append(cuda.cuMemAlloc_v2(12 * MIB) if cuda else torch.empty(12 * MIB, dtype=torch.uint8, device=device))

    with model[1].register_forward_hook(allocate), torch.no_grad():
        model(torch.ones(1, model[0].in_features, device=device))
    assert vramp.torch.stats(model).evicted_bytes > 0
    if cuda:
        cuda.cuMemFree_v2(*taken)


@torch.no_grad()
def test_a_model_that_fits_stops_acquiring_until_it_changes_or_its_memory_is_wanted(lean_device, cuda):
    model, reference = vramp.torch.offload(stack()), stack().to(lean_device)
    x = torch.ones(1, 1024, device=lean_device)

    def acquires_in_the_last_of(passes):
        for _ in range(passes):
            before = vramp.torch.stats(model).acquires
            assert same(model(x), reference(x))
        return vramp.torch.stats(model).acquires - before

    # The first weight marks where a pass begins.
    assert acquires_in_the_last_of(8) == 1
    model[3].weight.mul_(2), reference[3].weight.mul_(2)
    assert acquires_in_the_last_of(1) == 6 and acquires_in_the_last_of(8) == 1
    cap_to_spare(4 * MIB)
    taken = cuda.cuMemAlloc_v2(22 * MIB) if cuda else torch.empty(22 * MIB, dtype=torch.uint8, device=lean_device)
    assert vramp.torch.stats(model).evicted_bytes > 0 and acquires_in_the_last_of(8) == 6
    if cuda:
        cuda.cuMemFree_v2(taken)


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError(), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
@pytest.mark.parametrize("writes", [False, True])
def test_an_operation_that_runs_out_is_tried_again_unless_it_writes(device, failure, writes):
    weight, total, failures = offload(Mixed()).hidden.weight.detach(), torch.zeros((), device=device), [failure]

    @torch.library.custom_op("test::add_up", mutates_args=["total"] if writes else [])
    def add_up(weight: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        if failures:
            raise failures.pop()
        return total + weight.sum()

    with pytest.raises(type(failure)) if writes else contextlib.nullcontext():
        assert same(add_up(weight, total), weight.sum())


def test_a_graph_replays_only_while_the_weights_that_it_captured_are_held(device, monkeypatch):
    class Graph:
        replays = 0

        def capture_end(self):
            pass

        def replay(self):
            self.replays += 1

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    _graphs.watch_graphs.__wrapped__()
    model, ours, other = offload(Mixed()), Graph(), Graph()
    monkeypatch.setattr("vramp.torch._offloaded.watch_graphs", lambda: None)
    with vramp.torch.held(model):
        with vramp.torch.held(model), monkeypatch.context() as capture:
            capture.setattr(model.hidden.weight._weight.backend, "is_capturing", lambda: True)
            model.hidden.weight.sum()
            ours.capture_end()
        other.capture_end()
        ours.replay()
    other.replay()
    with raises("UNSUPPORTED", "has ended"):
        ours.replay()
    assert (ours.replays, other.replays) == (1, 1)
