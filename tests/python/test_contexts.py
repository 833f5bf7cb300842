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


@pytest.mark.parametrize("ending", ["reset", "release", "destroy"])
@isolated("--max-vram", "256M")
def test_memory_returns_each_time_and_no_old_stream_or_event_is_used(cuda, ending):
    for _ in range(100):
        if ending == "destroy":
            context = cuda.cuCtxCreate_v2(0, 0)
            work(cuda)
            cuda.cuCtxDestroy_v2(context)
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
