"""How the command and the package find the library, wherever it was installed."""

import os
import re
import shutil
import sys

import pytest
from support import COMMAND, HEADER, LIBRARY, ROOT, SIMULATOR, install, output, python, run

VERSION = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
COUNTS_ITS_ALLOCATION = """
    import simulated, vramp
    simulated.start().cuMemAlloc_v2(4096)
    print(vramp.stats().plain_allocations)
"""


def paths(command, **variables):
    return dict(line.split(maxsplit=1) for line in output(command, "paths", **variables).splitlines())


def test_the_command_the_library_and_the_package_have_one_version():
    assert output(COMMAND, "--version") == f"vramp {VERSION}\n"
    assert output(*python("import vramp; print(vramp.version())"), VRAMP_LIBRARY=LIBRARY) == f"{VERSION}\n"


def test_a_folder_of_built_files(tmp_path):
    command, *files = install(tmp_path, COMMAND, LIBRARY, HEADER, SIMULATOR)
    assert paths(command) == dict(zip(["library", "header", "simulator"], map(str, files)))
    assert output(command, "paths", "header") == f"{tmp_path / 'vramp.h'}\n"


def test_the_build_folder_of_a_source_tree(tmp_path):
    (command,) = install(tmp_path / "target" / "debug", COMMAND)
    (command.parent / "deps").mkdir()
    (header,) = install(tmp_path / "include", HEADER)
    assert output(command, "paths", "header") == f"{header}\n"


@pytest.mark.parametrize("site", ["lib/python3.12/site-packages", "lib/python3/dist-packages", "."])
def test_the_package_that_pip_installed_with_the_command(site, tmp_path):
    (command,) = install(tmp_path / "bin", COMMAND)
    for folder, version in [("lib/python3.10/site-packages", "0.0.1"), (site, VERSION)]:
        (tmp_path / folder / f"vramp-{version}.dist-info").mkdir(parents=True)
        library, simulator = install(tmp_path / folder / "vramp", LIBRARY, SIMULATOR)
        (header,) = install(library.parent / "include", HEADER)
    assert paths(command) == {"library": str(library), "header": str(header), "simulator": str(simulator)}


def test_an_editable_install(tmp_path):
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    (command,) = install(tmp_path / "venv" / "bin", COMMAND)
    library, _ = install(tmp_path / "python" / "vramp", LIBRARY, ROOT / "python" / "vramp" / "__init__.py")
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "vramp.pth").write_text(str(tmp_path / "python"))
    assert output(command, "paths", "library") == f"{library}\n"


def test_the_variable_overrides_the_library_beside_the_command(tmp_path):
    (library,) = install(tmp_path, LIBRARY)
    printed = output(COMMAND, "run", "printenv", "LD_PRELOAD", cwd=tmp_path, VRAMP_LIBRARY="libvramp.so")
    assert printed == f"{library}\n"


def test_a_missing_library_is_explained(tmp_path):
    (alone,) = install(tmp_path, COMMAND)
    for command, variables in [(alone, {}), (COMMAND, {"VRAMP_LIBRARY": tmp_path / "absent.so"})]:
        for arguments, status in [(["run", "true"], 125), (["paths"], 1)]:
            result = run(command, *arguments, **variables)
            assert result.returncode == status and "VRAMP_LIBRARY" in result.stderr


@pytest.mark.parametrize("name", ["with space", "with:colon", "with$LIB"])
def test_a_path_that_ld_preload_cannot_hold_works_for_children_too(name, tmp_path):
    command, *_ = install(tmp_path / name, COMMAND, LIBRARY, SIMULATOR)
    parent = python("import subprocess, sys; subprocess.run(sys.argv[1:], cwd='/', check=True)")
    arguments = [command, "run", "--simulate", "1G", "--", *parent, *python(COUNTS_ITS_ALLOCATION)]
    # The second run finds the links already there.
    assert [output(*arguments, TMPDIR=tmp_path) for _ in range(2)] == ["1\n", "1\n"]


def test_links_are_not_kept_where_others_could_replace_them(tmp_path):
    command, _ = install(tmp_path / "with space", COMMAND, LIBRARY)
    folder = tmp_path / f"vramp-{os.geteuid()}"
    folder.mkdir()
    folder.chmod(0o777)
    result = run(command, "run", "true", TMPDIR=tmp_path)
    assert result.returncode == 125 and "not a private folder" in result.stderr


def test_the_package_prefers_the_variable_to_its_own_copy(tmp_path):
    shutil.copytree(ROOT / "python" / "vramp", tmp_path / "vramp", ignore=shutil.ignore_patterns("*.so"))
    program = python("""
        import vramp
        vramp.version()
        print(*{line.split(maxsplit=5)[-1] for line in open("/proc/self/maps") if "libvramp" in line}, end="")
    """)
    assert "install the package with pip" in run(*program, cwd=tmp_path).stderr
    (own,) = install(tmp_path / "vramp", LIBRARY)
    assert output(*program, cwd=tmp_path) == f"{own}\n"
    assert output(*program, cwd=tmp_path, VRAMP_LIBRARY=LIBRARY) == f"{LIBRARY}\n"
    assert "check VRAMP_LIBRARY" in run(*program, cwd=tmp_path, VRAMP_LIBRARY="absent.so").stderr
    assert "is not vramp" in run(*program, cwd=tmp_path, VRAMP_LIBRARY=SIMULATOR).stderr
