"""A ComfyUI model that does not fit. An equal signature means equal bytes, whatever the client's habits."""

import ctypes
import gc
import random
import sys

import pytest
from comfy_aimdo import model_vbar
from comfy_aimdo.vram_buffer import VRAMBuffer
from comfy_client import TORCH_STAND_IN, Network
from support import MIB

import vramp

CAP = 160 * MIB
# The ends share pages with their neighbours.
SIZES = [9 * MIB + 4096, 4 * MIB, 64 << 10, 7 * MIB - 8192] * 12
SMALL = SIZES[:16]


@pytest.fixture
def network(control, cuda, monkeypatch):
    made = []

    def make(sizes=SIZES):
        made.append(Network(cuda, sizes))
        return made[-1]

    monkeypatch.setitem(sys.modules, "torch", TORCH_STAND_IN)
    vramp.init(max_vram=CAP)
    yield make
    for each in made:
        each.close()
    sys.modules.pop("comfy_aimdo.torch", None)
    gc.collect()


def settled(make):
    model = make()
    model.passes(4)
    return model


def test_the_first_weights_stay_and_the_rest_miss_on_a_stream_of_the_clients_own(network):
    model = settled(network)
    fills, misses = model.passes(2)
    assert 0 < fills == misses < len(SIZES)
    assert [weight.signature is None for weight in model.weights] == [False] * (len(SIZES) - misses) + [True] * misses
    assert CAP // 2 < model.vbar.loaded_size() == model_vbar.vbars_analyze(0) <= vramp.stats().held_bytes <= CAP


def test_a_model_that_fits_is_filled_once(network):
    model = network(SMALL)
    assert model.passes(1) == (len(SMALL), 0) and model.passes(3) == (0, 0)


def test_a_patch_made_in_place_lasts_as_long_as_the_signature(network):
    model = settled(network)
    for weight in model.weights:
        address, is_pinned = model.take(weight)
        model.patch(weight, address, 100)
        model.use(weight, address, is_pinned)
    fills, misses = model.passes(4)
    assert fills == misses < len(SIZES)


def test_a_host_copy_may_be_overwritten_once_its_weight_is_filled(network):
    model = settled(network)
    for weight in model.weights:
        ctypes.memset(model.host.get_raw_address() + weight.in_host, 0, weight.size)
        weight.in_host = None
    fills, misses = model.passes(2)
    assert fills == misses < len(SIZES)


def take_by_allocation(cuda, make, model):
    block = cuda.cuMemAlloc_v2(CAP - 16 * MIB)
    cuda.cuMemsetD8_v2(block, 0, CAP - 16 * MIB)
    cuda.cuMemFree_v2(block)


TAKERS = {
    "free_memory": lambda cuda, make, model: model.vbar.free_memory(1e32),
    "set_watermark": lambda cuda, make, model: model.vbar.set_watermark(0),
    "close": lambda cuda, make, model: model.vbar.close(),
    "a lower cap": lambda cuda, make, model: vramp.init(max_vram=16 * MIB),
    "a buffer": lambda cuda, make, model: VRAMBuffer(CAP, 0).get(CAP - 16 * MIB),
    "another model": lambda cuda, make, model: make(SIZES[::-1]).passes(1),
    "an allocation": take_by_allocation,
}


@pytest.mark.parametrize("taker", TAKERS)
def test_eviction_waits_for_work_on_a_stream_that_it_was_not_told_of(network, cuda, taker):
    model = network(SMALL)
    model.passes(1)
    # The simulator leaves this queued until something waits for it.
    model.run(model.weights)
    TAKERS[taker](cuda, network, model)
    assert model.vbar.loaded_size() == 0
    model.verify()


def test_memory_that_was_given_up_stays_free_until_the_models_next_turn(network):
    model = settled(network)
    before = model.vbar.loaded_size()
    assert model.vbar.free_memory(40 * MIB) == 64 * MIB
    model.passes(2)
    assert model.vbar.loaded_size() == before - 64 * MIB
    model.vbar.prioritize()
    model.passes(2)
    assert model.vbar.loaded_size() == before


def test_models_take_turns_and_the_one_in_turn_gets_the_memory(network):
    for model in [network(), network(SMALL), network()] * 2:
        model.vbar.prioritize()
        model.passes(2)
        assert model.vbar.loaded_size() >= CAP // 2


def test_a_dropped_model_needs_no_collection_to_give_its_memory_back(network, cuda):
    model = settled(network)
    model.host = None
    model.vbar = model_vbar.ModelVBAR(MIB, 0)
    model.weights.clear()
    assert model_vbar.vbars_analyze(0) == cuda.simulator["registered_bytes"] == 0


@pytest.mark.parametrize("seed", range(4))
def test_bytes_stay_right_whatever_the_client_does(network, cuda, seed):
    choose, models = random.Random(seed), [network(), network(SIZES[:20])]

    def hold_a_block(model):
        start = choose.randrange(len(model.weights) - 4)
        pinned = []
        for weight in model.weights[start : start + 4]:
            address, is_pinned = model.take(weight)
            pinned.append((weight, address)) if is_pinned else model.use(weight, address, False)
        choose.choice([drop_a_copy, free, allocate, another_model])(model)
        for weight, address in pinned:
            model.use(weight, address, True)

    def patch(model):
        for weight in choose.sample(model.weights, 4):
            address, is_pinned = model.take(weight)
            model.patch(weight, address, choose.randrange(1, 100))
            model.use(weight, address, is_pinned)

    def drop_a_copy(model):
        weight = max(model.weights, key=lambda weight: weight.in_host or 0)
        model.host.truncate(weight.in_host)
        weight.in_host = None

    def free(model):
        model.vbar.free_memory(choose.randrange(CAP))

    def allocate(model):
        cuda.cuMemFree_v2(cuda.cuMemAlloc_v2(choose.randrange(1, 16 * MIB)))

    def shuffle(model):
        model.run(choose.choices(model.weights, k=20))

    def another_model(model):
        [other] = [each for each in models if each is not model]
        other.vbar.prioritize()
        other.run(other.weights)

    for _ in range(10):
        model = choose.choice([*models, models[0]])
        model.vbar.prioritize()
        for action in choose.choices([hold_a_block, patch, drop_a_copy, free, allocate, shuffle, another_model], k=3):
            model.run(model.weights)
            action(model)
        model.verify()
