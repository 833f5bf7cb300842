"""vramp owns the bytes: nothing that is harmless after `.cuda()` does harm after `offload`."""

import ctypes
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from small_models import differing_layers, empty_stack, is_streamed, same_state, stack
from support import MIB, raises, required

import vramp
from vramp.torch import offload

safetensors = required("safetensors.torch")

BUDGET = "8M"
MAPPED = {
    "safetensors": (safetensors.save_file, safetensors.load_file),
    "torch.load": (torch.save, lambda path: torch.load(path, mmap=True)),
}


@pytest.fixture
def path(tmp_path):
    safetensors.save_file(stack().state_dict(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def mapped(path, way="safetensors"):
    save, load = MAPPED[way]
    save(stack().state_dict(), path)
    model = empty_stack()
    model.load_state_dict(load(path), assign=True)
    return model


def in_another_process(source, *arguments):
    subprocess.run([sys.executable, "-c", f"import os, shutil, sys; {source}", *arguments], check=True)


@pytest.mark.parametrize("way", MAPPED)
def test_a_mapped_checkpoint_is_let_go_and_streams_from_locked_memory(device, cuda, path, way):
    path = path.with_name("checkpoint")
    model = offload(mapped(path, way), budget=BUDGET)
    assert str(path) not in Path("/proc/self/maps").read_text()
    path.write_bytes(b"")
    assert differing_layers(model, stack(), device) == []
    assert cuda is None or cuda.simulator["registered_bytes"] >= vramp.torch.stats(model).streamed_bytes > 0


def test_a_mapped_model_past_the_host_budget_is_refused_and_an_ordinary_one_is_not(device, path):
    model = mapped(path)
    vramp.init(max_host="8M")
    with raises("OUT_OF_HOST_MEMORY", "`weights=`"):
        offload(model)
    assert not any(map(is_streamed, model.parameters()))
    for works in (offload(stack(), budget=BUDGET), offload(empty_stack(), weights=path, budget=BUDGET)):
        assert differing_layers(works, stack(), device) == []


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("width", [256, 2048], ids=["from the heap", "large"])
def test_offloading_and_restoring_never_take_a_second_models_worth_of_memory(lean_device, monkeypatch, width):
    vramp.torch.restore(offload(stack()))
    model, peaks = stack(layers=64 * MIB // width**2, width=width), []
    ctypes.CDLL(None).malloc_trim(0)
    before = anonymous_bytes()
    for name in ("declare", "read"):

        def watched(*arguments, call=getattr(vramp.Model, name), **options):  # noqa: B008
            outcome = call(*arguments, **options)
            peaks.append(anonymous_bytes())
            return outcome

        monkeypatch.setattr(vramp.Model, name, watched)
    vramp.torch.restore(offload(model, budget="64M"))
    assert peaks and max(peaks) - before < 80 * MIB, "the model has 256 MiB"


def test_what_was_taken_before_acts_as_after_cuda(device):
    model, doubled = stack(), stack(scale=2)
    parameters, arrays = list(model.parameters()), [each.detach().numpy() for each in model.parameters()]
    offload(model, budget=BUDGET)
    for array in arrays:
        array *= 3
    assert differing_layers(model, stack(), device) == []
    for parameter in parameters:
        parameter.data.mul_(2)
    assert differing_layers(model, doubled, device) == []


def test_a_kept_state_dict_follows_its_weights_both_ways(device):
    model, other = offload(stack(), budget=BUDGET), stack(seed=1)
    state = model.state_dict()
    model.load_state_dict(other.state_dict())
    assert same_state(state, other.state_dict()) and {entry.device for entry in state.values()} == {device}
    for entry in state.values():
        entry.data.mul_(2)
    assert differing_layers(model, stack(seed=1, scale=2), device) == []


def through_a_queue(state):
    queue = torch.multiprocessing.SimpleQueue()
    queue.put({key: entry for key, entry in state.items() if is_streamed(entry)})
    return state | queue.get()


@pytest.mark.parametrize(
    "send",
    [
        through_a_queue,
        lambda state: pickle.loads(pickle.dumps(state)),
        lambda state: {key: entry.to("cpu", copy=True) for key, entry in state.items()},
        lambda state: {key: torch.empty(entry.shape).copy_(entry) for key, entry in state.items()},
        lambda state: safetensors.load(safetensors.save(state)),
    ],
    ids=["queue", "pickle", "to", "copy_", "safetensors"],
)
def test_entries_leave_as_copies_with_no_room_on_the_device(device, savable, send):
    model = offload(stack(), budget=BUDGET)
    sent, expected = send(model.state_dict()), stack().state_dict()
    assert vramp.torch.stats(model).acquires == 0 and same_state({key: sent[key] for key in expected}, expected)
    for key in ("0.weight", "3.weight"):
        assert sent[key].is_cpu
        sent[key].zero_()
    assert differing_layers(model, stack(), device) == []


def save_in_an_open_file(model, path):
    with path.open("wb") as file:
        torch.save(model.state_dict(), file)


SAVES = {
    "state dict": lambda model, path: torch.save(model.state_dict(), path),
    "whole model": torch.save,
    "open file": save_in_an_open_file,
    "old format": lambda model, path: torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False),
    "removed first": lambda model, path: (path.unlink(), torch.save(model.state_dict(), path)),
}


@pytest.mark.parametrize("save", SAVES)
def test_saving_over_a_lent_file_keeps_the_file_and_the_model(device, path, save):
    model = offload(empty_stack(), weights=path, budget=BUDGET)
    SAVES[save](model, path)
    with path.open("rb") as file:
        saved = torch.load(file, weights_only=False)
    assert same_state(saved if isinstance(saved, dict) else saved.state_dict(), stack().state_dict())
    assert differing_layers(model, stack(), device) == []


@pytest.mark.parametrize("save", SAVES)
def test_a_loan_that_the_host_budget_cannot_end_refuses_the_save_before_it_starts(device, path, save):
    content, model = path.read_bytes(), offload(empty_stack(), weights=path, budget=BUDGET)
    vramp.init(max_host="8M")
    for attempt in (lambda: SAVES[save](model, path), lambda: vramp.torch.restore(model)):
        with raises("OUT_OF_HOST_MEMORY", "`max_host`"):
            attempt()
    assert path.read_bytes() == content and differing_layers(model, stack(), device) == []


@pytest.mark.parametrize("end", [vramp.torch.restore, lambda model: model[0].weight.to("cpu", copy=True)])
def test_after_a_restore_or_the_start_of_a_save_no_file_is_needed(device, path, end):
    model = offload(empty_stack(), weights=path, budget=BUDGET)
    end(model)
    in_another_process("os.truncate(sys.argv[1], 0)", path)
    assert differing_layers(model.to(device), stack(), device) == []


@pytest.mark.parametrize("change", ["shutil.copy2(sys.argv[2], sys.argv[1])", "os.truncate(sys.argv[1], 100)"])
def test_a_lent_file_that_another_process_changes_is_an_error(device, path, change):
    newer = path.with_name("newer")
    safetensors.save_file(stack(seed=1).state_dict(), newer)
    shutil.copystat(path, newer)
    model = offload(empty_stack(), weights=path, budget=BUDGET)
    in_another_process(change, path, newer)
    for use in (lambda: differing_layers(model, stack(), device), lambda: vramp.torch.restore(model)):
        with raises("FILE", "model.safetensors"):
            use()


@pytest.mark.parametrize(
    "change",
    [
        "shutil.rmtree(os.path.dirname(sys.argv[1]))",
        "os.rename(os.path.dirname(sys.argv[1]), os.path.dirname(sys.argv[1]) + '-moved')",
        "open(sys.argv[1] + '.new', 'w').close(); os.replace(sys.argv[1] + '.new', sys.argv[1])",
        "os.chmod(sys.argv[1], 0o400); os.link(sys.argv[1], sys.argv[1] + '.link')",
    ],
    ids=["deleted", "moved", "replaced", "relabelled"],
)
def test_a_lent_file_that_keeps_its_bytes_keeps_its_model(device, path, change):
    model = offload(empty_stack(), weights=path, budget=BUDGET)
    in_another_process(change, path)
    assert differing_layers(model, stack(), device) == []
    assert same_state(vramp.torch.restore(model).state_dict(), stack().state_dict())


def test_a_write_in_a_late_pass_of_a_model_that_fits_is_kept(device):
    model = offload(stack())
    assert all(differing_layers(model, stack(), device) == [] for _ in range(2))

    def double(module, inputs):
        for parameter in module.parameters():
            parameter.data.mul_(2)

    with model.register_forward_pre_hook(double), torch.no_grad():
        model(torch.ones(1, model[0].in_features, device=device))
    vramp.torch.set_budget(model, BUDGET)
    assert differing_layers(model, stack(scale=2), device) == []


def test_a_files_locked_pages_give_way_to_its_copy_but_the_host_budget_holds(device, path):
    vramp.init(max_host=vramp.stats().host_bytes + 32 * MIB)
    model = offload(empty_stack(), weights=path, budget=BUDGET)
    assert differing_layers(model, stack(), device) == [] and vramp.stats().locked_file_bytes >= 24 * MIB
    assert differing_layers(vramp.torch.restore(model).to(device), stack(), device) == []
    model = offload(empty_stack(), weights=path, budget=BUDGET)
    vramp.init(max_host="2M")
    for change in (model[0].weight.data.zero_, model[0].half):
        with raises("OUT_OF_HOST_MEMORY", "`0.weight`"):
            change()
    assert differing_layers(model, stack(), device) == []
