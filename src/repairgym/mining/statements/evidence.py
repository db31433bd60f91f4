"""Defines what is known of a bug when its statement is written, and tells whether a statement gives the fix
away.
"""

import posixpath
import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from repairgym.languages.interface import Language
from repairgym.languages.registry import PYTHON
from repairgym.patches.changes import Blob, FileChange, Tree

# What is known of a bug when its statement is written.


class Rejected(Exception):
    """The candidate makes no fair task. This is a verdict on it, and no failure of ours."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        """One of a few fixed phrases, for counting."""
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


@dataclass(frozen=True)
class Evidence:
    project: str
    """`owner/name`, or a name."""
    files: Tree
    """The snapshot as the agent gets it, with the bug."""
    fix: Sequence[FileChange]
    tests: Sequence[FileChange] = ()
    """The hidden tests."""
    failures: Mapping[str, str] = field(default_factory=dict)
    """For each test that the fix makes pass, what it printed without the fix."""
    message: str = ""
    """The commit's."""
    injected: bool = False
    """The bug was put in on purpose, so even its place is part of the answer."""
    faults: Sequence[Collection[str]] = ()
    """Where the fix mends several faults, the `failures` of each. The statement must show them all."""
    language: Language = PYTHON
    by_pytest: bool = True
    """Whether `failures` are as pytest names and reports them."""
    compile_error: str = ""
    """What the compiler said without the fix. It is the failure of each test that it kept from running."""

    @cached_property
    def files_with_tests(self) -> Tree:
        hidden = {change.path: change.new for change in self.tests if change.new}
        return ChainMap(hidden, self.files)  # type: ignore[arg-type]

    @cached_property
    def test_names(self) -> frozenset[str]:
        """The failing tests' files, classes and functions, but for ordinary words and the project's names."""
        names = set[str]()
        if not self.by_pytest:
            new_files = (posixpath.basename(x.path).rpartition(".")[0] for x in self.tests if not x.old)
            names = words(" ".join(self.failures)).union(new_files)
        for test_id in self.failures if self.by_pytest else ():
            path, *inner = test_id.partition("[")[0].split("::")
            names |= {posixpath.splitext(posixpath.basename(path))[0], *inner}
        own = {word for change in self.fix for word in words(text_of(change.old))}
        return frozenset(x for x in names - own if re.search(r"test_|_test|Test.|.Test|^test[A-Z\d]", x))


def text_of(blob: Blob | None) -> str:
    """Empty for a file that is absent or binary."""
    if blob is None or b"\0" in blob.data:
        return ""
    return blob.data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def parent_tests(test_ids: Iterable[str]) -> set[str]:
    """The ids of the tests that these are subtests of. A test fails with its subtest, which says more."""
    return {name[: at.start()] for name in test_ids for at in re.finditer(r"/| > ", name)}


# Whether a statement gives the fix away.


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
