"""PyTorch's choice of allocator, handled without importing PyTorch."""

import os
import sys
import warnings

STREAM_ORDERED = "cudaMallocAsync"
# Every version of PyTorch reads the first.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def prefer_stream_ordered_allocator() -> None:
    # The backend is fixed when PyTorch is imported, and a later change of the variable makes it raise.
    if "torch" in sys.modules:
        return
    configured = {name: os.environ[name] for name in VARIABLES if os.environ.get(name, "").strip()}
    options = [option.strip() for text in configured.values() for option in text.split(",") if option.strip()]
    # All options but those for pinned host memory either name a backend or tune the native one.
    if any(not option.startswith("pinned_") for option in options):
        return
    for name in configured or VARIABLES[:1]:
        earlier = configured.get(name, "").strip(", ")
        os.environ[name] = f"{earlier},backend:{STREAM_ORDERED}".lstrip(",")


def warn_unless_stream_ordered() -> None:
    try:
        backend = sys.modules["torch"].cuda.get_allocator_backend()
    except (KeyError, AttributeError):
        return  # PyTorch is not in use, or was built without CUDA.
    if backend != STREAM_ORDERED:
        warnings.warn(
            f"PyTorch is using its {backend!r} allocator, whose tensors a MallocGraph cannot see. Call vramp.init() "
            f"before importing torch, or set {VARIABLES[0]}=backend:{STREAM_ORDERED}.",
            RuntimeWarning,
            stacklevel=3,
        )
