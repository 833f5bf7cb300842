"""What a user can find out about an offloaded model."""

import gc

import pytest
import torch
from small_models import WIDTH, Mixed, fingerprint, is_streamed, offload, stack, tokens
from support import raises
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import vramp.torch


def test_the_statistics_say_where_each_tensor_is_and_why(device):
    model = nn.Sequential(*stack(), nn.BatchNorm1d(1024)).eval()
    vramp.torch.offload(model, budget="12M", keep=["0.weight"]).append(nn.Linear(1024, 4, device=device))
    model(torch.ones(1, 1024, device=device))
    stats = vramp.torch.stats(model)
    reasons = {tensor.name: (tensor.place, tensor.reason) for tensor in stats.tensors}
    assert reasons["0.weight"] == ("stays", "named in `keep`") and reasons["6.running_var"] == ("stays", "a buffer")
    assert "smallest_streamed" in reasons["1.bias"][1] and "added after" in reasons["7.weight"][1]
    streaming = [tensor for tensor in stats.tensors if tensor.place == "streams"]
    assert sum(tensor.size - tensor.resident_bytes for tensor in streaming) == stats.streamed_bytes > 0
    [line] = [line for line in str(stats).splitlines() if line.startswith("streams")]
    assert line.split()[1:3] == [str(len(streaming)), f"{4 * len(streaming)}.0"] and "no room" in line


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_the_profiler_prints_nothing(device, capfd, tmp_path, mode):
    model, x = offload(Mixed()), tokens(device)
    options = dict.fromkeys(["record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules"], True)
    capfd.readouterr()
    with mode(), torch.profiler.profile(**options) as profile:
        model(x)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    assert "aten::mm" in profile.key_averages().table()
    printed = "".join(capfd.readouterr())
    assert "offloaded" not in printed and "frame #" not in printed and "Exception" not in printed, printed


@torch.no_grad()
def test_operations_are_counted_once(device):
    counts = []
    for model in (offload(Mixed()), Mixed().to(device)):
        with FlopCounterMode(display=False) as counter:
            model(tokens(device))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_profile_that_tracks_the_parameters_is_named_and_nothing_changes(device, offloaded):
    model = offload(Mixed()) if offloaded else Mixed()
    change, before = vramp.torch.restore if offloaded else offload, fingerprint(model)
    with torch.profiler.profile(record_shapes=True) as profile:
        model.conv(torch.ones(1, WIDTH, 3, device=model.shift.device))
    with raises("UNSUPPORTED", "torch.profiler"):
        change(model)
    assert fingerprint(model) == before and is_streamed(model.hidden.weight) == offloaded
    del profile
    gc.collect()
    assert is_streamed(change(model).conv.weight) != offloaded
