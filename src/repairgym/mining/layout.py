"""What each path of a project is for, and parting the files that serve both the fix and its tests."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from repairgym.languages.interface import Language
from repairgym.languages.python import conventions
from repairgym.languages.registry import PYTHON
from repairgym.languages.syntax import has_grammar
from repairgym.mining.hunks import edits_of, with_hunks
from repairgym.patches.changes import SYMLINK, Blob, FileChange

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
