"""Describes Python. It has no build plan, since locking takes sandboxes: `images/python.py` builds it."""

import datetime
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from repairgym.languages.grammar import Grammar
from repairgym.languages.interface import Language
from repairgym.languages.mutation import Draw
from repairgym.languages.python import commands, controls, conventions
from repairgym.languages.python.parsing import changed_functions
from repairgym.languages.python.project import Project
from repairgym.languages.python.recipe import Repository, allowed_interpreters, infer_recipe
from repairgym.languages.python.unittest_runner import SCRIPT, python_runner, runner_of_script
from repairgym.languages.runner import Edited, TestRunner
from repairgym.patches.changes import Blob, Tree
from repairgym.task import Recipe

if TYPE_CHECKING:
    from tree_sitter import Node

_GRAMMAR = Grammar(
    module="tree_sitter_python",
    definitions=frozenset({"class_definition", "function_definition"}),
    decorated=frozenset({"decorated_definition"}),
    comments=frozenset({"comment"}),
    verbatim=frozenset({"string", "line_continuation"}),
    header=re.compile(rb"(?:async +)?(?:def|class) +([\w\x80-\xff]+)"),
)
_READ_BY_THE_BUILD = ("setup.py", "build.py", "hatch_build.py", "pdm_build.py")


class Python(Language):
    name = "python"
    suffixes = (".py",)
    grammars = dict.fromkeys((".py", ".pyi"), _GRAMMAR)
    build_products = conventions.BUILD_PRODUCTS
    has_build_plan = may_bundle_files = has_aliases = False
    has_ast = True

    def older_toolchain(self, files: Tree, toolchain: Sequence[str]) -> tuple[str, ...]:
        for older, newer in pairwise(allowed_interpreters(Repository(files).main)):
            if own := next((x for x in toolchain if f"{x}.".startswith(f"python={newer}.")), None):
                return tuple(f"python={older}" if x == own else x for x in toolchain)
        return ()

    def recognises(self, files: Tree) -> bool:
        """Look for tests in Python. The project needs no packaging."""
        return any(path.endswith(".py") and conventions.is_test(path) for path in files)

    def is_certain(self, files: Tree) -> bool:
        """Tell whether this is a package with tests in Python, whatever C, Rust or JavaScript it carries.

        A Rust program that is only shipped as a wheel has no Python tests in `tests`.
        """
        is_rusts = "Cargo.toml" in files and not any(re.match(r"tests/.*test_\w+\.py$", x) for x in files)
        is_package = "setup.py" in files or (not is_rusts and Project(files).installable)
        return is_package and any(map(conventions.is_named_like_a_test, files))

    def infer_recipe(self, given: Recipe, files: Tree, date: datetime.date) -> Recipe:
        return infer_recipe(given, files, date).recipe

    def runner(self, recipe: Recipe, files: Tree) -> TestRunner:
        return python_runner(recipe, files)

    def runner_of_script(self, recipe: Recipe, files: Tree, hidden: Tree) -> TestRunner | None:
        if recipe.test_command or SCRIPT not in hidden:
            return None
        found = runner_of_script(recipe, Edited(files, hidden))
        return found and replace(found, tree=files)

    def is_named_like_a_test(self, path: str) -> bool:
        return conventions.is_named_like_a_test(path)

    def holds_tests(self, path: str, data: bytes) -> bool:
        return self.is_named_like_a_test(path) and bool(conventions.defining_tests({path: Blob(data)}))

    def protected_folders(self, files: Iterable[str], hidden_tests: Iterable[str]) -> tuple[str, ...]:
        return conventions.test_folders(files, hidden_tests)

    def is_hook(self, path: str) -> bool:
        return conventions.is_hook(path)

    def holds_runner_settings(self, path: str) -> bool:
        return conventions.holds_runner_settings(path)

    def runner_settings(self, path: str, data: bytes) -> object:
        return conventions.runner_settings(path, data)

    def control(
        self, root: "Node", source: bytes, old: bytes, tests: Collection[str], draw: Draw
    ) -> bytes | None:
        return None if draw.turn else controls.control(root, source, tests, draw)

    def helpers_of(self, tests: Tree, files: Tree) -> Iterable[str]:
        return controls.helpers_of(tests, files)

    def reads_callers(self, lines: Mapping[int, str], taking_frames: Collection[int]) -> bool:
        return controls.reads_callers(lines, taking_frames)

    def changed_functions(self, path: str, old: bytes, new: bytes) -> list[range] | None:
        return changed_functions(old, new) if path.endswith(".py") else None

    def reinstall(self, before: Tree, edits: Mapping[str, Blob | None]) -> str:
        return commands.update_script(before, edits)

    def needs_no_build(self, path: str) -> bool:
        """Accept plain modules. Bytecode bears its source's name, so the thin layer can take it out."""
        return path.endswith(".py") and path not in _READ_BY_THE_BUILD and not conventions.is_generated(path)
