"""Tells what each path of a project is for, and splits a change into hunks that can be taken one by one."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from repairgym.languages.interface import Language
from repairgym.languages.python import conventions
from repairgym.languages.registry import PYTHON
from repairgym.languages.syntax import has_grammar
from repairgym.patches.changes import SYMLINK, Blob, FileChange
from repairgym.patches.lines import CONTEXT_LINES, LINE_STEPS, Budget, TrimmedMatcher, split_lines

_DEFINITION = re.compile(r"( {4}|\t)?(@|(async +)?def |class )")

Role = Literal["source", "data", "test", "build", "other"]
"""A fix is made of `source`, and of the `data` that lies beside it. A `build` file may list either."""

_IN_PYTHON_PROJECTS = (".py", ".pyx", ".pxd", ".pxi", ".c", ".cc", ".cpp", ".h", ".hpp", ".rs")
_TEST_FOLDER = re.compile(r"(?<![^/])(?:_*(?:unit_?)?test(?:s|ing|suite|s?_\w+)?|\w+_tests?)/", re.IGNORECASE)
_TEST_FILE = re.compile(r"(.*/)?(tests?_[^/]*|[^/]*_tests?|tests?)\.py")
_AROUND_THE_CODE = re.compile(
    r"(\.|(docs?|examples?|samples?|demos?|bench(marks?)?|news|change(log|s)(\.d)?|releasenotes|requirements|ci)/"
    r"|(setup|noxfile|tasks|fabfile|versioneer)\.py$)|.*\.(md|rst|adoc)$|.*/(README|CHANGE|LICENSE)[^/.]*(\.txt)?$"
)
_NOT_PRODUCT_SOURCE = re.compile(
    r"(benches|fuzz\w*|dist)/|(example|bench\w*)\.\w+$|(README|CHANGE|LICENSE|AUTHORS|NEWS|HISTORY)[^/]*$"
    r"|(.*/)?(node_modules|vendor|third_?party)/|.*(\.min\.js|\.map|[.-]lock(\.\w+)?|/go\.sum)$"
)
_BUILD_FILE = re.compile(
    r"CMakeLists\.txt|(GNUm|[Mm])akefile(\.\w+)?|.*\.(cmake|mk|gradle(\.kts)?)|meson\.build"
    r"|Cargo\.toml|package\.json|pom\.xml|go\.mod"
)
_REGISTERS_A_TEST = re.compile(r"\b(add_test|set_tests_properties|\w+_discover_tests)\s*\(", re.IGNORECASE)


def is_code(path: str, language: Language = PYTHON) -> bool:
    if language.has_ast:
        return path.endswith(_IN_PYTHON_PROJECTS)
    return path.endswith(language.suffixes) or language.is_source(path) or not language.suffixes


def is_build_file(path: str) -> bool:
    return bool(_BUILD_FILE.fullmatch(posixpath.basename(path)))


def is_around_the_code(path: str) -> bool:
    """Tell whether a path holds documentation, examples, packaging or the like."""
    return bool(_AROUND_THE_CODE.match(path))


def is_product(path: str, language: Language) -> bool:
    """Tell whether a path is source that the project itself writes and ships."""
    return language.is_source(path) and not (_AROUND_THE_CODE.match(path) or _NOT_PRODUCT_SOURCE.match(path))


class Layout:
    """Gives each path of a project its `Role`."""

    def __init__(self, paths: Iterable[str], language: Language = PYTHON) -> None:
        self.language = language
        code = [path for path in paths if is_code(path, language)]
        named = [path for path in code if language.has_ast and _TEST_FILE.fullmatch(path)]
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
        is_known = not language.has_ast or any(path.endswith(".py") for path in (*self.sources, *tests))
        self.has_source = bool(self.sources) and is_known

    def role(self, path: str) -> Role:
        known = self._role_in_python(path) if self.language.has_ast else self._role_elsewhere(path)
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
        if not in_test_folder and (_AROUND_THE_CODE.match(path) or _NOT_PRODUCT_SOURCE.match(path)):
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


@dataclass(frozen=True)
class Hunk:
    """Replaces lines `start` to `end` of the old file by `text`. With no text, the whole file changes."""

    path: str
    start: int = 0
    end: int = 0
    text: str | None = None


def hunks_of(change: FileChange) -> list[Hunk]:
    """Cut a change into hunks as a unified diff does, but start a new hunk at each new function or class."""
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


def _changed_spans(change: FileChange) -> list[tuple[Hunk, str]]:
    """List each span of changed lines as a hunk, with the text that it removes and adds."""
    old, new = (_lines(blob or Blob(b"")) for blob in (change.old, change.new))
    if not (change.old and change.new):
        return [(Hunk(change.path), "".join(old + new))]
    hunks = (Hunk(change.path, i, end, "".join(new[j:j_end])) for i, end, j, j_end in _edits(old, new, []))
    return [(x, "".join(old[x.start : x.end]) + (x.text or "")) for x in hunks]


def new_lines(change: FileChange) -> set[int]:
    """Give the numbers, from 1, of the added lines.

    Those with no word, such as a lone bracket, are left out.
    """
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
    """Reduce `changes` to the given `hunks`, which must be in the order of `hunks_of`."""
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


def _is_decorator(line: str) -> bool:
    return line.lstrip().startswith("@")


def _lines(blob: Blob) -> list[str]:
    return split_lines(blob.data.decode("latin-1"))


def split_inline_tests(change: FileChange, language: Language) -> tuple[FileChange, FileChange | None]:
    """Split the change to a source file into that to its code and that to the tests inside it.

    Both start from the old file. A new file's tests are left out: they would only run if a patch chose the
    same name for it.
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


def split_build_edits(
    builds: Sequence[FileChange], fix: Sequence[FileChange], tests: Sequence[FileChange]
) -> tuple[list[FileChange], list[FileChange]]:
    """Keep the edits to build files that list an added or removed file: the fix's, and the tests'."""
    for_fix, for_tests = [], []
    for change in builds:
        edits = _changed_spans(change)
        of_tests = [
            x
            for x, text in edits
            if _names_added_or_removed_file(text, tests) or _REGISTERS_A_TEST.search(text)
        ]
        for_tests += with_hunks([change], of_tests)
        for_fix += with_hunks(
            [change],
            [x for x, text in edits if x not in of_tests and _names_added_or_removed_file(text, fix)],
        )
    return for_fix, for_tests


def _names_added_or_removed_file(text: str, changes: Sequence[FileChange]) -> bool:
    stems = (posixpath.basename(x.path).partition(".")[0] for x in changes if not (x.old and x.new))
    return any(re.search(rf"(?<![^\W_]){re.escape(stem)}(?![^\W_])", text) for stem in stems if stem)
