"""What is known of a bug when its statement is written."""

import posixpath
import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from repairgym.languages.interface import Language
from repairgym.languages.registry import PYTHON
from repairgym.patches.changes import Blob, FileChange, Tree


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
