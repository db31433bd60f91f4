"""Tells what each path of a project is for, and splits a change into hunks that can be taken one by one."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, TypeVar

from repairgym.languages.interface import Language
from repairgym.languages.python import conventions
from repairgym.languages.registry import PYTHON
from repairgym.languages.syntax import has_grammar
from repairgym.patches.changes import SYMLINK, Blob, FileChange
from repairgym.patches.lines import CONTEXT_LINES, LINE_STEPS, Budget, TrimmedMatcher, split_lines

# A release's changes as hunks that can be taken one by one, and the search for the few that are needed.


Part = TypeVar("Part")
_DEFINITION = re.compile(r"( {4}|\t)?(@|(async +)?def |class )")


@dataclass(frozen=True)
class Hunk:
    """Lines `start` to `end` of the old file give way to `text`. With no text, the whole file changes."""

    path: str
    start: int = 0
    end: int = 0
    text: str | None = None


def hunks_of(change: FileChange) -> list[Hunk]:
    """As in a unified diff, except that each new function, method or class starts a hunk of its own."""
    if not (change.old and change.new) or change.old.mode != change.new.mode or b"\0" in change.old.data:
        return [Hunk(change.path)]
    old, new = _lines(change.old), _lines(change.new)
    starts = [n for n, x in enumerate(new) if _DEFINITION.match(x) and not (n and _is_decorator(new[n - 1]))]
    spans: list[list[int]] = []
    for i, i_end, j, j_end in _edits(old, new, starts):
        last = spans[-1] if spans else None
        if last and i - last[1] <= 2 * CONTEXT_LINES and not any(last[3] <= n <= j for n in starts):
            last[1], last[3] = i_end, j_end
        else:
            spans.append([i, i_end, j, j_end])
    return [Hunk(change.path, i, i_end, "".join(new[j:j_end])) for i, i_end, j, j_end in spans]


def edits_of(change: FileChange) -> list[tuple[Hunk, str]]:
    """Each stretch of changed lines, with what it removes and what it adds."""
    old, new = (_lines(blob or Blob(b"")) for blob in (change.old, change.new))
    if not (change.old and change.new):
        return [(Hunk(change.path), "".join(old + new))]
    hunks = (
        Hunk(change.path, i, i_end, "".join(new[j:j_end])) for i, i_end, j, j_end in _edits(old, new, [])
    )
    return [(x, "".join(old[x.start : x.end]) + (x.text or "")) for x in hunks]


def new_lines(change: FileChange) -> set[int]:
    """Those of the new file that the old one lacks, from 1. A bracket alone may belong to either."""
    old, new = (_lines(blob or Blob(b"")) for blob in (change.old, change.new))
    added = (at for _, _, start, end in _edits(old, new, []) for at in range(start, end))
    return {at + 1 for at in added if re.search(r"\w", new[at])}


def _edits(old: list[str], new: list[str], starts: list[int]) -> Iterator[tuple[int, int, int, int]]:
    for tag, i, i_end, j, j_end in TrimmedMatcher(old, new, Budget(LINE_STEPS)).get_opcodes():
        if tag == "equal":
            continue
        # Where old definitions go, nothing says which of the new ones stand for them.
        cuts = [] if any(map(_DEFINITION.match, old[i:i_end])) else [n for n in starts if j < n < j_end]
        for number, (start, end) in enumerate(pairwise([j, *cuts, j_end])):
            yield i_end if number else i, i_end, start, end


def with_hunks(changes: Iterable[FileChange], hunks: Sequence[Hunk]) -> list[FileChange]:
    """What is left of `changes` when only `hunks` are taken. They come in the order of `hunks_of`."""
    result = []
    for change in changes:
        own = [hunk for hunk in hunks if hunk.path == change.path]
        if own and own[0].text is None:
            result.append(change)
        elif own and change.old:
            lines = _lines(change.old)
            for hunk in reversed(own):
                lines[hunk.start : hunk.end] = [hunk.text or ""]
            data = "".join(lines).encode("latin-1")
            result.append(FileChange(change.path, change.old, Blob(data, change.old.mode)))
    return result


def minimize(parts: Sequence[Part], suffices: Callable[[list[Part]], bool]) -> list[Part]:
    """A subset that suffices, and from which no single part can be taken. All of `parts` must suffice.

    Earlier parts are tried first. It takes about 2k log(n/k) trials to find k parts among n.
    """
    kept = list(parts)

    def drop(some: list[Part], is_needed: bool = False) -> bool:
        """Takes out what it can of `some`, and says whether that was all."""
        nonlocal kept
        if not is_needed and suffices(rest := [part for part in kept if part not in some]):
            kept = rest
            return True
        if len(some) > 1:
            drop(some[len(some) // 2 :], is_needed=drop(some[: len(some) // 2]))
        return False

    if kept:
        drop(kept)
    # A part may have been needed only by one that went later.
    while any([drop([part]) for part in kept]):  # noqa: C419 - every part gets its turn.
        pass
    return kept


def _is_decorator(line: str) -> bool:
    return line.lstrip().startswith("@")


def _lines(blob: Blob) -> list[str]:
    return split_lines(blob.data.decode("latin-1"))


# What each path of a project is for, and parting the files that serve both the fix and its tests.


Role = Literal["source", "data", "test", "build", "other"]
"""A fix is made of `source`, and of the `data` that lies beside it. A `build` file may list either."""

_IN_PYTHON_PROJECTS = (".py", ".pyx", ".pxd", ".pxi", ".c", ".cc", ".cpp", ".h", ".hpp", ".rs")
_TEST_FOLDER = re.compile(r"(?<![^/])(?:_*(?:unit_?)?test(?:s|ing|suite|s?_\w+)?|\w+_tests?)/", re.IGNORECASE)
_TEST_FILE = re.compile(r"(.*/)?(tests?_[^/]*|[^/]*_tests?|tests?)\.py")
_AROUND_THE_CODE = re.compile(
    r"(\.|(docs?|examples?|samples?|demos?|bench(marks?)?|news|change(log|s)(\.d)?|releasenotes|requirements|ci)/"
    r"|(setup|noxfile|tasks|fabfile|versioneer)\.py$)|.*\.(md|rst|adoc)$|.*/(README|CHANGE|LICENSE)[^/.]*(\.txt)?$"
)
_NOT_WRITTEN_HERE = re.compile(
    r"(benches|fuzz\w*|dist)/|(example|bench\w*)\.\w+$|(README|CHANGE|LICENSE|AUTHORS|NEWS|HISTORY)[^/]*$"
    r"|(.*/)?(node_modules|vendor|third_?party)/|.*(\.min\.js|\.map|[.-]lock(\.\w+)?|/go\.sum)$"
)
_BUILD_FILE = re.compile(
    r"CMakeLists\.txt|(GNUm|[Mm])akefile(\.\w+)?|.*\.(cmake|mk|gradle(\.kts)?)|meson\.build"
    r"|Cargo\.toml|package\.json|pom\.xml|go\.mod"
)
_REGISTERS_A_TEST = re.compile(r"\b(add_test|set_tests_properties|\w+_discover_tests)\s*\(", re.IGNORECASE)


def is_code(path: str, language: Language = PYTHON) -> bool:
    if language is PYTHON:
        return path.endswith(_IN_PYTHON_PROJECTS)
    return path.endswith(language.suffixes) or language.is_source(path) or not language.suffixes


def is_build_file(path: str) -> bool:
    return bool(_BUILD_FILE.fullmatch(posixpath.basename(path)))


def is_around_the_code(path: str) -> bool:
    """Documentation, examples, packaging and the like."""
    return bool(_AROUND_THE_CODE.match(path))


def is_product(path: str, language: Language) -> bool:
    """Source that the project's own people write, and ship."""
    return language.is_source(path) and not (_AROUND_THE_CODE.match(path) or _NOT_WRITTEN_HERE.match(path))


class Layout:
    def __init__(self, paths: Iterable[str], language: Language = PYTHON) -> None:
        self.language = language
        code = [path for path in paths if is_code(path, language)]
        named = [path for path in code if language is PYTHON and _TEST_FILE.fullmatch(path)]
        # Only the innermost, since a package's `testing` may be source that has tests of its own.
        folders = {x[: at.end()] for x in named for at in list(_TEST_FOLDER.finditer(x))[-1:]}
        self._test_folders = (*folders, *conventions.test_folders(named, ()))
        self._keeps_tests_apart = bool(folders)
        self._source_folders: tuple[str, ...] = ()
        self.sources = [path for path in code if self.role(path) == "source"]
        self._source_folders = tuple({path.partition("/")[0] + "/" for path in self.sources})
        tests = [path for path in code if self.role(path) == "test"]
        self.has_tests = bool(tests)
        # A package that is all compiled code has Python only in its tests.
        is_known = language is not PYTHON or any(path.endswith(".py") for path in (*self.sources, *tests))
        self.has_source = bool(self.sources) and is_known

    def role(self, path: str) -> Role:
        known = self._role_in_python(path) if self.language is PYTHON else self._role_elsewhere(path)
        return known or ("data" if path.startswith(self._source_folders) else "other")

    def _role_in_python(self, path: str) -> Role | None:
        if conventions.is_generated(path):
            return "other"
        if path.startswith(self._test_folders):
            return "test"
        if _AROUND_THE_CODE.match(path):
            return "other"
        if self._keeps_tests_apart and path.endswith(("/test.py", "/tests.py")):
            return "source"
        if _TEST_FILE.fullmatch(path) or conventions.is_hook(path):
            return "test"
        return "source" if is_code(path) else None

    def _role_elsewhere(self, path: str) -> Role | None:
        in_test_folder = self.language.is_test(posixpath.join(posixpath.dirname(path), "file"))
        if not in_test_folder and (_AROUND_THE_CODE.match(path) or _NOT_WRITTEN_HERE.match(path)):
            return "other"
        if self.language.is_test(path):
            return "test"
        if is_build_file(path):
            return "build"
        if self.language.is_source(path):
            return "source"
        return "other" if self.language.is_hook(path) or has_grammar(path) else None


def has_tests_inside(path: str, blob: Blob, language: Language) -> bool:
    return blob.mode != SYMLINK and language.with_tests_of(path, blob.data, b"") not in (None, blob.data)


def parted(change: FileChange, language: Language) -> tuple[FileChange, FileChange | None]:
    """The change to a source file's code, and that to the tests inside it. Both start from the old file.

    A new file's tests are left out: they would only run if a patch chose the same name for it.
    """
    path, old, new = change.path, change.old, change.new
    if not new or SYMLINK in (new.mode, (old or new).mode):
        return change, None
    code = language.with_tests_of(path, new.data, old.data if old else b"")
    if code is None:
        return change, None
    fix = FileChange(path, old, Blob(code, new.mode))
    if not old or code == new.data:
        return fix, None
    tested = language.with_tests_of(path, old.data, new.data)
    return fix, None if tested in (None, old.data) else FileChange(path, old, Blob(tested or b"", old.mode))


def registrations(
    builds: Sequence[FileChange], fix: Sequence[FileChange], tests: Sequence[FileChange]
) -> tuple[list[FileChange], list[FileChange]]:
    """Of the edits to build files, those that list files which come or go: the fix's, and the tests'."""
    for_fix, for_tests = [], []
    for change in builds:
        edits = edits_of(change)
        of_tests = [x for x, text in edits if _lists(text, tests) or _REGISTERS_A_TEST.search(text)]
        for_tests += with_hunks([change], of_tests)
        for_fix += with_hunks([change], [x for x, text in edits if x not in of_tests and _lists(text, fix)])
    return for_fix, for_tests


def _lists(text: str, changes: Sequence[FileChange]) -> bool:
    stems = (posixpath.basename(x.path).partition(".")[0] for x in changes if not (x.old and x.new))
    return any(re.search(rf"(?<![^\W_]){re.escape(stem)}(?![^\W_])", text) for stem in stems if stem)
