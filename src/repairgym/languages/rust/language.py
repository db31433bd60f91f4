"""Describes Rust: how a project is built, and which of its files are tests or settings."""

import datetime
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from repairgym.languages.grammar import Grammar, name_field, text_of
from repairgym.languages.interface import COMPILERS, BuildPlan, Language, Relayed
from repairgym.languages.runner import TestRunner
from repairgym.languages.rust import inline_tests, project
from repairgym.languages.rust.project import MANIFEST, Workspace, dependencies, joined, listed, parsed, table
from repairgym.languages.rust.runner import CargoTest
from repairgym.patches.changes import Tree
from repairgym.task import Recipe

if TYPE_CHECKING:
    from tree_sitter import Node

_OLDER, _NEWER = 79, 95
_NEWER_FROM = datetime.date(2024, 7, 25)
"""The day of Rust 1.80, which no longer compiles the versions of `time` that older lock files hold."""
LEFT_OUT = (
    # conda-forge's Rust brings a GCC of its own.
    r"[^/]+-conda(_cos\d)?-linux-gnu|lib(exec)?/gcc|include|share|bin/(?!(cargo|rustc|rustdoc|rustfmt|cargo-fmt)$).*"
    r"|lib/rustlib/.*/(librustc-\w+_rt\..*|wasm-component-ld)"
)
_TOOLCHAIN_FILES = ("rust-toolchain", "rust-toolchain.toml")
_TEST_TARGET = re.compile(rb"(?ms)^\[\[test\]\].*?(?=^\[|\Z)")
_TEST_FOLDERS = re.compile(r"(?<![^/])(tests|snapshots|testdata)/")


def _name(node: "Node", source: bytes) -> str:
    if node.type != "impl_item":
        return name_field(node, source)
    words = re.findall(r"\w+", text_of(node.child_by_field_name("type"), source).partition("<")[0])
    return words[-1] if words else "impl"


_GRAMMAR = Grammar(
    module="tree_sitter_rust",
    definitions=frozenset(
        {"function_item", "function_signature_item", "struct_item", "enum_item", "union_item", "type_item"}
        | {"trait_item", "impl_item", "mod_item", "macro_definition"}
    ),
    comments=frozenset({"line_comment", "block_comment"}),
    verbatim=frozenset({"string_literal", "raw_string_literal", "char_literal"}),
    name_of=_name,
)


def _pinned(files: Tree) -> str:
    """Read the channel that rustup would take."""
    for name in _TOOLCHAIN_FILES:
        if blob := files.get(name):
            return str(
                table(parsed(blob.data), "toolchain").get("channel", blob.data.decode(errors="replace"))
            )
    return ""


def _required_minor(workspace: Workspace, files: Tree) -> int:
    tables = [table(x.manifest, "package") for x in workspace.members]
    tables.append(table(workspace.manifests.get(workspace.root), "workspace", "package"))
    versions = [_pinned(files), *(str(x.get("rust-version")) for x in tables)]
    return max((int(x[1]) for version in versions if (x := re.match(r"\s*1\.(\d{1,4})", version))), default=0)


class Rust(Language):
    name = "rust"
    suffixes = (".rs",)
    grammars = dict.fromkeys(suffixes, _GRAMMAR)
    build_products = ("Cargo.lock", "/target/", "*.rs.bk", "*.snap.new", "*.pending-snap", "*.orig", "*.rej")
    builds_by_time = True

    def recognises(self, files: Tree) -> bool:
        return any(posixpath.basename(path) == MANIFEST and path.count("/") < 2 for path in files)

    def infer_recipe(self, given: Recipe, files: Tree, date: datetime.date) -> Recipe:
        workspace = Workspace(files)
        required, is_locked = _required_minor(workspace, files), joined(workspace.root, "Cargo.lock") in files
        is_old = is_locked and required <= _OLDER and (given.date or date) < _NEWER_FROM
        toolchain = (f"rust=1.{_OLDER if is_old else max(required, _NEWER)}", *COMPILERS)
        # With this date, a quarter's commits share their dependencies.
        quarter = date.replace(month=date.month - (date.month - 1) % 3, day=1)
        return self.filled(given, Recipe(toolchain=toolchain, date=quarter))

    def build_plan(self, recipe: Recipe, files: Tree) -> BuildPlan:
        workspace = Workspace(files)
        lock = joined(workspace.root, "Cargo.lock")
        manifests = re.compile(r"(.*/)?(Cargo\.toml|\.cargo/config(\.toml)?)", re.DOTALL)
        return BuildPlan(
            env=project.ENV | ({"RUSTC_BOOTSTRAP": "1"} if "nightly" in _pinned(files) else {}),
            left_out=LEFT_OUT,
            prepare=project.PREPARE,
            manifests=tuple(path for path in files if path == lock or manifests.fullmatch(path)),
            fetch=project.fetch_script(workspace, recipe.date, lock in files),
            warm=project.warm_script(workspace),
        )

    def network_env(self, ca_file: str) -> dict[str, str]:
        return project.network_env(ca_file)

    def relayed(self, env: Mapping[str, str], relay: str) -> Relayed:
        return project.relayed(env)

    def runner(self, recipe: Recipe, files: Tree) -> TestRunner:
        return CargoTest(recipe, files)

    def is_named_like_a_test(self, path: str) -> bool:
        return bool(re.fullmatch(r"(tests?|tests?_\w+|\w+_tests?)\.rs|.*\.snap", posixpath.basename(path)))

    def is_test(self, path: str) -> bool:
        return bool(_TEST_FOLDERS.search(path)) or self.is_named_like_a_test(path)

    def is_source(self, path: str) -> bool:
        return {"benches", "examples", "fuzz"}.isdisjoint(path.split("/")) and super().is_source(path)

    def protected_folders(self, files: Iterable[str], hidden_tests: Iterable[str]) -> tuple[str, ...]:
        found = {path[: at.end()] for path in (*files, *hidden_tests) if (at := _TEST_FOLDERS.search(path))}
        return (*found, "tests/")

    def is_hook(self, path: str) -> bool:
        """Count `.cargo` as a hook, since it can name another compiler, or a program to run as the tests."""
        return ".cargo" in path.split("/") or posixpath.basename(path) in _TOOLCHAIN_FILES

    def holds_runner_settings(self, path: str) -> bool:
        return posixpath.basename(path) == MANIFEST

    def runner_settings(self, path: str, data: bytes) -> object:
        """Extract what counts as a test, the checks for overflow, and code that could replace assertions."""
        manifest = parsed(data)
        if data.strip() and not manifest:  # cargo reads a later TOML than Python does.
            return data
        package, library, workspace = (table(manifest, x) for x in ("package", "lib", "workspace"))
        return (
            [manifest.get(key) for key in ("test", "bin", "profile", "patch", "replace")],
            [package.get(key) for key in ("build", "autotests", "autobins", "autolib", "workspace")],
            [library.get(key) for key in ("path", "test", "doctest", "harness", "proc-macro", "proc_macro")],
            [workspace.get(key) for key in ("members", "exclude")],
            {x[:2]: x[2] for x in dependencies(manifest) if x[0] == "dev-dependencies"},
            {x[1]: place for x in dependencies(manifest) if (place := table(x[2]).get("path"))},
        )

    def with_registered(self, path: str, before: bytes, fixed: bytes, new_tests: Collection[str]) -> bytes:
        if posixpath.basename(path) != MANIFEST:
            return before
        for block in _TEST_TARGET.findall(fixed):
            for entry in map(table, listed(parsed(block), "test")):
                root = str(entry.get("path", f"tests/{entry.get('name')}.rs"))
                if joined(posixpath.dirname(path), root) in new_tests and block.strip() not in before:
                    before += b"\n" + block
        return before

    def without_macros(self, source: bytes) -> bytes:
        return re.sub(rb"\b(assert\w*)!", rb"\1_", re.sub(rb"\bvec!(?=\[)", b"& & ", source))

    def with_tests_of(self, path: str, edited: bytes, tested: bytes) -> bytes | None:
        return inline_tests.with_tests_of(edited, tested) if path.endswith(".rs") else None
