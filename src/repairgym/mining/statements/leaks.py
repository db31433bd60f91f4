"""Whether a statement gives the fix away."""

import re
from collections.abc import Sequence

from repairgym.mining.statements.evidence import Evidence, text_of, words
from repairgym.patches.changes import Blob, FileChange

_TOKEN = re.compile(r"\w+|[^\w\s]")
_PROSE_FILE = re.compile(r"(^|/)(docs?/|change|news|history|readme)[^.]*$|\.(md|rst|txt|adoc)$", re.I)
_STRING = r"""(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""
_PYTHON_PROSE = re.compile(
    rf"""^[ \t]*+[ru]?(\"\"\"|''').*?\1|(?P<kept>(\"\"\"|''').*?\3|{_STRING})|#[^\n]*""", re.M | re.S
)
# A fair statement may ask for a signature or a message, and its reproducer has imports of its own.
_NOT_LOGIC = re.compile(rf"(import|from|class|def|async def|use|package) |@|//|/?\*|\w{{0,2}}{_STRING}\W*$")
_MIN_TOKENS = 4
_MIN_CHARACTERS = 8
_MANY_LINES = 4


def leaked_lines(statement: str, fix: Sequence[FileChange], tests: Sequence[FileChange] = ()) -> list[str]:
    """The lines of the fix that `statement` quotes, if they are half of its new code, or many.

    Spacing and the kind of quote mark do not count. A line that the tests hold too shows use, not repair.
    """
    known = _spelled("\n".join(text_of(change.new) for change in tests))
    new = {key: line for key, line in _only_in(fix, "new").items() if key not in known}
    said, old = _spelled(statement), _only_in(fix, "old")
    quoted = [key for key in new if key in said and key in _without(said, [x for x in old if key in x])]
    gives_away = len(quoted) >= _MANY_LINES or 2 * sum(map(len, quoted)) >= sum(map(len, new))
    return [new[key] for key in quoted] if gives_away else []


def objection(statement: str, evidence: Evidence) -> str | None:
    """What is wrong with a statement written for the task, whose writer saw the fix and the tests."""
    if lines := leaked_lines(statement, evidence.fix, evidence.tests):
        return f"it quotes the fix: {lines[0]}"
    if names := sorted(evidence.test_names & words(statement)):
        return f"it names a hidden test: {names[0]}"
    if evidence.injected:
        known = _spelled("\n".join(text_of(change.new) for change in evidence.tests))
        said = _spelled(statement)
        for key, line in _only_in(evidence.fix, "old").items():
            if key in said and key not in known:
                return f"it quotes the faulty line: {line}"
        for change in evidence.fix:
            if re.search(rf"""{re.escape(change.path)}(:|"?,? line )\d""", statement):
                return f"it points to a line of {change.path}"
    return None


def _without(said: str, lines: Sequence[str]) -> str:
    """A user may quote the faulty line, and a line of the fix may be a piece of it."""
    for line in lines:
        said = said.replace(line, " ")
    return said


def _only_in(fix: Sequence[FileChange], side: str) -> dict[str, str]:
    """The telling lines that one side of the fix has and the other lacks, by their tokens."""
    found = {}
    for change in fix:
        if not _PROSE_FILE.search(change.path):
            old, new = _code_lines(change.path, change.old), _code_lines(change.path, change.new)
            for line in sorted(new - old if side == "new" else old - new):
                tokens = _TOKEN.findall(line)
                is_telling = len(tokens) >= _MIN_TOKENS and len("".join(tokens)) >= _MIN_CHARACTERS
                if is_telling and not _NOT_LOGIC.match(line):
                    found[_spelled(line.rstrip(":;,{ "))] = line
    return found


def _code_lines(path: str, blob: Blob | None) -> set[str]:
    text = text_of(blob)
    if path.endswith((".py", ".pyi", ".pyx")):
        text = _PYTHON_PROSE.sub(lambda found: found["kept"] or "", text)
    return {line.strip() for line in text.split("\n")}


def _spelled(text: str) -> str:
    return f" {' '.join(_TOKEN.findall(text))} ".replace("'", '"')
