"""A ComfyUI model that does not fit: vramp streams it where that is safe, and pages it otherwise."""

import ctypes
import gc
import random
import sys
import threading
from unittest import mock

import pytest
from comfy_aimdo import _pager, host_buffer, model_vbar
from comfy_client import Network, torch_stand_in
from support import MIB

import vramp

CAP = 160 * MIB
# The ends share pages with their neighbours.
SIZES = [9 * MIB + 4096, 4 * MIB, 64 << 10, 7 * MIB - 8192] * 12


@pytest.fixture
def network(control, cuda, stream, monkeypatch):
    made = []

    def make(sizes=SIZES, **options):
        made.append(Network(cuda, stream, sizes, **options))
        return made[-1]

    monkeypatch.setitem(sys.modules, "torch", torch_stand_in(cuda, stream))
    vramp.init(max_vram=CAP)
    yield make
    for each in made:
        each.close()
    sys.modules.pop("comfy_aimdo.torch", None)
    gc.collect()


def streamed(make):
    model = make()
    assert model.passes(1)[1] > 0 and model.passes(2) == (0, 0)
    return model


def test_it_needs_no_fill_from_the_third_pass_and_no_second_host_copy(network, cuda):
    model = network()
    model.passes(1)
    locked = cuda.simulator["registered_bytes"]
    fills, misses = model.passes(1)
    assert 0 < fills < len(SIZES) and misses == 0
    assert model.passes(6) == (0, 0) and cuda.simulator["registered_bytes"] == locked
    assert CAP // 2 < model.vbar.loaded_size() == model_vbar.vbars_analyze(0) <= vramp.stats().held_bytes <= CAP


def test_a_model_that_fits_is_only_paged(network):
    model = network(SIZES[:16])
    assert model.passes(4) == (0, 0) and model.vbar.get_residency()[:4] == [1, 1, 1, 0]


def test_the_variable_turns_it_off(network, monkeypatch):
    monkeypatch.setenv("VRAMP_COMFYUI_STREAMING", "0")
    assert network().passes(4)[1] > 0


def test_a_writable_model_and_one_with_a_limit_are_only_paged(network):
    assert network(pageout_callback=lambda offset, size: None).passes(4)[1] > 0
    limited = network()
    limited.vbar.set_watermark_limit(32 * MIB)
    assert limited.passes(4)[1] > 0


@pytest.mark.parametrize("patched", [0, -1], ids=["resident", "missed"])
def test_a_weight_that_is_patched_on_the_device_is_never_streamed(network, patched):
    model = network()
    model.weights[patched].patch = 100
    assert model.passes(4)[1] > 0


@pytest.mark.parametrize("patched", range(0, len(SIZES), 13))
def test_a_patch_added_later_takes_effect_and_removing_it_brings_streaming_back(network, patched):
    model = streamed(network)
    for patch in (100, 0):
        model.vbar.prioritize()
        model.weights[patched].patch, model.weights[patched].signature = patch, None
        assert (model.passes(3 if patch else 8)[1] > 0) == bool(patch)


def test_a_host_copy_may_be_truncated_or_given_to_another_weight_while_weights_are_pinned(network):
    model = streamed(network)
    first, thief, victim = model.weights[0], model.weights[-5], model.weights[-1]
    taken = model.take(first)
    model.host.truncate(victim.in_host)
    victim.in_host = None
    model.use(first, *taken)
    assert model.passes(4) == (0, 0)
    model.host.read_file_slice(model.file, thief.in_file, thief.size, victim.in_host)
    thief.in_host, victim.in_host = victim.in_host, None
    model.passes(4)


def test_a_host_copy_that_the_client_unlocks_stays_unlocked(network, cuda):
    model = streamed(network)
    for weight in model.weights:
        cuda.cuMemHostUnregister(model.host.get_raw_address() + weight.in_host)
    assert model.passes(2) == (0, 0) and cuda.simulator["registered_bytes"] == 0
    model.vbar.prioritize()
    assert model.passes(1)[0] == len(SIZES)


def test_a_block_range_misses_and_ends_it(network):
    model = streamed(network)
    taken = model.take(model.weights[0])
    block = (model.vbar, model.vbar.base_addr, 20 * MIB)
    assert model_vbar.vbar_fault(block) is None and model_vbar.vbar_fault(model.weights[1].triple) is None
    model.use(model.weights[0], *taken)
    assert model_vbar.vbar_fault(block) is not None
    model_vbar.vbar_unpin(block)
    assert model.passes(12)[1] > 0


def test_a_fault_during_a_capture_gives_a_lasting_page(network, cuda, stream):
    model = streamed(network)
    weight = model.weights[0]
    cuda.cuStreamBeginCapture_v2(stream, 0)
    signature = model_vbar.vbar_fault(weight.triple)
    cuda.cuGraphDestroy(cuda.cuStreamEndCapture(stream))
    assert not model_vbar.vbar_signature_compare(signature, weight.signature)
    assert signature is None or model.vbar.get_residency()[0] & 2
    model_vbar.vbar_unpin(weight.triple)
    model.passes(2)


def test_memory_is_given_up_on_request_and_to_allocations(network, cuda):
    model = streamed(network)
    before = model.vbar.loaded_size()
    assert model.vbar.free_memory(40 * MIB) >= 40 * MIB and model.passes(2) == (0, 0)
    assert model.vbar.loaded_size() <= before - 40 * MIB
    model.vbar.prioritize()
    block = cuda.cuMemAlloc_v2(80 * MIB)
    assert model.passes(2) == (0, 0)
    cuda.cuMemFree_v2(block)
    held = model.vbar.loaded_size()
    assert model.vbar.free_memory(1e32) == held and model.vbar.loaded_size() == 0
    assert model.passes(3)[1] == len(SIZES)


def test_models_take_turns_and_the_one_in_turn_gets_the_memory(network):
    models = [streamed(network), network(SIZES[:16]), network()]
    for model in models * 2:
        model.vbar.prioritize()
        assert model.passes(4) == (0, 0) and model.vbar.loaded_size() >= CAP // 2


@pytest.mark.parametrize("seed", range(4))
def test_bytes_stay_right_whatever_the_client_does(network, cuda, seed):
    choose, models = random.Random(seed), [network(), network(SIZES[:20])]

    def hold_a_block(model):
        start = choose.randrange(len(model.weights) - 4)
        pinned = []
        for weight in model.weights[start : start + 4]:
            address, is_pinned = model.take(weight)
            pinned.append((weight, address)) if is_pinned else model.use(weight, address, False)
        choose.choice([patch, drop_a_copy, free, allocate, lambda model: None])(model)
        for weight, address in pinned:
            # A patch reaches a weight at its next fill.
            if weight.signature is None:
                model_vbar.vbar_unpin(weight.triple)
            else:
                model.use(weight, address, True)

    def patch(model):
        chosen = choose.choice([None, None, *choose.sample(model.weights, 1)])
        for weight in model.weights:
            if weight.patch or weight is chosen:
                weight.patch, weight.signature = 100 * (weight is chosen), None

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

    actions = [hold_a_block, patch, drop_a_copy, free, allocate, shuffle, lambda model: model.vbar.prioritize()]
    for _ in range(14):
        model = choose.choice([*models, models[0]])
        model.vbar.prioritize()
        for action in choose.choices(actions, k=3):
            model.passes(1)
            action(model)
        model.verify()


@pytest.mark.parametrize("first", range(0, 16, 4))
def test_a_stray_unpin_takes_no_neighbours_bytes_away(network, first):
    model = streamed(network)
    one, other, stray = model.weights[first + 1], model.weights[first], model.weights[first + 2]
    taken = [(weight, *model.take(weight)) for weight in (one, other)]
    model_vbar.vbar_unpin(stray.triple)
    model.run(model.weights[20:])
    for weight, address, _ in taken:
        model.use(weight, address, False)
    model_vbar.vbar_unpin(one.triple)
    model.passes(2)


@pytest.mark.parametrize("patched", range(0, len(SIZES), 7))
def test_a_patch_lasts_while_it_is_pinned(network, cuda, patched):
    model = streamed(network)
    weight = model.weights[patched]
    weight.patch, weight.signature = 100, None
    taken = model.take(weight)
    others = [other for other in model.weights if other is not weight]
    for disturb in (lambda: model.vbar.free_memory(60 * MIB), model.vbar.prioritize):
        disturb()
        model.run(others)
    model.use(weight, *taken)
    model.passes(2)


@pytest.mark.parametrize("owner, name", [(vramp.Model, "load"), (vramp.WeightGroup, "acquire")])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_finalizer_may_drop_the_host_copies_in_the_middle_of_a_fault(network, monkeypatch, owner, name, is_early):
    model, original = network(), getattr(owner, name)
    model.passes(1 if name == "load" else 3)

    def drop():
        monkeypatch.setattr(owner, name, original)
        model.host.truncate(0)
        for weight in model.weights:
            weight.in_host = None

    def interrupted(*arguments):
        for step in (drop, lambda: original(*arguments))[:: 1 if is_early else -1]:
            step()

    monkeypatch.setattr(owner, name, interrupted)
    model.passes(3)


def test_a_finalizer_may_drop_a_host_copy_during_a_page_out(network, cuda):
    model = streamed(network)

    def save(offset, size):
        model.host.truncate(model.weights[-1].in_host)
        model.weights[-1].in_host = None

    writable = model_vbar.ModelVBAR(32 * MIB, 0, pageout_callback=save)
    weight = writable.alloc(MIB)
    model_vbar.vbar_fault(weight)
    model_vbar.vbar_unpin(weight)
    assert writable.free_memory(1e32) == 32 * MIB
    model.vbar.prioritize()
    assert model.passes(4) == (0, 0)


def test_after_a_miss_the_client_may_write_to_the_host_copy_of_a_pinned_weight(network, cuda, stream):
    model, gate = streamed(network), cuda.cuMemHostAlloc(4, 0)
    flag = ctypes.c_uint32.from_address(gate)
    flag.value = 0
    cuda.cuStreamWaitValue32_v2(stream, gate, 1, 0)
    opener = threading.Timer(0.3, setattr, (flag, "value", 1))
    opener.start()
    model.run(model.weights[:24])
    taken = [(weight, *model.take(weight)) for weight in model.weights[24:28]]
    assert model_vbar.vbar_fault(model.vbar.alloc(MIB)) is None
    for weight, *_ in taken:
        ctypes.memset(model.host.get_raw_address() + weight.in_host, 0, weight.size)
        weight.in_host = None
    for each in taken:
        model.use(*each)
    opener.join()
    model.verify()
    cuda.cuMemFreeHost(gate)


@pytest.mark.parametrize("through_the_host", [False, True])
def test_a_weight_may_be_refilled_from_a_file_with_no_tensor(network, stream, through_the_host):
    model = streamed(network)
    spare, source = host_buffer.HostBuffer(16 * MIB), model.weights[0]
    for weight in model.weights[4:20:4]:
        if (signature := model_vbar.vbar_fault(weight.triple)) is not None:
            if through_the_host:
                spare.read_file_slice(model.file, source.in_file, weight.size, 0, stream, weight.triple[1], 0)
            else:
                host_buffer.read_file_to_device(model.file, source.in_file, weight.size, stream, weight.triple[1], 0)
            model_vbar.vbar_unpin(weight.triple)
        weight.signature, weight.patch = signature, source.value - weight.value
    model.passes(2)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_memory_that_was_given_up_stays_free_when_streaming_stops(network, is_pinned):
    model = streamed(network)
    first, last = model.weights[0], model.weights[-1]
    taken = model.take(first) if is_pinned else None
    most = model.vbar.loaded_size() - 64 * MIB
    model.vbar.set_watermark(64 * MIB) if is_pinned else model.vbar.free_memory(64 * MIB)
    model.host.truncate(last.in_host)
    last.in_host = None
    if taken:
        model.use(first, *taken)
    model.passes(4)
    assert model.vbar.loaded_size() <= most


def test_a_dropped_model_needs_no_collection_to_give_its_memory_back(network, cuda):
    model = streamed(network)
    model.host = None
    model.vbar = model_vbar.ModelVBAR(MIB, 0)
    model.weights.clear()
    assert model_vbar.vbars_analyze(0) == cuda.simulator["registered_bytes"] == 0


@pytest.mark.parametrize("owner, name", [(_pager.Pager, "stop_streaming"), (vramp.HostBuffer, "unlock")])
def test_an_interrupted_truncation_can_be_repeated(network, owner, name):
    model = streamed(network)
    with mock.patch.object(owner, name, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        model.host.truncate(0)
    model.host.truncate(0)
    for weight in model.weights:
        weight.in_host = None
    model.passes(2)


def test_a_pin_that_keeps_a_stopped_model_from_paging_is_reported(network, caplog):
    model = streamed(network)
    model.take(model.weights[0])
    model.vbar.set_watermark(CAP)
    model.vbar.prioritize()
    assert "1 of its weights were left pinned" in caplog.text and model.passes(1)[1] == len(SIZES)
