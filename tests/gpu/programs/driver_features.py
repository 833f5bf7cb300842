"""Uses the driver in ways that PyTorch does not, and prints what a correct program may rely on."""

import ctypes
import json

import copy_calls
import cuda_driver as cu
from copy_calls import PATTERN, SIZE

cuda = cu.Driver()
cuda.cuInit(0)
primary = cuda.cuDevicePrimaryCtxRetain(0)
cuda.cuCtxSetCurrent(primary)


def copies():
    to, source, stream = cuda.cuMemAlloc_v2(SIZE), cuda.cuMemAlloc_v2(SIZE), cuda.cuStreamCreate(cu.NON_BLOCKING)
    cuda.write(source, PATTERN)
    for name in filter(lambda name: hasattr(cuda.library, name), copy_calls.CALLS):
        for form in (name, copy_calls.per_thread(name)):
            cuda.write(to, bytes(SIZE))
            copy_calls.copy(cuda, form, to, source, stream)
            cuda.cuCtxSynchronize()
            yield cuda.read(to, SIZE) == copy_calls.expected(name)


def green_contexts():
    for _ in range(3):
        green = cuda.green_context()
        stream = cuda.cuGreenCtxStreamCreate(green, cu.NON_BLOCKING, 0)
        scratch = cuda.cuMemAllocAsync(64 * cu.MIB, stream)
        cuda.cuCtxSetCurrent(cuda.cuCtxFromGreenCtx(green))
        kept = cuda.cuMemAlloc_v2(64 * cu.MIB)
        cuda.cuMemsetD8Async(scratch, 7, 4, stream)
        cuda.cuMemcpyDtoDAsync_v2(kept, scratch, 4, stream)
        cuda.cuMemFreeAsync(scratch, stream)
        cuda.cuStreamSynchronize(stream)
        cuda.cuStreamDestroy_v2(stream)
        cuda.cuCtxSetCurrent(primary)
        cuda.cuGreenCtxDestroy(green)
        yield cuda.read(kept, 4) == b"\7" * 4
        cuda.cuMemFree_v2(kept)


def sync_memops():
    to, source = cuda.cuMemAlloc_v2(cu.GIB), cuda.cuMemAlloc_v2(cu.GIB)
    cuda.cuPointerSetAttribute(ctypes.byref(ctypes.c_uint(1)), cu.POINTER_SYNC_MEMOPS, to)
    cuda.cuMemcpyDtoD_v2(to, source, cu.GIB)
    yield cuda.status.cuStreamQuery(0) == cu.SUCCESS


def detached():
    context = cuda.cuCtxCreate_v2(0, 0)
    block = cuda.cuMemAlloc_v2(cu.MIB)
    cuda.cuCtxDetach(context)
    yield cuda.status.cuPointerGetAttribute(cu.POINTER_MEMORY_TYPE, block) != cu.SUCCESS


print(json.dumps({check.__name__: all(list(check())) for check in (copies, green_contexts, sync_memops, detached)}))
