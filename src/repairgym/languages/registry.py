"""Lists the languages, detects a repository's, and serves any other through a recipe's `test_command`."""

import datetime
import posixpath
import re
import shlex
from collections.abc import Iterable

from repairgym.errors import InputError
from repairgym.languages import runner
from repairgym.languages.cfamily.language import C, Cpp
from repairgym.languages.go.language import Go
from repairgym.languages.interface import Language
from repairgym.languages.java.language import Java
from repairgym.languages.javascript.language import JavaScript, TypeScript
from repairgym.languages.python.language import Python
from repairgym.languages.reports import Naming, class_and_name, read_junit, read_tap
from repairgym.languages.runner import RESULTS, Invocation, Recording, Request, TestRunner, shortened
from repairgym.languages.rust.language import Rust
from repairgym.patches.changes import Tree
from repairgym.task import Recipe
from repairgym.verdict import TestResult, severity

_XML = re.compile(rb"(\xef\xbb\xbf)?\s*<|\xff\xfe|\xfe\xff")

_SETTINGS = {"Makefile", "GNUmakefile", "Rakefile", ".rspec", ".proverc", "phpunit.xml", "phpunit.xml.dist"}


def read_reports(recorded: bytes, exit_code: int, naming: Naming = class_and_name) -> Recording:
    """Read the reports that `with_reports` joined. A status that no test explains voids every pass."""
    found = Recording()
    for data in recorded.split(runner.REPORT_END)[:-1]:
        report = read_junit(data, naming) if _XML.match(data) else read_tap(data)
        for name, result in report.tests.items() if report else ():
            found.add(name, result)
    if exit_code and all(severity(result) < 2 for result in found.tests.values()):
        return Recording()
    return found


class CommandRunner(TestRunner):
    """Runs a recipe's `test_command`, and reads the JUnit or TAP files that it writes.

    The command runs all its tests each time. `"$@"` holds the recipe's `test_args` and any target.
    """

    def typed_command(self, file: str) -> str:
        command, words = (
            self.recipe.test_command or "",
            [*(self.recipe.test_args or ()), *filter(None, [file])],
        )
        return "({})".format(command.replace('"$@"', shlex.join(words)).strip())

    def invocation(self, request: Request) -> Invocation:
        command, report = self.recipe.test_command or "", self.recipe.test_report or ""
        words = ["bash", "-c", command, "tests", *request.args, *(request.targets or ())]
        return Invocation(runner.with_reports(shlex.join(words), report, f"{request.folder}/{RESULTS}"))

    def read(self, request: Request, recorded: bytes, exit_code: int, output: str) -> Recording:
        recording = read_reports(recorded, exit_code)
        if not recording.tests:
            said = f"The command ended with status {exit_code}, and no whole report agrees with that."
            recording.collectors[""] = TestResult("error", shortened(f"{output.strip()}\n{said}"))
            recording.compile_error = shortened(output) if exit_code and not recorded.strip() else ""
        return recording

    def protected_files(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """Protect the scripts that the command names too."""
        words = map(posixpath.normpath, re.findall(r"[\w./-]+", self.recipe.test_command or ""))
        return [*self.files_of(names, hidden), *(word for word in words if word in self.tree)]


class Other(Language):
    """A language that has no module of its own. Its recipe says everything."""

    name = "other"

    def recognises(self, files: Tree) -> bool:
        return False

    def infer_recipe(self, given: Recipe, files: Tree, date: datetime.date) -> Recipe:
        return self.filled(given, Recipe(toolchain=(), date=date))

    def runner(self, recipe: Recipe, files: Tree) -> TestRunner:
        if not recipe.test_command:
            raise InputError("The language `other` has no runner. Give `test_command` and `test_report`.")
        return CommandRunner(recipe, files)

    def is_source(self, path: str) -> bool:
        return not (self.is_test(path) or self.holds_runner_settings(path))

    def holds_runner_settings(self, path: str) -> bool:
        return posixpath.basename(path) in _SETTINGS


PYTHON, OTHER = Python(), Other()
LANGUAGES: tuple[Language, ...] = (
    PYTHON,
    Go(),
    Rust(),
    C(),
    Cpp(),
    JavaScript(),
    TypeScript(),
    Java(),
    OTHER,
)
"""In detection the earlier language wins a tie."""
DEFAULT_LANGUAGE = PYTHON
"""For files in which no language is found, and for tasks that have no repository."""


def language_named(name: str) -> Language:
    for language in LANGUAGES:
        if language.name == name:
            return language
    names = ", ".join(language.name for language in LANGUAGES)
    raise InputError(f"The recipe's `language` is {name!r}. Give one of {names}.")


def language_of(recipe: Recipe, files: Tree) -> Language:
    """Give the recipe's language, or else the one with most files among those whose project files exist."""
    if recipe.language:
        return language_named(recipe.language)
    if PYTHON.is_certain(files):
        return PYTHON
    found = [language for language in LANGUAGES if language.recognises(files)]
    default = OTHER if recipe.test_command else DEFAULT_LANGUAGE
    return max(found, key=lambda x: sum(path.endswith(x.suffixes) for path in files), default=default)


def runner_for(recipe: Recipe, files: Tree) -> TestRunner:
    if recipe.test_command:
        return CommandRunner(recipe, files)
    return language_of(recipe, files).runner(recipe, files)
