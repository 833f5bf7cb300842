"""Which calls a stream capture survives, and what its graph does."""

import types

import cuda_driver as cu
import pytest
from harness import PAGE

REFUSED = (cu.CAPTURE_UNSUPPORTED, cu.CAPTURE_INVALIDATED)
ALLOWED = (cu.SUCCESS, cu.SUCCESS)


@pytest.fixture
def scene(cuda, gpu):
    """A stream to capture, and objects from outside the capture."""
    scene = types.SimpleNamespace(stream=gpu.stream(), other=gpu.stream(), event=gpu.event(), pointer=gpu.buffer())
    cuda.cuEventRecord(scene.event, scene.other)
    cuda.cuCtxSynchronize()
    return scene


@pytest.fixture
def during(cuda, gpu, scene):
    """Makes a call in the middle of a capture. Returns its result and the result of ending the capture."""

    def during(mode, call):
        with gpu.capturing(scene.stream, mode) as capture:
            cuda.cuMemsetD8Async(scene.pointer, 1, 4, scene.stream)
            result = call()
        return result, capture.result

    return during


HARMLESS_CALLS = {
    "cuMemGetInfo_v2": lambda scene: (),
    "cuCtxGetDevice": lambda scene: (),
    "cuCtxGetCurrent": lambda scene: (),
    "cuCtxGetId": lambda scene: (0,),
    "cuStreamGetCtx": lambda scene: (scene.stream,),
    "cuStreamGetId": lambda scene: (scene.other,),
    "cuStreamIsCapturing": lambda scene: (scene.stream,),
    "cuEventCreate": lambda scene: (cu.DISABLE_TIMING,),
    "cuEventRecord": lambda scene: (scene.event, scene.other),
    "cuEventDestroy_v2": lambda scene: (scene.event,),
    "cuStreamWaitEvent": lambda scene: (scene.other, scene.event, 0),
}

UNSAFE_CALLS = {
    "cuMemAlloc_v2": lambda scene: (4096,),
    "cuMemFree_v2": lambda scene: (scene.spare,),
    "cuMemHostAlloc": lambda scene: (4096, 0),
    "cuEventQuery": lambda scene: (scene.event,),
    "cuEventSynchronize": lambda scene: (scene.event,),
    "cuStreamQuery": lambda scene: (scene.other,),
    "cuStreamSynchronize": lambda scene: (scene.other,),
    "cuMemAllocAsync": lambda scene: (4096, scene.other),
    "cuMemFreeAsync": lambda scene: (scene.spare_block, scene.other),
}


@pytest.fixture(params=UNSAFE_CALLS)
def unsafe_call(request, cuda, gpu, scene):
    scene.spare = gpu.buffer()
    scene.spare_block = cuda.cuMemAllocAsync(4096, scene.other)
    gpu.defer(cuda.status.cuMemFree_v2, scene.spare_block)
    cuda.cuCtxSynchronize()
    return lambda: getattr(cuda.status, request.param)(*UNSAFE_CALLS[request.param](scene))


@pytest.mark.parametrize("name", HARMLESS_CALLS)
def test_global_capture_survives(cuda, scene, during, name):
    assert during(cu.GLOBAL, lambda: getattr(cuda.status, name)(*HARMLESS_CALLS[name](scene))) == ALLOWED


def test_asking_a_capturing_stream_for_its_id_loses_the_capture(cuda, scene, during):
    assert during(cu.GLOBAL, lambda: cuda.status.cuStreamGetId(scene.stream)) == REFUSED


def test_global_capture_survives_push_and_pop(cuda, gpu, during):
    def push_and_pop():
        return cuda.status.cuCtxPushCurrent_v2(gpu.context) or cuda.status.cuCtxPopCurrent_v2()

    assert during(cu.GLOBAL, push_and_pop) == ALLOWED


def test_global_capture_survives_vmm_calls(cuda, gpu, during):
    def map_and_undo():
        address = gpu.reserve(PAGE)
        handle = cuda.cuMemCreate(PAGE, cu.allocation_properties(), 0)
        cuda.cuMemMap(address, PAGE, 0, handle, 0)
        cuda.cuMemSetAccess(address, PAGE, cu.access(), 1)
        cuda.cuMemUnmap(address, PAGE)
        return cuda.status.cuMemRelease(handle)

    assert during(cu.GLOBAL, map_and_undo) == ALLOWED


def test_unsafe_call_loses_a_global_capture(during, unsafe_call):
    assert during(cu.GLOBAL, unsafe_call) == REFUSED


def test_unsafe_call_works_on_a_relaxed_thread(gpu, during, unsafe_call):
    def relaxed():
        with gpu.thread_capture_mode(cu.RELAXED):
            return unsafe_call()

    assert during(cu.GLOBAL, relaxed) == ALLOWED


@pytest.mark.parametrize(("mode", "outcome"), [(cu.THREAD_LOCAL, REFUSED), (cu.RELAXED, ALLOWED)])
def test_alloc_on_the_capturing_thread(cuda, during, mode, outcome):
    assert during(mode, lambda: cuda.status.cuMemAlloc_v2(4096)) == outcome


@pytest.mark.parametrize(("mode", "outcome"), [(cu.GLOBAL, REFUSED), (cu.THREAD_LOCAL, ALLOWED)])
def test_alloc_on_another_thread(cuda, gpu, during, mode, outcome):
    assert during(mode, lambda: gpu.on_another_thread(lambda: cuda.status.cuMemAlloc_v2(4096))) == outcome


def test_exchange_returns_the_previous_mode(gpu):
    with gpu.thread_capture_mode(cu.RELAXED) as first, gpu.thread_capture_mode(cu.THREAD_LOCAL) as second:
        assert (first, second) == (cu.GLOBAL, cu.RELAXED)


def test_context_synchronize_loses_even_a_relaxed_capture(cuda, during):
    assert during(cu.RELAXED, cuda.status.cuCtxSynchronize) == REFUSED


def test_context_event_loses_a_thread_local_capture(cuda, gpu, scene, during):
    assert during(cu.THREAD_LOCAL, lambda: cuda.status.cuCtxRecordEvent(gpu.context, scene.event)) == REFUSED


def test_synchronizing_the_capturing_stream_loses_the_capture(cuda, scene, during):
    assert during(cu.RELAXED, lambda: cuda.status.cuStreamSynchronize(scene.stream)) == REFUSED


def test_querying_a_captured_event_loses_the_capture(cuda, scene, during):
    def query():
        cuda.cuEventRecord(scene.event, scene.stream)
        return cuda.status.cuEventQuery(scene.event)

    assert during(cu.RELAXED, query) == (cu.CAPTURED_EVENT, cu.CAPTURE_INVALIDATED)


def test_waiting_for_outside_work_loses_the_capture(cuda, scene, during):
    outcome = during(cu.RELAXED, lambda: cuda.status.cuStreamWaitEvent(scene.stream, scene.event, 0))
    assert outcome == (cu.CAPTURE_ISOLATION, cu.CAPTURE_INVALIDATED)


def test_async_free_of_outside_memory_is_refused(cuda, gpu, scene, during):
    pointer = cuda.cuMemAllocAsync(4096, scene.stream)
    gpu.defer(cuda.status.cuMemFree_v2, pointer)
    assert during(cu.GLOBAL, lambda: cuda.status.cuMemFreeAsync(pointer, scene.stream)) == (
        cu.INVALID_VALUE,
        cu.SUCCESS,
    )


def test_status_follows_the_capture(cuda, gpu, scene):
    with gpu.capturing(scene.stream):
        assert cuda.cuStreamIsCapturing(scene.stream) == cu.CAPTURING
        assert cuda.cuStreamIsCapturing(scene.other) == cu.NOT_CAPTURING
        assert cuda.cuStreamIsCapturing(cu.LEGACY_STREAM) == cu.NOT_CAPTURING
        cuda.status.cuCtxSynchronize()
        assert cuda.cuStreamIsCapturing(scene.stream) == cu.INVALIDATED
    assert cuda.cuStreamIsCapturing(scene.stream) == cu.NOT_CAPTURING


def test_invalidated_capture_takes_no_work(cuda, gpu, scene):
    with gpu.capturing(scene.stream):
        cuda.status.cuCtxSynchronize()
        assert cuda.status.cuMemsetD8Async(scene.pointer, 1, 4, scene.stream) == cu.CAPTURE_INVALIDATED


def test_legacy_status_is_an_error_that_a_blocking_capture_survives(cuda, gpu):
    with gpu.capturing(gpu.stream(cu.BLOCKING)) as capture:
        assert cuda.status.cuStreamIsCapturing(cu.LEGACY_STREAM) == cu.CAPTURE_IMPLICIT
    assert capture.result == cu.SUCCESS


def test_legacy_work_loses_a_blocking_capture(cuda, gpu, scene):
    with gpu.capturing(gpu.stream(cu.BLOCKING)) as capture:
        assert cuda.status.cuEventRecord(scene.event, cu.LEGACY_STREAM) == cu.CAPTURE_IMPLICIT
    assert capture.result == cu.CAPTURE_INVALIDATED


def test_legacy_stream_cannot_be_captured(cuda, gpu):
    assert cuda.status.cuStreamBeginCapture_v2(cu.LEGACY_STREAM, cu.GLOBAL) == cu.CAPTURE_UNSUPPORTED


def test_capture_cannot_begin_twice(cuda, scene, during):
    assert (
        during(cu.GLOBAL, lambda: cuda.status.cuStreamBeginCapture_v2(scene.stream, cu.GLOBAL))[0] == cu.ILLEGAL_STATE
    )


def test_captured_work_runs_only_at_each_launch(cuda, gpu, scene):
    with gpu.capturing(scene.stream) as capture:
        cuda.cuMemsetD8Async(scene.pointer, 1, 4, scene.stream)
    executable = gpu.instantiate(capture)
    cuda.cuStreamSynchronize(scene.stream)
    for _ in range(2):
        assert cuda.read(scene.pointer, 4) == bytes(4)
        cuda.cuGraphLaunch(executable, scene.stream)
        cuda.cuStreamSynchronize(scene.stream)
        assert cuda.read(scene.pointer, 4) == b"\1" * 4
        cuda.write(scene.pointer, bytes(4))


def fork_a_copy(cuda, scene):
    cuda.cuMemsetD8Async(scene.pointer, 1, 4, scene.stream)
    cuda.cuEventRecord(scene.event, scene.stream)
    cuda.cuStreamWaitEvent(scene.other, scene.event, 0)
    cuda.cuMemcpyDtoDAsync_v2(scene.pointer + 4, scene.pointer, 4, scene.other)


def test_events_fork_and_join_a_capture(cuda, gpu, scene):
    with gpu.capturing(scene.stream) as capture:
        fork_a_copy(cuda, scene)
        assert cuda.cuStreamIsCapturing(scene.other) == cu.CAPTURING
        cuda.cuEventRecord(scene.event, scene.other)
        cuda.cuStreamWaitEvent(scene.stream, scene.event, 0)
    cuda.cuGraphLaunch(gpu.instantiate(capture), scene.stream)
    cuda.cuStreamSynchronize(scene.stream)
    assert cuda.read(scene.pointer, 8) == b"\1" * 8


def test_unjoined_fork_fails_the_capture(cuda, gpu, scene):
    with gpu.capturing(scene.stream) as capture:
        fork_a_copy(cuda, scene)
    assert capture.result == cu.CAPTURE_UNJOINED


def test_graph_allocates_and_frees_at_each_launch(cuda, gpu, scene):
    with gpu.capturing(scene.stream) as capture:
        scratch = cuda.cuMemAllocAsync(4096, scene.stream)
        cuda.cuMemsetD8Async(scratch, 1, 4, scene.stream)
        cuda.cuMemcpyDtoDAsync_v2(scene.pointer, scratch, 4, scene.stream)
        cuda.cuMemFreeAsync(scratch, scene.stream)
    executable = gpu.instantiate(capture)
    for _ in range(2):
        cuda.cuGraphLaunch(executable, scene.stream)
    cuda.cuStreamSynchronize(scene.stream)
    assert cuda.read(scene.pointer, 4) == b"\1" * 4


@pytest.mark.parametrize("in_stream", [False, True])
def test_either_free_takes_what_a_graph_leaves(cuda, gpu, scene, in_stream):
    with gpu.capturing(scene.stream) as capture:
        pointer = cuda.cuMemAllocAsync(4096, scene.stream)
        cuda.cuMemsetD8Async(pointer, 1, 4, scene.stream)
    executable = gpu.instantiate(capture)
    for _ in range(2):
        cuda.cuGraphLaunch(executable, scene.stream)
        cuda.cuStreamSynchronize(scene.stream)
        assert cuda.read(pointer, 4) == b"\1" * 4
        if in_stream:
            cuda.cuMemFreeAsync(pointer, scene.stream)
        else:
            cuda.cuMemFree_v2(pointer)
