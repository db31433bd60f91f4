"""Finds the files that belong to a task's tests, wherever they lie: helpers, data and golden files."""

import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from repairgym.languages.interface import Language
from repairgym.languages.syntax import has_grammar
from repairgym.patches.changes import Tree

_GOLDEN = re.compile(
    r"(?i)(^|/)(test[-_]?data|test[-_]fixtures|goldens?|__(snapshots|fixtures)__|baseline_images)/|\.(golden|snap)$"
)
_HELPER = re.compile(r"(?i)_?(test(ing|cases?)?|test[-_]?(utils?|helpers?|support|lib|tools|kit))")


def place_of_golden_file(path: str) -> str:
    """Give the name of the folder that marks `path` as a golden file, if one does."""
    found = _GOLDEN.search(path)
    return (found and found[2]) or ""


@dataclass(frozen=True, eq=False)
class TestInputs:
    """The files that tests use.

    The reference fix passes with them unchanged, so no fix needs to edit them.
    """

    __test__ = False

    language: Language
    baseline: Tree
    tests: Tree
    """The hidden files, and those that hold the listed tests."""
    hidden: Collection[str]
    fixed: Collection[str]
    """The paths that the reference fix edits."""
    _known: dict[str, bool] = field(default_factory=dict)

    @cached_property
    def folders(self) -> tuple[str, ...]:
        """The test folders, each with a final slash. A folder with the whole fix and no test is source."""
        found = self.language.protected_folders(self.baseline, self.hidden)
        return tuple(x for x in found if not self._is_under_repair(x))

    def is_golden(self, path: str) -> bool:
        """Tell whether a file's place alone marks it as test data, and the fix lies somewhere else."""
        has_other_fix = not self.fixed or any(has_grammar(x) and not _GOLDEN.search(x) for x in self.fixed)
        return has_other_fix and bool(_GOLDEN.search(path))

    def holds(self, path: str) -> bool:
        if path not in self._known:
            self._known[path] = self._holds(path)
        return self._known[path]

    def _holds(self, path: str) -> bool:
        if path.startswith(self.folders) or self.is_golden(path):
            return True
        if not (blob := self.baseline.get(path)):
            return False
        if has_grammar(path) or path.endswith(self.language.suffixes):
            return self.language.holds_tests(path, blob.data) or self._is_helper(path)
        return self.language.holds_tests(path, blob.data) or self._is_data(path)

    def _is_under_repair(self, folder: str) -> bool:
        code = [path for path in self.fixed if has_grammar(path)]
        has_tests = any(path.startswith(folder) for path in self.tests)
        return bool(code) and all(path.startswith(folder) for path in code) and not has_tests

    def _is_helper(self, path: str) -> bool:
        """Tell whether a module is named for testing, is used by the tests, and is left alone by the fix."""
        parts = posixpath.splitext(path)[0].split("/")
        for depth, name in enumerate(parts, 1):
            if _HELPER.fullmatch(name):
                place = "/".join(parts[:depth])
                is_fixed = any(x.startswith((f"{place}/", f"{place}.")) for x in self.fixed)
                # The word alone may be the runner's own, as Go's `testing` is.
                before = (
                    rf"{re.escape(parts[depth - 2])}(?:[./]| import [\w, ]*)"
                    if depth > 1
                    else r"(?:from|import) "
                )
                pattern = (
                    rf"(?:{before}|\./){re.escape(name)}\b"
                    if name.lower() in ("test", "testing")
                    else rf"\b{re.escape(name)}\b"
                )
                return not is_fixed and self._names(pattern, self.tests, self.tests)
        return False

    def _is_data(self, path: str) -> bool:
        """Tell whether the tests name a file, or its folder of nothing but data, and the source does not."""
        folder, name = posixpath.split(path)
        if not folder and self.language.holds_runner_settings(path):
            return False
        names = [name]
        if folder and not any(has_grammar(x) for x in self.baseline if x.startswith(f"{folder}/")):
            names.append(posixpath.basename(folder))
        pattern = rf"""["'`/]({"|".join(map(re.escape, names))})["'`/]"""
        sources = filter(self.language.is_source, self.baseline)
        is_named = self._names(pattern, self.tests, self.tests)
        return is_named and not self._names(pattern, sources, self.baseline)

    def _names(self, pattern: str, paths: Iterable[str], files: Tree) -> bool:
        search = re.compile(pattern.encode(errors="surrogateescape")).search
        return any(search(files[path].data) for path in paths)
