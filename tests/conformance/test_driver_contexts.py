"""The context stack, and what goes when a context does."""

import cuda_driver as cu
import pytest


@pytest.fixture
def primary(cuda, gpu):
    context = cuda.cuDevicePrimaryCtxRetain(0)
    with gpu.current(context):
        yield context
    cuda.status.cuDevicePrimaryCtxRelease_v2(0)


def is_known(cuda, pointer):
    return cuda.status.cuPointerGetAttribute(cu.POINTER_MEMORY_TYPE, pointer) == cu.SUCCESS


def test_create_pushes_and_destroy_pops(cuda, gpu):
    context = cuda.cuCtxCreate_v4(None, 0, 0)
    current = cuda.cuCtxGetCurrent()
    cuda.cuCtxDestroy_v2(context)
    assert (current, cuda.cuCtxGetCurrent()) == (context, gpu.context)


def test_pop_returns_the_context_and_push_restores_it(cuda, gpu):
    assert cuda.cuCtxPopCurrent_v2() == gpu.context
    assert cuda.cuCtxGetCurrent() == 0
    cuda.cuCtxPushCurrent_v2(gpu.context)
    assert cuda.cuCtxGetCurrent() == gpu.context


@pytest.mark.parametrize("name", ["cuCtxGetDevice", "cuCtxSynchronize", "cuCtxPopCurrent_v2", "cuMemGetInfo_v2"])
def test_call_needs_a_context(cuda, gpu, name):
    with gpu.current(0):
        assert getattr(cuda.status, name)() == cu.INVALID_CONTEXT


def test_context_ids_are_not_reused(cuda, gpu):
    ids = set()
    for _ in range(2):
        context = cuda.cuCtxCreate_v2(0, 0)
        ids.add(cuda.cuCtxGetId(context))
        cuda.cuCtxDestroy_v2(context)
    assert len(ids) == 2


def test_destroy_frees_plain_memory(cuda, gpu):
    context = cuda.cuCtxCreate_v2(0, 0)
    pointer = cuda.cuMemAlloc_v2(4096)
    cuda.cuCtxDestroy_v2(context)
    assert not is_known(cuda, pointer)


def test_destroy_keeps_stream_ordered_memory(cuda, gpu):
    context = cuda.cuCtxCreate_v2(0, 0)
    pointer = cuda.cuMemAllocAsync(4096, 0)
    cuda.write(pointer, b"kept")
    cuda.cuCtxDestroy_v2(context)
    assert cuda.read(pointer, 4) == b"kept"
    cuda.cuMemFree_v2(pointer)


def test_destroy_keeps_vmm_memory(cuda, gpu):
    context = cuda.cuCtxCreate_v2(0, 0)
    address = gpu.mapped_pages()
    cuda.write(address, b"kept")
    cuda.cuCtxDestroy_v2(context)
    assert cuda.read(address, 4) == b"kept"


def test_context_destroyed_by_another_thread_says_so(cuda, gpu):
    context = cuda.cuCtxCreate_v2(0, 0)
    gpu.on_another_thread(lambda: cuda.cuCtxDestroy_v2(context))
    assert cuda.status.cuMemAlloc_v2(4096) == cu.CONTEXT_IS_DESTROYED


def test_primary_context_is_shared(cuda, primary):
    again = cuda.cuDevicePrimaryCtxRetain(0)
    cuda.cuDevicePrimaryCtxRelease_v2(0)
    assert again == primary
    assert cuda.cuDevicePrimaryCtxGetState(0)[1] == 1


def test_reset_frees_plain_memory(cuda, gpu, primary):
    pointer = cuda.cuMemAlloc_v2(4096)
    cuda.cuDevicePrimaryCtxReset_v2(0)
    with gpu.current(gpu.context):
        assert not is_known(cuda, pointer)


def test_reset_keeps_the_handle_and_changes_the_id(cuda, gpu, primary):
    old_id = cuda.cuCtxGetId(primary)
    cuda.cuDevicePrimaryCtxReset_v2(0)
    again = cuda.cuDevicePrimaryCtxRetain(0)
    gpu.defer(cuda.status.cuDevicePrimaryCtxRelease_v2, 0)
    assert again == primary
    assert cuda.cuCtxGetId(primary) != old_id


def test_reset_context_is_unusable_until_retained(cuda, primary):
    cuda.cuDevicePrimaryCtxReset_v2(0)
    assert cuda.status.cuMemAlloc_v2(4096) == cu.CONTEXT_IS_DESTROYED


def test_last_release_resets(cuda, gpu):
    with gpu.current(cuda.cuDevicePrimaryCtxRetain(0)):
        pointer = cuda.cuMemAlloc_v2(4096)
    cuda.cuDevicePrimaryCtxRelease_v2(0)
    assert cuda.cuDevicePrimaryCtxGetState(0)[1] == 0
    assert not is_known(cuda, pointer)


def test_detaching_the_last_user_destroys_and_pops(cuda, gpu):
    context = cuda.cuCtxCreate_v2(0, 0)
    pointer = cuda.cuMemAlloc_v2(4096)
    cuda.cuCtxDetach(context)
    assert (cuda.cuCtxGetCurrent(), is_known(cuda, pointer)) == (gpu.context, False)


def test_a_running_primary_context_takes_the_flag_for_synchronous_copies(cuda, primary):
    flags = cuda.cuCtxGetFlags()
    cuda.cuCtxSetFlags(flags | cu.CONTEXT_SYNC_MEMOPS)
    assert cuda.cuCtxGetFlags() == flags | cu.CONTEXT_SYNC_MEMOPS
    cuda.cuCtxSetFlags(flags)


def test_a_green_contexts_streams_name_it_and_the_primary_context(cuda, gpu, primary):
    green = cuda.green_context()
    stream = cuda.cuGreenCtxStreamCreate(green, cu.NON_BLOCKING, 0)
    assert cuda.cuStreamGetCtx_v2(stream) == (primary, green)
    assert cuda.cuStreamGetCtx_v2(cu.LEGACY_STREAM) == (primary, 0)
    with gpu.current(cuda.cuCtxFromGreenCtx(green)):
        assert cuda.cuStreamGetCtx_v2(cu.LEGACY_STREAM) == (primary, green)
        cuda.cuEventRecord(gpu.event(), stream)
        cuda.cuCtxRecordEvent(cuda.cuCtxGetCurrent(), gpu.event())
    cuda.cuStreamDestroy_v2(stream)
    cuda.cuGreenCtxDestroy(green)


def test_what_a_green_context_allocates_is_the_primary_contexts(cuda, gpu, primary):
    green = cuda.green_context()
    with gpu.current(cuda.cuCtxFromGreenCtx(green)):
        pointer = cuda.cuMemAlloc_v2(4096)
        owner = cuda.cuPointerGetAttribute(cu.POINTER_CONTEXT, pointer)
    cuda.cuGreenCtxDestroy(green)
    assert (owner, is_known(cuda, pointer)) == (primary, True)
    cuda.cuMemFree_v2(pointer)


def test_waiting_for_the_primary_context_covers_its_green_ones(cuda, gpu, primary):
    green = cuda.green_context()
    stream = cuda.cuGreenCtxStreamCreate(green, cu.NON_BLOCKING, 0)
    with gpu.blocked(stream) as gate:
        gate.open_soon()
        cuda.cuCtxSynchronize()
        assert gate.is_open
    cuda.cuStreamDestroy_v2(stream)
    cuda.cuGreenCtxDestroy(green)
