"""The default pool's attributes govern the memory that vramp serves in its place."""

import ctypes
import threading
import time

import cuda_driver as cu
import pytest
from isolated import isolated
from support import GIB, MIB

import vramp

ALLOW_INTERNAL_DEPENDENCIES, USED_PEAK = 3, 8


def set_attribute(cuda, attribute, value):
    cuda.cuMemPoolSetAttribute(cuda.cuDeviceGetDefaultMemPool(0), attribute, ctypes.byref(ctypes.c_uint64(value)))


@pytest.mark.usefixtures("watched")
@pytest.mark.parametrize("threshold", [None, 512 * MIB, 2**64 - 1])
@isolated(size="8G")
def test_what_is_cached_beyond_the_release_threshold_goes_back(cuda, threshold):
    if threshold:
        set_attribute(cuda, cu.POOL_RELEASE_THRESHOLD, threshold)
    cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(2 * GIB, 0), 0)
    cuda.cuCtxSynchronize()
    expected = min(threshold or 0, 2 * GIB)
    time.sleep(2)
    for _ in range(200):
        time.sleep(0.1 * (cuda.simulator["used_bytes:0"] > expected + 32 * MIB))
    assert expected <= cuda.simulator["used_bytes:0"] <= expected + 32 * MIB


@pytest.mark.parametrize("allowed", [0, 1])
@isolated("--max-vram", "256M")
def test_a_stream_is_made_to_wait_only_if_the_pool_allows_it(cuda, allowed):
    set_attribute(cuda, ALLOW_INTERNAL_DEPENDENCIES, allowed)
    first, second = (cuda.cuStreamCreate(cu.NON_BLOCKING) for _ in range(2))
    cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(2 * MIB, second), second)
    block, gate = cuda.cuMemAllocAsync(200 * MIB, first), cuda.cuMemHostAlloc(4, 0)
    flag = ctypes.c_uint32.from_address(gate)
    flag.value = 0
    cuda.cuStreamWaitValue32_v2(first, gate, 1, 0)
    cuda.cuMemFreeAsync(block, first)
    threading.Timer(0.5, setattr, (flag, "value", 1)).start()
    cuda.cuMemAllocAsync(200 * MIB, second)
    assert cuda.simulator["calls:cuStreamWaitEvent"] == allowed


@isolated(size="8G")
def test_the_peak_is_exact_while_threads_reuse_their_own_blocks(cuda):
    context, barrier = cuda.cuCtxGetCurrent(), threading.Barrier(2)

    def work(turn):
        cuda.cuCtxSetCurrent(context)
        stream = cuda.cuStreamCreate(cu.NON_BLOCKING)
        for step in range(8):
            if step % 2 == turn:
                cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(4 * MIB, stream), stream)
            barrier.wait()
        peaks.append(peak())
        barrier.wait()
        block = cuda.cuMemAllocAsync(4 * MIB, stream)
        barrier.wait()
        cuda.cuMemFreeAsync(block, stream)

    def peak():
        return cuda.cuMemPoolGetAttribute(cuda.cuDeviceGetDefaultMemPool(0), USED_PEAK)

    peaks, threads = [], [threading.Thread(target=work, args=(turn,)) for turn in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (peaks, peak(), vramp.stats().frees) == ([4 * MIB] * 2, 8 * MIB, 10)


@isolated()
def test_a_pool_that_was_refused_its_first_block_is_left_untouched(cuda):
    location = cu.Location(cu.ON_DEVICE, 0)
    pool = cuda.cuMemPoolCreate(cu.PoolProperties(type=cu.PINNED, location=location, max_size=32 * MIB))
    with pytest.raises(cu.CudaError, match="returned 2"):
        cuda.cuMemAllocFromPoolAsync(100 * MIB, pool, 0)
    assert cuda.simulator["calls:cuMemFreeAsync"] == 0
