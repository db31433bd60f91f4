"""Defines what is known of a bug when its statement is written, and finds leaks of the fix in a statement."""

import posixpath
import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from repairgym.harness.evaluation.audit.fairness import (
    distinctive_lines,
    leaked_lines,
    new_names,
    normalized,
    text_of,
    words,
)
from repairgym.languages.interface import Language
from repairgym.languages.registry import PYTHON
from repairgym.patches.changes import FileChange, Tree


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

    @cached_property
    def new_names(self) -> list[str]:
        """List the names that the fix brings in and its tests use, which an agent cannot guess."""
        # Undoing a mutation seldom brings in even a word, and reading whole files is costly.
        if self.injected and all(words(text_of(x.new)) <= words(text_of(x.old)) for x in self.fix):
            return []
        return new_names(self.language, self.files, self.fix, self.tests)

    def anonymous(self, text: str) -> str:
        """Replace the hidden tests' names, which class names and messages may hold."""
        for name in sorted(self.test_names & words(text)):
            text = re.sub(rf"(?<=['<])(?:\w+\.)*{re.escape(name)}\.(?=[A-Z_])", "", text)
            text = re.sub(rf"\b{re.escape(name)}\b", "Example" if name[0].isupper() else "example", text)
        return text


def parent_tests(test_ids: Iterable[str]) -> set[str]:
    """Give the ids of the tests that have these as subtests. They fail too, but say less than the subtest."""
    return {name[: at.start()] for name in test_ids for at in re.finditer(r"/| > ", name)}


def find_leak(statement: str, evidence: Evidence) -> str | None:
    """Say what a statement gives away, if anything, given that its writer saw the fix and the tests."""
    if lines := leaked_lines(statement, evidence.fix, evidence.tests):
        return f"it quotes the fix: {lines[0]}"
    if names := sorted(evidence.test_names & words(statement)):
        return f"it names a hidden test: {names[0]}"
    if evidence.injected:
        known = normalized("\n".join(text_of(change.new) for change in evidence.tests))
        text_tokens = normalized(statement)
        for key, line in distinctive_lines(evidence.fix, "old").items():
            if key in text_tokens and key not in known:
                return f"it quotes the faulty line: {line}"
        for change in evidence.fix:
            if re.search(rf"""{re.escape(change.path)}(:|"?,? line )\d""", statement):
                return f"it points to a line of {change.path}"
    return None
