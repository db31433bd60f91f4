"""Defines what is known of a bug when its statement is written, and finds leaks of the fix in a statement."""

import posixpath
import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from repairgym.languages.interface import Language
from repairgym.languages.registry import PYTHON
from repairgym.patches.changes import Blob, FileChange, Tree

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
    """The commit message."""
    injected: bool = False
    """Whether the bug was put in on purpose. Then even its place is part of the answer."""
    faults: Sequence[Collection[str]] = ()
    """If the fix repairs several faults, the ids in `failures` for each. The statement must show them all."""
    language: Language = PYTHON
    has_pytest_ids: bool = True
    """Whether `failures` are as pytest names and reports them."""
    compile_error: str = ""
    """What the compiler said without the fix. It is the failure of each test that it kept from running."""

    @cached_property
    def files_with_tests(self) -> Tree:
        hidden = {change.path: change.new for change in self.tests if change.new}
        return ChainMap(hidden, self.files)  # type: ignore[arg-type]

    @cached_property
    def test_names(self) -> frozenset[str]:
        """Name the failing tests' files, classes and functions, but not plain words or project names."""
        names = set[str]()
        if not self.has_pytest_ids:
            new_files = (posixpath.basename(x.path).rpartition(".")[0] for x in self.tests if not x.old)
            names = words(" ".join(self.failures)).union(new_files)
        for test_id in self.failures if self.has_pytest_ids else ():
            path, *inner = test_id.partition("[")[0].split("::")
            names |= {posixpath.splitext(posixpath.basename(path))[0], *inner}
        own = {word for change in self.fix for word in words(text_of(change.old))}
        return frozenset(x for x in names - own if re.search(r"test_|_test|Test.|.Test|^test[A-Z\d]", x))


def text_of(blob: Blob | None) -> str:
    """Decode a file, or give an empty string if it is absent or binary."""
    if blob is None or b"\0" in blob.data:
        return ""
    return blob.data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def parent_tests(test_ids: Iterable[str]) -> set[str]:
    """Give the ids of the tests that have these as subtests. They fail too, but say less than the subtest."""
    return {name[: at.start()] for name in test_ids for at in re.finditer(r"/| > ", name)}


def leaked_lines(statement: str, fix: Sequence[FileChange], tests: Sequence[FileChange] = ()) -> list[str]:
    """List the lines of the fix that `statement` quotes, if they are half of its new code, or four or more.

    Spacing and the kind of quote mark do not count. Nor does a line that the tests hold too, since it shows
    how the code is used and not how it is repaired.
    """
    known = _normalized("\n".join(text_of(change.new) for change in tests))
    new = {key: line for key, line in _only_in(fix, "new").items() if key not in known}
    text_tokens, old = _normalized(statement), _only_in(fix, "old")
    quoted = [
        key
        for key in new
        if key in text_tokens and key in _without(text_tokens, [x for x in old if key in x])
    ]
    gives_away = len(quoted) >= _MANY_LINES or 2 * sum(map(len, quoted)) >= sum(map(len, new))
    return [new[key] for key in quoted] if gives_away else []


def find_leak(statement: str, evidence: Evidence) -> str | None:
    """Say what a statement gives away, if anything, given that its writer saw the fix and the tests."""
    if lines := leaked_lines(statement, evidence.fix, evidence.tests):
        return f"it quotes the fix: {lines[0]}"
    if names := sorted(evidence.test_names & words(statement)):
        return f"it names a hidden test: {names[0]}"
    if evidence.injected:
        known = _normalized("\n".join(text_of(change.new) for change in evidence.tests))
        text_tokens = _normalized(statement)
        for key, line in _only_in(evidence.fix, "old").items():
            if key in text_tokens and key not in known:
                return f"it quotes the faulty line: {line}"
        for change in evidence.fix:
            if re.search(rf"""{re.escape(change.path)}(:|"?,? line )\d""", statement):
                return f"it points to a line of {change.path}"
    return None


def _without(text_tokens: str, lines: Sequence[str]) -> str:
    """Remove `lines` from a text.

    A user may quote the faulty line, and a line of the fix may be a piece of it.
    """
    for line in lines:
        text_tokens = text_tokens.replace(line, " ")
    return text_tokens


def _only_in(fix: Sequence[FileChange], side: str) -> dict[str, str]:
    """Give the distinctive lines that one side of the fix has and the other lacks, keyed by their tokens."""
    found = {}
    for change in fix:
        if not _PROSE_FILE.search(change.path):
            old, new = _code_lines(change.path, change.old), _code_lines(change.path, change.new)
            for line in sorted(new - old if side == "new" else old - new):
                tokens = _TOKEN.findall(line)
                is_distinctive = len(tokens) >= _MIN_TOKENS and len("".join(tokens)) >= _MIN_CHARACTERS
                if is_distinctive and not _NOT_LOGIC.match(line):
                    found[_normalized(line.rstrip(":;,{ "))] = line
    return found


def _code_lines(path: str, blob: Blob | None) -> set[str]:
    text = text_of(blob)
    if path.endswith((".py", ".pyi", ".pyx")):
        text = _PYTHON_PROSE.sub(lambda found: found["kept"] or "", text)
    return {line.strip() for line in text.split("\n")}


def _normalized(text: str) -> str:
    return f" {' '.join(_TOKEN.findall(text))} ".replace("'", '"')
