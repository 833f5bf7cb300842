"""Each operation's k-th driver call fails, for every k. The books must still equal the driver's."""

import contextlib
import itertools

import cuda_driver as cu
import pytest
from isolated import isolated
from support import MIB

import vramp

FAILURES = (cu.CudaError, vramp.Error)


class Scene:
    """A full device: weights with work queued, a graph between passes, and frees pending on another stream."""

    def __init__(self, cuda, stream, other, pool):
        self.pool, self.contexts, self.capturing = pool, [], False
        self.cuda, self.stream, self.blocks, self.handles = cuda, stream, [], []
        self.old, self.model, self.graph = vramp.Region(128 * MIB), vramp.Region(128 * MIB), vramp.MallocGraph(stream)
        self.scratch = vramp.ScratchBuffer(128 * MIB)
        self.scratch.grow(2 * MIB)
        with self.old.pinned(0, 128 * MIB, other):
            cuda.cuMemsetD8Async(self.old.base, 1, 4, other)
        with self.graph.step():
            self.low, self.middle, self.high = (cuda.cuMemAllocAsync(20 * MIB, stream) for _ in range(3))
            cuda.cuMemFreeAsync(self.low, stream)
            cuda.cuMemFreeAsync(self.high, stream)
        self.plain = cuda.cuMemAlloc_v2(4 * MIB)
        self.blocks += [self.middle, self.plain]
        cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(40 * MIB, other), other)

    def keep(self, block):
        self.blocks.append(block)

    def free(self, block, call, *arguments):
        call(block, *arguments)
        self.blocks.remove(block)

    def in_graph(self, size):
        with self.graph.step():
            self.keep(self.cuda.cuMemAllocAsync(size, self.stream))

    def from_pool(self):
        self.keep(self.cuda.cuMemAllocFromPoolAsync(160 * MIB, self.pool, self.stream))

    def in_another_context(self):
        self.contexts.append(self.cuda.cuCtxCreate_v2(0, 0))
        self.cuda.cuMemAlloc_v2(4 * MIB)
        self.cuda.cuCtxDestroy_v2(self.contexts[0])
        self.contexts.clear()

    def capture(self):
        self.cuda.cuStreamBeginCapture_v2(self.stream, cu.GLOBAL)
        self.capturing = True
        self.cuda.cuStreamEndCapture(self.stream)
        self.capturing = False

    def finish(self):
        """Completes what a failure cut short."""
        if self.capturing:
            self.cuda.cuStreamEndCapture(self.stream)
        for context in self.contexts:
            self.cuda.cuCtxDestroy_v2(context)
        self.cuda.cuCtxSynchronize()

    def unpin(self):
        if self.old.fault(0, MIB):
            self.old.unpin(0, MIB)

    def close(self):
        for resource in (self.old, self.model, self.graph, self.scratch):
            resource.close()
        self.cuda.cuCtxSynchronize()
        for block in self.blocks:
            self.cuda.cuMemFree_v2(block)
        for handle in self.handles:
            self.cuda.cuMemRelease(handle)
        self.cuda.cuCtxSynchronize()
        vramp.trim()


OPERATIONS = {
    "small plain": lambda s: s.keep(s.cuda.cuMemAlloc_v2(100)),
    "large plain": lambda s: s.keep(s.cuda.cuMemAlloc_v2(160 * MIB)),
    "pitched": lambda s: s.keep(s.cuda.cuMemAllocPitch_v2(1024, 160 * 1024, 4)[0]),
    "own page": lambda s: s.handles.append(s.cuda.cuMemCreate(160 * MIB, cu.allocation_properties(), 0)),
    "medium ordered": lambda s: s.keep(s.cuda.cuMemAllocAsync(16 * MIB, s.stream)),
    "large ordered": lambda s: s.keep(s.cuda.cuMemAllocAsync(160 * MIB, s.stream)),
    "explicit pool": Scene.from_pool,
    "export": lambda s: s.cuda.cuIpcGetMemHandle(s.plain),
    "context": Scene.in_another_context,
    "capture": Scene.capture,
    "graph view": lambda s: s.in_graph(46 * MIB),
    "plain free": lambda s: s.free(s.plain, s.cuda.cuMemFree_v2),
    "rogue free": lambda s: s.free(s.middle, s.cuda.cuMemFreeAsync, cu.PER_THREAD_STREAM),
    "fault": lambda s: s.model.fault(0, 128 * MIB),
    "unpin": Scene.unpin,
    "evict": lambda s: s.old.evict(),
    "close region": lambda s: s.old.close(),
    "grow scratch": lambda s: s.scratch.grow(128 * MIB),
    "close scratch": lambda s: s.scratch.close(),
    "reset graph": lambda s: s.graph.reset(),
    "trim": lambda s: vramp.trim(),
    "lower the cap": lambda s: vramp.init(max_vram="64M"),
}


def assert_books_balance(cuda, case):
    stats = vramp.stats()
    parts = (stats.heap_bytes, stats.graph_bytes, stats.weight_bytes, stats.scratch_bytes, stats.pooled_bytes)
    assert stats.held_bytes == sum(parts) + stats.driver_bytes
    # What falls back to the driver's pool is rounded up there.
    assert 0 <= cuda.simulator["used_bytes:0"] - stats.held_bytes < (2 * MIB if stats.driver_bytes else 1), (
        case,
        stats,
    )


@pytest.mark.parametrize("code", [cu.OUT_OF_MEMORY, cu.NOT_READY, cu.UNKNOWN])
@pytest.mark.parametrize("in_a_row", [1, 4])
@isolated()
def test_the_books_equal_the_drivers_and_the_next_call_succeeds(cuda, code, in_a_row):
    simulator, streams = cuda.simulator, [cuda.cuStreamCreate(cu.NON_BLOCKING) for _ in range(2)]
    pool = cuda.cuMemPoolCreate(cu.PoolProperties(type=cu.PINNED, location=cu.Location(cu.ON_DEVICE, 0)))
    cuda.cuMemFree_v2(cuda.cuMemAllocFromPoolAsync(1, pool, 0))
    simulator["fail_code"], simulator["fail_count"] = code, in_a_row
    for name, operation in OPERATIONS.items():
        # A driver that will not pop a context, time after time, leaves the wrong one current.
        if name == "context" and in_a_row > 1:
            continue
        for k in itertools.count(1):
            vramp.init(max_vram="256M")
            scene, injected = Scene(cuda, *streams, pool), simulator["injected"]
            simulator["fail_call"] = k
            with contextlib.suppress(*FAILURES):
                operation(scene)
            simulator["fail_call"] = 0
            scene.finish()
            assert_books_balance(cuda, (name, k))
            vramp.init(max_vram="256M")
            cuda.cuMemFree_v2(cuda.cuMemAlloc_v2(16 * MIB))
            scene.close()
            assert (vramp.stats().held_bytes, simulator["used_bytes:0"], simulator["mappings"]) == (0, 0, 0), (name, k)
            if simulator["injected"] == injected:
                assert k > 1, name
                break
