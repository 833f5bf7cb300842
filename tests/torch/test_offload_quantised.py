"""Quantised models, loaded as their libraries load them, give what they would when resident."""

import copy
import io

import pytest
import torch
from small_models import is_streamed, logits, offload, places, same, small_llama, tokens
from support import raises, required
from torch import nn

import vramp.torch

transformers, diffusers = required("transformers"), required("diffusers")
bitsandbytes, torchao = required("bitsandbytes"), required("torchao.quantization")

BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16},
    "nf4 twice": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
TORCHAO = {
    "torchao int8": "Int8WeightOnlyConfig",
    "torchao int8 activations": "Int8DynamicActivationInt8WeightConfig",
    "torchao fp8": "Float8WeightOnlyConfig",
    "torchao fp8 activations": "Float8DynamicActivationFloat8WeightConfig",
}
KINDS = [*BITSANDBYTES, *TORCHAO]
PROJECTION = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    small_llama().bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def load(folder, kind, device):
    if kind in BITSANDBYTES:
        config = transformers.BitsAndBytesConfig(**BITSANDBYTES[kind])
    else:
        if kind.endswith("fp8 activations") and device.type == "cpu":
            kind = "torchao fp8"
        config = transformers.TorchAoConfig(getattr(torchao, TORCHAO[kind])())
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=device)


def quantised(model):
    return model.get_submodule(PROJECTION).weight


@pytest.mark.parametrize("kind", KINDS)
def test_generating_and_restoring(device, folder, kind):
    model, resident, prompt = load(folder, kind, device), load(folder, kind, device), tokens(device)
    weight, expected, others = quantised(model), logits(resident, prompt), vramp.stats().weight_bytes
    vramp.torch.offload(model, smallest_streamed=256)
    assert quantised(model) is weight and isinstance(weight, type(quantised(resident))) and weight.device == device
    assert all(same(logits(model, prompt), expected) for _ in range(2))
    with torch.inference_mode():
        assert same(model(prompt).logits, resident(prompt).logits)
    stats = vramp.torch.stats(model)
    assert is_streamed(model.lm_head.weight) and is_streamed(model.model.embed_tokens.weight)
    assert sum(tensor.size for tensor in stats.tensors if "smaller" in tensor.reason) < stats.weight_bytes / 8
    vramp.torch.restore(model)
    assert type(weight) is type(quantised(resident)) and weight.is_cpu and vramp.stats().weight_bytes <= others
    assert same(logits(offload(model), prompt), expected)


@pytest.mark.parametrize("kind", ["nf4", "nf4 twice", "int8"])
def test_a_checkpoint_that_was_saved_quantised_loads_on_the_cpu_and_saves_again(
    device, savable, folder, tmp_path, kind
):
    resident, prompt = load(folder, kind, device), tokens(device)
    resident.save_pretrained(tmp_path / "resident")
    model = offload(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "resident", device_map="cpu"))
    model.save_pretrained(tmp_path / "offloaded", save_original_format=False)
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
    assert is_streamed(quantised(model)) and same(logits(model, prompt), logits(resident, prompt))


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao int8", "torchao fp8"])
def test_moving_copying_and_pickling(device, folder, kind):
    model, prompt = load(folder, kind, device), tokens(device)
    expected, file = logits(load(folder, kind, device), prompt), io.BytesIO()
    nn.Module.to(vramp.torch.offload(model, smallest_streamed=256), device)
    torch.save(model.state_dict(), file)
    duplicate = copy.deepcopy(model)
    file.seek(0)
    if kind in TORCHAO:
        duplicate.load_state_dict(torch.load(file), assign=False)
    assert PROJECTION in " ".join(places(model)) and not is_streamed(quantised(duplicate))
    assert same(logits(duplicate, prompt), expected) and same(logits(model, prompt), expected)


@pytest.mark.parametrize("adapter_first", [False, True])
@pytest.mark.parametrize("kind", ["nf4 twice", "int8"])
def test_qlora_trains_and_merges(device, folder, kind, adapter_first):
    peft, prompt, results = required("peft"), tokens(device), []

    def adapted(model):
        torch.manual_seed(1)
        model = peft.prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))

    offloaded = (
        offload(adapted(load(folder, kind, device))) if adapter_first else adapted(offload(load(folder, kind, device)))
    )
    for model in (offloaded, adapted(load(folder, kind, device))):
        trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
        optimiser = torch.optim.AdamW(trained, 0.01)
        for _ in range(3):
            model(prompt, labels=prompt).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        assert is_streamed(quantised(model.base_model.model)) == (model is offloaded)
        adapters = torch.cat([parameter.detach().flatten() for parameter in trained])
        results.append((adapters, logits(model.eval().merge_and_unload(), prompt)))
    assert all(map(same, *results))


@pytest.mark.parametrize("layer", ["Linear4bit", "Linear8bitLt"])
def test_a_layer_that_is_quantised_as_it_moves(device, layer):
    def build():
        torch.manual_seed(0)
        options = {"has_fp16_weights": False} if layer == "Linear8bitLt" else {}
        return getattr(bitsandbytes.nn, layer)(128, 128, **options)

    model, resident, x = offload(build()), build().to(device), torch.randn(4, 128, device=device).half()
    with torch.no_grad():
        assert is_streamed(model.weight) and not model.weight.is_floating_point() and same(model(x), resident(x))


class Scaled(nn.Parameter):
    """Its own code does the arithmetic."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result * args[1].factor if function is nn.functional.linear else result


@torch.no_grad()
def test_a_subclass_keeps_its_own_arithmetic_when_compiled(device):
    model, x = nn.Linear(64, 64), torch.randn(2, 64, device=device)
    plain, model.weight = copy.deepcopy(model).to(device), Scaled(model.weight.data)
    torch.compiler.reset()
    compiled = torch.compile(offload(model), fullgraph=True, backend="aot_eager")
    for model.weight.factor in (2, 4):
        assert same(model(x), plain(x) * model.weight.factor) and same(compiled(x), model(x))


def test_what_was_left_unquantised_is_not_taken_for_an_adapter(device):
    layers = (bitsandbytes.nn.Linear4bit(128, 128) for _ in range(8))
    assert is_streamed(offload(nn.Sequential(nn.Embedding(16, 128), *layers))[0].weight)


def test_files_cannot_fill_a_quantised_parameter(device, folder):
    with raises("UNSUPPORTED", "Params4bit, which `weights=` cannot fill"):
        offload(load(folder, "nf4", device), weights=folder)


@pytest.fixture(params=["Q4_0", "Q8_0"])
def gguf_flux(request, tmp_path):
    gguf = required("gguf")
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, axes_dims_rope=(8, 12, 12), **sizes)
    model.save_config(tmp_path)
    writer, kind = gguf.GGUFWriter(tmp_path / "flux.gguf", "flux"), gguf.GGMLQuantizationType[request.param]
    for name, values in model.state_dict().items():
        if values.dim() == 2:
            writer.add_tensor(name, gguf.quantize(values.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, values.numpy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    options = {"quantization_config": diffusers.GGUFQuantizationConfig(torch.bfloat16), "torch_dtype": torch.bfloat16}
    return lambda: type(model).from_single_file(str(tmp_path / "flux.gguf"), config=str(tmp_path), **options)


@torch.no_grad()
def test_gguf_as_diffusers_loads_it(device, gguf_flux):
    shapes = {"hidden_states": (1, 16, 64), "encoder_hidden_states": (1, 4, 64), "pooled_projections": (1, 64)}
    shapes |= {"timestep": (1,), "img_ids": (16, 3), "txt_ids": (4, 3)}
    inputs = {name: torch.rand(shape, device=device).bfloat16() for name, shape in shapes.items()}
    model, resident = offload(gguf_flux()), gguf_flux().to(device)
    expected = resident(**inputs).sample
    assert is_streamed(model.proj_out.weight) and same(model.to(device)(**inputs).sample, expected)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    assert same(model(**inputs).sample, expected)
    assert type(vramp.torch.restore(model).proj_out.weight) is type(resident.proj_out.weight)


@pytest.mark.parametrize("kind", ["nf4", "torchao int8", "torchao fp8"])
@torch.no_grad()
def test_compiling_into_one_graph(device, folder, kind):
    model, resident = (load(folder, kind, device).model.layers[0].mlp.train() for _ in range(2))
    x = torch.randn(2, 5, 64, device=device).bfloat16()
    torch.compiler.reset()
    compiled = torch.compile(vramp.torch.offload(model, smallest_streamed=256), fullgraph=True, backend="aot_eager")
    assert same(compiled(x), resident(x)) and vramp.torch.stats(model).acquires >= 3
