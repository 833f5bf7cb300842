"""The driver, and the transcript."""

from types import SimpleNamespace

import cuda_driver

MIB = 1 << 20
PAGE = 32 * MIB
cuda = cuda_driver.Driver()


def note(what, value):
    print(f"{what} -> {value}", flush=True)


def outcome(call, *arguments, **options):
    """The result, or the built-in kind of the exception."""
    try:
        return call(*arguments, **options)
    except Exception as error:
        return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")


def ask(what, call, *arguments, **options):
    result = outcome(call, *arguments, **options)
    note(f"{what}{arguments}", result)
    return result


def new_stream():
    return SimpleNamespace(cuda_stream=cuda.cuStreamCreate(cuda_driver.NON_BLOCKING), device=SimpleNamespace(index=0))


def stamp(address, size, value):
    """Writes both ends of a range."""
    for end in (address, address + size - 1):
        cuda.cuMemsetD8_v2(end, value, 1)
    cuda.cuCtxSynchronize()


def stamp_of(address, size):
    cuda.cuCtxSynchronize()
    return {cuda.read(end, 1)[0] for end in (address, address + size - 1)}
