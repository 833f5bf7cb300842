"""Samples through a real ComfyUI in several ways, and prints each result's digest or failure.

python comfyui_scenarios.py FOLDER write | off | BYTES_USABLE [SCENARIO...]
"""

import contextlib
import json
import sys
import traceback

import comfyui_client
import comfyui_models
from comfyui_client import load

FOLDER, MODE, *CHOSEN = sys.argv[1:]
comfyui_client.start(paging=MODE.isdigit())
import comfy.model_management  # noqa: E402
import comfy.sd  # noqa: E402
import torch  # noqa: E402
from comfy_aimdo import control  # noqa: E402
from comfyui_graphs import CapturedBlocks, Passes  # noqa: E402

FIRST, SECOND = f"{FOLDER}/first.safetensors", f"{FOLDER}/second.safetensors"
WIDTH, PIXELS, STEPS = 1536, 256, 6
MIB = 1 << 20
_, PROMPT = comfyui_models.sampler_inputs("flux")


def sample(model, after_step=id):
    return comfyui_client.sample(model, (1, 16, PIXELS // 8, PIXELS // 8), PROMPT, STEPS, after_step)


def plain():
    model = load(FIRST)
    return [sample(model), sample(model)]


def forced_eviction():
    model = load(FIRST)

    def evict(step):
        if MODE.isdigit() and step % 2:
            model.partially_unload(model.offload_device, [100 * MIB, 1e32, 300 * MIB][step // 2])
            model.load(model.load_device)
        elif MODE.isdigit():
            torch.ones(int(MODE) // 2 or MIB, dtype=torch.uint8, device="cuda")

    return [sample(model), sample(model, evict), sample(model)]


def with_a_lora():
    model, random, lora = load(FIRST), torch.Generator().manual_seed(2), {}
    for name, weight in model.model.diffusion_model.state_dict().items():
        if name.endswith(("qkv.weight", "linear1.weight", "linear2.weight")):
            for part, size in (("up", (weight.shape[0], 1)), ("down", (1, weight.shape[1]))):
                signs = torch.randint(2, size, generator=random) * 2 - 1
                lora[f"diffusion_model.{name.removesuffix('.weight')}.lora_{part}.weight"] = (signs / 16).bfloat16()
    # The two loaders merge in different types. With one type and exact products, they round alike.
    comfy.model_management.lora_compute_dtype = lambda device: torch.bfloat16
    patched, _ = comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)
    assert patched.patches
    return [sample(each) for each in (model, patched, patched, model, patched)]


def two_models():
    return [sample(model) for model in [load(FIRST), load(SECOND)] * 3]


@contextlib.contextmanager
def interrupted(model, call):
    """Raises in the middle of a block, between two of its weights."""
    calls = iter(range(call - 1, -1, -1))

    def interrupt(*_):
        if not next(calls):
            raise comfy.model_management.InterruptProcessingException

    hook = model.model.diffusion_model.single_blocks[2].linear2.register_forward_pre_hook(interrupt)
    try:
        yield
    except comfy.model_management.InterruptProcessingException:
        pass
    else:
        raise AssertionError("it was not interrupted")
    finally:
        hook.remove()


def after_an_interrupt():
    model, results = load(FIRST), []
    for call in (1, 2, 5):
        with interrupted(model, call):
            sample(model)
        results.append(sample(model))
    return results


def in_a_malloc_graph():
    model = load(FIRST)
    with Passes(model) as passes:
        results = [sample(model)]
        assert passes.graph.peak_used > 0 and passes.graph.rogue_count > 0
    with interrupted(model, 3), Passes(model):
        sample(model)
    with Passes(model):
        return [*results, sample(model)]


def with_captured_blocks():
    model = load(FIRST)
    results = [sample(model)]
    for _ in range(2):
        with CapturedBlocks(model) as blocks:
            results.append(sample(model))
        assert blocks.replays > 0
    return results


def main():
    if MODE == "write":
        tensors = comfyui_models.flux(WIDTH, 2, 8)
        comfyui_models.write_file(FIRST, tensors)
        comfyui_models.write_file(SECOND, comfyui_models.mixed(tensors), seed=1)
    elif MODE != "off":
        sys.modules["vramp"].init(max_vram=int(MODE))
    if CHOSEN:
        # The first image of a process differs from all later ones, with any loader.
        sample(load(FIRST))
        comfyui_client.unload_everything()
    results = {}
    for name in CHOSEN:
        try:
            results[name] = globals()[name]()
        except Exception:
            results[name] = traceback.format_exc()
        comfyui_client.unload_everything()
        results[f"MiB in use after {name}"] = control.get_total_vram_usage() // MIB
    print(json.dumps(results))


main()
