"""The errors for what an offloaded model cannot do."""

from .. import Error, ErrorCode


def unsupported(message: str) -> Error:
    return Error(ErrorCode.UNSUPPORTED, message)


def explained(error: Error, subject: str) -> Error:
    """A failed acquire, in PyTorch's terms."""
    hint = "; a CUDA graph needs `with vramp.torch.held(model)`" if error.code == ErrorCode.UNSUPPORTED else ""
    return Error(error.code, f"{subject}: {error.message}{hint}")
