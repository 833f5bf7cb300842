"""transformers, peft and diffusers on offloaded models."""

import copy

import pytest
import torch
from small_models import is_streamed, offload, pair, same, same_state, tokens
from support import required

import vramp.torch


@pytest.fixture(params=[False, True], ids=["untied", "tied"])
def llama(request):
    transformers = required("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=request.param)
    return transformers.LlamaForCausalLM(config).eval()


def logits(model, prompt):
    lengths = {"min_new_tokens": 6, "max_new_tokens": 6}
    output = model.generate(prompt, do_sample=False, output_logits=True, return_dict_in_generate=True, **lengths)
    return torch.stack(output.logits)


def test_generating_from_a_saved_folder_and_saving_again(device, savable, llama, tmp_path):
    llama.save_pretrained(tmp_path / "in", max_shard_size="40KB")
    with vramp.torch.meta_parameters():
        model = type(llama)(llama.config).eval()
    offload(model, weights=tmp_path / "in")
    prompt = tokens(device)
    assert (model.device, model.dtype) == (device, torch.float32)
    assert same(logits(model.to(device), prompt), logits(llama.to(device), prompt))
    model.save_pretrained(tmp_path / "out")
    assert same_state(type(llama).from_pretrained(tmp_path / "out").state_dict(), llama.state_dict())


@pytest.mark.parametrize("adapter_first", [False, True])
def test_training_and_merging_an_adapter(device, llama, adapter_first):
    peft = required("peft")

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj"], init_lora_weights=False))

    models = pair(adapted(llama), device) if adapter_first else map(adapted, pair(llama, device))
    prompt, results = tokens(device), []
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.train()(prompt, labels=prompt).loss.backward()
        gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad]
        results.append((torch.cat(gradients), logits(model.eval().merge_and_unload(), prompt)))
    assert is_streamed(llama.model.layers[0].self_attn.q_proj.weight)
    assert all(map(same, *results))


@pytest.mark.parametrize("from_files", [False, True])
def test_a_diffusers_pipeline(device, tmp_path, from_files):
    diffusers = required("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
    transformer = diffusers.DiTTransformer2DModel(**sizes, out_channels=4).eval()
    vae = diffusers.AutoencoderKL(block_out_channels=(32,)).eval()
    pipeline = diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler())
    resident = copy.deepcopy(pipeline).to(device)
    if from_files:
        pipeline.save_pretrained(tmp_path)
        with vramp.torch.meta_parameters():
            pipeline.transformer = type(transformer).from_config(transformer.config).eval()
    offload(pipeline, weights=tmp_path if from_files else None, keep=["vae.encoder"]).to(device)
    assert (pipeline.device, pipeline.dtype) == (device, torch.float32)
    assert is_streamed(vae.decoder.conv_in.weight) and not is_streamed(vae.encoder.conv_in.weight)

    def image(each):
        return each([1], num_inference_steps=4, generator=torch.Generator().manual_seed(0), output_type="np").images

    assert (image(pipeline) == image(resident)).all()
    assert vramp.torch.restore(pipeline).device.type == "cpu"


def test_a_half_precision_pipeline_that_upcasts_its_decoder_and_lends_its_parts(device):
    diffusers = required("diffusers")
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    times = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    sizes = {"sample_size": 8, "block_out_channels": (32,), "layers_per_block": 1, "cross_attention_dim": 32}
    unet = diffusers.UNet2DConditionModel(**blocks, **times, **sizes, projection_class_embeddings_input_dim=80).half()
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), force_upcast=True).half()
    scheduler = diffusers.EulerDiscreteScheduler()
    pipeline = diffusers.StableDiffusionXLPipeline(vae, None, None, None, None, unet, scheduler, add_watermarker=False)
    prompt = {"prompt_embeds": torch.randn(1, 4, 32), "pooled_prompt_embeds": torch.randn(1, 32)}

    def draw(each, **inputs):
        inputs |= {name: value.to(device, each.unet.dtype) for name, value in prompt.items()}
        options = {"num_inference_steps": 4, "guidance_scale": 1, "output_type": "pt"}
        return each(**inputs, **options, generator=torch.Generator().manual_seed(1)).images

    def images(each):
        first, second = draw(each), draw(each)
        return first, second, draw(diffusers.StableDiffusionXLImg2ImgPipeline.from_pipe(each), image=first, strength=1)

    expected = images(copy.deepcopy(pipeline).to(device))
    assert all(map(same, images(offload(pipeline)), expected)) and is_streamed(vae.decoder.conv_in.weight)
