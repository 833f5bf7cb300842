import cuda_driver as cu
import pytest
from harness import Gpu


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
