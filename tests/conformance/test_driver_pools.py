"""Memory pools and their books."""

import ctypes

import cuda_driver as cu
import pytest

SIZE = 4 * cu.MIB


def create_pool(cuda):
    return cuda.cuMemPoolCreate(cu.PoolProperties(type=cu.PINNED, location=cu.Location(cu.ON_DEVICE, 0)))


def set_attribute(cuda, pool, attribute, value):
    return cuda.status.cuMemPoolSetAttribute(pool, attribute, ctypes.byref(ctypes.c_uint64(value)))


def allocate_and_free(cuda, pool):
    cuda.cuMemFreeAsync(cuda.cuMemAllocFromPoolAsync(SIZE, pool, 0), 0)
    cuda.cuStreamSynchronize(0)


@pytest.fixture
def pool(cuda, gpu):
    pool = create_pool(cuda)
    gpu.defer(cuda.status.cuMemPoolDestroy, pool)
    return pool


def test_default_pool_cannot_be_destroyed(cuda, gpu):
    assert cuda.status.cuMemPoolDestroy(cuda.cuDeviceGetDefaultMemPool(0)) == cu.INVALID_VALUE


def test_destroying_the_current_pool_restores_the_default(cuda, gpu):
    pool = create_pool(cuda)
    cuda.cuDeviceSetMemPool(0, pool)
    cuda.cuMemPoolDestroy(pool)
    assert cuda.cuDeviceGetMemPool(0) == cuda.cuDeviceGetDefaultMemPool(0)


def test_async_alloc_draws_on_the_current_pool(cuda, gpu, pool):
    cuda.cuDeviceSetMemPool(0, pool)
    gpu.defer(cuda.status.cuMemFree_v2, cuda.cuMemAllocAsync(SIZE, 0))
    assert cuda.cuMemPoolGetAttribute(pool, cu.POOL_USED) == SIZE


def test_default_pool_counts_its_blocks(cuda, gpu):
    pool = cuda.cuDeviceGetDefaultMemPool(0)
    before = cuda.cuMemPoolGetAttribute(pool, cu.POOL_USED)
    gpu.defer(cuda.status.cuMemFree_v2, cuda.cuMemAllocAsync(SIZE, 0))
    assert cuda.cuMemPoolGetAttribute(pool, cu.POOL_USED) == before + SIZE


def test_synchronizing_releases_idle_memory(cuda, pool):
    allocate_and_free(cuda, pool)
    assert cuda.cuMemPoolGetAttribute(pool, cu.POOL_RESERVED) == 0


def test_threshold_keeps_memory_until_a_trim(cuda, pool):
    assert set_attribute(cuda, pool, cu.POOL_RELEASE_THRESHOLD, 2**64 - 1) == cu.SUCCESS
    allocate_and_free(cuda, pool)
    assert cuda.cuMemPoolGetAttribute(pool, cu.POOL_RESERVED) >= SIZE
    cuda.cuMemPoolTrimTo(pool, 0)
    assert cuda.cuMemPoolGetAttribute(pool, cu.POOL_RESERVED) == 0


def test_trim_keeps_live_blocks(cuda, gpu, pool):
    gpu.defer(cuda.status.cuMemFree_v2, cuda.cuMemAllocFromPoolAsync(SIZE, pool, 0))
    cuda.cuMemPoolTrimTo(pool, 0)
    assert cuda.cuMemPoolGetAttribute(pool, cu.POOL_RESERVED) >= SIZE


def test_peak_resets_only_to_zero(cuda, pool):
    allocate_and_free(cuda, pool)
    assert set_attribute(cuda, pool, cu.POOL_USED_HIGH, 1) == cu.INVALID_VALUE
    assert cuda.cuMemPoolGetAttribute(pool, cu.POOL_USED_HIGH) == SIZE
    assert set_attribute(cuda, pool, cu.POOL_USED_HIGH, 0) == cu.SUCCESS
    assert cuda.cuMemPoolGetAttribute(pool, cu.POOL_USED_HIGH) == 0


def test_blocks_outlive_their_pool(cuda, gpu):
    pool = create_pool(cuda)
    pointer = cuda.cuMemAllocFromPoolAsync(SIZE, pool, 0)
    cuda.cuMemPoolDestroy(pool)
    cuda.write(pointer, b"kept")
    assert cuda.read(pointer, 4) == b"kept"
    cuda.cuMemFreeAsync(pointer, 0)


def test_pool_is_accessible_from_its_device(cuda, pool):
    assert cuda.cuMemPoolGetAccess(pool, cu.Location(cu.ON_DEVICE, 0)) == cu.READ_WRITE
