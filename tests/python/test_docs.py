"""The docs' snippets run, their links lead somewhere, and they list each error code once."""

import json
import os
import re
import runpy
import shlex
import shutil
import sys

import pytest
import snippets
from support import BUILD, COMMAND, HIP_SIMULATOR, LIBRARY, ROOT, SIMULATOR, output, python, run, tool

import vramp

STAND_IN = "import simulated, vramp; simulated.start().cuMemAlloc_v2(1 << 20); assert vramp.stats().held_bytes"
# These build the project, run its suites or need a GPU, so running them here would never end or never start.
OWN_TOOLS = re.compile(r"(LD_PRELOAD=\S+ )?(pip|cargo|pytest|(python )?scripts/\S+) ")
C_GUIDE = ROOT / "docs/guides/c-engine.md"


def is_own_tool(line):
    return bool(OWN_TOOLS.match(line + " "))


def commands(block):
    return [line for line in block.splitlines() if line and not is_own_tool(line)]


def test_every_python_snippet_has_a_frame():
    phrases = [*snippets.ON_THE_SIMULATOR, *snippets.ON_A_GPU]
    assert [text for text in snippets.blocks("python") if not any(snippets.has(text, each) for each in phrases)] == []
    for phrase, frame in snippets.ON_A_GPU.items():
        compile(snippets.program(phrase, frame), phrase, "exec")


@pytest.mark.parametrize("phrase", snippets.ON_THE_SIMULATOR)
def test_a_python_snippet_runs(phrase, tmp_path):
    source = snippets.program(phrase, snippets.ON_THE_SIMULATOR[phrase])
    output(COMMAND, "run", "--simulate", "1G", "--", *python(source), cwd=tmp_path)


@pytest.mark.parametrize("block", [block for block in snippets.blocks("sh") if commands(block)], ids=lambda b: b[:40])
def test_a_shell_snippet_runs(block, tmp_path):
    for name in ("train", "main", "generate"):
        (tmp_path / f"{name}.py").write_text(STAND_IN)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = "\n".join(commands(block))
    if "/path/to/comfyui" in script:
        output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
        script = script.replace("/path/to/comfyui", str(tmp_path))
    driver = HIP_SIMULATOR if "libamdhip64" in script else SIMULATOR
    if driver == HIP_SIMULATOR:
        script = re.sub(r"\S+/libamdhip64.so", str(driver), script)
        (tmp_path / "train.py").write_text("import vramp; vramp.init()")
    if "scripts/install" in block:
        output(ROOT / "scripts" / "install", "--prefix", tmp_path / ".local", VRAMP_BUILD_DIR=BUILD)
    variables = {"HOME": tmp_path, "VRAMP_DRIVER": driver, "LD_PRELOAD": driver, "VRAMP_LIBRARY": LIBRARY}
    path = os.pathsep.join([str(BUILD), os.path.dirname(sys.executable), os.environ["PATH"]])
    finished = run(tool("bash"), "-euc", script, cwd=tmp_path, PATH=path, **variables)
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_the_scripts_that_snippets_name_exist():
    words = [word for block in snippets.blocks("sh") for word in shlex.split(block, comments=True)]
    scripts = [word for word in words if word.startswith("scripts/")]
    assert scripts and [name for name in scripts if not os.access(ROOT / name, os.X_OK)] == []


def test_the_c_declarations_compile_and_link(tmp_path):
    [declarations] = snippets.blocks("c", [page for page in snippets.PAGES if page != C_GUIDE])
    body = 'int main(void) { return vramp_sim_set("no such key", 0) != 1 || vramp_sim_get("none") != UINT64_MAX; }'
    (tmp_path / "main.c").write_text(f"#include <stdint.h>\n{declarations}{body}")
    output(tool("cc"), tmp_path / "main.c", SIMULATOR, "-o", tmp_path / "main")
    output(tmp_path / "main", LD_PRELOAD=SIMULATOR)


def test_the_c_guides_snippets_run(tmp_path):
    (tmp_path / "snippets.h").write_text("\n".join(snippets.blocks("c", [C_GUIDE])))
    flags = ["-Wall", "-Werror", f"-I{tmp_path}", f"-I{ROOT / 'include'}", "-o", tmp_path / "main"]
    output(tool("cc"), *flags, ROOT / "tests/python/programs/c_guide.c", LIBRARY, SIMULATOR)
    output(COMMAND, "run", "--simulate", "1G", "--", tmp_path / "main", cwd=tmp_path)


def test_the_statistics_file_has_the_fields_shown(tmp_path):
    [shown] = map(json.loads, snippets.blocks("json"))
    output(COMMAND, "run", "--simulate", "1G", "--stats", tmp_path / "stats", "--", *python(STAND_IN))
    written = json.loads((tmp_path / "stats").read_text())
    assert shown.keys() == written.keys() and shown["version"] == written["version"]
    assert shown["devices"][0].keys() - written["devices"][0].keys() == {"..."}


@pytest.mark.parametrize("page", sorted({*snippets.PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], name


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md")]
    assert [page for page in pages if f"]({page})" not in readme] == []


def test_the_plot_shows_its_table():
    assert runpy.run_path(ROOT / "benches/plot.py")["drawing"]() == (ROOT / "docs/performance.svg").read_text()


def test_each_error_code_has_one_row():
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \|", (ROOT / "docs/reference/c-api.md").read_text(), re.MULTILINE)
    assert [(name, int(number)) for name, number in rows] == [(code.name, code) for code in vramp.ErrorCode if code]


def test_each_promise_names_tests_that_exist():
    promises = re.findall(r"^\| \d\. .* \| (.*) \|$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    files = [*(ROOT / "tests/behaviour").rglob("*.rs"), *(ROOT / "tests/python").glob("*.py")]
    sources = "".join(file.read_text() for file in [*files, ROOT / "src/process/interleavings.rs"])
    named = {name for row in promises for name in re.findall(r"`(\w+)`", row)}
    assert len(promises) == 7 and named - set(re.findall(r"(?:fn|def) (\w+)\(", sources)) == set()


def test_the_paths_that_contributors_are_sent_to_exist():
    pages = [ROOT / "CONTRIBUTING.md", *snippets.PAGES]
    paths = {path for page in pages for path in re.findall(r"`((?:src|sim|tests)/[\w./]+)`", page.read_text())}
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
