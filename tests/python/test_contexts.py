"""A context takes its plain memory, streams and events with it, and nothing else."""

import cuda_driver as cu
import pytest
from isolated import isolated
from support import MIB

import vramp

pytestmark = pytest.mark.usefixtures("watched")


def work(cuda):
    """Leaves plain blocks live, and frees pending on a stream."""
    stream = cuda.cuStreamCreate(cu.NON_BLOCKING)
    for size in (100, 64 * MIB):
        cuda.cuMemsetD8Async(cuda.cuMemAlloc_v2(size), 1, 100, stream)
        cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(size, stream), stream)
    cuda.cuMemAllocPitch_v2(100, 100, 4)
    return stream


@pytest.mark.parametrize("ending", ["reset", "release", "destroy", "detach"])
@isolated("--max-vram", "256M")
def test_memory_returns_each_time_and_no_old_stream_or_event_is_used(cuda, ending):
    for _ in range(100):
        if ending in ("destroy", "detach"):
            context = cuda.cuCtxCreate_v2(0, 0)
            work(cuda)
            (cuda.cuCtxDestroy_v2 if ending == "destroy" else cuda.cuCtxDetach)(context)
            vramp.trim()
        else:
            work(cuda)
            (cuda.cuDevicePrimaryCtxReset_v2 if ending == "reset" else cuda.cuDevicePrimaryCtxRelease_v2)(0)
            assert cuda.status.cuMemAlloc_v2(100) == cu.CONTEXT_IS_DESTROYED
            cuda.cuDevicePrimaryCtxRetain(0)
        assert vramp.stats().held_bytes == cuda.simulator["used_bytes:0"] == 0


@isolated()
def test_stream_ordered_memory_survives_a_reset_but_signatures_do_not(cuda):
    region, block = vramp.Region(MIB), cuda.cuMemAllocAsync(100, stream := work(cuda))
    cuda.write(block, b"kept")
    with region.pinned(0, MIB, stream) as before:
        pass
    cuda.cuDevicePrimaryCtxReset_v2(0)
    cuda.cuDevicePrimaryCtxRetain(0)
    assert region.fault(0, MIB) not in (None, before)
    assert cuda.read(block, 4) == b"kept"
    cuda.cuMemFree_v2(block)
    region.close()
    vramp.trim()
    assert cuda.simulator["used_bytes:0"] == 0


@isolated()
def test_a_release_that_is_not_the_last_changes_nothing(cuda):
    cuda.write(block := cuda.cuMemAlloc_v2(100), b"kept")
    cuda.cuDevicePrimaryCtxRetain(0)
    cuda.cuDevicePrimaryCtxRelease_v2(0)
    cuda.cuCtxDestroy_v2(cuda.cuCtxCreate_v2(0, 0))
    assert cuda.read(block, 4) == b"kept"
    cuda.cuMemFree_v2(block)


@isolated("--max-vram", "256M")
def test_green_contexts_are_capped_and_leave_their_memory_to_the_primary_context(cuda):
    primary = cuda.cuCtxGetCurrent()
    for _ in range(20):
        green = cuda.green_context()
        stream = cuda.cuGreenCtxStreamCreate(green, cu.NON_BLOCKING, 0)
        assert cuda.status.cuMemAllocAsync(300 * MIB, stream) == cu.OUT_OF_MEMORY
        cuda.cuCtxSetCurrent(cuda.cuCtxFromGreenCtx(green))
        kept, scratch = cuda.cuMemAlloc_v2(64 * MIB), cuda.cuMemAllocAsync(64 * MIB, stream)
        cuda.cuMemsetD8Async(scratch, 7, 4, stream)
        cuda.cuMemcpyDtoDAsync_v2(kept, scratch, 4, stream)
        cuda.cuMemFreeAsync(scratch, stream)
        cuda.cuCtxSetCurrent(primary)
        cuda.cuGreenCtxDestroy(green)
        assert (cuda.read(kept, 4), cuda.cuPointerGetAttribute(cu.POINTER_CONTEXT, kept)) == (b"\7" * 4, primary)
        cuda.cuMemFree_v2(kept)
    vramp.trim()
    assert (vramp.stats().ordered_allocations, cuda.simulator["used_bytes:0"]) == (20, 0)


@isolated()
def test_a_green_context_that_was_the_last_user_takes_the_primary_contexts_memory(cuda):
    green = cuda.green_context()
    work(cuda)
    cuda.cuDevicePrimaryCtxRelease_v2(0)
    assert vramp.stats().live_allocations == 3
    cuda.cuGreenCtxDestroy(green)
    assert vramp.stats().held_bytes == cuda.simulator["used_bytes:0"] == 0


@isolated()
def test_a_free_leaves_a_recapture_alone(cuda):
    stream, block = cuda.cuStreamCreate(cu.NON_BLOCKING), cuda.cuMemAlloc_v2(100)
    cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(100, stream), stream)
    cuda.cuStreamBeginCapture_v2(stream, cu.RELAXED)
    cuda.cuStreamBeginRecaptureToGraph(stream, cu.RELAXED, cuda.cuStreamEndCapture(stream), None, None)
    cuda.cuMemFree_v2(block)
    cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(100, stream), stream)
    cuda.cuStreamEndCapture(stream)
    assert (cuda.simulator["lost_captures"], vramp.stats().ordered_allocations) == (0, 1)
