"""Runs a model that is larger than the cap: its weights are paged, and its allocations replayed.

    python examples/page_weights.py                               # on a GPU
    vramp run --simulate 1G -- python examples/page_weights.py    # anywhere

It calls the driver through ctypes, so it needs neither PyTorch nor the CUDA toolkit.
"""

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

import vramp

LAYERS = 12
LAYER_SIZE = 16 << 20
PASSES = 4
STREAM = c_void_p(None)  # The default stream, on which blocking copies are ordered too.


class Gpu:
    """The few driver calls that stand in for a framework."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._call("cuMemAllocAsync", byref(address), c_size_t(size), STREAM)
        return address.value

    def free(self, address: int) -> None:
        self._call("cuMemFreeAsync", c_uint64(address), STREAM)

    def upload(self, address: int, data: bytes) -> None:
        self._call("cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))

    def copy(self, to: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoDAsync_v2", c_uint64(to), c_uint64(source), c_size_t(size), STREAM)

    def download(self, address: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoH_v2", buffer, c_uint64(address), c_size_t(size))
        return buffer.raw

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._driver, name)(*arguments):
            raise SystemExit(f"{name} failed with driver code {code}")


def compute(gpu: Gpu, address: int, expected: bytes) -> None:
    """Stands in for a kernel: copies the weights to an activation, which is then checked."""
    activation = gpu.allocate(LAYER_SIZE)
    gpu.copy(activation, address, LAYER_SIZE)
    if gpu.download(activation, LAYER_SIZE) != expected:
        raise SystemExit("a layer was read back with the wrong bytes")
    gpu.free(activation)


def main() -> None:
    vramp.init(max_vram="128M")
    gpu = Gpu()
    weights = [bytes([layer + 1]) * LAYER_SIZE for layer in range(LAYERS)]
    signatures: dict[int, int] = {}

    region = vramp.Region(LAYERS * LAYER_SIZE, page_size=LAYER_SIZE)
    graph = vramp.MallocGraph(STREAM)
    for number in range(1, PASSES + 1):
        uploads = 0
        with graph.step():
            for layer, data in enumerate(weights):
                offset = layer * LAYER_SIZE
                with region.pinned(offset, LAYER_SIZE, STREAM) as signature:
                    if signature is None:
                        with graph.scope("streamed layer"):
                            temporary = gpu.allocate(LAYER_SIZE)
                            gpu.upload(temporary, data)
                            uploads += 1
                            compute(gpu, temporary, data)
                            gpu.free(temporary)
                        continue
                    if signature != signatures.get(layer):
                        gpu.upload(region.base + offset, data)
                        uploads += 1
                        signatures[layer] = signature
                    with graph.scope("resident layer"):
                        compute(gpu, region.base + offset, data)
        print(f"pass {number}: uploaded {uploads} of {LAYERS} layers")

    print(f"replayed {graph.stats().replayed} allocations; peak {vramp.stats().peak_held_bytes >> 20} MiB")
    graph.close()
    region.close()


if __name__ == "__main__":
    main()
