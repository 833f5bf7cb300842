"""Fixtures for what only the simulator does."""

import ctypes
import shutil

import cuda_driver as cu
import pytest
from harness import PAGE, Gpu
from private_copy import SIZES, file_mapped_at

DEFAULTS = {
    "fail_code": cu.UNKNOWN,
    "fail_call": 0,
    "fail_count": 1,
    "fail:cuMemCreate": 0,
    "access_not_ready_above": cu.Simulator.NEVER,
    "max_reservations": cu.Simulator.NEVER,
    "max_reserved_bytes": cu.Simulator.NEVER,
    "free_lag_ms": 0,
    "foreign_bytes:0": 0,
    "integrated": 0,
    "granularity": PAGE,
    "vmm_supported": 1,
    "rdma": 0,
    "module_bytes": 0,
    "link_picoseconds_per_byte": 0,
}
BOOKS = ("used_bytes:0", "used_bytes:1", "handles", "mappings", "reserved_bytes", "events", "contexts", "modules")


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    """A private copy of the simulator, with two devices and nobody's detours."""
    loaded = cu.Driver()
    if loaded.simulator is None:
        pytest.skip("needs the simulator")
    path, _ = file_mapped_at(ctypes.cast(loaded.library.vramp_sim_get, ctypes.c_void_p).value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VRAMP_SIM_DEVICES", ",".join(map(str, SIZES)))
        driver = cu.Driver(shutil.copy(path, tmp_path_factory.mktemp("simulator")))
        assert driver.status.cuDeviceGetCount() == cu.NOT_INITIALIZED
    driver.cuInit(0)
    return driver


@pytest.fixture
def sim(cuda):
    return cuda.simulator


@pytest.fixture
def gpu(cuda, sim):
    """Also checks that the books return to where they were."""
    before = [sim[key] for key in BOOKS]
    gpu = Gpu(cuda)
    yield gpu
    for key, value in DEFAULTS.items():
        sim[key] = value
    gpu.close()
    cuda.cuMemPoolTrimTo(cuda.cuDeviceGetDefaultMemPool(0), 0)
    assert [sim[key] for key in BOOKS] == before


@pytest.fixture
def since(sim, gpu):
    """How far a counter has moved during the test."""
    start = {key: sim[key] for key in ("violations", "lost_captures", "injected")}
    return lambda key: sim[key] - start[key]
