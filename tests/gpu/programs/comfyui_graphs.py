"""The calls that ComfyUI 0.43 and later make around a model's blocks, added to a version that lacks them."""

import functools

import torch
from comfy_aimdo import malloc_graph
from comfy_aimdo.model_vbar import vbar_fault, vbar_signature_compare, vbar_unpin


class Passes:
    """One malloc graph for the length of a node. Flux's blocks return new tensors, so it meets many rogues."""

    def __init__(self, model):
        self.network, self.graph, self.hooks = model.model.diffusion_model, None, []

    def __enter__(self):
        network = self.network
        self.hooks = [network.register_forward_pre_hook(self.begin), network.register_forward_hook(self.end)]
        for block in (*network.double_blocks, *network.single_blocks):
            self.hooks.append(block.register_forward_pre_hook(functools.partial(self.iterate, "block")))
        self.hooks.append(network.final_layer.register_forward_pre_hook(functools.partial(self.iterate, None)))
        return self

    def begin(self, *_):
        if self.graph is None:
            self.graph = malloc_graph.record(torch.cuda.current_stream())
        else:
            self.graph.push()

    def iterate(self, name, *_):
        self.graph.iterate(name)

    def end(self, *_):
        self.graph.pop()

    def __exit__(self, kind, *_):
        for hook in self.hooks:
            hook.remove()
        if kind is not None and self.graph is not None:
            self.graph.abort()
        self.graph = None


class CapturedBlocks(Passes):
    """Each single-stream block runs once on the capture stream, is then captured, and is replayed from then on."""

    def __enter__(self):
        self.stream, self.inputs, self.captured, self.warm, self.replays = torch.cuda.Stream(), None, {}, set(), 0
        for block in self.network.single_blocks:
            block.forward = functools.partial(self.forward, block)
        return super().__enter__()

    def __exit__(self, *exception):
        for block in self.network.single_blocks:
            del block.forward
        for cuda_graph, _ in self.captured.values():
            cuda_graph.reset()
        self.inputs = None
        self.captured.clear()
        super().__exit__(*exception)

    def forward(self, block, x, vec, pe, **options):
        if self.inputs is None:
            self.graph.pause()
            self.inputs = [torch.empty_like(tensor) for tensor in (x, vec, pe)]
            self.on_capture_stream(lambda: torch.nn.functional.linear(vec, vec, vec[:, 0]))
            self.graph.resume()
        for lasting, tensor in zip(self.inputs, (x, vec, pe)):
            lasting.copy_(tensor)
        modules = [module for module in block.modules() if hasattr(module, "_v")]
        signatures = [vbar_fault(module._v) for module in modules]
        try:
            filled = all(map(vbar_signature_compare, signatures, (module._v_signature for module in modules)))
            run = lambda: self.inputs[0].copy_(type(block).forward(block, *self.inputs, **options))  # noqa: E731
            self.run_or_replay(block, run, signatures if filled else None)
        finally:
            for module, signature in zip(modules, signatures):
                signature is None or vbar_unpin(module._v)
        return x.copy_(self.inputs[0])

    def on_capture_stream(self, work):
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            work()
        torch.cuda.current_stream().wait_stream(self.stream)

    def run_or_replay(self, block, run, signatures):
        cuda_graph, captured_with = self.captured.get(block, (None, None))
        if signatures is None:
            run()
        elif cuda_graph is not None and all(map(vbar_signature_compare, signatures, captured_with)):
            self.graph.iterate(None)
            cuda_graph.replay()
            self.replays += 1
        elif block not in self.warm:
            self.warm.add(block)
            with self.graph.use_stream(self.stream):
                self.on_capture_stream(run)
        else:
            self.captured[block] = self.capture(run), signatures

    def capture(self, run):
        self.graph.pause()
        cuda_graph = torch.cuda.CUDAGraph()
        self.graph.resume()
        torch.cuda.synchronize()
        self.graph.pause(sync=True)
        capturing = torch.cuda.graph(cuda_graph, stream=self.stream, capture_error_mode="thread_local")
        with self.graph.use_stream(self.stream), capturing:
            self.graph.resume()
            run()
            self.graph.pause()
        self.graph.resume(sync=True)
        cuda_graph.replay()
        return cuda_graph
