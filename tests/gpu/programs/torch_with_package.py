"""Pages a model's weights and replays its activations through the Python package, beside plain PyTorch."""

import dataclasses
import json

import vramp

vramp.init(max_vram="512M")
vramp.use_stream_ordered_allocator()
import torch  # noqa: E402

WIDTH, LAYERS = 4096, 12
WEIGHT = WIDTH * WIDTH * 4

torch.manual_seed(0)
host = [torch.randn(WIDTH, WIDTH) / WIDTH**0.5 for _ in range(LAYERS)]
stream = torch.cuda.Stream()
torch.cuda.set_stream(stream)
start = expected = torch.randn(1024, WIDTH, device="cuda")
for weight in host:
    expected = torch.tanh(expected @ weight.cuda())

region, graph, signatures, equal, figures = vramp.Region(LAYERS * WEIGHT), vramp.MallocGraph(stream), {}, [], []


def layer(index, x):
    with region.pinned(index * WEIGHT, WEIGHT, stream) as signature:
        if signature is None:
            return torch.tanh(x @ host[index].cuda())
        weight = torch.as_tensor(region.view(index * WEIGHT, WEIGHT), device="cuda").view(torch.float32)
        if signatures.get(index) != signature:
            weight.copy_(host[index].flatten())
            signatures[index] = signature
        return torch.tanh(x @ weight.view(WIDTH, WIDTH))


for _ in range(7):
    with graph.step():
        x = start
        for index in range(LAYERS):
            with graph.scope("layer"):
                x = layer(index, x)
        equal.append(torch.equal(x, expected))
        del x
    figures.append(dataclasses.asdict(graph.stats()) | dataclasses.asdict(vramp.stats()))

region.close()
square, captured, replays = host[0].cuda(), torch.cuda.CUDAGraph(), []
wanted, output = torch.tanh(start @ square) + 1, torch.empty_like(start)
with graph.step(), graph.scope("captured"), torch.cuda.graph(captured, stream=stream):
    output.copy_(torch.tanh(start @ square) + 1)
for _ in range(3):
    with graph.step():
        bystander = torch.ones_like(start)
        output.zero_()
        captured.replay()
        replays.append(torch.equal(output, wanted) and bool(bystander.eq(1).all()))
        del bystander
print(json.dumps({"equal": equal, "figures": figures, "replays": replays}))
