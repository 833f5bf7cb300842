"""What a program that is put to sleep, or takes turns, can be told to do. It checks its own bytes."""

import ctypes
import os
import threading

import cuda_driver as cu
import launching
from spilling import MIB, Program

import vramp

SOURCE = """
    import os, simulated, vramp, worker
    from simulated import MIB
    cuda = simulated.start(context_bytes=int(os.environ.get("CONTEXT_BYTES", 0)))
    it = worker.Worker(cuda)
"""


class Worker(Program):
    def __init__(self, cuda):
        super().__init__(cuda)
        self.steps, self.thread, self.must_stop, self.failure = 0, None, False, None
        self.free(self.allocate(MIB))
        vramp.trim()

    def allocate_in_order(self, size):
        return self.adopt(self.cuda.cuMemAllocAsync(size, self.stream), size)

    def hold(self, mebibytes):
        """In blocks of each kind that can move."""
        for index in range(mebibytes // 4):
            (self.allocate, self.create, self.allocate_in_order)[index % 3](4 * MIB)

    def step(self, value=1):
        """One pass over all its memory. It says how many MiB of that were on the host."""
        before = self.simulator["kernel_host_bytes"]
        for it in self.arrays:
            self.add(it, value)
        self.cuda.cuStreamSynchronize(self.stream)
        self.steps += 1
        return (self.simulator["kernel_host_bytes"] - before) // MIB

    def is_whole(self):
        self.check()
        return self.simulator["violations"] == 0 and self.failure is None

    def mebibytes(self):
        """On the device, as the driver sees it."""
        return self.simulator["used_bytes:0"] // MIB

    def keep_busy(self, work=None):
        context = self.cuda.cuCtxGetCurrent()

        def loop():
            self.cuda.cuCtxSetCurrent(context)
            try:
                while not self.must_stop:
                    (work or self.step)()
            except Exception as error:
                self.failure = error
                raise

        self.must_stop, self.thread = False, threading.Thread(target=loop, daemon=True)
        self.thread.start()

    def churn(self):
        self.free(self.arrays[0])
        (self.allocate, self.create)[self.steps % 2](4 * MIB)
        self.step()

    def stop(self):
        self.must_stop = True
        self.thread.join()
        return self.is_whole()

    def signal_in_mid_swap(self, number, unmaps):
        """Sends itself the signal once that many more pages have been unmapped."""
        count = self.simulator["calls:cuMemUnmap"] + unmaps

        def wait():
            while self.simulator["calls:cuMemUnmap"] < count:
                pass
            os.kill(os.getpid(), number)

        threading.Thread(target=wait, daemon=True).start()

    def hang(self):
        """Its GPU work waits for a flag, until `go_on`."""
        address = self.cuda.cuMemHostAlloc(4, 0)
        self.flag = ctypes.c_uint32.from_address(address)
        self.flag.value = 0
        self.cuda.cuStreamWaitValue32_v2(self.stream, self.cuda.cuMemHostGetDevicePointer_v2(address, 0), 1, 0)

    def step_slowly(self, seconds):
        """Its GPU work takes that long."""
        self.hang()
        threading.Timer(seconds, self.go_on).start()
        return self.step()

    def map_twice(self):
        it = next(it for it in self.arrays if it.handle)
        return self.cuda.read(self.map(it.handle, it.size), it.size) == it.expected()

    def go_on(self):
        self.flag.value = 1

    def begin_capture(self):
        self.cuda.cuStreamBeginCapture_v2(self.stream, cu.GLOBAL)
        for it in self.arrays:
            self.kernels["add"](self.stream, it.address, it.size // 4, 1)

    def end_capture(self):
        self.graph = self.cuda.cuGraphInstantiateWithFlags(self.cuda.cuStreamEndCapture(self.stream), 0)

    def replay(self):
        self.cuda.cuGraphLaunch(self.graph, self.stream)
        for it in self.arrays:
            it.first += 1

    def run_region(self, mebibytes):
        """One pass as ComfyUI makes it. It says how many MiB missed."""
        if not hasattr(self, "region"):
            self.region = vramp.Region(mebibytes * MIB, page_size=4 * MIB)
        self.region.prioritize()
        missed = 0
        for offset in range(0, mebibytes * MIB, 4 * MIB):
            if self.region.fault(offset, 4 * MIB) is None:
                missed += 4
                continue
            self.kernels["add"](self.stream, self.region.base + offset, MIB, 0)
            self.region.unpin(offset, 4 * MIB)
        self.cuda.cuStreamSynchronize(self.stream)
        return missed

    def run_model(self, mebibytes):
        """One pass. It says how many MiB the model's plan streams."""
        if not hasattr(self, "model"):
            self.model, self.weights = vramp.Model(mebibytes * MIB), []
            for byte in range(mebibytes // 4):
                buffer = ctypes.create_string_buffer(bytes([byte]) * 4 * MIB, 4 * MIB)
                self.weights.append(self.model.declare(4 * MIB, vramp.HostSource(ctypes.addressof(buffer), buffer)))
            self.model.set_order([weight] for weight in self.weights)
        for byte, weight in enumerate(self.weights):
            with self.model.acquired([weight], 0):
                self.kernels["add"](0, weight.address, MIB, 0)
                assert launching.words(self.cuda, weight.address, 1) == [byte * 0x01010101]
        return self.model.stats().streamed_bytes // MIB
