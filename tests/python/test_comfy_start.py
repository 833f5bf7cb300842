"""How ComfyUI comes to import vramp's `comfy_aimdo`, and what starting it may not do."""

import shutil
import sys

import pytest
from support import COMMAND, COMPAT, IMPORT_PATH, LIBRARY, ROOT, SIMULATOR, install, output, python, run, simulated

MODULES = "control model_vbar vram_buffer host_buffer model_mmap malloc_graph storage _version"
WHOSE = "import comfy_aimdo.control as control; print(getattr(control, 'WHOSE', None) or control.init() and 'vramp')"


def original_in(folder):
    (folder / "comfy_aimdo").mkdir(parents=True)
    (folder / "comfy_aimdo" / "control.py").write_text("WHOSE = 'original'")


def test_it_imports_and_starts_with_no_driver_and_leaves_pytorch_alone():
    program = f"""
        import ctypes, importlib, logging, os, sys
        import comfy_aimdo.control as control
        logging.disable()
        modules = [importlib.import_module("comfy_aimdo." + name) for name in {MODULES!r}.split()]
        assert modules[1].lib is None and control.devctxs == []
        control.analyze()
        assert control.init(simple_vram_headroom=None, nvml_pressure=True) and control.init(None, 5)
        for module in modules:
            importlib.reload(module)
        assert control.lib is modules[1].lib is not None and control.get_simple_vram_headroom() == 5
        assert hasattr(sys.modules["comfy_aimdo"], "malloc_graph") and "torch" not in sys.modules
        print([name for name in os.environ if name.startswith("PYTORCH")])
        if "libcuda" not in open("/proc/self/maps").read():
            assert control.init_devices([0]) is False
    """
    assert output(*python(program), PYTHONPATH=COMPAT, VRAMP_LIBRARY=LIBRARY) == "[]\n"


def test_a_missing_library_is_false_and_explained_and_the_vendor_is_pytorchs(tmp_path):
    program = python("import comfy_aimdo.control as control; print(control.detect_vendor(), control.init())")
    result = run(*program, PYTHONPATH=COMPAT, VRAMP_LIBRARY=tmp_path / "absent.so")
    assert result.stdout.endswith(" False\n") and "VRAMP_LIBRARY" in result.stderr
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise ImportError")
    for text, expected in [("cuda: Optional[str] = '13.0'\nhip = None", "cuda True"), ("hip = '7.1'", "rocm True")]:
        (tmp_path / "torch" / "version.py").write_text(text)
        assert run(*program, PYTHONPATH=f"{COMPAT}:{tmp_path}", VRAMP_LIBRARY=LIBRARY).stdout == f"{expected}\n"


@pytest.mark.parametrize("preloaded", [False, True])
def test_devices_are_chosen_after_init_and_paging_works_however_it_was_loaded(preloaded):
    program = python("""
        import logging, os, sys
        import comfy_aimdo.control as control
        control.init()
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        import simulated
        from comfy_aimdo.model_vbar import ModelVBAR, vbar_fault, vbar_unpin
        cuda = simulated.start()
        earlier = cuda.cuMemAlloc_v2(1 << 20)
        logging.basicConfig(level="INFO", format="%(message)s", stream=sys.stdout)
        control.set_log_critical()
        assert control.init_devices(iter([(0, 0)]))
        vbar = ModelVBAR(8 << 30, 0)
        vbar_fault(weight := vbar.alloc(1 << 30)), vbar_unpin(weight)
        cuda.cuMemFree_v2(earlier), cuda.cuMemAlloc_v2(1792 << 20)
        print(vbar.get_nr_pages(), vbar.loaded_size())
    """)
    loaded = {"LD_PRELOAD": SIMULATOR, "VRAMP_SIM_DEVICES": f"{1 << 30},{2 << 30}", "VRAMP_LIBRARY": LIBRARY}
    if preloaded:
        printed = output(*simulated("--comfyui", size="1G,2G"), *program)
    else:
        printed = output(*program, PYTHONPATH=":".join([str(COMPAT), *IMPORT_PATH[1:]]), **loaded)
    active, figures = printed.splitlines()
    assert active.startswith("vramp ") and "is active" in active and figures == "64 0"


def test_each_log_level_lets_through_what_is_as_grave_or_graver():
    program = """
        import logging
        from comfy_aimdo import _session, control
        for name in "none critical error warning info debug verbose vverbose".split():
            getattr(control, "set_log_" + name)()
            levels = logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG
            print(sum(map(_session.log.isEnabledFor, levels)), end=" ")
    """
    assert output(*python(program), PYTHONPATH=COMPAT).split() == ["0", "1", "2", "3", "4", "5", "5", "5"]


def test_the_flag_puts_it_before_the_original_and_leaving_it_out_goes_back(tmp_path):
    original_in(tmp_path)
    for options, variables, whose in [
        (["--comfyui"], {}, "vramp"),
        ([], {"VRAMP_COMFYUI": 1}, "vramp"),
        ([], {}, "original"),
    ]:
        assert output(COMMAND, "run", *options, "--", *python(WHOSE), PYTHONPATH=tmp_path, **variables) == f"{whose}\n"
    assert run(COMMAND, "run", "true", VRAMP_COMFYUI="maybe").returncode == 2


@pytest.fixture
def environment(tmp_path):
    """The Python of an environment that has the original and no vramp."""
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    original_in(*tmp_path.glob("venv/lib/*/site-packages"))
    return tmp_path / "venv" / "bin" / "python"


@pytest.mark.parametrize("name", ["plain", 'it\'s "odd": \u00e9\n'])
def test_enabling_lasts_under_an_isolated_python_until_it_is_disabled_or_removed(environment, tmp_path, name):
    home = tmp_path / name
    shutil.copytree(ROOT / "python" / "vramp", home, ignore=shutil.ignore_patterns("*.so"))
    command, _ = install(home, COMMAND, LIBRARY)
    before = set(tmp_path.glob("venv/lib/*/site-packages/*"))

    def switch(action):
        printed = output(command, "comfyui", action, "--python", environment)
        assert str(environment) in printed
        return printed.split()[2], output(environment, "-I", "-c", WHOSE).strip()

    actions = ["status", "enable", "enable", "status", "disable", "disable"]
    assert list(map(switch, actions)) == [
        ("disabled", "original"),
        *[("enabled", "vramp")] * 3,
        *[("disabled", "original")] * 2,
    ]
    assert set(tmp_path.glob("venv/lib/*/site-packages/*")) == before
    assert output(command, "run", "--comfyui", "--", environment, "-c", WHOSE, TMPDIR=tmp_path) == "vramp\n"
    switch("enable")
    shutil.rmtree(home)
    assert output(environment, "-I", "-c", WHOSE) == "original\n"


def test_a_library_outside_the_package_is_found_too(environment):
    output(COMMAND, "comfyui", "enable", "--python", environment)
    assert output(environment, "-I", "-c", WHOSE) == "vramp\n"


def test_a_python_that_cannot_be_switched_is_explained(environment, tmp_path):
    shutil.rmtree(*tmp_path.glob("venv/lib/*/site-packages"))
    for chosen, reason in [(tmp_path / "absent", "--python"), (environment, "cannot enable it")]:
        result = run(COMMAND, "comfyui", "enable", "--python", chosen)
        assert result.returncode == 1 and reason in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("is_link", [False, True])
def test_a_switch_file_that_vramp_did_not_write_is_left_alone(environment, tmp_path, is_link):
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    switch = site / "vramp-comfyui.pth"
    if is_link:
        switch.symlink_to(tmp_path / "mine")
    switch.write_text("/my/own/folder\n")
    for action in ("enable", "disable"):
        result = run(COMMAND, "comfyui", action, "--python", environment)
        assert result.returncode == 1 and "left alone" in result.stderr
    assert (switch.is_symlink(), switch.read_text()) == (is_link, "/my/own/folder\n")
