"""Reads a Go repository's modules, the version of Go that they ask for, and their imports."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from repairgym.languages.documents import read_text
from repairgym.patches.changes import Tree

_IMPORTS = re.compile(r'^import\s*(?:\((.*?)^\)|[\w.]*\s*("[^"\n]+"))', re.MULTILINE | re.DOTALL)
_IMPORT_PATH = re.compile(r'^\s*(?:[\w.]+\s+)?"(\w[\w./~+-]*)"', re.MULTILINE)


def folder_of(path: str) -> str:
    return posixpath.dirname(path) or "."


def is_built(path: str) -> bool:
    """Tell whether the go command's patterns reach a path. They pass over some folders and files."""
    return not any(x in ("testdata", "vendor") or x.startswith((".", "_")) for x in path.split("/"))


def directives(go_mod: str) -> Iterator[tuple[str, str]]:
    """Yield each verb of a go.mod with its arguments. A block gives one for each line."""
    block = ""
    for line in go_mod.split("\n"):
        words = re.findall(r"[()]|[^\s()]+", line.partition("//")[0])
        if words == [")"]:
            block = ""
        elif block and words:
            yield block, " ".join(words)
        elif words[1:] == ["("]:
            block = words[0]
        elif words:
            yield words[0], " ".join(words[1:])


def modules(files: Tree) -> dict[str, str]:
    """Give each module's import path, by its folder."""
    paths = (x for x in files if posixpath.basename(x) == "go.mod" and is_built(x))
    return {
        folder_of(x): dict(directives(read_text(files, x))).get("module", "").strip('"`')
        for x in sorted(paths)
    }


def module_of(folder: str, folders: Iterable[str]) -> str:
    return max((x for x in folders if f"{folder}/".startswith(f"{x}/")), key=len, default=".")


def required_minor(files: Tree) -> int:
    """Give the N of the highest `go 1.N` that a module or the workspace asks for."""
    paths = ["go.work", *(posixpath.normpath(f"{folder}/go.mod") for folder in modules(files))]
    versions = (dict(directives(read_text(files, path))).get("go", "") for path in paths)
    return max((int(x[1]) for version in versions if (x := re.match(r"1\.(\d{1,3})", version))), default=0)


def imports(files: Tree) -> set[str]:
    sources = (read_text(files, path) for path in files if path.endswith(".go") and is_built(path))
    lists = (block or single for source in sources for block, single in _IMPORTS.findall(source))
    return {path for each in lists for path in _IMPORT_PATH.findall(each)}


def guessed_module(files: Tree) -> str:
    """Guess the module of a project from before modules: the prefix under which it imports itself."""
    folders = {folder_of(path) for path in files if path.endswith(".go") and is_built(path)}
    external = sorted(x for x in imports(files) if "." in x.partition("/")[0])
    # No package imports itself, so what the root's own code imports is another project.
    foreign = imports({x: files[x] for x in files if "/" not in x and not x.endswith("_test.go")})
    votes = Counter(x.removesuffix(f"/{own}") for x in external for own in folders if x.endswith(f"/{own}"))
    for path in sorted(x for x in files if x.endswith(".go") and "/" not in x):
        package = re.search(r"^package (\w+?)(_test)?\b", read_text(files, path), re.MULTILINE)
        if package and package[1] != "main":
            named = (x for x in external if re.search(rf"[/.-]{package[1]}(\.v\d+|[.-]go)?$", x))
            votes.update(x for x in named if x not in foreign)
    return votes.most_common(1)[0][0] if votes else "project"
