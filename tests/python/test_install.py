"""What `scripts/install` leaves is enough to build the examples, and the sdist to build vramp."""

import shlex
import shutil
from pathlib import Path

import pytest
from support import BUILD, ROOT, output, python, run, tool


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved after installing, as a package's is."""
    folder = tmp_path_factory.mktemp("install")
    output(ROOT / "scripts" / "install", "--prefix", folder / "staged", VRAMP_BUILD_DIR=BUILD)
    return (folder / "staged").rename(folder / "my prefix")


def simulated(prefix, *program):
    return output(prefix / "bin" / "vramp", "run", "--simulate", "1G", "--", *program)


def test_the_command_finds_its_files_and_the_library_has_a_soname(prefix):
    assert all(str(prefix) in line for line in output(prefix / "bin" / "vramp", "paths").splitlines())
    assert "soname: [libvramp.so]" in output(tool("readelf"), "--dynamic", prefix / "lib" / "libvramp.so")


def test_a_missing_prefix_is_refused():
    assert [run(ROOT / "scripts" / "install", *words).returncode for words in ([], ["--prefix"], ["--prefix="])] == [
        2
    ] * 3


def test_cmake_builds_the_examples(prefix, tmp_path):
    source, build = shutil.copytree(ROOT / "examples", tmp_path / "source"), tmp_path / "build"
    output(tool("cmake"), "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output(tool("cmake"), "--build", build)
    assert "layer 0" in output(build / "plan_only")
    assert simulated(prefix, build / "page_weights")


def test_pkg_config_builds_with_the_guards_which_let_go_of_everything(prefix, tmp_path):
    flags = shlex.split(
        output(tool("pkg-config"), "--cflags", "--libs", "vramp", PKG_CONFIG_PATH=prefix / "lib/pkgconfig")
    )
    source = shutil.copy(ROOT / "tests" / "python" / "programs" / "guards.cpp", tmp_path)
    strict = ["-std=c++17", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    output(tool("c++"), *strict, source, *flags, prefix / "lib" / "libvramp_sim.so", "-o", tmp_path / "guards")
    assert simulated(prefix, tmp_path / "guards").splitlines() == ["1 0 0", "2 32", "1 1", "0 0", "1"]


def test_the_sdist_has_every_file_that_cargo_reads(tmp_path):
    # An egg-info folder would bring the list of an earlier build.
    built = shutil.ignore_patterns("target", "prebuilt", "*.egg-info", ".*")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=built)
    build = "from setuptools import build_meta; print(build_meta.build_sdist('.'))"
    name = run(*python(build), cwd=source).stdout.split()[-1]
    shutil.unpack_archive(source / name, tmp_path)
    unpacked = tmp_path / name.removesuffix(".tar.gz")

    assert output(tool("cargo"), "metadata", "--no-deps", "--format-version=1", cwd=unpacked)
    read = {Path(file).resolve() for rule in BUILD.glob("*.d") for file in shlex.split(rule.read_text())[1:]}
    assert ROOT / "src" / "lib.rs" in read
    assert [file for file in read if not (unpacked / file.relative_to(ROOT)).exists()] == []
