"""The other process in tests of shared memory: prints the first four bytes it is given, then overwrites them."""

import sys

import cuda_driver as cu
from harness import PAGE, Gpu


def main(kind, token):
    cuda = cu.Driver()
    cuda.cuInit(0)
    gpu = Gpu(cuda)
    if kind == "descriptor":
        address = gpu.reserve(PAGE)
        gpu.map(address, cuda.cuMemImportFromShareableHandle(int(token), cu.FILE_DESCRIPTOR))
    else:
        address = cuda.cuIpcOpenMemHandle_v2(cu.IpcHandle.from_buffer_copy(bytes.fromhex(token)), 1)
        gpu.defer(cuda.cuIpcCloseMemHandle, address)
    sys.stdout.buffer.write(cuda.read(address, 4))
    cuda.write(address, b"pong")
    gpu.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
