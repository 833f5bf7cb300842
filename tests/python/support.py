"""Where the built files are, and ways to run programs on them."""

import contextlib
import ctypes
import importlib
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("VRAMP_BUILD_DIR") or ROOT / "target" / "debug").resolve()
WINDOWS = sys.platform == "win32"
LIBRARY, SIMULATOR, HIP_SIMULATOR = (
    BUILD / (f"{name}.dll" if WINDOWS else f"lib{name}.so") for name in ("vramp", "vramp_sim", "vramp_sim_hip")
)
COMMAND = BUILD / ("vramp.exe" if WINDOWS else "vramp")
COMPAT = ROOT / "python" / "vramp" / "compat"
HEADER = ROOT / "include" / "vramp.h"
# The package under test, the driver binding of the conformance suite, and `simulated`.
IMPORT_PATH = [str(ROOT / "python"), str(ROOT / "tests" / "conformance"), str(Path(__file__).parent)]

MIB = 1 << 20
GIB = 1 << 30
SECONDS_BEFORE_HUNG = 300
# The watching thread's driver calls would take failures that a test aims at its own.
WATCH = "0"


def environment(**variables):
    """The caller's environment without its settings for vramp or PyTorch."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("VRAMP_", "PYTORCH_", "LD_PRE"))}
    kept |= {"PYTHONPATH": os.pathsep.join(IMPORT_PATH), "VRAMP_WATCH": WATCH, "VRAMP_EXPLAIN": "0", "PYTHONUTF8": "1"}
    return kept | {name: str(value) for name, value in variables.items()}


def run(*arguments, cwd=None, stdin="", **variables):
    return subprocess.run(
        [str(argument) for argument in arguments],
        cwd=cwd,
        env=environment(**variables),
        input=stdin,
        capture_output=True,
        text=True,
        encoding="utf-8",
        timeout=SECONDS_BEFORE_HUNG,
    )


def output(*arguments, **options):
    """The standard output of a program that must succeed and print nothing else."""
    result = run(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def simulated(*options, size="1G"):
    """The start of a command line that runs a program under vramp on the simulator."""
    return [COMMAND, "run", "--simulate", size, *options, "--"]


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def unavailable(reason):
    """CI has every package and model, so that nothing is skipped there unseen."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def required(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        unavailable(f"{module} cannot be imported: {error}")


def compile_c(source, program, *options):
    libraries = [f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lvramp", "-ldl"]
    strict = ["-std=c11", "-Wall", "-Wextra", "-Werror"]
    output(tool("cc"), *strict, *options, f"-I{HEADER.parent}", source, *libraries, "-o", program)
    return program


def compile_cpp(source, program):
    libraries = [f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lvramp", "-ldl"]
    strict = ["-std=c++17", "-Wall", "-Wextra", "-Werror"]
    output(tool("c++"), "-O1", *strict, f"-I{HEADER.parent}", source, *libraries, "-o", program)
    return program


def as_driver(simulator, folder):
    """A copy of a simulator under the name of the driver that it stands in for."""
    cuda, hip = ("nvcuda.dll", "amdhip64_7.dll") if WINDOWS else ("libcuda.so.1", "libamdhip64.so.7")
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(simulator, folder / (hip if simulator == HIP_SIMULATOR else cuda)))


def attach(folder, *device_sizes):
    """Attaches vramp to this very process, on simulated devices of which only the first has a context."""
    import simulated

    import vramp

    settings = environment(VRAMP_LIBRARY=LIBRARY, VRAMP_SIM_DEVICES=",".join(map(str, device_sizes)))
    with mock.patch.dict(os.environ, settings, clear=True):
        ctypes.CDLL(str(as_driver(SIMULATOR, folder)))
        vramp.init()
        return simulated.start()


def install(folder, *files):
    """Copies built files to a folder. Links would not do, since the command looks beside its real self."""
    folder.mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copy(file, folder)) for file in files]


@contextlib.contextmanager
def raises(code, match=None):
    """Like `pytest.raises`, for a `vramp.Error` with the code of this name."""
    import vramp

    with pytest.raises(vramp.Error, match=match) as caught:
        yield caught
    assert caught.value.code is vramp.ErrorCode[code]
