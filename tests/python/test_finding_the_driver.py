"""Whichever driver a program comes to use is capped, or vramp says that it is not."""

import pytest
import stub_driver
from stub_driver import compile_plain, wsl_loader
from support import COMMAND, HIP_SIMULATOR, LIBRARY, SIMULATOR, as_driver, output, python, run

CAPPED = [COMMAND, "run", "--max-vram", "64M", "--"]
# `use` prints the codes of an allocation under the cap and of one over it.
USER = """
import ctypes, sys, threading, time
def use(library, as_libcudart=False):
    def call(name, *arguments):
        function, address = library[name], ctypes.c_void_p()
        if as_libcudart:
            assert library.cuGetProcAddress(name.removesuffix("_v2").encode(), ctypes.byref(address), 12000, 0) == 0
            function = ctypes.CFUNCTYPE(ctypes.c_int)(address.value)
        return function(*arguments)
    context, block = ctypes.c_void_p(), ctypes.c_void_p()
    assert not (call("cuInit", 0) or call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0))
    call("cuCtxSetCurrent", context)
    print(*(call("cuMemAlloc_v2", ctypes.byref(block), ctypes.c_size_t(size << 20)) for size in (1, 100)))
"""


def program(*lines):
    return python("\n".join([USER, *lines]))


def opened(path):
    return f"ctypes.CDLL({str(path)!r})"


@pytest.fixture
def drivers(tmp_path):
    return [as_driver(SIMULATOR, tmp_path / name) for name in ("system", "own")]


def test_a_child_that_never_uses_cuda_does_not_load_the_driver(drivers):
    maps = output(*CAPPED, "cat", "/proc/self/maps", LD_LIBRARY_PATH=drivers[0].parent)
    assert "libvramp.so" in maps and "libcuda" not in maps


def test_a_child_that_has_the_driver_preloaded_and_never_uses_it_has_one_function_patched(tmp_path):
    preload = f"{stub_driver.obstacles(tmp_path)}:{SIMULATOR}"
    assert output(*CAPPED, "true", LD_PRELOAD=preload, REFUSE_FIRST=2, REFUSE_LAST=1000) == ""


def test_no_thread_is_paused_for_a_driver_that_is_loaded_later(drivers, tmp_path):
    lines = ["threading.Thread(target=time.sleep, args=[60], daemon=True).start()", f"use({opened(drivers[0])})"]
    assert output(*CAPPED, *program(*lines), LD_PRELOAD=stub_driver.obstacles(tmp_path), HIDE="/task") == "0 2\n"


def test_settings_are_those_of_the_start(drivers):
    assert output(*CAPPED, *program("import os; os.environ.clear()", f"use({opened(drivers[0])})")) == "0 2\n"


@pytest.mark.parametrize("flags", ["0", "__import__('os').RTLD_DEEPBIND"], ids=["plain", "deep"])
def test_a_plugin_that_links_its_own_driver_is_capped_from_its_constructor_on(drivers, tmp_path, flags):
    (tmp_path / "plugin.c").write_text("""
        int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuMemAlloc_v2(void **, long);
        int result;
        __attribute__((constructor)) static void start(void) {
            void *context, *block;
            cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
            result = cuMemAlloc_v2(&block, 100 << 20);
        }""")
    inputs = "-shared", "-fPIC", tmp_path / "plugin.c", drivers[1], f"-Wl,-rpath,{drivers[1].parent}"
    plugin = compile_plain(tmp_path / "plugin.so", *inputs)
    lines = [f"print(ctypes.c_int.in_dll(ctypes.CDLL({str(plugin)!r}, {flags}), 'result').value)"]
    assert output(*CAPPED, *program(*lines)) == "2\n"
    # Linked into the program, its constructor runs before vramp's.
    (tmp_path / "main.c").write_text("extern int result; int main(void) { return result; }")
    assert run(*CAPPED, compile_plain(tmp_path / "main", tmp_path / "main.c", plugin)).returncode == 2


@pytest.mark.parametrize("before", ["", "ctypes.CDLL('libcuda.so.1')", "import vramp; vramp.init()"])
@pytest.mark.parametrize("start", [CAPPED, []], ids=["run", "loaded"])
def test_a_programs_own_driver_is_capped_beside_the_systems(drivers, start, before):
    lines = [opened(LIBRARY), before, f"use({opened(drivers[1])})"]
    assert output(*start, *program(*lines), LD_LIBRARY_PATH=drivers[0].parent, VRAMP_MAX_VRAM="64M") == "0 2\n"


def test_a_driver_that_does_not_start_gives_way_to_the_next(drivers):
    lines = [f"first = {opened(drivers[1])}", "first.vramp_sim_set(b'fail:cuInit', 1)", "assert first.cuInit(0)"]
    assert output(*CAPPED, *program(*lines, f"use({opened(drivers[0])})")) == "0 2\n"


def test_a_second_driver_in_use_is_named_once(drivers):
    ran = run(*CAPPED, *program(*(f"use({opened(driver)})" for driver in [*drivers, drivers[1], drivers[0]])))
    (line,) = ran.stderr.splitlines()
    assert ran.stdout.splitlines() == ["0 2", "0 0", "0 0", "0 2"]
    assert line.startswith(f"vramp: not in effect for {drivers[1]}")


def test_cuda_is_capped_in_a_program_that_loaded_hip_first(drivers, tmp_path):
    ran = run(*CAPPED, *program(opened(as_driver(HIP_SIMULATOR, tmp_path)), f"use({opened(drivers[0])})"))
    assert ran.stdout == "0 2\n" and "libamdhip64" in ran.stderr


@pytest.fixture(params=["at its first call", "as it is loaded"])
def wsl(request, tmp_path):
    """WSL has the loader twice, as two files."""
    real = as_driver(SIMULATOR, tmp_path / "drivers")
    real = real.rename(real.with_name("libcuda.so.1.1"))
    lazily = request.param == "at its first call"
    return [wsl_loader(tmp_path / "lib", real, name, lazily) for name in ("libcuda.so.1", "libcuda.so")]


@pytest.mark.parametrize("libcudart_first", [False, True])
@pytest.mark.parametrize("before", ["", "import vramp; vramp.init()"])
def test_on_wsl_each_call_is_counted_once_however_it_was_found(wsl, libcudart_first, before):
    uses = [f"use({opened(loader)}, {(index == 0) == libcudart_first})" for index, loader in enumerate(wsl * 2)]
    lines = [before, *uses, "import vramp; print(vramp.stats().plain_allocations, vramp.stats().refusals)"]
    assert output(*CAPPED, *program(*lines), LD_LIBRARY_PATH=wsl[0].parent) == "0 2\n" * 4 + "4 4\n"


def test_on_wsl_a_late_load_finds_the_real_driver(wsl):
    lines = [*(f"use({opened(loader)})" for loader in wsl), "import vramp; vramp.init(max_vram='64M')"]
    printed = output(*program(*lines, f"use({opened(wsl[0])}, True)"), VRAMP_LIBRARY=LIBRARY)
    assert printed.splitlines() == ["0 0", "0 0", "0 2"]


@pytest.mark.parametrize("first", ["", "assert loader.cuInit(0) == 0"])
def test_a_loader_whose_driver_cannot_be_found_is_named(tmp_path, first):
    loader = wsl_loader(tmp_path, stub_driver.disguised_simulator(tmp_path))
    ran = run(*CAPPED, *program(f"loader = {opened(loader)}", first, "use(loader, True)"))
    assert ran.stdout == "0 0\n" and ran.stderr.startswith(f"vramp: not in effect for {loader}")


def test_a_driver_that_cannot_be_patched_is_named_as_it_is_loaded(drivers, tmp_path):
    lines = [f"use({opened(drivers[0])})", "import os; sys.stdout.flush(); os._exit(0)"]
    ran = run(*CAPPED, *program(*lines), LD_PRELOAD=stub_driver.obstacles(tmp_path), REFUSE_FIRST=1, REFUSE_LAST=1)
    assert ran.stdout == "0 0\n" and "not in effect" in ran.stderr and "cannot be detoured" in ran.stderr


def test_the_systems_driver_is_capped_where_something_else_takes_the_news_of_loads(drivers, tmp_path):
    (tmp_path / "profiler.c").write_text("void __gmon_start__(void) {}")
    profiler = compile_plain(tmp_path / "profiler.so", "-shared", "-fPIC", "-nostartfiles", tmp_path / "profiler.c")
    variables = {"LD_PRELOAD": profiler, "LD_LIBRARY_PATH": drivers[0].parent}
    assert output(*CAPPED, *program("use(ctypes.CDLL('libcuda.so.1'))"), **variables) == "0 2\n"
    missed = run(*CAPPED, *program(f"use({opened(drivers[1])})"), **variables)
    assert missed.stdout == "0 0\n" and f"not in effect for {drivers[1]}" in missed.stderr


def test_the_driver_that_is_named_is_the_one_that_is_managed(drivers):
    ran = run(*CAPPED, *program(*(f"use({opened(driver)})" for driver in drivers)), VRAMP_DRIVER=drivers[1])
    assert ran.stdout == "0 0\n0 2\n" and f"{drivers[0]}, whose memory has no cap: --driver" in ran.stderr


def test_naming_wsls_loader_names_the_driver_behind_it(wsl):
    assert output(*CAPPED, *program(f"use({opened(wsl[0])}, True)"), VRAMP_DRIVER=wsl[0]) == "0 2\n"


def test_a_cuda_program_is_told_when_hip_was_chosen(drivers):
    ran = run(*CAPPED, *program(f"use({opened(drivers[0])})"), VRAMP_DRIVER="hip")
    assert ran.stdout == "0 0\n" and "names another driver" in ran.stderr


def test_a_driver_in_a_namespace_of_its_own_is_named(drivers):
    lines = [f"assert ctypes.CDLL(None).dlmopen(ctypes.c_long(-1), {bytes(drivers[0])}, 2)"]
    assert "dlmopen" in run(*CAPPED, *program(*lines)).stderr
