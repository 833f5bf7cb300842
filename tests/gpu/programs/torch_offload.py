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


def assert_close(output, expected):
    torch.testing.assert_close(output, expected, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def compiled(mode=None):
    model, inputs = stack(12), [example() for _ in range(5)]
    expected = [model(x) for x in inputs]
    under_cap(model, budget=64 * MIB)
    whole = torch.compile(model, fullgraph=True, mode=mode)
    for x, each in zip(inputs, expected):
        assert_close(whole(x), each)
    for layer in model:
        layer.compile(fullgraph=True, mode=mode)
    for x, each in zip(inputs, expected):
        torch.compiler.cudagraph_mark_step_begin()
        for layer in model:
            # A CUDA graph's next replay overwrites its output.
            x = layer(x).clone()
        assert_close(x, each)
    assert_streams(model)


def compiled_to_reduce_overhead():
    compiled("reduce-overhead")


def compiled_training():
    model, x = stack(32), example().requires_grad_()
    [expected] = torch.autograd.grad(model(x).square().mean(), x)
    under_cap(model)
    for layer in model:
        layer.compile(fullgraph=True)
    for _ in range(2):
        assert_close(torch.autograd.grad(model(x).square().mean(), x)[0], expected)
    assert_streams(model)


@torch.no_grad()
def generating_with_a_static_cache():
    """transformers then compiles the model by itself, with CUDA graphs."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 2000, "hidden_size": WIDTH, "intermediate_size": 8192, "num_hidden_layers": 4}
    with DEVICE:
        model, prompts = (
            LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=8)).eval(),
            torch.randint(3, 99, (2, 8)),
        )

    def logits(**options):
        options |= {"min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0, "cache_implementation": "static"}
        output = model.generate(prompts, do_sample=False, output_logits=True, return_dict_in_generate=True, **options)
        return torch.stack(output.logits).cpu()

    expected, graphs = logits(disable_compile=True), torch._dynamo.utils.counters["stats"]
    under_cap(model, cap=384 * MIB)
    before = graphs["unique_graphs"]
    assert_close(logits(), expected)
    assert_close(logits(), expected)
    assert graphs["unique_graphs"] > before and vramp.torch.stats(model).streamed_bytes > 0


@torch.no_grad()
def a_weight_larger_than_the_cap():
    with DEVICE:
        model, x = nn.Sequential(*stack(4), nn.Linear(WIDTH, 100_000)), example()
    expected = model(x).cpu()
    under_cap(model)
    assert all(torch.equal(model(x).cpu(), expected) for _ in range(4)) and vramp.stats().held_bytes <= CAP

    # Its schema hides its write, and the cap has no room for a copy on which to find that out.
    library, last = torch.library.Library("large", "FRAGMENT"), model[-1].weight
    library.define("zero_a_row(Tensor weight) -> ()")

    @torch.library.impl(library, "zero_a_row", "CUDA")
    def _(weight):
        weight.data[1].zero_()

    torch.ops.large.zero_a_row(last)
    assert not last[1].any() and last[0].any() and torch.equal(model(x).cpu()[..., 2:], expected[..., 2:])


@torch.no_grad()
def a_weight_that_fits_only_without_the_activations():
    with DEVICE:
        model, x = nn.Linear(WIDTH, 45_000), example(200)
    expected = model(x).cpu()
    under_cap(model)
    assert all(torch.equal(model(x).cpu(), expected) for _ in range(40))


@torch.no_grad()
def triton_kernels():
    from triton_products import PRODUCTS

    model, x = stack(), example()[0]
    expected = [product(x, layer.up.weight) for layer in model for product in PRODUCTS]
    under_cap(model)
    for _ in range(2):
        outputs = [product(x, layer.up.weight) for layer in model for product in PRODUCTS]
        assert all(map(torch.equal, outputs, expected))
    assert_streams(model)
    assert torch.equal(torch.compile(PRODUCTS[0], fullgraph=True)(x, model[0].up.weight), expected[0])


@torch.no_grad()
def a_published_checkpoint_in_nf4():
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    def load():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
        return AutoModelForCausalLM.from_pretrained(PUBLISHED, quantization_config=config)

    def logits(model):
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(prompt, do_sample=False, **options).logits)

    prompt = torch.randint(100, 2000, (1, 12), device=DEVICE)
    expected, model = logits(load()), vramp.torch.offload(load(), budget=128 * MIB)
    assert torch.equal(logits(model), expected) and vramp.torch.stats(model).streamed_bytes > 0


def fine_tuning_with_spill():
    """The weights alone exceed the cap. A frozen model streams beside the one that is trained."""

    def train(model, teacher, **options):
        optimiser = torch.optim.AdamW(model.parameters(), 1e-4, **options)
        for _ in range(3):
            (model(x) - teacher(x)).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        return [parameter.detach().cpu() for parameter in model.parameters()]

    x = example()
    for options in ({}, {"fused": True}):
        model, teacher = stack(24).requires_grad_(), stack(8)
        expected = train(copy.deepcopy(model), teacher, **options)
        under_cap(model, teacher)
        assert all(map(torch.equal, train(model, teacher, **options), expected))
        assert vramp.stats().spilled_bytes > 0 and vramp.stats().held_bytes <= CAP
        assert vramp.torch.stats(model).weight_bytes == 0 and "spill pages it" in str(vramp.torch.stats(model))
        print(vramp.torch.stats(teacher), file=sys.stderr)
        del model, teacher
        vramp.init(max_vram=0)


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
