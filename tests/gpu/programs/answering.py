"""An ordinary server of about 1.5 GiB. For each line of its input it answers that many times, and prints the digests.

Each answer runs a transformers model, replays a CUDA graph, and changes memory that the next answer depends on.
"""

import sys

import torch
from digests import digest
from transformers import AutoModelForCausalLM, LlamaConfig

sys.stdin.readline()
torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.backends.cuda.enable_cudnn_sdp(False)
sizes = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8}
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_attention_heads=16), dtype=torch.bfloat16)
    tokens, counts = torch.randint(32000, (1, 256)), torch.zeros(100 << 20, dtype=torch.int32)
graph, answers = torch.cuda.CUDAGraph(), 0
with torch.cuda.graph(graph):
    counts += 1

for line in sys.stdin:
    digests = set()
    for _ in range(int(line)):
        graph.replay()
        answers += 1
        assert [int(end) for end in counts.aminmax()] == [answers] * 2
        digests.add(digest(model(tokens, use_cache=False, logits_to_keep=1).logits))
    print(*digests, flush=True)
