import gc
import os
import sys
from unittest import mock

import pytest
import support

sys.path[:0] = [*support.IMPORT_PATH, str(support.COMPAT)]


def pytest_sessionstart():
    missing = [str(file) for file in (support.LIBRARY, support.SIMULATOR, support.COMMAND) if not file.exists()]
    if missing:
        raise pytest.UsageError(f"{', '.join(missing)} not found; run `cargo build` or set VRAMP_BUILD_DIR")


@pytest.fixture(scope="session")
def attached(tmp_path_factory):
    return support.attach(tmp_path_factory.mktemp("driver"), 4 * support.GIB, support.GIB)


@pytest.fixture
def cuda(attached):
    """The simulated driver. Each test starts with no cap, and must leave no memory and no violation behind."""
    import vramp

    with mock.patch.dict(os.environ):
        vramp.init(max_vram=0, headroom=0, max_host="1G")
        yield attached
    gc.collect()
    attached.cuCtxSynchronize()
    vramp.trim()
    assert vramp.stats().held_bytes == attached.simulator["used_bytes:0"] == 0
    assert attached.simulator["violations"] == 0


@pytest.fixture
def watched(monkeypatch):
    """The programs that a test starts have the watching thread, as a user's do."""
    monkeypatch.setattr(support, "WATCH", "1")


@pytest.fixture
def stream(cuda):
    import cuda_driver

    stream = cuda.cuStreamCreate(cuda_driver.NON_BLOCKING)
    yield stream
    cuda.cuStreamDestroy_v2(stream)


@pytest.fixture
def control(cuda):
    """vramp's `comfy_aimdo.control`, started on both devices."""
    from comfy_aimdo import _session, control

    import vramp

    assert control.init() and control.init_devices([0, 1])
    yield control
    control.deinit()
    _session.simple_headroom = None
    vramp.init(reserve=0)
