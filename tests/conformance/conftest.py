import os

import cuda_driver as cu
import pytest
from harness import Gpu

# One run is for one driver.
IS_HIP = "hip" in os.path.basename(os.environ.get("VRAMP_DRIVER", ""))
collect_ignore_glob = ["test_driver_*", "simulator"] if IS_HIP else ["test_hip_*"]


@pytest.fixture(scope="session")
def cuda():
    driver = cu.Driver()
    driver.cuInit(0)
    return driver


@pytest.fixture
def gpu(cuda):
    gpu = Gpu(cuda)
    yield gpu
    gpu.close()
