"""The package's declarations, the header and the library's exports all agree."""

import ctypes
import os
import re

import pytest
from support import HEADER, LIBRARY, compile_c, output, tool

import vramp
from vramp import _abi, _stats

CODE = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
FUNCTIONS = dict(re.findall(r"^(?:enum vramp_error_t |const char \*)(vramp_\w+)\((.*?)\);", CODE, re.M | re.S))
PROMISES = HEADER.parents[1] / "tests" / "abi.txt"
PARAMETER_NAME = r"(?<=[ *])\w+(?=,|\);|$)"
STRUCTS = {
    "vramp_settings_t": _abi.Settings,
    "vramp_region_options_t": _abi.RegionOptions,
    "vramp_model_options_t": _abi.ModelOptions,
    "vramp_problem_t": _abi.Problem,
    "vramp_drop_t": _abi.Drop,
    "vramp_source_t": _abi.Source,
    "vramp_model_stats_t": _stats.STRUCTS[vramp.ModelStats],
    "vramp_estimate_t": _stats.STRUCTS[vramp.Estimate],
    "vramp_stats_t": _stats.STRUCTS[vramp.Stats],
    "vramp_region_stats_t": _stats.STRUCTS[vramp.RegionStats],
    "vramp_graph_stats_t": _stats.STRUCTS[vramp.GraphStats],
}


def according_to_c(expressions, folder):
    lines = "".join(f'printf("%zu\\n", (size_t)({expression}));' for expression in expressions)
    (folder / "probe.c").write_text(f"#include <stdio.h>\n#include <vramp.h>\nint main(void) {{ {lines} }}")
    return dict(zip(expressions, map(int, output(compile_c(folder / "probe.c", folder / "probe")).split())))


def test_structs_have_the_headers_layout(tmp_path):
    assert set(re.findall(r"typedef struct (\w+) \{", CODE)) == set(STRUCTS)
    expected = {}
    for name, struct in STRUCTS.items():
        expected[f"sizeof({name})"] = ctypes.sizeof(struct)
        for field, kind in struct._fields_:
            expected[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            expected[f"sizeof((({name} *)0)->{field})"] = ctypes.sizeof(kind)
    assert according_to_c(expected, tmp_path) == expected


def test_constants_have_the_headers_values(tmp_path):
    expected = {f"VRAMP_ERROR_{code.name}" if code else "VRAMP_OK": code for code in vramp.ErrorCode}
    assert set(expected) == set(re.findall(r"(VRAMP_\w+) = \d+", CODE))
    expected |= {f"VRAMP_PAGE_{flag.name}": flag for flag in vramp.PageFlags}
    expected |= {
        f"VRAMP_{name}": getattr(_abi, name)
        for name in (
            "GRAPH_STRICT",
            "GRAPH_SERIAL_CAPTURES",
            "REGION_PAGE_OUT_IN_HOOKS",
            "SOURCE_NEVER_LOCK",
            "SOURCE_COPY",
        )
    }
    assert according_to_c(expected, tmp_path) == expected


def test_functions_have_the_headers_parameters(tmp_path):
    assert set(FUNCTIONS) == {*_abi.PARAMETERS, *_abi.TEXT_FUNCTIONS}
    in_c = {name: re.findall(r"\s*([^,]*?[ *])\w+(?:,|$)", FUNCTIONS[name]) for name in _abi.PARAMETERS}
    sizes = according_to_c(
        [f"sizeof({kind})" for kind in {kind for kinds in in_c.values() for kind in kinds}], tmp_path
    )
    for name, kinds in _abi.PARAMETERS.items():
        assert [sizes[f"sizeof({kind})"] for kind in in_c[name]] == list(map(ctypes.sizeof, kinds)), name


def test_every_export_is_in_the_header_or_is_for_the_system():
    exports = {line.split()[-1] for line in output(tool("nm"), "-D", "--defined-only", LIBRARY).splitlines()}
    # The dynamic loader's entry is not for programs to call.
    assert exports - {
        "vramp_on_load",
        "vramp_map_without_replacing",
        "__gmon_start__",
        "__asan_default_options",
    } == set(FUNCTIONS)


@pytest.mark.parametrize(("compiler", "language", "standard"), [("cc", "c", "c99"), ("c++", "c++", "c++11")])
def test_the_header_compiles_alone(compiler, language, standard):
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only"]
    assert output(tool(compiler), "-x", language, f"-std={standard}", *strict, HEADER) == ""


def present_interface(folder):
    """One line for each thing that a compiled program depends on. A struct's size is not one, since it can grow."""
    functions = re.findall(r"^(enum vramp_error_t |const char \*)(vramp_\w+)\((.*?)\);", CODE, re.M | re.S)
    lines = [f"{result}{name}({re.sub(PARAMETER_NAME, '', listed)})" for result, name, listed in functions]
    lines += [re.sub(PARAMETER_NAME, "", line) for line in re.findall(r"^typedef [^{]*?;", CODE, re.M)]
    values = re.findall(r"(VRAMP_\w+) = \d+", CODE) + re.findall(r"#define (VRAMP_\w+) \S", CODE)
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", CODE, re.S):
        fields = re.findall(r"([^;]*?)(\w+);", body)
        lines += [f"{kind}{name}.{field}" for kind, field in fields]
        values += [f"offsetof({name}, {field})" for _, field in fields]
    # Programs step through an array of these.
    values.append("sizeof(vramp_drop_t)")
    lines += [f"{expression} = {value}" for expression, value in according_to_c(values, folder).items()]
    return {" ".join(line.split()) for line in lines}


def test_every_macro_has_the_prefix():
    assert {name.split("_")[0] for name in re.findall(r"#define (\w+)", CODE)} == {"VRAMP"}


def test_all_that_has_been_promised_still_holds(tmp_path):
    present, promised = present_interface(tmp_path), set(PROMISES.read_text().splitlines())
    assert promised - present == set(), "these break programs that were built against an earlier release"
    if os.environ.get("UPDATE_ABI"):
        PROMISES.write_text("".join(f"{line}\n" for line in sorted(present)))
    else:
        assert present - promised == set(), "these are new; UPDATE_ABI=1 adds them to the promises"
