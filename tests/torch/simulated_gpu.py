"""Puts CPU tensors in the GPU's place, with the real library streaming them through the simulator's memory."""

import ctypes

import torch

import vramp
from vramp.torch import _backend

# NaN in every floating-point type.
GARBAGE = 0xFF


def tensor_at(weight):
    return torch.frombuffer((ctypes.c_uint8 * weight.size).from_address(weight.address), dtype=torch.uint8)


class Waiting:
    """A CPU operation does not queue behind the copies on a stream, so each acquire waits for them."""

    def __init__(self, acquirer, cuda):
        self.acquirer, self.cuda, self.context = acquirer, cuda, cuda.cuDevicePrimaryCtxRetain(0)

    def acquire(self, stream):
        address = self.acquirer.acquire(stream)
        self.cuda.cuCtxSetCurrent(self.context)
        self.cuda.cuStreamSynchronize(stream)
        return address

    def release(self, stream):
        self.acquirer.release(stream)


class WaitingStore(vramp.Model):
    def group(self, *weights):
        return Waiting(super().group(*weights), self.cuda)

    def reader(self, weight):
        return Waiting(super().reader(weight), self.cuda)


class SimulatedBackend(_backend.Backend):
    store_type = WaitingStore

    def __init__(self, cuda):
        self.device, self.stream, self.cuda = torch.device("cpu"), lambda: 0, cuda

    def open_store(self, capacity, budget, activation_bytes=0, name=""):
        store = self.store_type(capacity, budget=budget, activation_bytes=activation_bytes, name=name)
        store.cuda = self.cuda
        return store

    def storage(self, weight):
        return tensor_at(weight).untyped_storage()

    def stats(self):
        return vramp.stats()


class Window:
    """Shows a weight's bytes only while it is held at its own address, and garbage otherwise."""

    def __init__(self, weight):
        self.address, self.behind, self.holds = weight.address, tensor_at(weight), 0
        self.shown, self.is_open = torch.full_like(self.behind, GARBAGE), False


class Strict:
    def __init__(self, acquirer, windows):
        self.acquirer, self.windows = acquirer, windows

    def acquire(self, stream):
        address = self.acquirer.acquire(stream)
        for window in self.windows:
            window.holds += 1
            if address in (None, window.address) and not window.is_open:
                window.shown.copy_(window.behind)
                window.is_open = True
        return address

    def release(self, stream):
        self.acquirer.release(stream)
        for window in self.windows:
            window.holds -= 1
            if not window.holds:
                window.shown.fill_(GARBAGE)
                window.is_open = False


class StrictStore(WaitingStore):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.windows = {}

    def declare(self, size, source):
        weight = super().declare(size, source)
        with torch.inference_mode(False):
            self.windows[weight.index] = Window(weight)
        return weight

    def group(self, *weights):
        return Strict(super().group(*weights), [self.windows[weight.index] for weight in weights])

    def _lease(self, weight):
        """A window would not know of a use."""

    def reader(self, weight):
        return Strict(super().reader(weight), [self.windows[weight.index]])


class StrictBackend(SimulatedBackend):
    """A read without a hold goes wrong even where the weight is resident, and addresses are opaque as on a GPU."""

    store_type = StrictStore
    is_read_by_address = False

    def storage(self, weight):
        return weight._model.windows[weight.index].shown.untyped_storage()


def copy_for_ctypes(address):
    """What safetensors gets on a GPU, where it calls `cpu()` before it takes an address."""
    weight = address.weight
    weight.saved = weight.writable()
    return weight.saved.data_ptr() + address.offset
