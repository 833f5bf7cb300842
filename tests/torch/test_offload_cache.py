"""What is done to PyTorch's cache while a model streams."""

from types import SimpleNamespace

import pytest
import torch
from conftest import ON_GPU
from small_models import same, stack
from support import MIB

import vramp.torch
from vramp.torch._cache import CacheTidier


class Allocator:
    """A pass scatters its activations over twice their peak, unless one segment holds them."""

    def __init__(self):
        self.cached, self.peak, self.segment, self.replacements = 0, 0, 0, 0

    def run(self, peak):
        self.peak, self.cached = max(self.peak, peak), max(self.cached, 0 if peak <= self.segment else 2 * peak)

    def cache(self):
        return self.cached, self.peak

    def replace_cache(self, segment):
        self.cached, self.segment, self.replacements = segment, segment, self.replacements + 1

    def is_capturing(self):
        return False


def after(peaks, resident_bytes=0):
    stats = SimpleNamespace(resident_bytes=resident_bytes, weight_bytes=MIB)
    allocator, tidier, store = Allocator(), CacheTidier(), SimpleNamespace(stats=lambda: stats, budget=None)
    for peak in peaks:
        tidier.begin_pass(store, allocator)
        allocator.run(peak * MIB)
    return allocator.cached // MIB, allocator.replacements


def test_the_cache_becomes_one_segment_and_is_then_left_alone():
    assert after([500] * 100) == (550, 2)


def test_a_model_that_fits_leaves_the_cache_alone():
    assert after([500] * 100, resident_bytes=MIB) == (1000, 0)


def test_what_a_larger_stage_left_is_given_back_each_time():
    assert after(([100] * 20 + [3000]) * 10 + [100] * 3)[0] == 200


def test_a_program_that_keeps_needing_its_cache_is_disturbed_ever_less_often():
    assert after([100, 100, 100, 3000] * 500)[1] < 12


@pytest.mark.skipif(not ON_GPU, reason="only a GPU has the cache")
@torch.no_grad()
def test_weights_get_back_what_a_large_pass_took(device):
    model, x = stack(layers=48), torch.ones(1, 1024, device=device)
    expected = stack(layers=48).to(device)(x)
    torch.cuda.empty_cache()
    vramp.trim()
    vramp.init(max_vram=vramp.stats().held_bytes + 256 * MIB)
    vramp.torch.offload(model)(x)
    torch.empty(200 * MIB, dtype=torch.uint8, device=device)
    assert vramp.torch.stats(model).resident_bytes < 64 * MIB
    assert all(same(model(x), expected) for _ in range(20)) and vramp.torch.stats(model).streamed_bytes == 0
