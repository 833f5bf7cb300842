"""A model that fits holds everything once for each pass, but only when that is safe."""

import threading

import pytest
import torch
from small_models import WIDTH, Mixed, is_streamed, offload, pair, same, tokens
from support import raises
from torch import nn

import vramp.torch


class Spy(nn.Module):
    """Runs `during` in each pass, and notes whether its parameters were plain."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.plain, self.during = [], lambda model: None

    def forward(self, x):
        self.plain.append(not is_streamed(self.first.weight))
        self.during(self)
        return self.second(self.first(x))


def plain_passes(model, *rows):
    model.plain.clear()
    with torch.no_grad():
        assert all(model(torch.ones(count, WIDTH)).isfinite().all() for count in rows)
    return model.plain


@pytest.fixture
def spy(fake):
    model = offload(Spy())
    assert plain_passes(model, 4, 4) == [False, True]
    return model


def test_a_model_that_fits_makes_one_acquire_a_pass(device):
    model, resident = pair(Mixed(), device)
    x = tokens(device)
    with torch.no_grad():
        assert all(same(model(x), resident(x)) for _ in range(3))
        before = vramp.torch.stats(model).acquires
        assert same(model(x), resident(x))
    assert vramp.torch.stats(model).acquires == before + 1 and is_streamed(model.hidden.weight)


def test_a_larger_input_is_tried_guarded_first(spy, fake):
    assert plain_passes(spy, 5, 40, 40, 4) == [True, False, True, True]
    assert fake.stores[0].held() == 0


def test_growing_memory_use_needs_new_evidence(spy, fake):
    fake.in_use, fake.free = fake.free - 1, 1
    assert plain_passes(spy, 4, 4) == [False, True]
    fake.in_use += 1
    assert plain_passes(spy, 4) == [False]


def test_a_model_that_streams_or_is_evicted_stays_guarded(spy, fake):
    vramp.torch.set_budget(spy, spy.first.weight.nbytes)
    assert plain_passes(spy, 4, 4) == [False, False]
    vramp.torch.set_budget(spy, None)
    spy.during = lambda model: setattr(fake.stores[0], "evicted_bytes", fake.stores[0].evicted_bytes + 1)
    assert plain_passes(spy, 4, 4) == [False, False]


def test_the_order_is_learned_only_from_guarded_passes(spy, fake):
    assert list(map(len, fake.stores[0].order)) == [1, 1]
    assert plain_passes(spy, 40) == [False] and fake.stores[0].order == []


def test_a_pass_with_gradients_is_guarded(spy):
    spy(torch.ones(4, WIDTH)).sum().backward()
    assert not spy.plain[-1] and spy.first.weight.grad.isfinite().all()


@pytest.mark.parametrize("escape", [lambda weight: weight, torch.t, lambda weight: weight.data])
def test_a_weight_that_escapes_stays_held_while_it_lives(spy, fake, escape):
    kept, expected = [], spy.first.weight.sum()
    spy.during = lambda model: kept.append(escape(model.first.weight))
    assert plain_passes(spy, 4) == [True]
    assert fake.stores[0].held() == 1 and same(kept.pop().sum(), expected)
    spy.during = lambda model: None
    plain_passes(spy, 4)
    assert fake.stores[0].held() == 0


def test_a_write_in_a_plain_pass_is_kept(spy):
    expected = spy.first.weight * 8
    spy.during = lambda model: model.first.weight.mul_(2)
    assert plain_passes(spy, 4, 4, 4) == [True, False, False]
    assert same(spy.first.weight.clone(), expected)


@pytest.mark.parametrize("failure, then_plain", [(KeyboardInterrupt, True), (torch.OutOfMemoryError, False)])
def test_a_failed_pass_puts_the_guards_back(spy, fake, failure, then_plain):
    def fail(model):
        raise failure

    spy.during = fail
    with pytest.raises(failure):
        plain_passes(spy, 4)
    assert is_streamed(spy.first.weight) and fake.stores[0].held() == 0
    spy.during = lambda model: None
    assert plain_passes(spy, 4) == [then_plain]


def test_a_thread_that_joins_a_plain_pass_can_outlast_it(spy, fake):
    joined, first_ended, results = threading.Event(), threading.Event(), []
    second = threading.Thread(target=torch.no_grad()(lambda: results.append(spy(torch.ones(4, WIDTH)))))

    def meet(model):
        if threading.current_thread() is second:
            joined.set()
            first_ended.wait()
        else:
            second.start()
            joined.wait()

    spy.during = meet
    with torch.no_grad():
        expected = spy(torch.ones(4, WIDTH))
    first_ended.set()
    second.join()
    assert same(results[0], expected) and is_streamed(spy.first.weight) and fake.stores[0].held() == 0


def test_held_keeps_every_weight(fake):
    model = offload(Spy())
    with vramp.torch.held(model):
        assert plain_passes(model, 4, 400) == [True, True] and fake.stores[0].held() == 2
        with raises("INVALID_ARGUMENT", "held"):
            vramp.torch.restore(model)
    assert fake.stores[0].held() == 0


def test_a_running_model_cannot_be_restored(fake):
    model = offload(Spy())
    model.first.register_forward_hook(lambda *_: vramp.torch.restore(model))
    with raises("INVALID_ARGUMENT", "running"):
        plain_passes(model, 4)
