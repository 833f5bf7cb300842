"""Offloads models that are larger than the cap. It prints each check's failure, or null, and always runs them all."""

import contextlib
import copy
import gc
import json
import os
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor

import vramp
import vramp.torch

vramp.init()
import torch  # noqa: E402
from torch import nn  # noqa: E402

MIB = 1 << 20
CAP, WIDTH = 320 * MIB, 1024
PUBLISHED = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The simulator's test puts the CPU here.
DEVICE = torch.device("cuda", 0)


class Layer(nn.Module):
    """16 MiB, of which half is read without calling its module."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.up(self.norm(x)).relu() @ self.down.weight.t()


def stack(depth=32):
    with DEVICE:
        return nn.Sequential(*(Layer() for _ in range(depth))).requires_grad_(False)


def example(rows=16):
    return torch.randn(2, rows, WIDTH, device=DEVICE)


def under_cap(*models, cap=CAP, **options):
    for model in models:
        if "weights" not in options:
            model.cpu()
    if DEVICE.type == "cuda":
        # cuBLAS's workspace lies among the resident model's weights, and would keep their pages.
        torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    vramp.init(max_vram=cap)
    for model in models:
        vramp.torch.offload(model, **options)


def assert_streams(model):
    stats = vramp.torch.stats(model)
    assert stats.copied_bytes > 0 and stats.streamed_bytes > 0, stats
    assert vramp.stats().held_bytes <= CAP


def refusal(action):
    try:
        action()
    except vramp.Error as error:
        return error
    raise AssertionError("it was not refused")


def every_grad_mode():
    model, x = stack(), example()
    expected = model(x)
    under_cap(model)
    for mode in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
        with mode():
            assert all(torch.equal(model(x), expected) for _ in range(3)), mode
    assert_streams(model)


def out_of_order_and_written():
    model, x, order = stack(), example(), [30, 2, 17, 2, 31, 0]
    doubled = copy.deepcopy(model)
    for layer in doubled[::5]:
        layer.up.weight.mul_(2)
    expected, after_writes = [model[index](x) for index in order], doubled(x)
    del doubled, layer
    under_cap(model)
    model(x)
    assert all(torch.equal(model[index](x), each) for index, each in zip(order, expected))
    for layer in model[::5]:
        layer.up.weight.mul_(2)
    assert all(torch.equal(model(x), after_writes) for _ in range(2))


def two_models_share_the_cap():
    models, x = [stack(14), stack(14)], example()
    expected = [model(x) for model in models]
    under_cap(*models)
    with torch.no_grad():
        for model, each in [*zip(models, expected)] * 2:
            assert all(torch.equal(model(x), each) for _ in range(3))
    assert vramp.stats().held_bytes <= CAP


def backward_through_frozen_weights():
    model, x = stack(), example().requires_grad_()
    [expected] = torch.autograd.grad(model(x).square().sum(), x)
    under_cap(model)
    for _ in range(3):
        assert torch.equal(torch.autograd.grad(model(x).square().sum(), x)[0], expected)
    assert_streams(model)


def from_a_file_with_an_estimate():
    from safetensors.torch import save_file

    model, x = stack(), example()
    expected = model(x)
    with tempfile.TemporaryDirectory() as folder:
        save_file(model.state_dict(), f"{folder}/model.safetensors")
        model.to("meta")
        estimate = vramp.torch.estimate(model, 128 * MIB, weights=folder)
        assert 8 * MIB <= estimate.least_budget <= 128 * MIB and estimate.streamed_bytes >= 384 * MIB, estimate
        assert vramp.torch.estimate(model, 128 * MIB).streamed_bytes >= 384 * MIB
        assert refusal(lambda: vramp.torch.estimate(model, MIB)).code == vramp.ErrorCode.OUT_OF_MEMORY
        assert vramp.stats().weight_bytes == 0
        under_cap(model, weights=folder)
        assert all(torch.equal(model(x), expected) for _ in range(3))
        assert_streams(model)
        vramp.torch.restore(model)
        assert vramp.stats().weight_bytes == 0
        vramp.init(max_vram=0)
        assert torch.equal(model.to(DEVICE)(x), expected)


@torch.no_grad()
def a_model_that_fits_gives_way():
    model, x = stack(10), example()
    expected = model(x)
    under_cap(model, cap=384 * MIB)

    def copied_in_the_last_of(passes):
        for _ in range(passes):
            before = vramp.torch.stats(model).copied_bytes
            assert torch.equal(model(x), expected)
        return vramp.torch.stats(model).copied_bytes - before

    assert copied_in_the_last_of(12) == 0, vramp.torch.stats(model)
    vramp.torch.set_budget(model, "96M")
    assert copied_in_the_last_of(3) >= 64 * MIB
    vramp.torch.set_budget(model, None)
    assert copied_in_the_last_of(8) == 0, vramp.torch.stats(model)


@torch.no_grad()
def merging_an_adapter():
    import peft

    def merged(model, safe_merge):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["up", "down"], init_lora_weights=False)
        return peft.get_peft_model(model, config).merge_and_unload(safe_merge=safe_merge)

    model, x = stack(), example()
    expected = merged(merged(copy.deepcopy(model), False), True).half()(x.half())
    gc.collect()
    under_cap(model)
    model(x)
    model = merged(merged(model, False), True).half()
    assert torch.equal(model(x.half()), expected) and vramp.torch.stats(model).weight_bytes == 256 * MIB


@torch.no_grad()
def threads_with_a_stream_each():
    """The five threads' cuBLAS handles and workspaces leave less than the four threads' weights take."""
    with DEVICE:
        model, x = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(40))), torch.randn(32, 2048)
    expected = model(x).cpu()
    under_cap(model, cap=512 * MIB)
    torch.cuda.synchronize()

    def run(_):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(model(x).cpu(), expected) for _ in range(12))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(run, range(4)))


@torch.no_grad()
def memory_that_pytorch_only_caches():
    model, x = stack(), example()
    expected = model(x)
    under_cap(model)
    model(x)
    with contextlib.suppress(torch.OutOfMemoryError):
        [torch.empty(2 * MIB, dtype=torch.uint8, device=DEVICE) for _ in range(CAP // MIB)]
    assert all(torch.equal(model(x), expected) for _ in range(2))


@torch.no_grad()
def a_published_checkpoint_under_half_its_size():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(PUBLISHED)("The capital of France is", return_tensors="pt").to(DEVICE)

    def tokens(model):
        return model.generate(**inputs, min_new_tokens=32, max_new_tokens=32, do_sample=False).tolist()

    resident = AutoModelForCausalLM.from_pretrained(PUBLISHED).to(DEVICE)
    expected, cap = tokens(resident), sum(parameter.nbytes for parameter in resident.parameters()) // 2
    del resident
    under_cap(cap=cap)
    model = vramp.torch.offload(AutoModelForCausalLM.from_pretrained(PUBLISHED))
    assert tokens(model) == expected and vramp.stats().held_bytes <= cap


@torch.no_grad()
def an_allocation_evicts_a_model_that_fitted():
    model, x = stack(10), example()
    expected = model(x)
    under_cap(model)
    assert all(torch.equal(model(x), expected) for _ in range(4))
    ballast = torch.ones(torch.cuda.mem_get_info()[0] + 64 * MIB, dtype=torch.uint8, device=DEVICE)
    assert all(torch.equal(model(x), expected) for _ in range(4))
    assert_streams(model)
    assert ballast[::4096].all()


@torch.no_grad()
def another_stream():
    model, x, stream = stack(), example(), torch.cuda.Stream()
    expected = model(x)
    under_cap(model)
    model(x)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # The host runs far ahead, so a slot that was refilled too early would show.
        torch.cuda._sleep(100_000_000)
        outputs = [model(x) for _ in range(2)]
    outputs.append(model(x))
    torch.cuda.synchronize()
    assert all(torch.equal(output, expected) for output in outputs)


@torch.no_grad()
def generating_while_the_cache_grows():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 2000, "hidden_size": WIDTH, "intermediate_size": 2048, "num_hidden_layers": 12}
    config = LlamaConfig(**sizes, num_attention_heads=8, tie_word_embeddings=True)
    with DEVICE:
        model, prompts = LlamaForCausalLM(config).eval(), torch.randint(3, 2000, (16, 8))

    def logits():
        lengths = {"min_new_tokens": 40, "max_new_tokens": 40, "pad_token_id": 0}
        outputs = {"output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(prompts, do_sample=False, **lengths, **outputs).logits).cpu()

    expected = logits()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size="200MB")
        # The rotary frequencies are not in the file, and the CPU would round them differently.
        with DEVICE, vramp.torch.meta_parameters():
            model = LlamaForCausalLM(config).eval()
        gc.collect()
        under_cap(model, weights=folder)
        assert torch.equal(logits(), expected)
        assert_streams(model)


@torch.no_grad()
def compiled():
    model, x = stack(4), example()
    expected = model(x)
    function = torch.compile(vramp.torch.offload(model, budget=48 * MIB))
    for _ in range(3):
        torch.testing.assert_close(function(x), expected, atol=1e-3, rtol=1e-3)
    assert vramp.torch.stats(model).copied_bytes > 0


@torch.no_grad()
def cuda_graphs():
    model, x, later = stack(4), example(), example()
    expected = model(later)
    vramp.torch.offload(model)(x)

    def capture():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, model(x)

    with vramp.torch.held(model):
        graph, output = capture()
        x.copy_(later)
        graph.replay()
        assert torch.equal(output, expected)
    assert "has ended" in refusal(graph.replay).message
    del graph, output
    error = refusal(capture)
    assert error.code == vramp.ErrorCode.UNSUPPORTED and "vramp.torch.held" in error.message, error
    assert torch.equal(model(x), expected)


def main(names):
    failures = {}
    for name in names:
        torch.manual_seed(0)
        try:
            failures[name] = globals()[name]()
        except Exception:
            failures[name] = traceback.format_exc()
        gc.collect()
        vramp.init(max_vram=0)
    print(json.dumps(failures))


if __name__ == "__main__":
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    main(sys.argv[1:])
