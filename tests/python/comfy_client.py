"""A client that loads weights as ComfyUI does, with driver calls in place of PyTorch. It checks every use."""

import ctypes
import tempfile
from types import SimpleNamespace

import cuda_driver
from comfy_aimdo import model_vbar
from comfy_aimdo.host_buffer import HostBuffer
from comfy_aimdo.vram_buffer import VRAMBuffer
from support import MIB

SAMPLE = 8
PORTABLE = 1
# All that the package asks of PyTorch. A tensor is its address.
TORCH_STAND_IN = SimpleNamespace(as_tensor=lambda view, device: view.address)


class Network:
    """Weight `n` is the byte `n + 1` throughout, or `patch` more than that on the device."""

    def __init__(self, cuda, sizes):
        self.cuda = cuda
        # Neither is ordered with the default stream, and the package is never told of the first.
        self.stream, self.side = (cuda.cuStreamCreate(cuda_driver.NON_BLOCKING) for _ in range(2))
        self.vbar, self.host = model_vbar.ModelVBAR(10 * sum(sizes), 0), HostBuffer(0, 0, 2 * sum(sizes))
        self.staging, self.file = VRAMBuffer(1 << 30, 0), tempfile.TemporaryFile()  # noqa: SIM115
        self.samples, self.expected = cuda.cuMemHostAlloc(MIB, 0), bytearray()
        self.fills = self.misses = 0
        self.weights = []
        for number, size in enumerate(sizes):
            place = {"triple": self.vbar.alloc(size), "in_file": self.file.tell(), "in_host": None}
            self.weights.append(SimpleNamespace(**place, size=size, value=number + 1, patch=0, signature=None))
            self.file.write(bytes([number + 1]) * size)
        self.file.flush()

    def _order(self, later, earlier):
        event = self.cuda.cuEventCreate(2)
        self.cuda.cuEventRecord(event, earlier)
        self.cuda.cuStreamWaitEvent(later, event, 0)
        self.cuda.cuEventDestroy_v2(event)

    def _fill(self, weight, address):
        if weight.in_host is None:
            weight.in_host = self.host.size
            self.cuda.cuMemHostRegister_v2(self.host.extend(weight.size, register=False), weight.size, PORTABLE)
            self.host.read_file_slice(self.file, weight.in_file, weight.size, weight.in_host, self.side, address, 0)
        else:
            self.cuda.cuMemcpyHtoDAsync_v2(
                address, self.host.get_raw_address() + weight.in_host, weight.size, self.side
            )
        self._order(self.stream, self.side)
        if weight.patch:
            self.patch(weight, address, weight.patch)

    def patch(self, weight, address, patch):
        """In place. Each later fill is patched too."""
        weight.patch = patch
        self.cuda.cuMemsetD8Async(address, weight.value + patch, weight.size, self.stream)

    def take(self, weight):
        """Gives the weight's address, and whether it is pinned."""
        from comfy_aimdo.torch import aimdo_to_tensor

        signature = model_vbar.vbar_fault(weight.triple)
        if model_vbar.vbar_signature_compare(signature, weight.signature):
            return weight.triple[1], True
        weight.signature = signature
        if signature is None or weight.patch:
            self._order(self.side, self.stream)
        self.misses += signature is None
        self.fills += 1
        address = aimdo_to_tensor(self.staging.get(weight.size) if signature is None else weight.triple, 0)
        self._fill(weight, address)
        return address, signature is not None

    def use(self, weight, address, is_pinned):
        for offset in (0, weight.size // 2, weight.size - SAMPLE):
            self.cuda.cuMemcpyDtoHAsync_v2(self.samples + len(self.expected), address + offset, SAMPLE, self.stream)
            self.expected += bytes([weight.value + weight.patch]) * SAMPLE
        if is_pinned:
            model_vbar.vbar_unpin(weight.triple)

    def run(self, weights):
        for weight in weights:
            self.use(weight, *self.take(weight))

    def passes(self, count):
        """Gives the fills and the misses of the last."""
        for _ in range(count):
            self.fills = self.misses = 0
            self.run(self.weights)
        self.verify()
        return self.fills, self.misses

    def verify(self):
        self.cuda.cuStreamSynchronize(self.stream)
        assert ctypes.string_at(self.samples, len(self.expected)) == self.expected
        self.expected.clear()

    def close(self):
        self.verify()
        self.vbar.close()
        self.file.close()
        self.staging = self.host = None
        self.cuda.cuMemFreeHost(self.samples)
        self.cuda.cuStreamDestroy_v2(self.stream)
        self.cuda.cuStreamDestroy_v2(self.side)
