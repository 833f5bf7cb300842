"""Models for the tests, and a way to offload one beside a resident copy."""

import copy

import torch
from support import raises, required
from torch import nn

import vramp.torch

WIDTH, VOCABULARY = 32, 50
# Matrices stream, and vectors stay.
SMALLEST_STREAMED = 1024


class Mixed(nn.Module):
    """It has tied weights, buffers, and parameters that it reads without calling their modules."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.hidden = nn.Linear(WIDTH, WIDTH)
        self.never_called = nn.Linear(WIDTH, 2 * WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(WIDTH))
        self.register_buffer("scale", torch.arange(WIDTH) / WIDTH, persistent=False)

    def forward(self, tokens):
        x = self.hidden(self.embed(tokens).transpose(0, 1)).transpose(0, 1) * self.scale + self.shift
        first, second = self.never_called.weight.chunk(2)
        x = x @ first.t() + torch.einsum("btw,wv->btv", x, second.reshape(WIDTH, -1).to(x.dtype))
        return self.head(self.norm(self.conv(x.mT).mT))


def small_llama(**options):
    transformers = required("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4, **options)).eval()


def logits(model, prompt, **options):
    options |= {"min_new_tokens": 6, "max_new_tokens": 6, "attention_mask": torch.ones_like(prompt)}
    output = model.generate(prompt, do_sample=False, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(output.logits)


def places(model):
    return {tensor.name: tensor.place for tensor in vramp.torch.stats(model).tensors}


def tokens(device, length=7):
    return torch.randint(VOCABULARY, (3, length), device=device)


def offload(model, **options):
    return vramp.torch.offload(model, smallest_streamed=SMALLEST_STREAMED, **options)


def pair(model, device, **options):
    """The model offloaded, and a resident copy."""
    resident = copy.deepcopy(model).to(device)
    return offload(model, **options), resident


def same(left, right):
    return left.dtype == right.dtype and torch.equal(left.cpu(), right.cpu())


def same_state(left, right):
    return list(left) == list(right) and all(same(left[key], right[key]) for key in left)


def is_streamed(tensor):
    return any(kind.__name__ == "GuardedTensor" for kind in type(tensor).__mro__)


def fingerprint(model):
    """It changes if anything in the model is replaced or moved."""
    tensors = [(id(tensor), tensor.device, tensor.dtype) for tensor in (*model.parameters(), *model.buffers())]
    return tensors, [(sorted(vars(module)), len(module._state_dict_hooks)) for module in model.modules()]


def stack(seed=0, layers=6, width=1024, scale=1):
    """By default 24 MiB. The same seed gives the same model, so a second one serves as the reference."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    for parameter in model.parameters():
        parameter.data.mul_(scale)
    return model


def empty_stack():
    with vramp.torch.meta_parameters():
        return stack()


@torch.no_grad()
def differing_layers(model, reference, device):
    """Over two passes, so that whatever streams has been copied again."""
    x, pairs = torch.ones(1, model[0].in_features, device=device), list(enumerate(zip(model, reference.to(device))))
    return [index for index, (layer, other) in pairs * 2 if not same(layer(x), other(x))]


def assert_nothing_is_held(model):
    for weight in (parameter._weight for parameter in model.parameters() if is_streamed(parameter)):
        if weight.declared is not None:
            with raises("NOT_PINNED"):
                weight.release(weight.backend.stream())
