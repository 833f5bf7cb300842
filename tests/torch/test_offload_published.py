"""Published checkpoints, downloaded by name, under their libraries' own calls."""

import contextlib
import copy

import pytest
import snippets
import torch
from small_models import is_streamed, same, same_state
from support import raises, required, unavailable

import vramp.torch
from vramp.torch import offload

transformers = required("transformers")

DECODER, ENCODER_DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
VISION, SPEECH, RENAMED = "facebook/dinov2-small", "openai/whisper-tiny", "google-bert/bert-base-uncased"
IN_THE_GUIDE = "HuggingFaceTB/SmolLM2-360M-Instruct"
KINDS = {
    IN_THE_GUIDE: transformers.AutoModelForCausalLM,
    DECODER: transformers.AutoModelForCausalLM,
    ENCODER_DECODER: transformers.AutoModelForSeq2SeqLM,
    VISION: transformers.AutoModel,
    SPEECH: transformers.AutoModelForSpeechSeq2Seq,
    RENAMED: transformers.AutoModelForMaskedLM,
}
GENERATING = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def load(name):
    try:
        return KINDS[name].from_pretrained(name)
    except OSError as error:
        unavailable(f"{name} cannot be downloaded: {error}")


@torch.no_grad()
def outputs(name, model):
    generator = torch.Generator().manual_seed(0)
    if name == VISION:
        return model(torch.randn(1, 3, 56, 56, generator=generator).to(model.device, model.dtype)).last_hidden_state
    if name == SPEECH:
        inputs = torch.randn(1, 80, 3000, generator=generator).to(model.device, model.dtype)
        return torch.stack(model.generate(inputs, language="en", **GENERATING).logits)
    inputs = torch.randint(100, 2000, (1, 6), generator=generator).to(model.device)
    return torch.stack(model.generate(inputs, attention_mask=torch.ones_like(inputs), **GENERATING).logits)


def streaming(model, **options):
    """With half of its size, or room for its largest weight."""
    sizes = [parameter.nbytes for parameter in model.parameters()]
    return offload(model, budget=max(sum(sizes) // 2, max(sizes) + (8 << 20)), **options)


@pytest.mark.parametrize("name", [DECODER, ENCODER_DECODER, VISION, SPEECH])
def test_from_pretrained_computes_and_saves_what_the_resident_model_does(device, savable, tmp_path, name):
    model, resident = streaming(load(name)), load(name).to(device)
    assert same(outputs(name, model), outputs(name, resident)) and vramp.torch.stats(model).streamed_bytes > 0
    for each, folder in ((model, tmp_path / "offloaded"), (resident, tmp_path / "resident")):
        each.save_pretrained(folder)
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1


def test_the_guides_example(lean_device, cuda):
    if cuda is None:
        pytest.skip("on a GPU it runs in a process of its own, with the other snippets")
    load(IN_THE_GUIDE)
    scope = {}
    exec(snippets.program(snippets.WHOLE_PROGRAM, snippets.ON_A_GPU[snippets.WHOLE_PROGRAM]), scope)
    assert vramp.torch.stats(scope["model"]).streamed_bytes > 0


def test_a_pipeline(device):
    load(DECODER)
    pipes = [transformers.pipeline("text-generation", DECODER, device=place) for place in ("cpu", device)]
    offload(pipes[0], budget="128M")
    texts = [pipe("The capital of France is", max_new_tokens=4, do_sample=False) for pipe in pipes]
    assert texts[0] == texts[1] and "Paris" in texts[0][0]["generated_text"]
    assert vramp.torch.stats(pipes[0]).streamed_bytes > 0 and vramp.torch.restore(pipes[0]).device.type == "cpu"


@pytest.mark.parametrize("name", [DECODER, ENCODER_DECODER])
def test_resizing_the_vocabulary_and_converting(device, name):
    models = offload(load(name)), load(name).to(device)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(model.config.vocab_size + 8)
        model.to(torch.bfloat16 if model.dtype == torch.float32 else torch.float32)
    assert same(*(outputs(name, model) for model in models)) and is_streamed(models[0].get_input_embeddings().weight)


@pytest.mark.parametrize("safe_merge, use_dora", [(False, False), (True, False), (False, True), (True, True)])
def test_merging_an_adapter(device, safe_merge, use_dora):
    peft, results = required("peft"), []
    for model in (streaming(load(VISION)), load(VISION).to(device)):
        torch.manual_seed(1)
        layers = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear][:12]
        adapted = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=layers, init_lora_weights=False, use_dora=use_dora)
        )
        before = outputs(VISION, adapted)
        merged = adapted.merge_and_unload(safe_merge=safe_merge)
        results.append((before, outputs(VISION, merged), is_streamed(merged.get_submodule(layers[0]).weight)))
    (*ours, streams), (*theirs, _) = results
    assert all(map(same, ours, theirs)) and streams


def without_values(name, folder, *, on_meta=True):
    """Links the published files into `folder`, as the hub's cache does, and builds the model that they are for."""
    load(name)
    for file in ("config.json", "generation_config.json", "model.safetensors"):
        with contextlib.suppress(OSError):
            (folder / file).symlink_to(transformers.utils.cached_file(name, file))
    with vramp.torch.meta_parameters() if on_meta else contextlib.nullcontext():
        return KINDS[name].from_config(transformers.AutoConfig.from_pretrained(folder)).eval()


@pytest.mark.parametrize("name", [DECODER, SPEECH])
def test_streaming_from_the_files_with_their_generation_settings(device, tmp_path, name):
    model, resident = without_values(name, tmp_path), load(name).to(device)
    model.generation_config.top_k = resident.generation_config.top_k = 7
    streaming(model, weights=tmp_path)
    assert model.generation_config.to_dict() == resident.generation_config.to_dict()
    assert same(outputs(name, model), outputs(name, resident))


def test_saving_into_the_folder_that_a_model_streams_from(device, savable, tmp_path):
    resident = load(DECODER)
    with vramp.torch.meta_parameters():
        model = KINDS[DECODER].from_config(resident.config).eval()
    resident.save_pretrained(tmp_path, max_shard_size="100MB")
    streaming(model, weights=tmp_path).save_pretrained(tmp_path, max_shard_size="150MB")
    assert same_state(KINDS[DECODER].from_pretrained(tmp_path).state_dict(), resident.state_dict())
    assert same(outputs(DECODER, model), outputs(DECODER, resident.to(device)))


@pytest.mark.parametrize(
    "name, options, message",
    [
        (ENCODER_DECODER, {}, "`shared.weight`, .*`lm_head.weight` are tied"),
        (RENAMED, {"on_meta": False}, "lacks `bert.embeddings.LayerNorm.weight`.* `bert.embeddings.LayerNorm.beta`"),
    ],
)
def test_files_that_need_from_pretrained_are_refused(device, tmp_path, name, options, message):
    model = without_values(name, tmp_path, **options)
    with raises("INVALID_ARGUMENT", f"{message}.*`from_pretrained`"):
        offload(model, weights=tmp_path)


@pytest.mark.filterwarnings("ignore:.*copied into host memory")
def test_weights_that_must_stay_in_float32_are_never_rounded(device, tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    with vramp.torch.meta_parameters():
        model = transformers.T5EncoderModel(copy.deepcopy(config)).half()
    with raises("INVALID_ARGUMENT", "wo.weight` in float32.*`from_pretrained`"):
        offload(model, weights=tmp_path)
    model.encoder.block[0].layer[1].DenseReluDense.wo.float()
    expected = transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16).state_dict()
    assert same_state(offload(model, weights=tmp_path).state_dict(), expected)
