"""Telling which fixes are worth a task."""

import ast
import re
from collections.abc import Sequence

from repairgym.errors import RepairGymError
from repairgym.languages.interface import Language
from repairgym.languages.python.parsing import parse_python
from repairgym.languages.registry import PYTHON
from repairgym.languages.syntax import only_comments_differ
from repairgym.mining.layout import is_code
from repairgym.mining.pipeline import Outcome
from repairgym.patches.changes import FileChange
from repairgym.patches.diff import write_diff

FILTER, BUILD, TESTS, REDUCTION, STATEMENT = STAGES = ("filter", "build", "tests", "reduction", "statement")
MOST_FILES, MOST_LINES, MOST_CHARACTERS = 4, 200, 10_000

_VERSION_LINE = re.compile(
    r"[-+]\s*((\w*version\w*\s*(:[^=]*)?=\s*)+[\"'(][\"'(), ]*\d.*"
    r"|(#\s*define +\w*version\w* |(\w+ )+\w*version\w*\s*(:[^=]*)?=)[\s\"']*\d.*)?",
    re.IGNORECASE,
)


class Unfit(RepairGymError):
    """A candidate falls."""

    def __init__(self, stage: str, reason: str, detail: str = "") -> None:
        super().__init__(stage, reason, detail)
        self.stage, self.reason, self.detail = stage, reason, detail

    def outcome(self, candidate: str) -> Outcome:
        return Outcome.fell(candidate, self.stage, self.reason, self.detail)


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


def check_size(fix: Sequence[FileChange], stage: str, language: Language = PYTHON) -> None:
    check_file_count(sum(is_code(change.path, language) for change in fix), stage)
    patch = write_diff(fix)
    lines = changed_lines(patch)
    if len(lines) >= MOST_LINES or len(patch) >= MOST_CHARACTERS:
        raise Unfit(stage, f"{MOST_LINES} lines or {MOST_CHARACTERS:,} characters, or more")
    if all(map(_VERSION_LINE.fullmatch, lines)):
        raise Unfit(stage, "only a version number")
