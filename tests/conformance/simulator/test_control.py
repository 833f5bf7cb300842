"""What only the simulator does: its control interface, its strictness and its scale."""

import ctypes
import os
import threading
import time
from pathlib import Path

import cuda_driver as cu
import pytest
from harness import PAGE, PATIENCE_SECONDS
from private_copy import FRESH, SIZES, file_mapped_at


def create(cuda, size=PAGE, **properties):
    return cuda.status.cuMemCreate(size, cu.allocation_properties(**properties), 0)


def committed_bytes():
    links = (link for link in Path("/proc/self/fd").iterdir() if link.exists())
    return sum(link.stat().st_blocks * 512 for link in links if "memfd:vramp-sim" in os.readlink(link))


def test_devices_come_from_the_environment(cuda):
    assert tuple(cuda.cuDeviceTotalMem_v2(device) for device in range(cuda.cuDeviceGetCount())) == SIZES


@pytest.mark.parametrize("key", ["nonsense", "fail:cuMemAlloc", "calls:cuMemAlloc", "foreign_bytes:2", "used_bytes:2"])
def test_unknown_keys_are_refused(sim, key):
    with pytest.raises(KeyError):
        sim[key]
    with pytest.raises(KeyError):
        sim[key] = 0


def test_calls_are_counted_by_exact_name(cuda, sim, gpu):
    keys = ("calls", "calls:cuStreamQuery", "calls:cuStreamQuery_ptsz")
    before = [sim[key] for key in keys]
    cuda.cuStreamQuery_ptsz(0)
    assert [sim[key] - start for key, start in zip(keys, before)] == [1, 0, 1]


def test_chosen_calls_fail(cuda, sim, since):
    sim["fail_code"], sim["fail_count"], sim["fail_call"] = cu.OUT_OF_MEMORY, 2, 2
    assert [cuda.status.cuCtxGetDevice() for _ in range(4)] == [0, cu.OUT_OF_MEMORY, cu.OUT_OF_MEMORY, 0]
    assert since("injected") == 2


def test_named_entry_point_fails_without_effect(cuda, sim, gpu):
    handles = sim["handles"]
    sim["fail:cuMemCreate"] = 2
    assert [create(cuda), cuda.status.cuCtxGetDevice(), create(cuda)] == [cu.UNKNOWN, cu.SUCCESS, cu.UNKNOWN]
    gpu.handle()
    assert sim["handles"] == handles + 1


def test_access_is_not_ready_above_a_level(cuda, sim, gpu):
    address = gpu.mapped_pages()
    sim["access_not_ready_above"] = sim["used_bytes:0"]
    assert cuda.status.cuMemSetAccess(address, PAGE, cu.access(), 1) == cu.SUCCESS
    gpu.handle()
    assert cuda.status.cuMemSetAccess(address, PAGE, cu.access(), 1) == cu.NOT_READY


@pytest.mark.parametrize(("counter", "room"), [("reservations", 1), ("reserved_bytes", PAGE)])
def test_reservations_can_be_limited(cuda, sim, gpu, counter, room):
    sim[f"max_{counter}"] = sim[counter] + room
    gpu.reserve(PAGE)
    assert cuda.status.cuMemAddressReserve(PAGE, 0, 0, 0) == cu.OUT_OF_MEMORY


def test_free_figure_lags(cuda, sim, gpu):
    free, _ = cuda.cuMemGetInfo_v2()
    sim["free_lag_ms"] = 1_000_000
    gpu.handle()
    assert cuda.cuMemGetInfo_v2()[0] == free
    sim["free_lag_ms"] = 1
    time.sleep(0.01)
    assert cuda.cuMemGetInfo_v2()[0] == free - PAGE


def test_another_program_takes_memory(cuda, sim, gpu):
    sim["foreign_bytes:0"] = cuda.cuMemGetInfo_v2()[0] - PAGE
    assert cuda.cuMemGetInfo_v2() == (PAGE, SIZES[0])
    assert create(cuda, 2 * PAGE) == cu.OUT_OF_MEMORY


@pytest.mark.parametrize("integrated", [0, 1])
def test_host_pages_use_device_memory_only_when_integrated(cuda, sim, gpu, integrated):
    sim["integrated"], used = integrated, sim["used_bytes:0"]
    gpu.handle(location=cu.ON_HOST)
    assert cuda.cuDeviceGetAttribute(18, 0) == integrated
    assert sim["used_bytes:0"] == used + integrated * PAGE


def test_granularity_can_change(cuda, sim, gpu):
    sim["granularity"] = 2 * PAGE
    assert cuda.cuMemGetAllocationGranularity(cu.allocation_properties(), 0) == 2 * PAGE
    assert create(cuda) == cu.INVALID_VALUE


def test_vmm_can_be_missing(cuda, sim, gpu):
    sim["vmm_supported"] = 0
    assert (cuda.cuDeviceGetAttribute(102, 0), create(cuda)) == (0, cu.NOT_SUPPORTED)


@pytest.mark.parametrize(("rdma", "code"), [(1, cu.SUCCESS), (2, cu.UNKNOWN)])
def test_rdma_can_be_advertised_and_broken(cuda, sim, gpu, rdma, code):
    sim["rdma"] = rdma
    address = gpu.reserve(PAGE)
    gpu.map(address, gpu.handle(rdma_capable=1), flags=cu.NO_ACCESS)
    assert cuda.cuDeviceGetAttribute(110, 0) == 1
    assert cuda.status.cuMemSetAccess(address, PAGE, cu.access(), 1) == code


def test_lost_capture_is_counted_once(cuda, gpu, since):
    with gpu.capturing(gpu.stream()):
        cuda.status.cuCtxSynchronize()
        cuda.status.cuCtxSynchronize()
    assert since("lost_captures") == 1


@pytest.mark.parametrize("size", [100, 5000, 3 * PAGE])
def test_fresh_and_reused_memory_reads_as_a_pattern(cuda, gpu, size):
    neighbour = gpu.buffer(8)
    for _ in range(2):
        pointer = cuda.cuMemAlloc_v2(size)
        cuda.write(pointer + 8, bytes(4))
        assert cuda.read(pointer, size) == FRESH * 8 + bytes(4) + FRESH * (size - 12)
        cuda.cuMemsetD8_v2(pointer, 1, size)
        cuda.cuMemFree_v2(pointer)
    assert cuda.read(neighbour, 8) == bytes(8)


def test_pages_are_really_mapped_and_protected(cuda, gpu):
    address, handle = gpu.reserve(3 * PAGE), gpu.handle()
    for index, flags in enumerate((cu.READ_WRITE, cu.READ, cu.NO_ACCESS)):
        gpu.map(address + index * PAGE, handle, flags=flags)
    cuda.write(address, b"real")
    assert ctypes.string_at(address + PAGE, 4) == b"real"
    assert [file_mapped_at(address + index * PAGE)[1][:2] for index in range(3)] == ["rw", "r-", "--"]


def test_only_needed_work_runs(cuda, gpu):
    producer, consumer, source, target = gpu.stream(), gpu.stream(), gpu.buffer(), gpu.buffer()
    cuda.cuMemsetD8Async(source, 1, 4, producer)
    cuda.cuMemcpyDtoDAsync_v2(target, source, 4, consumer)
    cuda.cuStreamSynchronize(consumer)
    assert cuda.read(source, 4) == bytes(4)


def test_unordered_work_runs_newest_first(cuda, gpu):
    pointer = gpu.buffer()
    for value in (1, 2):
        cuda.cuMemsetD8Async(pointer, value, 1, gpu.stream())
    cuda.cuCtxSynchronize()
    assert cuda.read(pointer, 1) == b"\1"


def test_query_says_not_ready_once(cuda, gpu):
    stream = gpu.stream()
    cuda.cuMemsetD8Async(gpu.buffer(), 1, 4, stream)
    assert [cuda.status.cuStreamQuery(stream) for _ in range(2)] == [cu.NOT_READY, cu.SUCCESS]


def test_query_does_not_wait_for_a_blocking_host_function(cuda, gpu):
    stream, released = gpu.stream(), threading.Event()
    function = cu.HostFunction(lambda _: released.wait(PATIENCE_SECONDS))
    cuda.cuLaunchHostFunc(stream, function, None)
    codes = [cuda.status.cuStreamQuery(stream) for _ in range(2)]
    released.set()
    cuda.cuStreamSynchronize(stream)
    assert codes == [cu.NOT_READY] * 2


def test_waiting_thread_lets_others_in(cuda, gpu):
    stream = gpu.stream()
    waiter = threading.Thread(target=cuda.cuStreamSynchronize, args=[stream])
    with gpu.blocked(stream) as gate:
        waiter.start()
        time.sleep(0.05)
        gpu.mapped_pages()
        assert not gate.is_open
    waiter.join()


def test_stream_handles_are_reused(cuda, gpu):
    stream = gpu.stream()
    cuda.cuStreamDestroy_v2(stream)
    assert gpu.stream() == stream


def test_unmapping_under_queued_work_is_a_violation(cuda, gpu, since):
    stream, address = gpu.stream(), gpu.mapped_pages()
    cuda.cuMemsetD8Async(address, 1, 4, stream)
    cuda.cuMemUnmap(address, PAGE)
    assert (cuda.status.cuStreamSynchronize(stream), since("violations")) == (cu.ILLEGAL_ADDRESS, 1)
    assert cuda.status.cuStreamSynchronize(stream) == cu.SUCCESS


def test_submitting_work_on_unmapped_memory_is_a_violation(cuda, gpu, since):
    assert (cuda.status.cuMemsetD8_v2(gpu.reserve(PAGE), 1, 4), since("violations")) == (cu.INVALID_VALUE, 1)


@pytest.mark.parametrize("flags", [cu.NO_ACCESS, cu.READ])
def test_writing_without_access_is_a_violation(cuda, gpu, since, flags):
    address = gpu.reserve(PAGE)
    gpu.map(address, gpu.handle(), flags=flags)
    assert (cuda.status.cuMemcpyHtoD_v2(address, b"x", 1), since("violations")) == (cu.ILLEGAL_ADDRESS, 1)


def test_objects_of_a_destroyed_context_are_violations(cuda, gpu, since):
    context = cuda.cuCtxCreate_v2(0, 0)
    stream, event = gpu.stream(), gpu.event()
    cuda.cuCtxDestroy_v2(context)
    assert cuda.status.cuStreamQuery(stream) == cuda.status.cuEventQuery(event) == cu.INVALID_HANDLE
    assert since("violations") == 2


def test_driver_call_from_a_host_function_is_a_violation(cuda, gpu, since):
    codes = []
    function = cu.HostFunction(lambda _: codes.append(cuda.status.cuCtxGetCurrent()))
    cuda.cuLaunchHostFunc(0, function, None)
    cuda.cuCtxSynchronize()
    assert (codes, since("violations")) == ([cu.NOT_PERMITTED], 1)


@pytest.mark.parametrize("kind", ["plain", "vmm", "pool"])
def test_another_device_needs_its_own_grant(cuda, gpu, kind):
    if kind == "plain":
        pointer, grant = gpu.buffer(), (cuda.cuCtxEnablePeerAccess, gpu.context, 0)
    elif kind == "vmm":
        pointer = gpu.mapped_pages()
        grant = (cuda.cuMemSetAccess, pointer, PAGE, cu.access(1), 1)
    else:
        pool = cuda.cuMemPoolCreate(cu.PoolProperties(type=cu.PINNED, location=cu.Location(cu.ON_DEVICE, 0)))
        pointer, grant = cuda.cuMemAllocFromPoolAsync(4, pool, 0), (cuda.cuMemPoolSetAccess, pool, cu.access(1), 1)
        gpu.defer(cuda.cuMemFree_v2, pointer)
        gpu.defer(cuda.cuMemPoolDestroy, pool)
    gpu.defer(cuda.cuCtxDestroy_v2, cuda.cuCtxCreate_v2(0, 1))

    def touch():
        cuda.cuMemsetD8_v2(pointer, 1, 4)
        return cuda.status.cuCtxSynchronize()

    assert touch() == cu.ILLEGAL_ADDRESS
    grant[0](*grant[1:])
    assert touch() == cu.SUCCESS


def test_graph_memory_goes_with_its_graph(cuda, sim, gpu):
    stream, used = gpu.stream(), sim["used_bytes:0"]
    with gpu.capturing(stream) as capture:
        cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(PAGE, stream), stream)
    assert sim["used_bytes:0"] == used + PAGE
    cuda.cuGraphDestroy(capture.graph)
    assert sim["used_bytes:0"] == used


def test_memory_is_committed_when_written_and_given_back(cuda, gpu):
    size, before = 64 * cu.GIB, committed_bytes()
    address, handle = gpu.reserve(size), cuda.cuMemCreate(size, cu.allocation_properties(), 0)
    gpu.map(address, handle, size)
    cuda.read(address, PAGE)
    cuda.write(address + size - PAGE, bytes(PAGE))
    assert committed_bytes() == before + PAGE
    cuda.cuMemRelease(handle)
    cuda.cuMemUnmap(address, size)
    assert committed_bytes() == before


def test_more_scattered_mappings_than_the_kernel_allows(cuda, sim, gpu):
    count, sim["granularity"] = 50_000, 65536
    address, descriptors = gpu.reserve(2 * count * 65536), len(os.listdir("/proc/self/fd"))
    for index in range(count):
        gpu.map(address + 2 * index * 65536, gpu.handle(65536), 65536)
    last = address + 2 * (count - 1) * 65536
    cuda.write(last, b"last")
    assert cuda.read(last, 4) == b"last"
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 1
