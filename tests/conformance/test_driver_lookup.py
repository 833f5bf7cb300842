"""Symbol lookup, error names and devices."""

import ctypes

import cuda_driver as cu
import pytest

PER_THREAD_FLAG = 2


def exported(cuda, name):
    return ctypes.cast(cuda.library[name], ctypes.c_void_p).value


@pytest.mark.parametrize(
    ("symbol", "version", "flags", "export"),
    [
        (b"cuMemAlloc", 3020, 0, "cuMemAlloc_v2"),
        (b"cuMemAlloc", 12000, PER_THREAD_FLAG, "cuMemAlloc_v2"),
        (b"cuMemAllocAsync", 11020, 0, "cuMemAllocAsync"),
        (b"cuMemAllocAsync", 11020, PER_THREAD_FLAG, "cuMemAllocAsync_ptsz"),
        (b"cuMemcpyHtoD", 7000, PER_THREAD_FLAG, "cuMemcpyHtoD_v2_ptds"),
        (b"cuGetProcAddress", 11030, 0, "cuGetProcAddress"),
        (b"cuGetProcAddress", 12000, 0, "cuGetProcAddress_v2"),
        (b"cuCtxSynchronize", 12000, 0, "cuCtxSynchronize"),
    ],
)
def test_lookup_returns_the_exported_function(cuda, symbol, version, flags, export):
    assert cuda.cuGetProcAddress_v2(symbol, version, flags) == (exported(cuda, export), 0)
    assert cuda.cuGetProcAddress(symbol, version, flags) == exported(cuda, export)


def test_unknown_symbol_is_null_with_success(cuda):
    assert cuda.cuGetProcAddress_v2(b"cuNoSuchFunction", 12000, 0) == (0, 1)


def test_too_new_symbol_is_null_with_success(cuda):
    assert cuda.cuGetProcAddress_v2(b"cuMemAllocAsync", 10000, 0) == (0, 2)


def test_version_above_the_drivers_is_refused(cuda):
    assert cuda.status.cuGetProcAddress_v2(b"cuMemAlloc", cuda.cuDriverGetVersion() + 1000, 0) == cu.INVALID_VALUE


def test_errors_have_names_and_descriptions(cuda):
    assert cuda.cuGetErrorName(cu.OUT_OF_MEMORY) == b"CUDA_ERROR_OUT_OF_MEMORY"
    assert cuda.cuGetErrorString(cu.OUT_OF_MEMORY) == b"out of memory"


def test_unknown_error_has_no_name(cuda):
    assert cuda.status.cuGetErrorName(12345) == cu.INVALID_VALUE


def test_device_ordinal_is_checked(cuda):
    assert cuda.status.cuDeviceGet(cuda.cuDeviceGetCount()) == cu.INVALID_DEVICE


def test_device_is_not_its_own_peer(cuda):
    assert cuda.cuDeviceCanAccessPeer(0, 0) == 0
