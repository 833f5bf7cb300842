"""The first lines of a test program that runs on the simulator."""

import cuda_driver

MIB = cuda_driver.MIB


def start(**controls):
    """Sets the simulator's controls, then gives the driver with a context on device 0."""
    cuda = cuda_driver.Driver()
    assert cuda.simulator, "a real driver was loaded"
    for key, value in controls.items():
        cuda.simulator[key] = value
    cuda.cuInit(0)
    cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0))
    return cuda
