"""Pointer queries describe the caller's allocation."""

import ctypes

import cuda_driver as cu
import pytest
from isolated import isolated
from support import MIB, python, run, simulated

import vramp


@pytest.mark.parametrize("size", [1000, MIB, 100 * MIB + 1])
@pytest.mark.parametrize("ordered", [False, True])
def test_every_byte_of_a_block_names_that_block(cuda, stream, size, ordered):
    def allocate():
        return cuda.cuMemAllocAsync(size, stream) if ordered else cuda.cuMemAlloc_v2(size)

    blocks, ids = [allocate() for _ in range(3)], set()
    for block in blocks:
        for byte in (block, block + size // 2, block + size - 1):
            names = (cu.POINTER_RANGE_START, cu.POINTER_RANGE_SIZE, cu.POINTER_CONTEXT, cu.POINTER_POOL)
            owners = [0, cuda.cuDeviceGetDefaultMemPool(0)] if ordered else [cuda.cuCtxGetCurrent(), 0]
            assert [cuda.cuPointerGetAttribute(name, byte) for name in names] == [block, size, *owners]
            assert cuda.cuMemGetAddressRange_v2(byte) == (block, size)
            cuda.cuPointerSetAttribute(ctypes.byref(ctypes.c_uint(1)), cu.POINTER_SYNC_MEMOPS, byte)
            ids.add(cuda.cuPointerGetAttribute(cu.POINTER_BUFFER_ID, byte))
    assert len(ids) == 3
    cuda.cuMemFree_v2(blocks[1])
    assert cuda.status.cuMemGetAddressRange_v2(blocks[1]) == cu.NOT_FOUND
    assert cuda.status.cuPointerGetAttribute(cu.POINTER_MEMORY_TYPE, blocks[1]) == cu.INVALID_VALUE
    blocks[1] = allocate()
    assert cuda.cuPointerGetAttribute(cu.POINTER_BUFFER_ID, blocks[1]) not in ids
    for block in blocks:
        cuda.cuMemFree_v2(block)


def test_a_weight_is_device_memory_whether_or_not_it_is_resident(cuda):
    def describe(address):
        kind, device = ctypes.c_uint(), ctypes.c_int(-1)
        names = (ctypes.c_int * 2)(cu.POINTER_MEMORY_TYPE, cu.POINTER_DEVICE_ORDINAL)
        outputs = (ctypes.c_void_p * 2)(ctypes.addressof(kind), ctypes.addressof(device))
        cuda.cuPointerGetAttributes(2, names, outputs, address)
        return kind.value, device.value

    with vramp.Region(64 * MIB) as region:
        assert describe(region.base + MIB) == (cu.DEVICE_MEMORY, 0)
        assert cuda.cuMemGetAddressRange_v2(region.base + MIB) == (region.base, 64 * MIB)
        assert region.stats().resident_bytes == 0
        with region.pinned(0, 2 * MIB):
            assert describe(region.base + MIB) == (cu.DEVICE_MEMORY, 0)
        region.evict()
        assert describe(region.base + MIB) == (cu.DEVICE_MEMORY, 0)


@isolated()
def test_sync_memops_makes_a_copy_wait(cuda):
    to, source = cuda.cuMemAlloc_v2(100), cuda.cuMemAlloc_v2(100)
    cuda.cuMemcpyDtoD_v2(to, source, 100)
    assert cuda.status.cuStreamQuery(0) == cu.NOT_READY
    cuda.cuPointerSetAttribute(ctypes.byref(ctypes.c_uint(1)), cu.POINTER_SYNC_MEMOPS, to)
    cuda.cuMemcpyDtoD_v2(to, source, 100)
    assert cuda.status.cuStreamQuery(0) == cu.SUCCESS
    assert [cuda.cuPointerGetAttribute(cu.POINTER_SYNC_MEMOPS, block) for block in (to, source)] == [1, 0]


def test_sync_memops_fails_by_name_where_it_cannot_be_had():
    source = """
        import ctypes, cuda_driver as cu, simulated
        cuda = simulated.start(**{"fail:cuCtxSetFlags": 2**64 - 1, "fail_code": cu.NOT_SUPPORTED})
        block = cuda.cuMemAlloc_v2(100)
        print(cuda.status.cuPointerSetAttribute(ctypes.byref(ctypes.c_uint(1)), cu.POINTER_SYNC_MEMOPS, block))
        print(cuda.cuPointerGetAttribute(cu.POINTER_SYNC_MEMOPS, block))
    """
    ran = run(*simulated(), *python(source))
    assert ran.stdout.split() == ["801", "0"] and "SYNC_MEMOPS" in ran.stderr and "--mode count" in ran.stderr


@isolated()
def test_no_small_block_lies_on_two_pages(cuda):
    sizes, page, live = [700_000, 1000, MIB, 300_000, 900_000], 2 * MIB, []
    for step in range(200):
        size = sizes[step % len(sizes)]
        live.append(cuda.cuMemAlloc_v2(size))
        assert live[-1] // page == (live[-1] + size - 1) // page
        if step % 3 == 0:
            cuda.cuMemFree_v2(live.pop(step % len(live)))
