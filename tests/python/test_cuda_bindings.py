"""NVIDIA's own client, which finds its entry points through `cuGetProcAddress` as libcudart does."""

import importlib.util
import json

import pytest
from support import LIBRARY, MIB, SIMULATOR, output, python, simulated

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cuda"), reason="cuda-bindings is not installed")

PROGRAM = """
    import json, sys
    from cuda.bindings import driver as cu
    import vramp

    def ok(result):
        assert result[0] == cu.CUresult.CUDA_SUCCESS, result
        return result[-1]

    def round_trip(address, value, stream):
        ok(cu.cuMemsetD8Async(address, value, 16, stream))
        ok(cu.cuStreamSynchronize(stream))
        data = bytearray(16)
        ok(cu.cuMemcpyDtoH(data, address, 16))
        assert data == bytes([value]) * 16

    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(0))))
    earlier = ok(cu.cuMemAlloc(1 << 20))
    vramp.init(max_vram="64M")
    ok(cu.cuMemFree(earlier))

    stream = ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    plain, ordered = ok(cu.cuMemAlloc(1 << 20)), ok(cu.cuMemAllocAsync(1 << 20, 0))
    round_trip(plain, 1, stream)
    round_trip(ordered, 2, 0)
    ok(cu.cuMemFree(plain))
    ok(cu.cuMemFreeAsync(ordered, 0))

    graph = vramp.MallocGraph(stream)
    for value in range(3):
        with graph.step():
            block = ok(cu.cuMemAllocAsync(4 << 20, stream))
            round_trip(block, value, stream)
            ok(cu.cuMemFreeAsync(block, stream))

    refusal = cu.cuMemAlloc(65 << 20)[0].name
    stats = vramp.stats()
    print(json.dumps({
        "total": ok(cu.cuMemGetInfo()), "refusal": refusal, "replayed": graph.stats().replayed,
        "served": [stats.plain_allocations, stats.ordered_allocations, stats.graph_allocations],
        "live": stats.live_allocations,
    }))
"""


@pytest.mark.parametrize("per_thread_stream", [0, 1], ids=["legacy", "per-thread"])
@pytest.mark.parametrize("preloaded", [True, False], ids=["preloaded", "loaded late"])
def test_its_calls_are_served(preloaded, per_thread_stream):
    printed = output(
        *(simulated() if preloaded else []),
        *python(PROGRAM),
        LD_PRELOAD=SIMULATOR,
        VRAMP_LIBRARY=LIBRARY,
        CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=per_thread_stream,
    )
    assert json.loads(printed) == {
        "total": 64 * MIB,
        "refusal": "CUDA_ERROR_OUT_OF_MEMORY",
        "replayed": 2,
        "served": [2 if preloaded else 1, 1, 3],
        "live": 0,
    }
