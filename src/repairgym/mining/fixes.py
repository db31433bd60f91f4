"""Splitting a change into its fix, its tests and the rest, and telling which fixes are worth a task."""

import ast
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from repairgym.errors import RepairGymError
from repairgym.languages.python import conventions
from repairgym.languages.python.parsing import parse_python
from repairgym.languages.syntax import only_comments_differ
from repairgym.patches.changes import FileChange
from repairgym.patches.diff import write_diff

FILTER, BUILD, TESTS, REDUCTION, STATEMENT = STAGES = ("filter", "build", "tests", "reduction", "statement")
MOST_FILES, MOST_LINES, MOST_CHARACTERS = 4, 200, 10_000

Role = Literal["source", "data", "test", "other"]
"""A fix is made of `source`, and of the `data` that lies beside it."""

_CODE = re.compile(r".*\.(py|pyx|pxd|pxi|c|cc|cpp|h|hpp)", re.DOTALL)
_TEST_FOLDER = re.compile(r"(?<![^/])(?:_*(?:unit_?)?test(?:s|ing|suite|s?_\w+)?|\w+_tests?)/", re.IGNORECASE)
_TEST_FILE = re.compile(r"(.*/)?(tests?_[^/]*|[^/]*_tests?|tests?)\.py")
_AROUND_THE_CODE = re.compile(
    r"(\.|(docs?|examples?|samples?|demos?|bench(marks?)?|news|change(log|s)(\.d)?|releasenotes|requirements|ci)/"
    r"|(setup|noxfile|tasks|fabfile|versioneer)\.py$)|.*\.(md|rst|adoc)$|.*/(README|CHANGE|LICENSE)[^/.]*(\.txt)?$"
)
_VERSION_LINE = re.compile(
    r"[-+]\s*(\w*version\w*\s*(:[^=]*)?=\s*)+[\"'(][\"'(), ]*\d.*|[-+]\s*", re.IGNORECASE
)


class Unfit(RepairGymError):
    """A candidate falls. Jobs turn this into an `Outcome`."""

    def __init__(self, stage: str, reason: str, detail: str = "") -> None:
        super().__init__(stage, reason, detail)
        self.stage, self.reason, self.detail = stage, reason, detail


class Layout:
    """What each path of a project is for."""

    def __init__(self, paths: Iterable[str]) -> None:
        code = [path for path in paths if is_code(path)]
        named = [path for path in code if _TEST_FILE.fullmatch(path)]
        # Only the innermost, since a package's `testing` may be source that has tests of its own.
        folders = {x[: at.end()] for x in named for at in list(_TEST_FOLDER.finditer(x))[-1:]}
        self._test_folders = (*folders, *conventions.test_folders(named, ()))
        self._keeps_tests_apart = bool(folders)
        sources = [path for path in code if self.role(path) == "source"]
        self._source_folders = tuple({path.partition("/")[0] + "/" for path in sources})
        self.has_source = any(path.endswith(".py") for path in sources)
        self.has_tests = any(self.role(path) == "test" for path in code)

    def role(self, path: str) -> Role:
        if conventions.is_generated(path):
            return "other"
        if path.startswith(self._test_folders):
            return "test"
        if _AROUND_THE_CODE.match(path):
            return "other"
        if self._keeps_tests_apart and path.endswith(("/test.py", "/tests.py")):
            return "source"
        if _TEST_FILE.fullmatch(path) or conventions.is_hook(path):
            return "test"
        if is_code(path):
            return "source"
        return "data" if path.startswith(self._source_folders) else "other"


def is_code(path: str) -> bool:
    return bool(_CODE.fullmatch(path))


def is_cosmetic(change: FileChange) -> bool:
    """Whether only comments, docstrings, layout or the mode differ."""
    old, new = (blob.data if blob else b"" for blob in (change.old, change.new))
    if old == new:
        return bool(change.old and change.new)
    if change.path.endswith(".py") and (before := _behaviour(old)) and (after := _behaviour(new)):
        return before == after
    return only_comments_differ(change.path, old, new)


def _behaviour(source: bytes) -> str | None:
    if not (module := parse_python(source)):
        return None
    for node in ast.walk(module):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [
                x for x in node.body if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))
            ]
    try:
        return ast.dump(module)
    except RecursionError:
        return None


def changed_lines(patch: str) -> list[str]:
    hunks = re.findall(r"^@@ .*\n((?:[-+ \\].*\n)*)", patch, re.MULTILINE)
    return [line for hunk in hunks for line in hunk.split("\n") if line.startswith(("+", "-"))]


def check_file_count(count: int, stage: str) -> None:
    if count > MOST_FILES:
        raise Unfit(stage, f"more than {MOST_FILES} source files")


def check_size(fix: Sequence[FileChange], stage: str) -> None:
    check_file_count(sum(is_code(change.path) for change in fix), stage)
    patch = write_diff(fix)
    lines = changed_lines(patch)
    if len(lines) >= MOST_LINES or len(patch) >= MOST_CHARACTERS:
        raise Unfit(stage, f"{MOST_LINES} lines or {MOST_CHARACTERS:,} characters, or more")
    if all(map(_VERSION_LINE.fullmatch, lines)):
        raise Unfit(stage, "only a version number")
