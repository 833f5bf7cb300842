"""Peer access and pool access reach the memory that vramp maps."""

import ctypes

import cuda_driver as cu
from isolated import isolated
from support import GIB, LIBRARY, MIB, SIMULATOR, output, python

import vramp

ACCESS_FLAGS = 16


def two_contexts(cuda):
    return cuda.cuCtxGetCurrent(), cuda.cuDevicePrimaryCtxRetain(1)


def from_context(cuda, context, action):
    cuda.cuCtxPushCurrent_v2(context)
    result = action()
    cuda.cuCtxPopCurrent_v2()
    return result


def writable(cuda, context, pointers):
    def write(pointer):
        allowed = cuda.cuPointerGetAttribute(ACCESS_FLAGS, pointer) == cu.READ_WRITE
        if allowed:
            cuda.cuMemsetD32_v2(pointer, 7, 1)
            cuda.cuCtxSynchronize()
        return allowed

    return from_context(cuda, context, lambda: [write(pointer) for pointer in pointers])


@isolated(size="1G,1G")
def test_peer_access_covers_plain_memory_and_weights_before_and_after_the_grant(cuda):
    home, far = two_contexts(cuda)
    region, pooled = vramp.Region(MIB), cuda.cuMemAllocAsync(MIB, 0)
    region.fault(0, MIB)
    pointers = [cuda.cuMemAlloc_v2(100), cuda.cuMemAlloc_v2(8 * MIB), region.base]
    from_context(cuda, far, lambda: cuda.cuCtxEnablePeerAccess(home, 0))
    assert writable(cuda, far, [*pointers, pooled]) == [True, True, True, False]
    region.unpin(0, MIB)
    region.evict()
    region.prioritize()
    region.fault(0, MIB)
    pointers.append(cuda.cuMemAlloc_v2(16 * MIB))
    assert writable(cuda, far, pointers) == [True] * 4
    from_context(cuda, far, lambda: cuda.cuCtxDisablePeerAccess(home))
    assert writable(cuda, far, pointers) == [False] * 4
    assert writable(cuda, home, pointers) == [True] * 4


@isolated(size="1G,1G")
def test_pool_access_covers_stream_ordered_memory_and_graphs(cuda):
    _, far = two_contexts(cuda)
    pool, graph, plain = cuda.cuDeviceGetDefaultMemPool(0), vramp.MallocGraph(0), cuda.cuMemAlloc_v2(100)
    pointers = [cuda.cuMemAllocAsync(100, 0)]
    cuda.cuMemPoolSetAccess(pool, cu.access(1), 1)
    pointers.append(cuda.cuMemAllocAsync(64 * MIB, 0))
    with graph.step():
        pointers.append(cuda.cuMemAllocAsync(4 * MIB, 0))
    assert writable(cuda, far, [*pointers, plain]) == [True, True, True, False]
    cuda.cuMemPoolSetAccess(pool, cu.access(1, cu.NO_ACCESS), 1)
    assert writable(cuda, far, pointers) == [False] * 3


@isolated(size="1G,1G")
def test_peer_access_ends_with_the_context_that_had_it(cuda):
    home, far = two_contexts(cuda)
    pointer = cuda.cuMemAlloc_v2(100)
    from_context(cuda, far, lambda: cuda.cuCtxEnablePeerAccess(home, 0))
    cuda.cuDevicePrimaryCtxReset_v2(1)
    assert writable(cuda, cuda.cuDevicePrimaryCtxRetain(1), [pointer]) == [False]


def attach_after_the_grants(cuda):
    home, far = two_contexts(cuda)
    from_context(cuda, far, lambda: cuda.cuCtxEnablePeerAccess(home, 0))
    cuda.cuMemPoolSetAccess(cuda.cuDeviceGetDefaultMemPool(0), cu.access(1), 1)
    ctypes.CDLL(str(LIBRARY))
    print(writable(cuda, far, [cuda.cuMemAlloc_v2(100), cuda.cuMemAllocAsync(100, 0)]), vramp.stats().heap_bytes)


def test_access_that_was_granted_before_vramp_was_loaded_holds():
    source = "import simulated, test_peers; test_peers.attach_after_the_grants(simulated.start())"
    printed = output(*python(source), LD_PRELOAD=SIMULATOR, VRAMP_SIM_DEVICES=f"{GIB},{GIB}")
    assert printed == f"[True, True] {4 * MIB}\n"


@isolated(size="1G,1G")
def test_memory_with_no_known_stream_waits_for_peers_and_for_contexts_that_never_allocated(cuda):
    home, far = two_contexts(cuda)
    from_context(cuda, far, lambda: cuda.cuCtxEnablePeerAccess(home, 0))
    quiet = cuda.cuCtxCreate_v2(0, 0)
    cuda.cuCtxPopCurrent_v2()
    for context in (far, quiet):
        with vramp.ScratchBuffer(MIB) as scratch:
            scratch.grow(MIB)
            from_context(cuda, context, lambda: cuda.cuMemsetD8Async(scratch.base, 1, 4, 0))
        assert from_context(cuda, context, cuda.status.cuCtxSynchronize) == cu.SUCCESS


@isolated(size="1G,1G")
def test_a_grant_that_failed_is_made_good_by_the_next(cuda):
    (_, far), pool, block = two_contexts(cuda), cuda.cuDeviceGetDefaultMemPool(0), cuda.cuMemAllocAsync(100, 0)
    cuda.simulator["fail:cuMemSetAccess"] = 2
    assert cuda.status.cuMemPoolSetAccess(pool, cu.access(1), 1) == cu.UNKNOWN
    cuda.cuMemPoolSetAccess(pool, cu.access(1), 1)
    assert writable(cuda, far, [block]) == [True]
