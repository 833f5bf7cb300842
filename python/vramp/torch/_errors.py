"""The errors for what an offloaded model cannot do."""

from collections.abc import Sequence

from .. import Error, ErrorCode

MOST_NAMED = 3
HINTS = {
    ErrorCode.UNSUPPORTED: "; a CUDA graph needs `with vramp.torch.held(model)`",
    ErrorCode.FILE: "; the model had no other copy, so load it again",
}


def unsupported(message: str) -> Error:
    return Error(ErrorCode.UNSUPPORTED, message)


def explained(error: Error, subject: str) -> Error:
    """A failed acquire, in PyTorch's terms."""
    return Error(error.code, f"{subject}: {error.message}{HINTS.get(error.code, '')}")


def no_address(name: str) -> str:
    advice = "pass a `clone()`, name it in `keep=`, or run the program with `vramp run --spill` in place of `offload`"
    return f"`{name}` is offloaded, so it has no lasting address; {advice}"


def listed(names: Sequence[str]) -> str:
    rest = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(f"`{name}`" for name in names[:MOST_NAMED]) + rest
