"""Keeping the tests that reveal a bug from the agent, who keeps all the others."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from repairgym.languages.python import conventions
from repairgym.languages.python.removal import names_used, without_functions
from repairgym.languages.python.test_names import file_of
from repairgym.mining.statements import Rejected
from repairgym.mining.synthesis.suite import SurveyedTest
from repairgym.mining.synthesis.survey import Survey
from repairgym.patches.changes import Blob, FileChange, Tree

CANNOT_HIDE = "a test that reveals it cannot be hidden"


@dataclass(frozen=True)
class Hider:
    defined: dict[str, frozenset[str]]
    """The qualified names of each file's tests."""
    used: frozenset[str]
    """The identifiers in the tests' files. What bears one of these names may be needed by another test."""

    @classmethod
    def of(cls, files: Tree, survey: Survey) -> "Hider":
        defined = _by_file(survey.tests)
        paths = [x for x in files if x in defined or conventions.is_test(x) or conventions.is_hook(x)]
        used = set[str]().union(*(names_used(path, files[path].data) for path in paths))
        return cls({path: frozenset(names) for path, names in defined.items()}, frozenset(used))

    def hide(self, files: Tree, tests: Iterable[SurveyedTest]) -> list[FileChange]:
        """Their functions go. A file goes whole if it has no other test, or if its tests are generated."""
        tests = list(tests)
        for test in tests:
            if not test.definitions or any(path not in files for path, _ in test.definitions):
                raise Rejected(CANNOT_HIDE, test.id)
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
                raise Rejected(CANNOT_HIDE, own[0].id)
            else:
                changes[path] = FileChange(path, old, Blob(rest, old.mode))
            # A test that is made elsewhere may only have borrowed its function from this file.
            if rest is None and (borrowed := [test for test in own if file_of(test.id) != path]):
                raise Rejected(CANNOT_HIDE, borrowed[0].id)
        return list(changes.values())


def _by_file(tests: Iterable[SurveyedTest]) -> dict[str, set[str]]:
    names = defaultdict[str, set[str]](set)
    for test in tests:
        for path, name in test.definitions:
            names[path].add(name)
    return names
