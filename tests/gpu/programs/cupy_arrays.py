"""The same CuPy work on each of its allocators. It knows nothing of vramp."""

import hashlib
import json

import cupy
import numpy


def work():
    numbers, digest = numpy.random.default_rng(0), hashlib.sha256()
    with cupy.cuda.Stream(non_blocking=True):
        for side in (64, 1000, 333, 2048) * 2:
            # Small whole numbers keep the product exact, whichever kernel cuBLAS picks.
            matrix = cupy.asarray(numbers.integers(-3, 4, (side, side)).astype(numpy.float32))
            product = matrix @ matrix + matrix
            digest.update(cupy.sort(product.ravel()).get().tobytes())
            digest.update(product.sum(axis=1).get().tobytes())
    return digest.hexdigest()


results = {}
allocators = {"pool": cupy.cuda.MemoryPool().malloc, "no pool": None, "async": cupy.cuda.MemoryAsyncPool().malloc}
for name, allocator in allocators.items():
    cupy.cuda.set_allocator(allocator)
    results[name] = work()
print(json.dumps(results))
