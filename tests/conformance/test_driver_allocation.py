"""Plain and stream-ordered allocation, and both frees."""

import ctypes
import mmap

import cuda_driver as cu
import pytest


@pytest.mark.parametrize(("size", "code"), [(0, cu.INVALID_VALUE), (2**64 - 1, cu.OUT_OF_MEMORY)])
def test_alloc_refuses_size(cuda, gpu, size, code):
    assert cuda.status.cuMemAlloc_v2(size) == code


def test_alloc_refuses_a_null_output(cuda, gpu):
    assert cuda.raw.cuMemAlloc_v2(None, 4096) == cu.INVALID_VALUE


def test_alloc_needs_a_context(cuda, gpu):
    with gpu.current(0):
        assert cuda.status.cuMemAlloc_v2(4096) == cu.INVALID_CONTEXT


def test_small_allocations_are_aligned_and_separate(cuda, gpu):
    pointers = [cuda.cuMemAlloc_v2(3) for _ in range(8)]
    for index, pointer in enumerate(pointers):
        cuda.write(pointer, bytes([index]) * 3)
    assert all(pointer % 256 == 0 for pointer in pointers)
    assert [cuda.read(pointer, 3) for pointer in pointers] == [bytes([index]) * 3 for index in range(8)]


def test_pitch_is_a_multiple_of_512(cuda, gpu):
    assert cuda.cuMemAllocPitch_v2(1000, 3, 4)[1] == 1024


def test_managed_memory_is_visible_to_the_host(cuda, gpu):
    pointer = cuda.cuMemAllocManaged(4096, 1)
    cuda.cuMemsetD8_v2(pointer, 7, 4)
    cuda.cuCtxSynchronize()
    assert ctypes.string_at(pointer, 4) == b"\7" * 4


def test_async_alloc_of_nothing_is_null(cuda, gpu):
    pointer = ctypes.c_uint64(1)
    assert cuda.raw.cuMemAllocAsync(pointer, 0, gpu.stream()) == cu.SUCCESS
    assert pointer.value == 0


def test_async_alloc_refuses_a_huge_size(cuda, gpu):
    assert cuda.status.cuMemAllocAsync(2**50, gpu.stream()) == cu.OUT_OF_MEMORY


def test_async_alloc_on_a_real_stream_needs_no_context(cuda, gpu):
    stream = gpu.stream()
    with gpu.current(0):
        pointer = cuda.cuMemAllocAsync(4096, stream)
    cuda.cuMemFreeAsync(pointer, stream)


def test_async_alloc_on_the_default_stream_needs_a_context(cuda, gpu):
    with gpu.current(0):
        assert cuda.status.cuMemAllocAsync(4096, 0) == cu.INVALID_CONTEXT


def test_either_free_accepts_null(cuda, gpu):
    assert cuda.status.cuMemFree_v2(0) == cu.SUCCESS
    assert cuda.status.cuMemFreeAsync(0, gpu.stream()) == cu.SUCCESS


def test_free_refuses_an_interior_pointer(cuda, gpu):
    assert cuda.status.cuMemFree_v2(gpu.buffer() + 512) == cu.INVALID_VALUE


def test_free_refuses_a_freed_pointer(cuda, gpu):
    pointer = gpu.buffer()
    cuda.cuMemFree_v2(pointer)
    assert cuda.status.cuMemFree_v2(pointer) == cu.INVALID_VALUE


def test_free_needs_no_context(cuda, gpu):
    pointer = gpu.buffer()
    with gpu.current(0):
        assert cuda.status.cuMemFree_v2(pointer) == cu.SUCCESS


def test_async_free_accepts_plain_memory(cuda, gpu):
    assert cuda.status.cuMemFreeAsync(gpu.buffer(), gpu.stream()) == cu.SUCCESS


def test_plain_free_accepts_stream_ordered_memory(cuda, gpu):
    stream = gpu.stream()
    pointer = cuda.cuMemAllocAsync(4096, stream)
    cuda.cuStreamSynchronize(stream)
    assert cuda.status.cuMemFree_v2(pointer) == cu.SUCCESS


def test_memory_info_accepts_a_null_free(cuda, gpu):
    total = ctypes.c_uint64()
    assert cuda.raw.cuMemGetInfo_v2(None, total) == cu.SUCCESS
    assert total.value > 0


def test_free_waits_for_other_streams(cuda, gpu):
    pointer = gpu.buffer(32 * cu.MIB)
    with gpu.blocked(gpu.stream()) as gate:
        gate.open_soon()
        cuda.cuMemFree_v2(pointer)
        assert gate.is_open


def test_unregister_waits_for_other_streams(cuda, gpu):
    memory = mmap.mmap(-1, cu.MIB)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    cuda.cuMemHostRegister_v2(address, cu.MIB, 0)
    with gpu.blocked(gpu.stream()) as gate:
        gate.open_soon()
        cuda.cuMemHostUnregister(address)
        assert gate.is_open


def test_plain_free_of_stream_ordered_memory_does_not_wait(cuda, gpu):
    stream = gpu.stream()
    pointer = cuda.cuMemAllocAsync(4096, stream)
    cuda.cuStreamSynchronize(stream)
    with gpu.blocked(gpu.stream()) as gate:
        cuda.cuMemFree_v2(pointer)
        assert not gate.is_open


def test_work_queued_before_an_async_free_keeps_its_bytes(cuda, gpu):
    stream, other, result = gpu.stream(), gpu.stream(), gpu.buffer()
    scratch = cuda.cuMemAllocAsync(4096, stream)
    cuda.cuMemsetD8Async(scratch, 1, 4096, stream)
    cuda.cuStreamSynchronize(stream)
    with gpu.blocked(stream):
        cuda.cuMemcpyDtoDAsync_v2(result, scratch, 4, stream)
        cuda.cuMemFreeAsync(scratch, stream)
        for later in (other, stream):
            pointer = cuda.cuMemAllocAsync(4096, later)
            cuda.cuMemsetD8Async(pointer, 2, 4096, later)
            cuda.cuMemFreeAsync(pointer, later)
        cuda.status.cuStreamQuery(other)
    cuda.cuCtxSynchronize()
    assert cuda.read(result, 4) == b"\1" * 4


def test_smaller_allocation_does_not_disturb_work_queued_before_a_free(cuda, gpu):
    stream = gpu.stream()
    for size in (500, 1):
        pointer = cuda.cuMemAllocAsync(size, stream)
        cuda.cuMemsetD8Async(pointer, 1, size, stream)
        cuda.cuMemFreeAsync(pointer, stream)
    assert cuda.status.cuStreamSynchronize(stream) == cu.SUCCESS


def test_copy_cannot_run_off_an_allocation(cuda, gpu):
    pointer = gpu.buffer(2 * cu.MIB)
    assert cuda.status.cuMemcpyHtoD_v2(pointer + 2 * cu.MIB - 4, bytes(8), 8) == cu.INVALID_VALUE
