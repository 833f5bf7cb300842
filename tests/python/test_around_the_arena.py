"""Memory that the driver provides counts toward the cap, and vramp reclaims for it."""

import ctypes

import cuda_driver as cu
import pytest
from isolated import isolated
from support import GIB, MIB

import vramp


def new_pool(cuda, **fields):
    pool = cuda.cuMemPoolCreate(cu.PoolProperties(type=cu.PINNED, location=cu.Location(cu.ON_DEVICE, 0), **fields))
    cuda.cuMemPoolSetAttribute(pool, cu.POOL_RELEASE_THRESHOLD, ctypes.byref(ctypes.c_uint64(2**64 - 1)))
    return pool


def loaded_region(size):
    region = vramp.Region(size)
    with region.pinned(0, size, 0) as signature:
        assert signature
    return region


def way_to_allocate(cuda, way):
    pool = new_pool(cuda)
    if way == "current pool":
        cuda.cuDeviceSetMemPool(0, pool)
    return {
        "pages": (lambda size: cuda.cuMemCreate(size, cu.allocation_properties(), 0), cuda.cuMemRelease),
        "pool": (lambda size: cuda.cuMemAllocFromPoolAsync(size, pool, 0), lambda block: cuda.cuMemFreeAsync(block, 0)),
        "current pool": (lambda size: cuda.cuMemAllocAsync(size, 0), lambda block: cuda.cuMemFreeAsync(block, 0)),
        "pitch": (lambda size: cuda.cuMemAllocPitch_v2(1000, size // 1024, 4)[0], cuda.cuMemFree_v2),
    }[way]


@pytest.mark.parametrize("way", ["pages", "pool", "current pool", "pitch"])
@isolated("--max-vram", "4G", size="16G")
def test_it_evicts_is_refused_at_the_cap_and_gives_its_room_back(cuda, way):
    (allocate, free), region = way_to_allocate(cuda, way), loaded_region(4 * GIB)
    block = allocate(3 * GIB)
    assert (vramp.stats().driver_bytes, region.stats().resident_bytes) == (3 * GIB, GIB)
    with pytest.raises(cu.CudaError, match="returned 2"):
        allocate(2 * GIB)
    assert region.stats().resident_bytes == GIB
    free(block)
    assert loaded_region(3 * GIB) and region.stats().resident_bytes == GIB
    assert cuda.simulator["peak_used_bytes:0"] == 4 * GIB


@isolated()
def test_a_page_counts_until_its_last_reference_and_mapping_go(cuda):
    address = cuda.cuMemAddressReserve(8 * MIB, 0, 0, 0)
    for offset in (0, 4 * MIB):
        handle = cuda.cuMemCreate(4 * MIB, cu.allocation_properties(), 0)
        cuda.cuMemMap(address + offset, 4 * MIB, 0, handle, 0)
        cuda.cuMemRelease(handle)
    retained = cuda.cuMemRetainAllocationHandle(address + MIB)
    cuda.cuMemCreate(4 * MIB, cu.allocation_properties(cu.ON_HOST), 0)
    assert vramp.stats().held_bytes == 8 * MIB
    cuda.cuMemUnmap(address, 8 * MIB)
    assert vramp.stats().held_bytes == 4 * MIB
    cuda.cuMemRelease(retained)
    assert vramp.stats().held_bytes == cuda.simulator["used_bytes:0"] == 0


@isolated(size="10G")
def test_a_pools_cache_goes_before_any_weight(cuda):
    old, pool = loaded_region(2 * GIB), new_pool(cuda)
    cuda.cuMemFreeAsync(cuda.cuMemAllocFromPoolAsync(7 * GIB, pool, 0), 0)
    assert loaded_region(6 * GIB) and old.stats().resident_bytes == 2 * GIB


@isolated(size="4G")
def test_a_pools_own_limit_evicts_nothing(cuda):
    region = loaded_region(GIB)
    assert cuda.status.cuMemAllocFromPoolAsync(128 * MIB, new_pool(cuda, max_size=64 * MIB), 0) == cu.OUT_OF_MEMORY
    assert region.stats().resident_bytes == GIB


@isolated()
def test_the_default_pool_is_the_arena_by_any_name_and_returns_when_its_stand_in_goes(cuda):
    cuda.cuMemAllocFromPoolAsync(MIB, cuda.cuDeviceGetDefaultMemPool(0), 0)
    cuda.cuDeviceSetMemPool(0, pool := new_pool(cuda))
    cuda.cuMemAllocAsync(MIB, 0)
    cuda.cuMemPoolDestroy(pool)
    cuda.cuMemAllocAsync(MIB, 0)
    assert (vramp.stats().ordered_allocations, vramp.stats().driver_allocations) == (2, 1)


@isolated("--max-vram", "0=1G", size="4G,4G")
def test_the_devices_total_agrees_with_the_cap(cuda):
    assert [cuda.cuDeviceTotalMem_v2(device) for device in (0, 1)] == [GIB, 4 * GIB]


@isolated("--max-vram", "256M", size="1G,1G")
def test_the_cap_holds_on_a_device_whose_only_context_is_not_current(cuda):
    cuda.cuCtxCreate_v2(0, 1)
    cuda.cuCtxPopCurrent_v2()
    assert cuda.status.cuMemCreate(512 * MIB, cu.allocation_properties(device=1), 0) == cu.OUT_OF_MEMORY


@isolated()
def test_a_destroyed_pool_keeps_no_cache(cuda):
    pool = new_pool(cuda)
    cuda.cuMemAllocFromPoolAsync(100, pool, 0)
    cuda.cuMemFree_v2(cuda.cuMemAllocFromPoolAsync(200 * MIB, pool, 0))
    cuda.cuMemPoolDestroy(pool)
    assert cuda.simulator["used_bytes:0"] == 2 * MIB


def test_trimming_the_pool_keeps_at_least_what_was_asked(cuda, stream):
    cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(128 << 20, stream), stream)
    cuda.cuStreamSynchronize(stream)
    cuda.cuMemPoolTrimTo(cuda.cuDeviceGetDefaultMemPool(0), 63 << 20)
    assert vramp.stats().heap_bytes == 64 << 20


@isolated("--max-vram", "64M", size="1G,1G")
def test_a_page_in_a_locality_domain_counts_on_its_device(cuda):
    cuda.cuDevicePrimaryCtxRetain(1)
    second_domain_of_second_device = cu.allocation_properties(location=6, device=0x0101)
    cuda.cuMemCreate(48 * MIB, second_domain_of_second_device, 0)
    assert cuda.status.cuMemCreate(48 * MIB, second_domain_of_second_device, 0) == cu.OUT_OF_MEMORY
    assert vramp.stats(1).driver_bytes == 48 * MIB
