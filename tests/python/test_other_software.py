"""Sanitizers, other preloads, privileged programs, and processes that run without vramp."""

import shutil

import pytest
from support import COMMAND, LIBRARY, MIB, SIMULATOR, as_driver, output, python, run, simulated, tool

CHECKED_PROGRAM = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef OWN_OPTIONS
const char *__asan_default_options(void) { return "exitcode=7"; }
#endif
int main(int count, char **arguments) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *block;
    int (*init)(int) = dlsym(driver, "cuInit"), (*retain)(void **, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
    int (*use)(void *) = dlsym(driver, "cuCtxSetCurrent"), (*take)(void **, size_t) = dlsym(driver, "cuMemAlloc_v2");
    if (init(0) || retain(&context, 0) || use(context)) return 3;
    printf("%d\\n", take(&block, 100 << 20)), fflush(stdout);
    return ((volatile char *)malloc(1))[count];
}
"""
OPTIONS = "detect_leaks=0:protect_shadow_gap=0"


@pytest.mark.parametrize("way", ["preloaded", "linked", "with its own defaults", "options replaced by a script"])
def test_addresssanitizer_still_finds_an_overrun_and_the_cap_holds(tmp_path, way):
    source, program = tmp_path / "program.c", tmp_path / "program"
    source.write_text(CHECKED_PROGRAM)
    output(tool("gcc"), "-fsanitize=address", *["-DOWN_OPTIONS", "-rdynamic"] * ("own" in way), source, "-o", program)
    variables = {"LD_PRELOAD": output("gcc", "-print-file-name=libasan.so").strip()} if way == "preloaded" else {}
    script = ["env", f"ASAN_OPTIONS={OPTIONS}"] if "script" in way else []
    ran = run(*simulated("--max-vram", "64M"), *script, program, ASAN_OPTIONS=OPTIONS, **variables)
    assert ran.stdout == "2\n" and "heap-buffer-overflow" in ran.stderr


@pytest.mark.parametrize("source", ["int main(void) {}", CHECKED_PROGRAM.replace("return ((", "return 0; ((")])
def test_leaksanitizer_finds_nothing_of_vramps(tmp_path, source):
    (tmp_path / "program.c").write_text(source)
    output(tool("gcc"), "-w", "-fsanitize=leak", tmp_path / "program.c", "-o", tmp_path / "program")
    output(*simulated(), tmp_path / "program")
    output(COMMAND, "run", "--", tmp_path / "program", LD_LIBRARY_PATH=as_driver(SIMULATOR, tmp_path).parent)


@pytest.mark.parametrize(
    "variables",
    [{"NV_SANITIZER_INJECTION_PORT_BASE": 49152}, {"CUDA_INJECTION64_PATH": "/opt/libsanitizer-collection.so"}],
    ids=lambda variables: next(iter(variables)),
)
def test_under_compute_sanitizer_the_driver_serves_and_the_cap_holds(variables):
    source = """
        import simulated
        cuda = simulated.start()
        cuda.cuMemAlloc_v2(100), cuda.cuMemAllocAsync(100, 0)
        print(cuda.simulator["mappings"], cuda.status.cuMemAlloc_v2(100 << 20))
    """
    ran = run(*simulated("--max-vram", "64M"), *python(source), **variables)
    (line,) = ran.stderr.splitlines()
    assert ran.stdout == "0 2\n" and "compute-sanitizer" in line


def test_a_program_that_gains_privileges_is_named(tmp_path):
    program = tmp_path / "privileged"
    shutil.copy(shutil.which("true"), program)
    program.chmod(0o4755)
    ran = run(COMMAND, "run", "--", program.name, PATH=tmp_path)
    assert ran.returncode == 0 and ran.stderr.startswith(f"vramp: not in effect for {program}")


EXPORTER = f"""
    import os, subprocess, sys, simulated
    cuda = simulated.start()
    block = cuda.cuMemAlloc_v2({MIB})
    handle = bytes(cuda.cuIpcGetMemHandle(block))
    importer = f'''if True:
        import cuda_driver, simulated
        handle = cuda_driver.IpcHandle.from_buffer_copy({{handle}})
        print(simulated.start().status.cuIpcOpenMemHandle_v2(handle, 1))'''
    subprocess.run([sys.executable, "-c", importer], env=os.environ | {{"LD_PRELOAD": sys.argv[1]}})
    if sys.argv[2] == "frees and is killed":
        cuda.cuMemFree_v2(block)
        os._exit(0)
"""


@pytest.mark.parametrize("ending", ["exits", "frees and is killed"])
def test_an_exporter_names_the_way_out_only_if_nobody_could_open_its_memory(ending):
    missed = run(*simulated(), *python(EXPORTER), SIMULATOR, ending, VRAMP_EXPLAIN=1)
    (line,) = missed.stderr.splitlines()
    assert missed.stdout == "1\n" and "--mode count" in line
    assert output(*simulated(), *python(EXPORTER), f"{LIBRARY}:{SIMULATOR}", ending, VRAMP_EXPLAIN=1) == "0\n"
