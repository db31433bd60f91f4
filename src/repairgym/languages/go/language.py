"""Describes Go: how a project is built, and which of its files are tests or settings."""

import datetime
import os
import posixpath
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from repairgym.languages.go import project
from repairgym.languages.go.runner import GoTest
from repairgym.languages.grammar import Grammar, name_field, text_of
from repairgym.languages.interface import COMPILERS, HOST_ALIAS, TOOLCHAIN, BuildPlan, Language, Relayed
from repairgym.languages.runner import TestRunner
from repairgym.patches.changes import Tree
from repairgym.task import Recipe

if TYPE_CHECKING:
    from tree_sitter import Node

_OLDER, _NEWER = 20, 24
"""Go keeps old code working, so two toolchains serve. 1.20 is the first to mark the runner's own lines."""
_NEWER_FROM = datetime.date(2023, 8, 8)
"""The day of Go 1.21."""
_CACHE, _GOPATH = "/var/cache/go-build", "/opt/go"
_ENV = {
    "GOROOT": f"{TOOLCHAIN}/go",
    "GOPATH": _GOPATH,
    "GOCACHE": _CACHE,
    "GOFLAGS": "-buildvcs=false",
    "GOPROXY": "off",
    "GOTOOLCHAIN": "local",
}
_USER_SETTINGS = ("GOPROXY", "GONOPROXY", "GOPRIVATE", "GOSUMDB", "GONOSUMDB", "GOINSECURE")
_LEFT_OUT = (
    r"go/(api|doc|misc|test|src/cmd)|go/src/.*(/testdata|_test\.go)"
    r"|go/pkg/tool/[^/]+/(addr2line|dist|distpack|fix|nm|objdump|pprof|trace)"
)
_COMPILE = "go list -e -export"
"""This fills the build cache, links nothing, and goes on past errors."""
_PREPARE = f"""go version
go telemetry off 2>/dev/null || true
{_COMPILE} testing testing/internal/testdeps >/dev/null"""
_MANIFESTS = ("go.mod", "go.sum", "go.work", "go.work.sum")
_STEERING = ("module", "replace", "exclude", "godebug", "ignore")


def _name(node: "Node", source: bytes) -> str:
    declared = text_of(node.child_by_field_name("receiver"), source)[-200:]
    receiver = re.search(r"(\w+)(\[.*\])?[\s,]*\)$", declared)
    return f"{receiver[1]}.{name_field(node, source)}" if receiver else name_field(node, source)


_GRAMMAR = Grammar(
    module="tree_sitter_go",
    definitions=frozenset({"function_declaration", "method_declaration", "type_spec", "type_alias"}),
    comments=frozenset({"comment"}),
    verbatim=frozenset({"raw_string_literal", "interpreted_string_literal"}),
    header=re.compile(rb"(?:func +(?:\([^)]*\) *)?|type +)([\w\x80-\xff]+)(?=[ (\[])"),
    name_of=_name,
)


class Go(Language):
    name = "go"
    suffixes = (".go",)
    grammars = dict.fromkeys(suffixes, _GRAMMAR)
    build_products = ("*.test", "*.prof", "cover*.out", "*.orig", "*.rej")

    def recognises(self, files: Tree) -> bool:
        return "go.mod" in files or any(x.endswith("_test.go") and project.is_built(x) for x in files)

    def infer_recipe(self, given: Recipe, files: Tree, date: datetime.date) -> Recipe:
        date, required = given.date or date, project.required_minor(files)
        minor = _OLDER if required <= _OLDER and date < _NEWER_FROM else max(required, _NEWER)
        toolchain = (f"go-nocgo=1.{minor}", *(COMPILERS if "C" in project.imports(files) else ()))
        install: tuple[str, ...] = ()
        if not project.modules(files):
            install = (f"go mod init {shlex.quote(project.guessed_module(files))}", "go mod tidy")
        return self.filled(given, Recipe(toolchain=toolchain, date=date, install=install))

    def build_plan(self, recipe: Recipe, files: Tree) -> BuildPlan:
        has_c = any(re.match(r"gcc\b", spec) for spec in recipe.toolchain or ())
        folders = list(project.modules(files)) or ["."]
        return BuildPlan(
            env=_ENV | ({"CGO_ENABLED": "1", "CC": "gcc", "CXX": "g++"} if has_c else {"CGO_ENABLED": "0"}),
            left_out=_LEFT_OUT,
            prepare=_PREPARE,
            manifests=tuple(x for x in files if posixpath.basename(x) in _MANIFESTS and project.is_built(x)),
            fetch=_fetch(files),
            warm="\n".join(
                f"(cd ./{shlex.quote(x)}; {_COMPILE} -test ./... >/dev/null) || true" for x in folders
            ),
            aged_caches=(_CACHE,),
        )

    def network_env(self, ca_file: str) -> dict[str, str]:
        """Give the user's proxy settings. An empty GOPROXY stands for Go's own default."""
        saved: dict[str, str] = {}
        with suppress(OSError, ValueError):
            file = Path(os.environ.get("GOENV") or platformdirs.user_config_path("go") / "env")
            saved = dict(re.findall(r"(?m)^(\w+)=(.*)$", file.read_text("utf-8")))
        return {name: os.environ.get(name) or saved.get(name, "") for name in _USER_SETTINGS}

    def relayed(self, env: Mapping[str, str], relay: str) -> Relayed:
        """Grant the module proxies, and the hosts of private modules. Go sends no `localhost` to a proxy."""
        parts = re.split(r"([,|])", env["GOPROXY"])
        urls = [f"https://{x}" if "." in x and "://" not in x else x for x in map(str.strip, parts)]
        proxies = "".join(re.sub(r"(://)([^/]*@)?", r"\1", x, count=1) for x in urls)
        proxies = re.sub(r"(?<=://)(localhost|127\.[\d.]+|\[::1\])(?![\w.-])", HOST_ALIAS, proxies)
        private = re.findall(r"(?<![^, ])([\w.-]+\.\w+)(?![^/, ])", f"{env['GOPRIVATE']},{env['GONOPROXY']}")
        granted = [*(x for x in urls if x.startswith("http")), *(f"https://{host}/" for host in private)]
        others = {name: value for name, value in env.items() if name != "GOPROXY"}
        return Relayed(others, {"GOPROXY": proxies}, dict.fromkeys(granted, ""))

    def runner(self, recipe: Recipe, files: Tree) -> TestRunner:
        return GoTest(recipe, files)

    def is_named_like_a_test(self, path: str) -> bool:
        return path.endswith("_test.go")

    def is_test(self, path: str) -> bool:
        return "testdata" in path.split("/") or super().is_test(path)

    def is_source(self, path: str) -> bool:
        return project.is_built(path) and super().is_source(path)

    def protected_folders(self, files: Iterable[str], hidden_tests: Iterable[str]) -> tuple[str, ...]:
        """Protect `testdata` too, and `vendor`, which holds the library that makes the assertions."""
        paths, hidden = list(files), list(hidden_tests)
        ends = ((x, re.search(r"(?<![^/])(testdata|vendor)/", x)) for x in (*paths, *hidden))
        found = {path[: at.end()] for path, at in ends if at}
        return (*found, "vendor/", *super().protected_folders(paths, hidden))

    def is_hook(self, path: str) -> bool:
        """Count every test file as a hook, since all go into one program and any may define TestMain."""
        return path.endswith("_test.go") or posixpath.basename(path) == "go.work"

    def holds_runner_settings(self, path: str) -> bool:
        return posixpath.basename(path) == "go.mod"

    def runner_settings(self, path: str, data: bytes) -> object:
        return sorted(x for x in project.directives(data.decode(errors="replace")) if x[0] in _STEERING)


def _fetch(files: Tree) -> str:
    """Give the script that downloads the dependencies and compiles them, so that commits share that work."""
    found, lines = project.modules(files), []
    own = tuple(f"{name}/" for name in found.values())
    imported = sorted(x for x in project.imports(files) if x != "C" and not f"{x}/".startswith(own))
    standard = [x for x in imported if "." not in x.partition("/")[0]]
    for folder in found:
        if posixpath.normpath(f"{folder}/vendor/modules.txt") in files:
            continue
        # Modules inside another are mostly examples and tools.
        optional = " || true" if folder != "." and "." in found else ""
        lines.append(f"(cd ./{shlex.quote(folder)} && go mod download){optional}")
        if folder == "." and (external := [x for x in imported if x not in standard]):
            lines.append(f"{_COMPILE} {shlex.join(external)} >/dev/null || true")
    lines.append(f"(cd /; {_COMPILE} {shlex.join(standard or ['testing'])} >/dev/null) || true")
    # A clone's settings could hold the user's login.
    return "\n".join([*lines, f"rm -rf {_GOPATH}/pkg/mod/cache/vcs"])
