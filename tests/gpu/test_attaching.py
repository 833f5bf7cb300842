"""The real driver's entry points, its helper threads and its own `cuGetProcAddress`."""

import ctypes
from pathlib import Path

import stub_driver
from support import BUILD, LIBRARY, output


def driver_path():
    ctypes.CDLL("libcuda.so.1")
    return next(word for word in Path("/proc/self/maps").read_text().split() if "/libcuda.so" in word)


def test_a_late_load_is_safe_while_threads_call_the_driver(tmp_path):
    program = stub_driver.late_attach_program(tmp_path)
    for scenario in ["calling"] * 20 + ["holding_locks", "unreachable_and_asleep"]:
        assert output(program, LIBRARY, scenario) == "attached\n", scenario


def test_every_way_of_finding_a_function_reaches_its_hook_once(tmp_path):
    inputs = stub_driver.PROGRAMS / "lookups.c", driver_path(), LIBRARY, f"-Wl,-rpath,{BUILD}"
    program = stub_driver.compile_plain(tmp_path / "lookups", *inputs)
    assert output(program) == "34 plain, 64 ordered\n"
