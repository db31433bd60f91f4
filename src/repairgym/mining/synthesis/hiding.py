"""Keeps the tests that reveal a bug from the agent, who keeps all the others."""

import posixpath
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from repairgym.harness.prepare import PreparedTask
from repairgym.harness.testing.trials import RebuildRunner, SurveyedTest
from repairgym.languages.braces.test_code import TestCode, TestIndex, names_in, without_tests
from repairgym.languages.python import conventions
from repairgym.languages.python.conventions import file_of
from repairgym.languages.python.test_files import names_used, without_functions
from repairgym.mining.candidates import HIDING, CandidateRejected
from repairgym.mining.layout import is_build_file
from repairgym.mining.synthesis.survey import SuiteCoverage
from repairgym.patches.changes import Blob, FileChange, Tree
from repairgym.verdict import severity

_CANNOT_HIDE = "a test that reveals it cannot be hidden"

_EMPTY_PROGRAM = b"int main(void)\n{\n    return 0;\n}\n"
_ROUNDS = 6
"""The most rounds of hiding. A program that stops at its first failure shows only one test a round."""


@dataclass(frozen=True)
class PytestTestRemover:
    defined: dict[str, frozenset[str]]
    """The qualified names of each file's tests."""
    used: frozenset[str]
    """The identifiers in the test files. Another test may need whatever has one of these names."""

    @classmethod
    def of(cls, files: Tree, survey: SuiteCoverage) -> "PytestTestRemover":
        defined = _by_file(survey.tests)
        paths = [x for x in files if x in defined or conventions.is_test(x) or conventions.is_hook(x)]
        used = set[str]().union(*(names_used(path, files[path].data) for path in paths))
        return cls({path: frozenset(names) for path, names in defined.items()}, frozenset(used))

    def hide(self, files: Tree, tests: Iterable[SurveyedTest]) -> list[FileChange]:
        """Remove the functions of `tests`, or the whole file if it has no other test or generates them."""
        tests = list(tests)
        for test in tests:
            if not test.definitions or any(path not in files for path, _ in test.definitions):
                raise CandidateRejected(HIDING, _CANNOT_HIDE, test.id)
        changes = {}
        for path, names in _by_file(tests).items():
            old, own = files[path], [test for test in tests if path in dict(test.definitions)]
            rest = without_functions(path, old.data, names, self.used)
            stands_alone = PurePosixPath(path).stem not in self.used and conventions.is_named_like_a_test(
                path
            )
            if stands_alone and (rest is None or names == self.defined[path]):
                changes[path] = FileChange(path, old, None)
            elif rest is None:
                raise CandidateRejected(HIDING, _CANNOT_HIDE, own[0].id)
            else:
                changes[path] = FileChange(path, old, Blob(rest, old.mode))
            # A test that is made elsewhere may only have borrowed its function from this file.
            if rest is None and (borrowed := [test for test in own if file_of(test.id) != path]):
                raise CandidateRejected(HIDING, _CANNOT_HIDE, borrowed[0].id)
        return list(changes.values())


def _by_file(tests: Iterable[SurveyedTest]) -> dict[str, set[str]]:
    names = defaultdict[str, set[str]](set)
    for test in tests:
        for path, name in test.definitions:
            names[path].add(name)
    return names


@dataclass(frozen=True)
class GenericTestRemover:
    """Removes tests under other runners than pytest, which do not say where a test is defined.

    A compiler may need the code that was cut out, so the remaining tests are run before a removal counts.
    """

    prepared: PreparedTask
    runner: RebuildRunner
    suite: Sequence[SurveyedTest]

    def hide(self, bug: Mapping[str, Blob], failures: Mapping[str, str]) -> list[FileChange]:
        """Give changes to the files with the bug, after which they compile and no test shows it."""
        buggy: Tree = ChainMap(dict(bug), self.prepared.baseline)  # type: ignore[arg-type]
        edits: dict[str, Blob | None] = {}
        stable = {test.id for test in self.suite if test.stable}
        for _ in range(_ROUNDS):
            seen = {x: blob for x in self._paths if (blob := edits[x] if x in edits else buggy[x])}
            index = TestIndex(seen, self.prepared.language)
            tests = list(_code_of_failing_tests(index, failures))
            for helpers_too in (False, True):
                cut = self._cut(index, tests, helpers_too)
                run = self.runner.run_remaining_tests({**bug, **edits, **cut})
                if not run.compile_error:
                    break
            if not cut or run.compile_error or run.timed_out:
                raise CandidateRejected(HIDING, _CANNOT_HIDE, run.compile_error or next(iter(failures)))
            edits |= cut
            failures = {x: y.message for x, y in run.tests.items() if x in stable and severity(y) == 2}
            if not failures:
                if broken := [x.message for x in run.collectors.values() if x.status == "error"]:
                    raise CandidateRejected(HIDING, _CANNOT_HIDE, broken[0])
                return [FileChange(path, buggy[path], blob) for path, blob in sorted(edits.items())]
        raise CandidateRejected(HIDING, "it breaks too many tests")

    @cached_property
    def _paths(self) -> list[str]:
        return TestIndex(self.prepared.baseline, self.prepared.language).paths

    def _cut(self, index: TestIndex, tests: Sequence[TestCode], helpers_too: bool) -> dict[str, Blob | None]:
        cut: dict[str, Blob | None] = {}
        programs = {test.path for test in tests if test.name == "main"}
        tests = [test for test in tests if test.path not in programs]
        names = [test.name.encode() for test in tests if test.is_function]
        for path, old in index.files.items():
            if path in programs:  # The build still lists it.
                cut[path] = Blob(_EMPTY_PROGRAM, old.mode)
            elif any(test.path == path for test in tests) or any(name in old.data for name in names):
                rest = without_tests(path, old.data, tests, helpers_too)
                if rest != old.data:
                    cut[path] = None if self._can_delete(index, path, rest) else Blob(rest, old.mode)
        return cut

    def _can_delete(self, index: TestIndex, path: str, rest: bytes) -> bool:
        """Tell whether no test is left in a file, and nothing else needs it.

        Its name would hint at the bug.
        """
        language, files = self.prepared.language, self.prepared.baseline
        left = TestIndex({path: Blob(rest)}, language)
        if not language.is_test(path) or re.search(rb"\bmain\s*\(|\bassert\b[.(]", rest):
            return False
        if any(not x.is_function or "test" in x.text[:200].lower() for x in left.tests_in(path)):
            return False
        used = set[str]().union(*(names_in(x, y.data).used for x, y in index.files.items() if x != path))
        file = posixpath.basename(path)
        # Another file may refer to it by its name, as a module or class, or as a build target.
        listed = rb"%s|(mod |/|\(|= \")%s(\.\w+)?[;'\" )]" % tuple(
            re.escape(x.encode(errors="replace")) for x in (file, file.rpartition(".")[0])
        )
        others = (x for x in files if x != path and (x in index.files or is_build_file(x)))
        return not (
            names_in(path, rest).declared & used or any(re.search(listed, files[x].data) for x in others)
        )


def _code_of_failing_tests(index: TestIndex, failures: Mapping[str, str]) -> Iterable[TestCode]:
    """Find the code to remove. A group keeps its other tests, but a function goes with all its cases."""
    found = []
    for name, output in failures.items():
        located = (test for place in index.places(output) if (test := index.at(*place)))
        if not (test := index.named(name) or next(located, None) or index.program(name)):
            if not any(other.startswith(name) and other != name for other in failures):
                raise CandidateRejected(HIDING, _CANNOT_HIDE, name)
            continue
        outer = test.lineage()[0]
        found.append(outer if outer.is_function and outer.name != "main" else test)
    groups = {id(group) for test in found for group in test.lineage()[:-1]}
    return {(x.path, x.first.start_byte): x for x in found if id(x) not in groups}.values()
