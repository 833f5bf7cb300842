"""Stream order, events, and when copies read their source."""

import ctypes
import threading
import time

import cuda_driver as cu
import pytest
from harness import PATIENCE_SECONDS


def test_blocked_stream_and_its_event_are_not_ready(cuda, gpu):
    stream, event = gpu.stream(), gpu.event()
    with gpu.blocked(stream):
        cuda.cuEventRecord(event, stream)
        for _ in range(3):
            assert cuda.status.cuStreamQuery(stream) == cu.NOT_READY
            assert cuda.status.cuEventQuery(event) == cu.NOT_READY


def test_polling_an_event_comes_to_an_end(cuda, gpu):
    stream, event, pointer = gpu.stream(), gpu.event(), gpu.buffer()
    cuda.cuMemsetD8Async(pointer, 1, 4, stream)
    cuda.cuEventRecord(event, stream)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while cuda.status.cuEventQuery(event) == cu.NOT_READY:
        assert time.monotonic() < deadline
    assert cuda.read(pointer, 4) == b"\1" * 4


def test_event_never_recorded_is_complete(cuda, gpu):
    assert cuda.status.cuEventQuery(gpu.event()) == cu.SUCCESS


def test_event_does_not_cover_later_work(cuda, gpu):
    stream, event = gpu.stream(), gpu.event()
    cuda.cuEventRecord(event, stream)
    with gpu.blocked(stream) as gate:
        cuda.cuEventSynchronize(event)
        assert not gate.is_open


def test_event_must_be_recorded_in_its_own_context(cuda, gpu):
    event = gpu.event()
    gpu.defer(cuda.status.cuCtxDestroy_v2, cuda.cuCtxCreate_v2(0, 0))
    assert cuda.status.cuEventRecord(event, gpu.stream()) == cu.INVALID_HANDLE


def test_events_work_with_no_context(cuda, gpu):
    stream, event = gpu.stream(), gpu.event()
    with gpu.current(0):
        cuda.cuEventRecord(event, stream)
        cuda.cuEventSynchronize(event)
        cuda.cuEventQuery(event)
        cuda.cuEventDestroy_v2(event)


def test_wait_uses_the_record_at_the_time_of_the_call(cuda, gpu):
    producer, consumer, event, source, target = gpu.stream(), gpu.stream(), gpu.event(), gpu.buffer(), gpu.buffer()
    with gpu.blocked(producer):
        cuda.cuMemsetD8Async(source, 1, 4, producer)
        cuda.cuEventRecord(event, producer)
        cuda.cuStreamWaitEvent(consumer, event, 0)
        cuda.cuEventRecord(event, consumer)
        cuda.cuEventDestroy_v2(event)
        cuda.cuMemcpyDtoDAsync_v2(target, source, 4, consumer)
        assert cuda.status.cuStreamQuery(consumer) == cu.NOT_READY
    cuda.cuStreamSynchronize(consumer)
    assert cuda.read(target, 4) == b"\1" * 4


def test_context_event_covers_earlier_work_on_other_streams(cuda, gpu):
    event = gpu.event()
    with gpu.blocked(gpu.stream()) as gate:
        cuda.cuCtxRecordEvent(gpu.context, event)
        gate.open_soon()
        cuda.cuEventSynchronize(event)
        assert gate.is_open


def test_context_event_does_not_cover_later_work(cuda, gpu):
    stream, event = gpu.stream(), gpu.event()
    cuda.cuMemsetD8Async(gpu.buffer(), 1, 4, stream)
    cuda.cuCtxRecordEvent(gpu.context, event)
    with gpu.blocked(stream) as gate:
        cuda.cuEventSynchronize(event)
        assert not gate.is_open


def test_context_event_can_be_recorded_again_and_queried(cuda, gpu):
    stream, event = gpu.stream(), gpu.event()
    cuda.cuCtxRecordEvent(gpu.context, event)
    cuda.cuEventSynchronize(event)
    with gpu.blocked(stream):
        cuda.cuCtxRecordEvent(gpu.context, event)
        assert cuda.status.cuEventQuery(event) == cu.NOT_READY
    cuda.cuStreamSynchronize(stream)
    cuda.cuEventRecord(event, stream)
    cuda.cuEventSynchronize(event)
    assert cuda.status.cuEventQuery(event) == cu.SUCCESS


def test_legacy_stream_waits_for_blocking_streams(cuda, gpu):
    pointer = gpu.buffer()
    with gpu.blocked(gpu.stream(cu.BLOCKING)) as gate:
        gate.open_soon()
        cuda.read(pointer, 4)
        assert gate.is_open


@pytest.mark.parametrize("per_thread", [False, True])
def test_blocking_streams_wait_for_the_legacy_stream(cuda, gpu, per_thread):
    stream, pointer = cu.PER_THREAD_STREAM if per_thread else gpu.stream(cu.BLOCKING), gpu.buffer()
    with gpu.blocked(cu.LEGACY_STREAM) as gate:
        cuda.cuMemsetD8Async(pointer, 1, 4, stream)
        gate.open_soon()
        cuda.cuStreamSynchronize(stream)
        assert gate.is_open


def test_legacy_stream_ignores_non_blocking_streams(cuda, gpu):
    pointer = gpu.buffer()
    with gpu.blocked(gpu.stream()) as gate:
        cuda.read(pointer, 4)
        assert not gate.is_open


def test_null_stream_depends_on_the_entry_point(cuda, gpu):
    assert cuda.cuStreamGetId(0) == cuda.cuStreamGetId(cu.LEGACY_STREAM)
    assert cuda.cuStreamGetId_ptsz(0) == cuda.cuStreamGetId(cu.PER_THREAD_STREAM) != cuda.cuStreamGetId(0)


def test_each_thread_has_its_own_per_thread_stream(cuda, gpu):
    own = cuda.cuStreamGetId(cu.PER_THREAD_STREAM)
    assert gpu.on_another_thread(lambda: cuda.cuStreamGetId(cu.PER_THREAD_STREAM)) != own


@pytest.mark.parametrize("stream", [0, cu.LEGACY_STREAM, cu.PER_THREAD_STREAM])
def test_special_streams_belong_to_the_current_context(cuda, gpu, stream):
    assert cuda.cuStreamGetCtx(stream) == gpu.context
    with gpu.current(0):
        assert cuda.status.cuStreamGetCtx(stream) == cu.INVALID_CONTEXT


def test_stream_ids_are_not_reused(cuda, gpu):
    first = gpu.stream()
    first_id = cuda.cuStreamGetId(first)
    cuda.cuStreamDestroy_v2(first)
    assert cuda.cuStreamGetId(gpu.stream()) != first_id


def test_destroyed_stream_still_runs_its_work(cuda, gpu):
    stream, pointer = gpu.stream(), gpu.buffer()
    with gpu.blocked(stream) as gate:
        cuda.cuMemsetD8Async(pointer, 1, 4, stream)
        cuda.cuStreamDestroy_v2(stream)
        assert not gate.is_open
    cuda.cuCtxSynchronize()
    assert cuda.read(pointer, 4) == b"\1" * 4


def test_host_function_runs_in_order_on_another_thread(cuda, gpu):
    stream, pointer, host = gpu.stream(), gpu.buffer(), cuda.cuMemHostAlloc(4, 0)
    seen = []
    function = cu.HostFunction(lambda _: seen.append((ctypes.string_at(host, 4), threading.get_ident())))
    cuda.cuMemsetD8Async(pointer, 1, 4, stream)
    cuda.cuMemcpyDtoHAsync_v2(host, pointer, 4, stream)
    cuda.cuLaunchHostFunc(stream, function, None)
    cuda.cuStreamSynchronize(stream)
    [(data, thread)] = seen
    assert data == b"\1" * 4
    assert thread != threading.get_ident()


def test_page_locked_source_is_read_when_the_copy_runs(cuda, gpu):
    stream, pointer, host = gpu.stream(), gpu.buffer(cu.MIB), cuda.cuMemHostAlloc(cu.MIB, 0)
    ctypes.memset(host, 1, cu.MIB)
    with gpu.blocked(stream):
        cuda.cuMemcpyHtoDAsync_v2(pointer, host, cu.MIB, stream)
        ctypes.memset(host, 2, cu.MIB)
    cuda.cuStreamSynchronize(stream)
    assert cuda.read(pointer, 4) == b"\2" * 4


def test_pageable_source_is_read_during_the_call(cuda, gpu):
    stream, pointer, host = gpu.stream(), gpu.buffer(), ctypes.create_string_buffer(b"then")
    cuda.cuMemcpyHtoDAsync_v2(pointer, host, 4, stream)
    host.value = b"late"
    cuda.cuStreamSynchronize(stream)
    assert cuda.read(pointer, 4) == b"then"


def test_pageable_target_is_written_during_the_call(cuda, gpu):
    stream, pointer, host = gpu.stream(), gpu.buffer(), ctypes.create_string_buffer(4)
    cuda.cuMemsetD8Async(pointer, 1, 4, stream)
    cuda.cuMemcpyDtoHAsync_v2(host, pointer, 4, stream)
    assert host.raw == b"\1" * 4
