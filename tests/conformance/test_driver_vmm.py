"""Reserving, creating, mapping and sharing."""

import os

import cuda_driver as cu
import pytest
from harness import PAGE, run_peer


def map_and_undo(cuda, address):
    handle = cuda.cuMemCreate(PAGE, cu.allocation_properties(), 0)
    cuda.cuMemMap(address, PAGE, 0, handle, 0)
    cuda.cuMemSetAccess(address, PAGE, cu.access(), 1)
    cuda.cuMemUnmap(address, PAGE)
    cuda.cuMemRelease(handle)


def test_granularity_is_2_mib(cuda, gpu):
    assert cuda.cuMemGetAllocationGranularity(cu.allocation_properties(), 0) == PAGE


def test_terabytes_can_be_reserved(gpu):
    assert gpu.reserve(16 << 40) % PAGE == 0


def test_128_tib_cannot_be_reserved(cuda, gpu):
    assert cuda.status.cuMemAddressReserve(128 << 40, 0, 0, 0) == cu.OUT_OF_MEMORY


def test_reservation_honours_its_alignment(cuda, gpu):
    address = cuda.cuMemAddressReserve(PAGE, 64 * cu.MIB, 0, 0)
    cuda.cuMemAddressFree(address, PAGE)
    assert address % (64 * cu.MIB) == 0


def test_part_of_a_reservation_cannot_be_freed(cuda, gpu):
    assert cuda.status.cuMemAddressFree(gpu.reserve(32 * PAGE), 16 * PAGE) == cu.INVALID_VALUE


def test_create_refuses_part_of_a_page(cuda, gpu):
    assert cuda.status.cuMemCreate(PAGE // 2, cu.allocation_properties(), 0) == cu.INVALID_VALUE


def test_create_refuses_more_than_the_device_has(cuda, gpu):
    size = (cuda.cuDeviceTotalMem_v2(0) // cu.GIB + 1024) * cu.GIB
    assert cuda.status.cuMemCreate(size, cu.allocation_properties(), 0) == cu.OUT_OF_MEMORY


@pytest.mark.parametrize("offset", [0, PAGE])
def test_part_of_a_handle_cannot_be_mapped(cuda, gpu, offset):
    assert cuda.status.cuMemMap(gpu.reserve(PAGE), PAGE, offset, gpu.handle(4 * PAGE), 0) == cu.NOT_SUPPORTED


def test_map_refuses_a_mapped_range(cuda, gpu):
    assert cuda.status.cuMemMap(gpu.mapped_pages(), PAGE, 0, gpu.handle(), 0) == cu.INVALID_VALUE


def test_part_of_a_mapping_cannot_be_unmapped(cuda, gpu):
    address = gpu.reserve(4 * PAGE)
    gpu.map(address, gpu.handle(4 * PAGE), 4 * PAGE)
    assert cuda.status.cuMemUnmap(address, PAGE) == cu.INVALID_VALUE


def test_access_cannot_be_set_across_a_hole(cuda, gpu):
    assert cuda.status.cuMemSetAccess(gpu.mapped_pages(), 2 * PAGE, cu.access(), 1) == cu.INVALID_VALUE


def test_remapping_takes_access_away(cuda, gpu):
    address, handle = gpu.reserve(PAGE), gpu.handle()
    gpu.map(address, handle)
    cuda.cuMemUnmap(address, PAGE)
    cuda.cuMemMap(address, PAGE, 0, handle, 0)
    assert cuda.cuMemGetAccess(cu.Location(cu.ON_DEVICE, 0), address) == cu.NO_ACCESS


def test_one_handle_at_two_addresses_aliases(cuda, gpu):
    address, handle = gpu.reserve(2 * PAGE), gpu.handle()
    gpu.map(address, handle)
    gpu.map(address + PAGE, handle)
    cuda.write(address + 8, b"same")
    assert cuda.read(address + PAGE + 8, 4) == b"same"


def test_bytes_move_with_their_handle(cuda, gpu):
    address, handle = gpu.reserve(2 * PAGE), gpu.handle()
    cuda.cuMemMap(address, PAGE, 0, handle, 0)
    cuda.cuMemSetAccess(address, PAGE, cu.access(), 1)
    cuda.write(address, b"mine")
    cuda.cuMemUnmap(address, PAGE)
    gpu.map(address + PAGE, handle)
    assert cuda.read(address + PAGE, 4) == b"mine"


def test_one_unmap_covers_several_mappings(cuda, gpu):
    address = gpu.mapped_pages(3)
    cuda.cuMemUnmap(address, 3 * PAGE)
    for index in range(3):
        map_and_undo(cuda, address + index * PAGE)


def test_copy_crosses_handles(cuda, gpu):
    address, data = gpu.mapped_pages(3), os.urandom(2 * PAGE)
    cuda.write(address + 512, data)
    assert cuda.read(address + 512, len(data)) == data


def test_memset_crosses_handles(cuda, gpu):
    address = gpu.mapped_pages(3)
    cuda.cuMemsetD32_v2(address + 512, 0x04030201, PAGE // 2)
    assert cuda.read(address + 512, 2 * PAGE) == b"\1\2\3\4" * (PAGE // 2)


def test_mapping_keeps_a_released_handle_alive(cuda, gpu):
    address, handle = gpu.reserve(PAGE), cuda.cuMemCreate(PAGE, cu.allocation_properties(), 0)
    gpu.map(address, handle)
    cuda.write(address, b"kept")
    cuda.cuMemRelease(handle)
    assert cuda.read(address, 4) == b"kept"


def test_retain_finds_the_handle_from_an_interior_address(cuda, gpu):
    address, handle = gpu.reserve(PAGE), gpu.handle()
    gpu.map(address, handle)
    retained = cuda.cuMemRetainAllocationHandle(address + 512)
    cuda.cuMemRelease(retained)
    assert retained == handle


def test_vmm_calls_do_not_wait_for_queued_work(cuda, gpu):
    address = gpu.reserve(PAGE)
    with gpu.blocked(gpu.stream()) as gate:
        map_and_undo(cuda, address)
        assert not gate.is_open


def test_vmm_calls_need_no_context(cuda, gpu):
    with gpu.current(0):
        cuda.cuMemGetAllocationGranularity(cu.allocation_properties(), 0)
        address = cuda.cuMemAddressReserve(PAGE, 0, 0, 0)
        map_and_undo(cuda, address)
        cuda.cuMemAddressFree(address, PAGE)


@pytest.mark.parametrize("location", [cu.ON_HOST, cu.ON_HOST_NUMA])
def test_copy_crosses_host_and_device_pages(cuda, gpu, location):
    address, data = gpu.mapped_pages(location=location), os.urandom(2 * PAGE)
    gpu.map(address + PAGE, gpu.handle())
    cuda.write(address, data)
    assert cuda.read(address, len(data)) == data


def test_ordinary_handle_cannot_be_exported(cuda, gpu):
    assert cuda.status.cuMemExportToShareableHandle(gpu.handle(), cu.FILE_DESCRIPTOR, 0) == cu.INVALID_VALUE


def test_exported_handle_is_shared_with_another_process(cuda, gpu):
    address, handle = gpu.reserve(PAGE), gpu.handle(handle_types=cu.FILE_DESCRIPTOR)
    gpu.map(address, handle)
    cuda.write(address, b"ping")
    descriptor = cuda.cuMemExportToShareableHandle(handle, cu.FILE_DESCRIPTOR, 0)
    gpu.defer(os.close, descriptor)
    assert run_peer("descriptor", descriptor, pass_fds=[descriptor]) == b"ping"
    assert cuda.read(address, 4) == b"pong"


def test_descriptor_keeps_released_memory_alive(cuda, gpu):
    address = gpu.reserve(PAGE)
    handle = cuda.cuMemCreate(PAGE, cu.allocation_properties(handle_types=cu.FILE_DESCRIPTOR), 0)
    gpu.map(address, handle)
    cuda.write(address, b"ping")
    descriptor = cuda.cuMemExportToShareableHandle(handle, cu.FILE_DESCRIPTOR, 0)
    gpu.defer(os.close, descriptor)
    cuda.cuMemUnmap(address, PAGE)
    cuda.cuMemRelease(handle)
    assert run_peer("descriptor", descriptor, pass_fds=[descriptor]) == b"ping"
