"""Pointer queries and legacy IPC."""

import ctypes

import cuda_driver as cu
import pytest
from harness import PAGE, run_peer


def set_sync_memops(cuda, pointer):
    return cuda.status.cuPointerSetAttribute(ctypes.byref(ctypes.c_uint(1)), cu.POINTER_SYNC_MEMOPS, pointer)


def attribute_range(cuda, pointer):
    return tuple(cuda.cuPointerGetAttribute(name, pointer) for name in (cu.POINTER_RANGE_START, cu.POINTER_RANGE_SIZE))


def test_plain_range_is_the_allocation(cuda, gpu):
    pointer = gpu.buffer(1000)
    assert cuda.cuMemGetAddressRange_v2(pointer + 999) == (pointer, 1000)
    assert attribute_range(cuda, pointer + 999) == (pointer, 1000)


def test_plain_memory_belongs_to_its_context_and_device(cuda, gpu):
    pointer = gpu.buffer() + 8
    assert cuda.cuPointerGetAttribute(cu.POINTER_CONTEXT, pointer) == gpu.context
    assert cuda.cuPointerGetAttribute(cu.POINTER_DEVICE_ORDINAL, pointer) == 0
    assert cuda.cuPointerGetAttribute(cu.POINTER_MEMORY_TYPE, pointer) == cu.DEVICE_MEMORY
    assert cuda.cuPointerGetAttribute(cu.POINTER_IS_MANAGED, pointer) == 0


def test_buffer_ids_are_not_reused(cuda, gpu):
    first = gpu.buffer()
    first_id = cuda.cuPointerGetAttribute(cu.POINTER_BUFFER_ID, first)
    cuda.cuMemFree_v2(first)
    assert cuda.cuPointerGetAttribute(cu.POINTER_BUFFER_ID, gpu.buffer()) != first_id


def test_sync_memops_can_be_set_on_plain_memory(cuda, gpu):
    pointer = gpu.buffer()
    assert set_sync_memops(cuda, pointer) == cu.SUCCESS
    assert cuda.cuPointerGetAttribute(cu.POINTER_SYNC_MEMOPS, pointer) == 1


@pytest.mark.parametrize("ordered", [False, True])
def test_sync_memops_starts_clear_and_reads_as_it_was_last_set(cuda, gpu, ordered):
    pointer = cuda.cuMemAllocAsync(64 * PAGE, 0) if ordered else cuda.cuMemAlloc_v2(64 * PAGE)
    gpu.defer(cuda.status.cuMemFree_v2, pointer)
    cuda.cuCtxSynchronize()
    readings = [cuda.cuPointerGetAttribute(cu.POINTER_SYNC_MEMOPS, pointer)]
    for value in (1, 0):
        cuda.cuPointerSetAttribute(ctypes.byref(ctypes.c_uint(value)), cu.POINTER_SYNC_MEMOPS, pointer)
        readings.append(cuda.cuPointerGetAttribute(cu.POINTER_SYNC_MEMOPS, pointer))
    assert readings == [0, 1, 0]


def test_stream_ordered_memory_has_a_pool_and_no_context(cuda, gpu):
    pointer = cuda.cuMemAllocAsync(4096, 0)
    gpu.defer(cuda.status.cuMemFree_v2, pointer)
    assert cuda.cuPointerGetAttribute(cu.POINTER_POOL, pointer) == cuda.cuDeviceGetDefaultMemPool(0)
    assert cuda.cuPointerGetAttribute(cu.POINTER_CONTEXT, pointer) == 0


def test_vmm_address_range_is_the_one_mapping(cuda, gpu):
    address = gpu.mapped_pages(2)
    assert cuda.cuMemGetAddressRange_v2(address + PAGE + 512) == (address + PAGE, PAGE)


def test_vmm_range_attributes_are_the_whole_reservation(cuda, gpu):
    address = gpu.mapped_pages(2)
    assert attribute_range(cuda, address + PAGE + 512) == (address, 3 * PAGE)


def test_vmm_memory_has_no_context(cuda, gpu):
    assert cuda.cuPointerGetAttribute(cu.POINTER_CONTEXT, gpu.mapped_pages()) == 0


def test_vmm_memory_refuses_sync_memops(cuda, gpu):
    assert set_sync_memops(cuda, gpu.mapped_pages()) == cu.NOT_SUPPORTED


def test_vmm_memory_refuses_legacy_ipc(cuda, gpu):
    assert cuda.status.cuIpcGetMemHandle(gpu.mapped_pages()) == cu.INVALID_VALUE


@pytest.mark.parametrize("location", [cu.ON_HOST, cu.ON_HOST_NUMA])
def test_host_located_pages_are_host_memory(cuda, gpu, location):
    assert cuda.cuPointerGetAttribute(cu.POINTER_MEMORY_TYPE, gpu.mapped_pages(location=location)) == cu.HOST_MEMORY


def test_unknown_pointer_has_no_attribute(cuda, gpu):
    assert cuda.status.cuPointerGetAttribute(cu.POINTER_MEMORY_TYPE, 4096) == cu.INVALID_VALUE


def test_unknown_pointer_has_no_range(cuda, gpu):
    assert cuda.status.cuMemGetAddressRange_v2(4096) == cu.NOT_FOUND


def test_unknown_pointer_has_null_attributes(cuda, gpu):
    context, memory_type = ctypes.c_uint64(7), ctypes.c_uint(7)
    attributes = (ctypes.c_int * 2)(cu.POINTER_CONTEXT, cu.POINTER_MEMORY_TYPE)
    outputs = (ctypes.c_void_p * 2)(ctypes.addressof(context), ctypes.addressof(memory_type))
    cuda.cuPointerGetAttributes(2, attributes, outputs, 4096)
    assert (context.value, memory_type.value) == (0, 0)


def test_plain_memory_is_shared_with_another_process(cuda, gpu):
    gpu.buffer()  # The shared block is then not the first in its page.
    pointer = gpu.buffer()
    cuda.write(pointer, b"ping")
    assert run_peer("ipc", bytes(cuda.cuIpcGetMemHandle(pointer)).hex()) == b"ping"
    assert cuda.read(pointer, 4) == b"pong"
