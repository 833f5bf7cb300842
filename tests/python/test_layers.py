"""Imports run one way: down the layers that src/lib.rs lists, and in no circle between the files of any folder."""

import ast
import graphlib
import os
import re
from collections import defaultdict
from itertools import pairwise

import pytest
from support import ROOT

COMMENT_OR_TEXT = re.compile(r'path = "[^"]*"|(//[^\n]*|r#".*?"#|"(?:\\.|[^"\\])*"|\'\\?"\')', re.S)
TEST_MODULE = re.compile(r"^( *)#\[cfg\((?:all\()?test\b[^\n]*\s*(?:pub\S* )?mod \w+(?:;| \{.*?^\1\})", re.S | re.M)
INLINE_MODULE = re.compile(r"^(?:pub\S* )?mod \w+ \{.*?^\}", re.S | re.M)
MODULE = re.compile(r"((?:#\[[^\n]*\]\s*)*)(?:pub\S* )?mod (\w+);")
USE = re.compile(r"(pub\S* )?\buse ([^;]+);")
PATH_OR_TYPE = re.compile(r"(?<!::)\b(?:\w+(?:::\w+)+|[A-Z]\w*)")


def flattened(tree):
    """`a::{b, c::{self, d as e}}` gives b, c and e, each with its whole path."""
    while braces := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        branches = [braces[1] + branch.strip() for branch in braces[2].split(",") if branch.strip()]
        tree = tree.replace(braces[0], ",".join(branches), 1)
    for branch in tree.split(","):
        path, _, alias = branch.strip().partition(" as ")
        path = path.removesuffix("::self").split("::")
        yield alias or path[-1], path


class RustFile:
    def __init__(self, file, parent=None):
        self.file, self.parent, self.root = file, parent, parent.root if parent else self
        text = COMMENT_OR_TEXT.sub(lambda found: "" if found[1] else found[0], file.read_text(encoding="utf-8"))
        text = TEST_MODULE.sub("", text)
        text = INLINE_MODULE.sub(lambda found: re.sub(r"(?<!::)super::", "self::", found[0]), text)
        self.defined = set(re.findall(r"\b(?:const fn|struct|enum|trait|type|fn|const|static|mod) (\w+)", text))
        # A module can have a file for each platform.
        self.modules = defaultdict(list)
        folder = file.parent if file.stem in ("mod", "lib", "main") else file.with_suffix("")
        for attributes, name in MODULE.findall(text):
            files = [file.parent / path for path in re.findall(r'path = "(.*?)"', attributes)]
            files += [folder / f"{name}.rs", folder / name / "mod.rs"]
            self.modules[name] += [RustFile(file, self) for file in dict.fromkeys(files) if file.exists()]
        uses = [(public, *branch) for public, tree in USE.findall(text) for branch in flattened(tree)]
        self.aliases = [(name, path) for _, name, path in uses]
        self.paths = [path for public, _, path in uses if not public]
        self.paths += [path.split("::") for path in set(PATH_OR_TYPE.findall(USE.sub("", text)))]

    def family(self):
        return [self, *(file for files in self.modules.values() for module in files for file in module.family())]

    def resolve(self, path, asker, tried=()):
        """The files of this crate that define what a path names."""
        if not path or path == ["*"]:
            return {self}
        name, *rest = path
        if (self, name) in tried:
            return set()
        modules = {"crate": [self.root], "super": [self.parent], "self": [self]}.get(name) or self.modules.get(name)
        if modules:
            own_platform = [module for module in modules if len(modules) > 1 and asker in module.family()]
            return {file for module in own_platform or modules for file in module.resolve(rest, asker, tried)}
        if name in self.defined:
            return {self}
        sources = [source + rest for alias, source in self.aliases if alias == name]
        sources = sources or [source[:-1] + path for alias, source in self.aliases if alias == "*"]
        found = {file for source in sources for file in self.resolve(source, asker, (*tried, (self, name)))}
        # What is left was defined by a macro.
        return found or ({self} if not sources and not tried else set())


def rust_imports(root):
    files = RustFile(root).family()
    return {(file.file, to.file) for file in files for path in file.paths for to in file.resolve(path, file)}


def python_imports(package):
    """Those inside functions and under TYPE_CHECKING count too."""
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                start = file.parents[node.level - 1] if getattr(node, "level", 0) else package.parent
                named = start.joinpath(*(getattr(node, "module", None) or "").split("."), *alias.name.split("."))
                places = [named, named.parent] if isinstance(node, ast.ImportFrom) else [named]
                files = [file for place in places for file in (place.with_suffix(".py"), place / "__init__.py")]
                yield from [(file, to) for to in files if to.exists()][:1]


def between_siblings(imports, folder):
    """Each import as the files or subfolders of `folder` that it joins, with the import itself in words."""
    for pair in sorted(imports):
        # `a.rs` beside `a/` is that folder's mod.rs.
        files = [file.with_suffix("") / "mod" if file.with_suffix("").is_dir() else file for file in pair]
        if all(folder in file.parents for file in files):
            source, target = (file.relative_to(folder).parts[0].partition(".")[0] for file in files)
            if source != target:
                yield source, target, " imports ".join(os.path.relpath(file, ROOT) for file in pair)


def circles(imports):
    """One circle for each folder that has any."""
    imports, found = set(imports), []
    for folder in sorted({folder for file, _ in imports for folder in file.parents}):
        graph = defaultdict(dict)
        for source, target, words in between_siblings(imports, folder):
            graph[source][target] = words
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            found.append([graph[source][target] for source, target in pairwise(circle)])
    return found


def upward(root):
    layers = [root.stem, *RustFile(root).modules]
    joined = between_siblings(rust_imports(root), root.parent)
    return [words for source, target, words in joined if layers.index(target) < layers.index(source)]


def test_each_layer_imports_only_those_listed_after_it():
    assert not (found := upward(ROOT / "src" / "lib.rs")), "\n".join(found)


@pytest.mark.parametrize("root", ["src/lib.rs", "src/bin/vramp/main.rs", "sim/src/lib.rs", "python/vramp"])
def test_no_folder_has_a_circle_of_imports(root):
    found = circles(rust_imports(ROOT / root) if root.endswith(".rs") else python_imports(ROOT / root))
    assert not found, "\n\n".join("\n".join(circle) for circle in found)


def test_no_client_imports_another():
    joined = between_siblings(rust_imports(ROOT / "src" / "lib.rs"), ROOT / "src" / "clients")
    assert not [words for source, target, words in joined if "mod" not in (source, target)]


def test_a_circle_and_an_upward_import_are_found(tmp_path):
    files = {
        "lib.rs": "mod high;\nmod low;",
        "high/mod.rs": "mod a;\nmod b;\npub use a::A;\npub use b::*;",
        "high/a.rs": "use crate::{high::{B as Other}, low};\npub struct A;",
        "high/b.rs": "pub struct B; // super::A\n#[cfg(test)]\nmod tests {\n    use crate::high::A;\n}",
        "low.rs": "",
        "package/a.py": "from . import b",
        "package/b.py": "import os",
    }

    def faults_with(name, line):
        for file, text in (files | {name: f"{files[name]}\n{line}"}).items():
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).write_text(text)
        root = tmp_path / "lib.rs"
        return len(upward(root)), len(circles(rust_imports(root))), len(circles(python_imports(tmp_path / "package")))

    assert faults_with("low.rs", "") == (0, 0, 0)
    assert faults_with("high/b.rs", "fn f(a: super::A) {}") == (0, 1, 0)
    assert faults_with("low.rs", "use crate::high::B;") == (1, 1, 0)
    assert faults_with("package/b.py", "def f():\n    from .a import name") == (0, 0, 1)
