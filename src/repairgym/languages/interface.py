"""Defines what repairgym asks of a language. Nothing here touches a sandbox or runs a task's code."""

import base64
import datetime
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from repairgym.languages.braces import controls
from repairgym.languages.grammar import Grammar
from repairgym.languages.mutation import Draw
from repairgym.languages.runner import TestRunner
from repairgym.patches.changes import Blob, Tree
from repairgym.task import Recipe

if TYPE_CHECKING:
    from tree_sitter import Node

TOOLCHAIN = "/opt/toolchain"
"""Where conda-forge's packages lie. Its `bin` is first on the path."""
COMPILERS = ("gcc=12", "gxx=12", "make")
"""These have one layer for all languages. Later releases of GCC refuse much that older C does."""
HOST_ALIAS = "host.repairgym.invalid"
"""The relay's name for a mirror on the host's loopback, for a tool that sends no `localhost` to a proxy."""


def basic_login(user: str, password: str) -> str:
    return (
        "Authorization: Basic "
        + base64.b64encode(f"{user}:{password}".encode(errors="surrogateescape")).decode()
    )


@dataclass(frozen=True)
class Relayed:
    """A user's package settings, split into what a sandbox with a relay gets and what stays on the host."""

    env: Mapping[str, str] = field(default_factory=dict)
    """The sandbox's variables. The relay grants each URL in them, and takes any login out of it."""
    fixed: Mapping[str, str] = field(default_factory=dict)
    """More variables, which are passed on as they are."""
    logins: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Further URLs to grant, each with the header that logs in, as `Name: value`, or an empty string."""
    proxy: str = field(default="", repr=False)
    certificates: str = ""
    verify: bool = True


@dataclass(frozen=True)
class BuildPlan:
    """The steps above the toolchain's layers, lowest first. Each is a bash script, and may be empty.

    What they leave in /tmp, /var/tmp or /root/.cache is not kept.
    """

    env: Mapping[str, str] = field(default_factory=dict)
    """The image's variables. They should tell the tools that there is no network."""
    left_out: str = ""
    """A regular expression for paths of the toolchain, from its prefix, that nobody needs."""
    prepare: str = ""
    """This script sees only the toolchain and `env`, so all projects that agree in those share its layer."""
    manifests: tuple[str, ...] = ()
    fetch: str = ""
    """This script has the network and sees only `manifests`, so commits that agree in those share it."""
    warm: str = ""
    """This script compiles the code and its tests after `install`. It may fail, as the snapshot may."""
    aged_caches: tuple[str, ...] = ()
    """Folders whose tool deletes or touches old files. These are dated far ahead, and all others 2000."""


class Language(ABC):
    """Describes one language. The defaults suit a language whose tests lie in files of their own."""

    name: str
    """The value of a recipe's `language`."""
    suffixes: tuple[str, ...] = ()
    grammars: Mapping[str, Grammar] = {}
    """The tree-sitter grammar for each suffix."""
    build_products: tuple[str, ...] = ()
    """New files that are no part of a patch, in the syntax of .gitignore."""
    builds_by_time: bool = False
    """Its tools compare file times, as make does, and not contents."""
    needs_submodules: bool = False
    """Its projects keep their dependencies in git submodules, so none builds without all of them."""
    has_build_plan: bool = True
    """`build_plan` describes its build. Python's has a builder of its own, since locking takes sandboxes."""
    may_bundle_files: bool = True
    """Its build may leave a source or a test in the image under another name, as a bundler does."""
    has_ast: bool = False
    """The host reads its source with the `ast` module, which tells more than a tree-sitter grammar does."""
    has_aliases: bool = True
    """Its runners give each test's published names, so they may serve a row however that names its tests."""

    @abstractmethod
    def recognises(self, files: Tree) -> bool:
        """Tell whether the repository has this language's project files. Of several, most sources win."""

    @abstractmethod
    def infer_recipe(self, given: Recipe, files: Tree, date: datetime.date) -> Recipe:
        """Fill in what `given` leaves out. `filled` joins the two recipes."""

    def build_plan(self, recipe: Recipe, files: Tree) -> BuildPlan:
        return BuildPlan()

    def network_env(self, ca_file: str) -> dict[str, str]:
        """Give the variables for `fetch` and `install`, which undo the offline settings and name mirrors."""
        return {}

    def relayed(self, env: Mapping[str, str], relay: str) -> Relayed:
        """Split what `network_env` gave, for a sandbox whose only way out is the proxy at the URL `relay`."""
        return Relayed(env)

    @abstractmethod
    def runner(self, recipe: Recipe, files: Tree) -> TestRunner:
        """Give the project's test runner. The recipe may be empty, since a published image has none."""

    def runner_of_script(self, recipe: Recipe, files: Tree, hidden: Tree) -> TestRunner | None:
        """Give a runner that follows the test script among an R2E-Gym task's `hidden` files, if one can."""
        return None

    def is_named_like_a_test(self, path: str) -> bool:
        stem = posixpath.basename(path).rpartition(".")[0]
        return bool(re.fullmatch(r"tests?|test[_-].*|.*[._-](test|spec)s?|.*[a-z]Tests?", stem))

    def holds_tests(self, path: str, data: bytes) -> bool:
        """Tell whether a file defines tests, and is graded as it was.

        Source may have a test-like name too.
        """
        return self.is_named_like_a_test(path)

    def is_test(self, path: str) -> bool:
        """Tell whether a path is a test, or a test's data or helper."""
        return bool({"test", "tests"} & set(path.split("/")[:-1])) or self.is_named_like_a_test(path)

    def is_source(self, path: str) -> bool:
        """Tell whether a path is the project's own code, in which a fix or a bug may lie."""
        return path.endswith(self.suffixes) and not (self.is_test(path) or self.is_hook(path))

    def protected_folders(self, files: Iterable[str], hidden_tests: Iterable[str]) -> tuple[str, ...]:
        """List the folders in which a patch may edit only what the reference fix does. Each ends in `/`."""
        tests = (*filter(self.is_named_like_a_test, files), *hidden_tests)
        found = {path[: at.end()] for path in tests for at in re.finditer(r"(?<![^/])tests?/", path)}
        return tuple(found | {"test/", "tests/"})

    def is_hook(self, path: str) -> bool:
        """Tell whether the runner obeys this file unasked. A patch can neither add nor edit one."""
        return False

    def holds_runner_settings(self, path: str) -> bool:
        """Tell whether a fix may need to edit this file, though a part of it steers the tests."""
        return False

    def runner_settings(self, path: str, data: bytes) -> object:
        """Extract the part of a file that steers the tests.

        A patch must leave it as the snapshot or the reference fix has it. `data` is empty for no file.
        """
        return data

    def with_tests_of(self, path: str, edited: bytes, tested: bytes) -> bytes | None:
        """Give `edited` with the tests of `tested` in place of its own, where tests lie inside sources.

        It is asked of every file that a patch edits or adds. None says that the file is not of that kind.
        """
        return None

    def with_registered(self, path: str, before: bytes, fixed: bytes, new_tests: Collection[str]) -> bytes:
        """Give `before` with the fix's edits that name `new_tests`, where a build file names each test."""
        return before

    def control(
        self, root: "Node", source: bytes, old: bytes, tests: Collection[str], draw: Draw
    ) -> bytes | None:
        """Give a test file with the expectations of the `tests` contradicted, if any can be.

        `root` is the tree of `without_macros(source)`, and `old` is the file without the hidden tests.
        """
        return controls.control(root, source, old, tests, draw)

    def without_macros(self, source: bytes) -> bytes:
        """Give source of the same length in which the grammar can read the arguments of assertions."""
        return source

    def helpers_of(self, tests: Tree, files: Tree) -> Iterable[str]:
        """List those of `files` that may hold assertions for the `tests`, if controls can use them."""
        return ()

    def reads_callers(self, lines: Mapping[int, str], taking_frames: Collection[int]) -> bool:
        """Tell whether a file's new lines read their callers' values. Some were seen `taking_frames`."""
        return False

    def changed_functions(self, path: str, old: bytes, new: bytes) -> list[range] | None:
        """Give the lines of the functions in `old` that `new` changes, or None if more may have changed."""
        return None

    def reinstall(self, before: Tree, edits: Mapping[str, Blob | None]) -> str:
        """Give a script that makes edits to packaging files take effect, or an empty string."""
        return ""

    def older_toolchain(self, files: Tree, toolchain: Sequence[str]) -> tuple[str, ...]:
        """Give a locked toolchain with the language's previous version, if the project allows that."""
        return ()

    def needs_no_build(self, path: str) -> bool:
        """Tell whether no cache can hold anything of this file, so that a bug in it is only a thin layer."""
        return False

    def filled(self, given: Recipe, inferred: Recipe) -> Recipe:
        return inferred.model_copy(update={**given.model_dump(exclude_none=True), "language": self.name})
