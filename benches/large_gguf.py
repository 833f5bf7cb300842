"""Writes a Llama with 416 MiB in each layer, and prints the bytes that go to the GPU: large_gguf.py FILE LAYERS.

The weights are random and the vocabulary is made up, since only the time matters.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator

import gguf
import numpy as np

WIDTH, FEED_FORWARD, HEADS, HEADS_PER_KEY, VOCABULARY = 4096, 14336, 32, 4, 32000
# llama.cpp looks these up on the CPU.
EMBEDDINGS = "token_embd"


def shapes(layers: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield EMBEDDINGS, (VOCABULARY, WIDTH)
    for block in (f"blk.{layer}" for layer in range(layers)):
        yield f"{block}.attn_norm", (WIDTH,)
        yield f"{block}.attn_q", (WIDTH, WIDTH)
        yield f"{block}.attn_k", (WIDTH // HEADS_PER_KEY, WIDTH)
        yield f"{block}.attn_v", (WIDTH // HEADS_PER_KEY, WIDTH)
        yield f"{block}.attn_output", (WIDTH, WIDTH)
        yield f"{block}.ffn_norm", (WIDTH,)
        yield f"{block}.ffn_gate", (FEED_FORWARD, WIDTH)
        yield f"{block}.ffn_up", (FEED_FORWARD, WIDTH)
        yield f"{block}.ffn_down", (WIDTH, FEED_FORWARD)
    yield "output_norm", (WIDTH,)
    yield "output", (VOCABULARY, WIDTH)


def write(path: str, layers: int) -> int:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS // HEADS_PER_KEY)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{number:02X}>" if number < 256 else f"w{number}" for number in range(VOCABULARY)])
    # Every matrix is a view of one short draw repeated, since drawing them all would take a minute.
    draw = np.random.default_rng(0).normal(scale=WIDTH**-0.5, size=1_000_003).astype(np.float16)
    repeated, bytes_on_the_gpu = np.resize(draw, max(math.prod(shape) for _, shape in shapes(layers))), 0
    for name, shape in shapes(layers):
        values = repeated[: math.prod(shape)].reshape(shape) if len(shape) == 2 else np.ones(shape, np.float32)
        writer.add_tensor(f"{name}.weight", values)
        bytes_on_the_gpu += 0 if name == EMBEDDINGS else values.nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return bytes_on_the_gpu


if __name__ == "__main__":
    print(write(sys.argv[1], int(sys.argv[2])))
