"""transformers, peft and diffusers on offloaded models."""

import copy

import pytest
import torch
from small_models import is_streamed, logits, offload, pair, same, same_state, small_llama, tokens
from support import required

import vramp.torch


@pytest.fixture(params=[False, True], ids=["untied", "tied"])
def llama(request):
    return small_llama(tie_word_embeddings=request.param)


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


@pytest.mark.parametrize("elsewhere", ["cpu", "disk"])
def test_a_model_that_accelerate_dispatched_is_taken_over(device, llama, tmp_path, elsewhere):
    accelerate, prompt = required("accelerate"), tokens(device)
    expected, count = logits(copy.deepcopy(llama).to(device), prompt), len(list(llama.parameters()))
    if elsewhere == "cpu":
        accelerate.cpu_offload(llama, device)
    else:
        accelerate.disk_offload(llama, tmp_path, device)
    for refused in ({"keep": ["nothing"]}, {"budget": 1}):
        with pytest.raises(vramp.Error):
            offload(llama, **refused)
        assert llama.lm_head.weight.is_meta and same(logits(llama, prompt), expected)
    assert same(logits(offload(llama), prompt), expected)
    assert is_streamed(llama.lm_head.weight) and len(list(llama.parameters())) == count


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
