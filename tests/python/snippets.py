"""The fenced blocks of the docs, and for each Python one the code that goes before and after it."""

import re
from textwrap import dedent
from typing import NamedTuple

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


class Frame(NamedTuple):
    """`before` defines what the snippet leaves to the reader, and `after` checks what it did."""

    before: str
    after: str


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [text for page in pages for text in pattern.findall(page.read_text(encoding="utf-8"))]


def has(text, phrase):
    """A phrase that starts with `^` must start the text."""
    return phrase in f"^{text}"


def program(phrase, frame):
    """The one Python snippet that has this phrase, in its frame."""
    [snippet] = [text for text in blocks("python") if has(text, phrase)]
    return dedent(frame.before) + snippet + dedent(frame.after)


SIMULATED = """
        import ctypes, pathlib, types, simulated, vramp
        cuda, data = simulated.start(), bytes(range(251)) * 20000
        stream = cuda.cuStreamCreate(1)
        pathlib.Path("model.bin").write_bytes(data)
        def read(address, size):
            copy = ctypes.create_string_buffer(size)
            cuda.cuStreamSynchronize(stream)
            cuda.cuMemcpyDtoH_v2(copy, address, size)
            return copy.raw
"""
ON_THE_SIMULATOR = {
    "on_drop": Frame(SIMULATED, "assert listener.closed"),
    "vramp.sleep()": Frame(
        SIMULATED + "        block = cuda.cuMemAlloc_v2(len(data)); cuda.cuMemcpyHtoD_v2(block, data, len(data))\n",
        "assert read(block, len(data)) == data",
    ),
    "vramp.Model(": Frame(
        SIMULATED
        + """
        layout, seen = [(0, 4096), (5000, 4096)], []
        launch_kernel = lambda address, stream: seen.append(read(address, 4096))
        """,
        "assert seen == [data[:4096], data[5000:9096]]",
    ),
    "vramp.File(": Frame(
        SIMULATED
        + """
        class Stream(int):
            synchronize = lambda self: cuda.cuStreamSynchronize(self)
        block, stream = cuda.cuMemAlloc_v2(8192), Stream(stream)
        tensor = types.SimpleNamespace(data_ptr=lambda: block, nbytes=8192)
        """,
        "assert read(block, 8192) == data[4096:12288]",
    ),
}

WHOLE_PROGRAM = "SmolLM2-360M"
FIRST_LINE = "^model = vramp.torch.offload("
ON_A_GPU = {
    WHOLE_PROGRAM: Frame("", 'assert "Paris" in tokenizer.decode(model.generate(**inputs, max_new_tokens=3)[0])'),
    FIRST_LINE: Frame(
        """
        import torch, vramp.torch
        from transformers import AutoModelForCausalLM
        name, prompt = "HuggingFaceTB/SmolLM2-360M-Instruct", torch.tensor([[5, 6, 7]])
        """,
        """
        resident = AutoModelForCausalLM.from_pretrained(name).cuda()
        assert torch.equal(model(prompt.cuda()).logits, resident(prompt.cuda()).logits)
        """,
    ),
    "BitsAndBytesConfig": Frame(
        """
        import torch, vramp.torch
        name, prompt = "HuggingFaceTB/SmolLM2-360M-Instruct", torch.tensor([[5, 6, 7]])
        """,
        """
        resident = AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4, device_map="cpu").cuda()
        assert torch.equal(model(prompt.cuda()).logits, resident(prompt.cuda()).logits)
        """,
    ),
    "vramp.MallocGraph(": Frame(
        """
        batches = (torch.ones(1 << 20) for _ in range(4))
        blocks = [lambda x: x + x * 2] * 3
        """,
        "assert x.eq(27).all() and graph.stats().replayed > 0",
    ),
    "region.pinned(": Frame(
        """
        import torch, vramp
        rows, columns, offset, signatures, stream = 32, 64, 4096, {}, torch.cuda.current_stream()
        matrix, x = torch.randn(rows, columns).bfloat16(), torch.eye(rows).bfloat16().cuda()
        host_bytes, size, region = matrix.view(torch.uint8).flatten(), matrix.nbytes, vramp.Region(1 << 20)
        """,
        "assert torch.equal(y.cpu(), matrix) and signatures",
    ),
    "meta_parameters": Frame(
        """
        import torch, vramp.torch
        from transformers import AutoModelForCausalLM, LlamaConfig
        sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=99)
        original = AutoModelForCausalLM.from_config(LlamaConfig(**sizes)).eval()
        folder, prompt = "llama", torch.tensor([[5, 6, 7]])
        original.save_pretrained(folder)
        """,
        """
        with torch.no_grad():
            assert torch.equal(model(prompt.cuda()).logits, original.cuda()(prompt.cuda()).logits)
        """,
    ),
    "FluxPipeline": Frame(
        f"""
        import runpy
        folder = "flux"
        runpy.run_path({str(ROOT / "tests" / "gpu" / "programs" / "small_flux_pipeline.py")!r})["save"](folder)
        """,
        "assert image.size == (128, 128) and pipe.transformer.dtype == torch.bfloat16",
    ),
}
