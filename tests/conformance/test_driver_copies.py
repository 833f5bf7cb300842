"""The copies that vramp reroutes between devices, and the calls that it reroutes them through."""

import copy_calls
import cuda_driver as cu
import pytest
from copy_calls import CALLS, PATTERN, PEER_CALLS, SIZE, copy, expected


@pytest.fixture
def ends(cuda, gpu):
    """A zeroed target and a source, in mapped memory."""
    to = gpu.mapped_pages()
    cuda.write(to, bytes(SIZE) + PATTERN)
    return to, to + SIZE


@pytest.fixture
def other(cuda, gpu):
    context = cuda.cuCtxCreate_v2(0, 0)
    cuda.cuCtxPopCurrent_v2()
    yield context
    cuda.cuCtxDestroy_v2(context)


@pytest.mark.parametrize("name", CALLS)
def test_each_call_copies_its_shape(cuda, gpu, ends, name):
    if not hasattr(cuda.library, name):
        pytest.skip("the driver is older than this call")
    copy(cuda, name, *ends, gpu.stream())
    cuda.cuCtxSynchronize()
    assert cuda.read(ends[0], SIZE) == expected(name)


def test_peer_copies_take_mapped_memory_with_any_context_of_its_device(cuda, gpu, ends, other):
    for name in [*PEER_CALLS, *map(copy_calls.per_thread, PEER_CALLS)]:
        cuda.write(ends[0], bytes(SIZE))
        copy(cuda, name, *ends, gpu.stream(), (other, gpu.context))
        cuda.cuCtxSynchronize()
        assert cuda.read(ends[0], SIZE) == expected(name), name


@pytest.mark.parametrize("name", ["cuMemcpyPeerAsync", "cuMemcpy3DPeerAsync"])
def test_a_peer_copy_destroys_a_capture(cuda, gpu, ends, other, name):
    stream = gpu.stream()
    with gpu.capturing(stream) as capture, pytest.raises(cu.CudaError) as refusal:
        copy(cuda, name, *ends, stream, (other, gpu.context))
    assert (refusal.value.code, capture.result) == (cu.CAPTURE_UNSUPPORTED, cu.CAPTURE_INVALIDATED)


def test_a_stream_of_another_context_can_join_a_capture_and_be_destroyed_in_it(cuda, gpu, ends, other):
    stream, fork = gpu.stream(), gpu.event()
    cuda.cuStreamBeginCapture_v2(stream, cu.GLOBAL)
    cuda.cuEventRecord(fork, stream)
    with gpu.current(other):
        side, join = gpu.stream(), gpu.event()
        cuda.cuStreamWaitEvent(side, fork, 0)
        copy(cuda, "cuMemcpyAsync", *ends, side)
        cuda.cuEventRecord(join, side)
    cuda.cuStreamWaitEvent(stream, join, 0)
    cuda.cuEventDestroy_v2(join)
    cuda.cuStreamDestroy_v2(side)
    cuda.cuGraphLaunch(cuda.cuGraphInstantiateWithFlags(cuda.cuStreamEndCapture(stream), 0), stream)
    cuda.cuStreamSynchronize(stream)
    assert cuda.read(ends[0], SIZE) == PATTERN
