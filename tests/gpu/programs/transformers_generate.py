"""Generates from a small Llama with random weights, whose cache grows with each token."""

import json
import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch
from digests import digest
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {"vocab_size": 2000, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=4)).cuda().eval()
prompts = torch.randint(3, 2000, (4, 50), device="cuda")
results = {}
for search, beams in (("greedy", 1), ("beam", 3)):
    generated = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        num_beams=beams,
        min_new_tokens=24,
        max_new_tokens=24,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    results[search] = {"tokens": generated.sequences[:, 50:].tolist(), "logits": digest(*generated.logits)}
print(json.dumps(results))
