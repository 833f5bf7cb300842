"""The interface that ComfyUI expects of comfy-aimdo 0.6.2, on vramp. See docs/guides/comfyui.md."""

import importlib.util
import sys
from pathlib import Path


def _import_own_vramp() -> None:
    """Only this package's folder is on the import path, and vramp may be installed in another environment."""
    spec = importlib.util.spec_from_file_location("vramp", Path(__file__).resolve().parents[2] / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["vramp"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["vramp"])


if "vramp" not in sys.modules:
    _import_own_vramp()
