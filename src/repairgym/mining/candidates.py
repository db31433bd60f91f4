"""Defines how a candidate for a task is rejected, and the checks on its fix and its test runs."""

import ast
import re
from collections.abc import Sequence

from unidiff.patch import PatchSet

from repairgym.errors import RepairGymError
from repairgym.harness.testing.results import TestRun
from repairgym.languages.interface import Language
from repairgym.languages.python.parsing import parse_python
from repairgym.languages.registry import PYTHON
from repairgym.languages.syntax import only_comments_differ
from repairgym.mining.layout import is_code
from repairgym.mining.pipeline import Outcome
from repairgym.patches.changes import FileChange
from repairgym.patches.diff import write_diff
from repairgym.patches.lines import split_lines

# The stages at which `mine` and `synth` reject candidates. Journals store these names.
FILTER, BUILD, TESTS, REDUCTION = "filter", "build", "tests", "reduction"
MODEL, COVERING_TESTS, HIDING, VALIDATION = "model", "covering tests", "hiding", "validation"
STATEMENT = "statement"

_MOST_FILES, _MOST_LINES, _MOST_CHARACTERS = 4, 200, 10_000

_VERSION_LINE = re.compile(
    r"[-+]\s*((\w*version\w*\s*(:[^=]*)?=\s*)+[\"'(][\"'(), ]*\d.*"
    r"|(#\s*define +\w*version\w* |(\w+ )+\w*version\w*\s*(:[^=]*)?=)[\s\"']*\d.*)?",
    re.IGNORECASE,
)


class CandidateRejected(RepairGymError):
    """A candidate cannot become a fair task. That is a verdict on the candidate, so it is not tried again.

    The funnel counts by `stage` and by `reason`, a fixed phrase. `detail` is particular to the candidate.
    """

    def __init__(self, stage: str, reason: str, detail: str = "") -> None:
        super().__init__(stage, reason, detail)
        self.stage, self.reason, self.detail = stage, reason, detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason

    def outcome(self, candidate: str) -> Outcome:
        return Outcome.rejected(candidate, self.stage, str(self.reason), self.detail)


def compare_runs(before: TestRun, after: TestRun) -> tuple[list[str], list[str]]:
    """Split the tests that pass after a fix into FAIL_TO_PASS and PASS_TO_PASS, in the order they ran."""
    passed = {name: before.result_of(name).passed for name, result in after.tests.items() if result.passed}
    return [name for name in passed if not passed[name]], [name for name in passed if passed[name]]


def is_cosmetic(change: FileChange) -> bool:
    """Tell whether only comments, docstrings, layout or the file's mode differ."""
    old, new = (blob.data if blob else b"" for blob in (change.old, change.new))
    if old == new:
        return bool(change.old and change.new)
    if (
        change.path.endswith(".py")
        and (before := _ast_without_docstrings(old))
        and (after := _ast_without_docstrings(new))
    ):
        return before == after
    return only_comments_differ(change.path, old, new)


def _ast_without_docstrings(source: bytes) -> str | None:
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
    """List the lines that a patch from `write_diff` adds and removes, each with its sign."""
    # unidiff misreads git's own headers for some paths with spaces, so it gets each file without them.
    sections = map(split_lines, patch.split("\ndiff --git "))
    diffs = (PatchSet(x for x in lines if x.startswith(("@@ ", "+", "-", " ", "\\"))) for lines in sections)
    lines = (line for diff in diffs for file in diff for hunk in file for line in hunk)
    return [str(line).removesuffix("\n") for line in lines if line.is_added or line.is_removed]


def check_file_count(count: int, stage: str) -> None:
    if count > _MOST_FILES:
        raise CandidateRejected(stage, f"more than {_MOST_FILES} source files")


def check_size(fix: Sequence[FileChange], stage: str, language: Language = PYTHON) -> None:
    """Reject a fix, at `stage`, if it is too large or changes only a version number."""
    check_file_count(sum(is_code(change.path, language) for change in fix), stage)
    patch = write_diff(fix)
    lines = changed_lines(patch)
    if len(lines) >= _MOST_LINES or len(patch) >= _MOST_CHARACTERS:
        raise CandidateRejected(stage, f"{_MOST_LINES} lines or {_MOST_CHARACTERS:,} characters, or more")
    if all(map(_VERSION_LINE.fullmatch, lines)):
        raise CandidateRejected(stage, "only a version number")
