"""Injection, and what else Windows does in its own way."""

import json
import shutil
import subprocess
import sys

import pytest
from support import (
    BUILD,
    COMMAND,
    LIBRARY,
    MIB,
    ROOT,
    SIMULATOR,
    as_driver,
    environment,
    install,
    output,
    python,
    run,
    simulated,
)

TOTAL = "import simulated; print(simulated.start().cuMemGetInfo_v2()[1] >> 20)"
CAPPED = simulated("--max-vram", "64M")


@pytest.fixture(scope="module")
def virtual_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("virtual") / "with space é"
    output(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "Scripts" / "python.exe"


def start(*arguments, **options):
    return subprocess.Popen([*map(str, arguments)], env=environment(), stdout=subprocess.PIPE, text=True, **options)


def test_arguments_arrive_intact():
    arguments = ["two words", 'a "quoted" one', "", "C:\\ends with\\", 'back\\"slash', "naïve 模型 🙂", "%PATH% & ^|*"]
    printed = output(*simulated(), *python("import json, sys; print(json.dumps(sys.argv[1:]))"), *arguments)
    assert json.loads(printed) == arguments


@pytest.mark.parametrize("code", [0, 3, 300, 0xC0000005])
def test_the_exit_code_is_passed_on(code):
    assert run(*simulated(), *python(f"import ctypes; ctypes.windll.kernel32.ExitProcess({code})")).returncode == code


def test_a_missing_program_and_a_wrong_library_are_named():
    missing = run(*simulated(), "no-such-program")
    assert (missing.returncode, missing.stderr) == (127, "vramp: no-such-program: command not found\n")
    wrong = run(*simulated(), *python("print('ran')"), VRAMP_LIBRARY=SIMULATOR)
    assert (wrong.returncode, wrong.stdout) == (125, "") and "not vramp's library" in wrong.stderr


def test_a_program_that_imports_the_driver_is_hooked_and_so_is_its_suspended_child():
    program = BUILD / "program.exe"
    if not program.exists():
        pytest.skip("program.c has not been built")
    assert output(*CAPPED, program).split() == [str(64 * MIB)] * 2


def test_the_driver_behind_a_loader_is_the_one_that_is_hooked():
    loader = BUILD / "loader.dll"
    if not loader.exists():
        pytest.skip("loader.c has not been built")
    source = f"""
        import ctypes, cuda_driver, vramp
        ctypes.CDLL({str(SIMULATOR)!r})
        cuda, total = cuda_driver.Driver({str(loader)!r}), ctypes.c_size_t()
        vramp.init(max_vram="64M"), cuda.cuInit(0)
        found = cuda.cuGetProcAddress(b"cuDeviceTotalMem", 3020, 0)
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(found)(ctypes.byref(total), 0)
        print(total.value >> 20, cuda.cuDeviceTotalMem_v2(0) >> 20)
    """
    assert output(*python(source), VRAMP_LIBRARY=LIBRARY, VRAMP_DRIVER=loader) == "64 64\n"


def test_the_python_behind_a_virtual_environments_launcher_is_followed(virtual_python):
    launcher = start(virtual_python, "-c", "import os; print(os.getpid())")
    assert int(launcher.communicate()[0]) != launcher.pid, "this Python has no launcher"
    assert output(*CAPPED, virtual_python, "-c", TOTAL) == "64\n"


def test_the_library_may_lie_anywhere_and_grandchildren_get_it(tmp_path):
    library, _ = install(tmp_path / "my 模型 folder", LIBRARY, SIMULATOR)
    inner = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {TOTAL!r}])"
    assert output(*CAPPED, *python(inner), VRAMP_LIBRARY=library) == "64\n"


def test_statistics_are_written_though_other_threads_are_allocating(tmp_path):
    source = """
        import os, threading, simulated
        cuda = simulated.start()
        context, busy = cuda.cuCtxGetCurrent(), threading.Event()
        def churn():
            cuda.cuCtxSetCurrent(context)
            while True:
                cuda.cuMemFree_v2(cuda.cuMemAlloc_v2(4096)), busy.set()
        threading.Thread(target=churn).start()
        busy.wait()
        os._exit(0)
    """
    output(*simulated("--stats", tmp_path / "stats.json"), *python(source), VRAMP_WATCH=1)
    assert json.loads((tmp_path / "stats.json").read_text())["devices"][0]["plain_allocations"] > 0


def test_ctrl_c_reaches_the_program_whose_exit_code_counts():
    source = """
        import ctypes, sys, time
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        try:
            ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
            for _ in range(200):
                time.sleep(0.1)
        except KeyboardInterrupt:
            time.sleep(0.5)
            sys.exit(42)
    """
    shell = """
        import ctypes, signal, subprocess, sys
        signal.signal(signal.SIGINT, lambda *_: None)
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        sys.exit(subprocess.call(sys.argv[1:]))
    """
    # In a console of its own, so that the tests do not hear it.
    console = start(*python(shell), *simulated(), *python(source), creationflags=subprocess.CREATE_NO_WINDOW)
    assert console.wait(120) == 42


def test_killing_the_command_kills_the_program():
    command = start(*simulated(), *python("import time; print('up', flush=True); time.sleep(20); print('survived')"))
    assert command.stdout.readline() == "up\n"
    command.kill()
    assert command.stdout.read() == ""


def test_ctypes_attaches_while_other_threads_call_the_driver(tmp_path):
    source = f"""
        import ctypes, threading, simulated, vramp
        ctypes.CDLL({str(as_driver(SIMULATOR, tmp_path))!r})
        cuda = simulated.start()
        context, done = cuda.cuCtxGetCurrent(), threading.Event()
        def churn():
            cuda.cuCtxSetCurrent(context)
            while not done.is_set():
                cuda.cuMemFree_v2(cuda.cuMemAlloc_v2(4096))
        threads = [threading.Thread(target=churn, daemon=True) for _ in range(4)]
        [thread.start() for thread in threads]
        vramp.init(max_vram="64M")
        print(cuda.cuMemGetInfo_v2()[1] >> 20)
        done.set(), [thread.join() for thread in threads]
        print(cuda.simulator["violations"])
    """
    assert output(*python(source), VRAMP_LIBRARY=LIBRARY).split() == ["64", "0"]


def test_comfyui_is_switched_by_a_flag_or_for_a_whole_environment(virtual_python, tmp_path):
    # As pip lays it out.
    [command], site = install(tmp_path / "Scripts", COMMAND), tmp_path / "Lib" / "site-packages"
    install(shutil.copytree(ROOT / "python" / "vramp", site / "vramp"), LIBRARY, SIMULATOR)
    (site / f"vramp-{output(command, '--version').split()[1]}.dist-info").mkdir()
    probe = [virtual_python, "-c", "import comfy_aimdo.control as control; print(control.init())"]
    assert run(*probe).returncode == 1
    assert output(command, "run", "--simulate", "1G", "--comfyui", "--", *probe) == "True\n"
    assert "enabled" in output(command, "comfyui", "enable", "--python", virtual_python)
    assert output(*probe, PYTHONPATH=site) == "True\n"
    assert "disabled" in output(command, "comfyui", "disable", "--python", virtual_python)
    assert run(*probe).returncode == 1


def test_comfyui_is_told_whether_a_file_is_on_a_fast_disk(tmp_path):
    (tmp_path / "模型.bin").touch()
    source = f"""
        from comfy_aimdo import storage
        from pathlib import Path
        path = Path({str(tmp_path)!r}, "模型.bin")
        print(storage.fast_disk(path), storage.fast_disk(path.with_name("absent")))
        storage.NVME = storage._bus_under(str(path))
        print(storage.fast_disk(bytes(path)))
    """
    # Wine calls every disk SCSI.
    assert output(*python(source), PYTHONPATH=ROOT / "python" / "vramp" / "compat").split() == ["False", "None", "True"]


def test_open_files_keep_their_position_and_their_rights(tmp_path):
    path = tmp_path / "模型.bin"
    path.write_bytes(bytes(range(256)) * 32768)
    source = f"""
        import simulated, vramp
        cuda = simulated.start()
        address, into = cuda.cuMemAlloc_v2(8 << 20), bytearray(6 << 20)
        with open({str(path)!r}, "rb", buffering=0) as file, vramp.File({str(path)!r}) as source:
            file.seek(7)
            vramp.read_descriptor(file, into, offset=2)
            source.upload(address, offset=2)
            print(file.tell(), into[-1], vramp.compare(address, into))
            try:
                vramp.write_descriptor(file, b"x")
            except vramp.Error as error:
                print(error.code.name, "模型.bin" in str(error))
    """
    assert output(*simulated(), *python(source)).split() == ["7", "1", "True", "FILE", "True"]


def test_the_host_budget_follows_the_systems_figures():
    source = """
        import ctypes, simulated, vramp
        simulated.start().cuMemAlloc_v2(1)
        status = (ctypes.c_uint64 * 8)(64)
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        print(vramp.stats().max_host_bytes / min(status[2], status[4]))
    """
    assert 0.65 <= float(output(*simulated(), *python(source))) <= 0.85


def test_sharing_with_another_process_is_refused_with_advice():
    source = "import simulated; cuda = simulated.start(); print(cuda.status.cuIpcGetMemHandle(cuda.cuMemAlloc_v2(9)))"
    result = run(*simulated(), *python(source))
    assert result.stdout == "801\n" and "use --mode count" in result.stderr


def test_the_demo_runs():
    assert "Verified" in output(COMMAND, "demo", "--simulate")
