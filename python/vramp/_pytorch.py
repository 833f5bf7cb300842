"""PyTorch's build and its choice of allocator, handled without importing PyTorch."""

import importlib.util
import os
import re
import sys
import warnings
from pathlib import Path

from ._errors import Error, ErrorCode

STREAM_ORDERED = "cudaMallocAsync"
OPTION = f"backend:{STREAM_ORDERED}"
# Every version of PyTorch reads the first. Newer ones read the second if the first is not set.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def _folder_of(package: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:
        return None  # It has been replaced with a module that has no file.
    return Path(spec.origin).parent if spec and spec.origin else None


def vendor() -> str | None:
    folder = _folder_of("torch")
    try:
        text = (folder / "version.py").read_text() if folder else ""
    except OSError:
        return None
    built_for = set(re.findall(r"""^(cuda|hip)\b[^=\n]*=\s*['"]""", text, re.MULTILINE))
    return "rocm" if "hip" in built_for else "cuda" if built_for else None


def bundled_hip() -> Path | None:
    """The HIP runtime inside PyTorch's wheel, or inside the ROCm wheel that it depends on."""
    folders = filter(None, map(_folder_of, ("torch", "_rocm_sdk_core")))
    patterns = ("lib/libamdhip64.so*", "*/amdhip64_*.dll")
    return next((path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))), None)


def use_stream_ordered_allocator() -> None:
    """Has PyTorch allocate with `cudaMallocAsync`, which a `MallocGraph` needs. Call it before importing PyTorch.

    It sets `PYTORCH_CUDA_ALLOC_CONF`, which child processes inherit. It does nothing if PyTorch has that allocator
    already, and raises an `Error` with the code `UNSUPPORTED` if it cannot take effect.
    """
    if "torch" not in sys.modules:
        os.environ.update(_stream_ordered_settings())
    elif (backend := _backend_in_use()) is None:
        raise _refusal("PyTorch was built without CUDA")
    elif backend != STREAM_ORDERED:
        raise _refusal(f"PyTorch chose its {backend!r} allocator when it was imported; call this before that")


def _stream_ordered_settings() -> dict[str, str]:
    given = {name: text for name in VARIABLES if (text := os.environ.get(name, "").strip(", "))}
    backends = {name: re.findall(r"\bbackend\s*:\s*([^,\s]*)", text) for name, text in given.items()}
    for name, chosen in backends.items():
        if set(chosen) - {STREAM_ORDERED}:
            raise _refusal(f"{name}={given[name]} chooses another allocator")
    if vendor() == "rocm" and not any(backends.values()):
        raise _refusal(f"not every ROCm build of PyTorch has it; if yours does, set {VARIABLES[0]}={OPTION}")
    settings = {name: text if backends[name] else f"{text},{OPTION}" for name, text in given.items()}
    # The first variable hides the second, so it takes over that one's options.
    return {VARIABLES[0]: settings.get(VARIABLES[1], OPTION)} | settings


def _refusal(cause: str) -> Error:
    return Error(ErrorCode.UNSUPPORTED, f"cannot select PyTorch's {STREAM_ORDERED} allocator: {cause}")


def _backend_in_use() -> str | None:
    try:
        return str(sys.modules["torch"].cuda.get_allocator_backend())
    except (KeyError, AttributeError):
        return None  # PyTorch is not in use, or was built without CUDA.


def warn_unless_stream_ordered() -> None:
    if (backend := _backend_in_use()) not in (None, STREAM_ORDERED):
        warnings.warn(
            f"PyTorch is using its {backend!r} allocator, whose tensors a MallocGraph cannot see. Call "
            f"vramp.use_stream_ordered_allocator() before importing torch, or set {VARIABLES[0]}={OPTION}.",
            RuntimeWarning,
            stacklevel=3,
        )
