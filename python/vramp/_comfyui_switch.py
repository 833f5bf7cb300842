"""Behind `vramp comfyui`. It is run as a script by the Python to switch, and imports nothing of vramp."""

import importlib.util
import os
import sys
import sysconfig
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
COMPAT = PACKAGE / "compat"
SWITCH = Path(sysconfig.get_path("purelib"), "vramp-comfyui.pth")
LINE_START = "import os, sys; os.path.isfile("


def start_up_line(library: str) -> str:
    """It does nothing once vramp has been removed, so that ComfyUI goes back to the original."""
    steps = [f"sys.path.insert(0, {str(COMPAT)!a})"]
    if Path(library).resolve().parent != PACKAGE:
        steps.append(f"os.environ.setdefault('VRAMP_LIBRARY', {library!a})")
    marker = str(COMPAT / "comfy_aimdo" / "__init__.py")
    return f"{LINE_START}{marker!a}) and ({', '.join(steps)},)\n"


def refuse_another_file() -> None:
    """Only the one line that `enable` writes is vramp's to replace or remove."""
    if not os.path.lexists(SWITCH):
        return
    if SWITCH.is_symlink() or not SWITCH.is_file():
        raise OSError(f"{SWITCH} is not a plain file, and is left alone")
    lines = SWITCH.read_text(errors="replace").splitlines()
    if len(lines) > 1 or not all(line.startswith(LINE_START) for line in lines):
        raise OSError(f"{SWITCH} has lines that vramp did not write, and is left alone")


def status() -> str:
    spec = importlib.util.find_spec("comfy_aimdo")
    is_ours = spec is not None and spec.origin is not None and Path(spec.origin).parents[1].name == COMPAT.name
    return "enabled" if SWITCH.exists() and is_ours else "disabled"


def main(action: str, library: str) -> None:
    if action == "enable":
        if sys.version_info < (3, 10):  # noqa: UP036
            raise OSError("vramp needs Python 3.10 or later")
        refuse_another_file()
        # Another Python may be starting, and must not read half a line.
        draft = SWITCH.with_suffix(f".{os.getpid()}")
        try:
            draft.write_text(start_up_line(library))
            draft.replace(SWITCH)
        finally:
            draft.unlink(missing_ok=True)
    elif action == "disable":
        refuse_another_file()
        SWITCH.unlink(missing_ok=True)
    state = status() if action == "status" else f"{action}d"
    print(f"vramp is {state} for ComfyUI under {sys.executable}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"vramp: cannot {sys.argv[1]} it for {sys.executable}: {error}")
