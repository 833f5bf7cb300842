"""Prints the version of each stack that the GPU tests use."""

import importlib.metadata
import platform
import re
import shutil
import subprocess

PACKAGES = re.compile(r"torch|triton|transformers|jax|cupy(-.*)?|cuda-bindings|nvidia-(cudnn|nccl)-cu\d+")


def printed_by(tool, *arguments):
    return subprocess.check_output([tool, *arguments], text=True) if shutil.which(tool) else "not installed"


print("GPU and driver:", printed_by("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader").strip())
print("nvcc:", *re.findall(r"V([\d.]+)", printed_by("nvcc", "--version")) or ["not installed"])
print("Linux:", platform.release())
print("Python:", platform.python_version())
for name, version in sorted(
    {(each.name.replace("_", "-"), each.version) for each in importlib.metadata.distributions()}
):
    if PACKAGES.fullmatch(name):
        print(f"{name}: {version}")
