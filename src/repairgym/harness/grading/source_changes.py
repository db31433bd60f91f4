"""The part of a patch that the default reward compares with the reference fix.

A fix loses nothing for a test, a changelog line or a scratch script that comes with it, and code that does
not parse earns nothing for looking like the fix.
"""

import posixpath
import re
from collections.abc import Sequence

from repairgym.languages.interface import Language
from repairgym.languages.python.parsing import parse_python
from repairgym.languages.syntax import only_comments_differ
from repairgym.patches.changes import FileChange

_DOCUMENT = re.compile(
    r"(?i)(docs?|news|changes|changelog(\.d)?|\.changeset)/.*|.*\.(md|rst|adoc)"
    r"|(.*/)?(change(s|log)|news|history|authors|contributors|readme|release.notes|notes|todo)(\.txt)?"
)


def is_document(path: str) -> bool:
    return bool(_DOCUMENT.fullmatch(path))


def is_cosmetic(change: FileChange) -> bool:
    """Whether it changes only comments or blank lines."""
    old, new = change.old, change.new
    return bool(
        old and new and old.mode == new.mode and only_comments_differ(change.path, old.data, new.data)
    )


def source_changes(
    changes: Sequence[FileChange], reference: Sequence[FileChange], language: Language
) -> tuple[list[FileChange], list[FileChange]]:
    """Give the changes to source of a patch and of the reference. A reference with none counts whole."""

    def is_source(change: FileChange) -> bool:
        return not (is_document(change.path) or language.is_test(change.path) or is_cosmetic(change))

    theirs = list(filter(is_source, reference))
    wanted = {change.path for change in theirs or reference}
    ours = [x for x in changes if is_source(x) or (x.path in wanted and not (theirs and is_cosmetic(x)))]
    return without_scratch_files(ours, wanted), theirs or list(reference)


def without_scratch_files(changes: list[FileChange], wanted: set[str]) -> list[FileChange]:
    """A new file is scratch unless the reference has it too, or the patch's other files import or name it."""
    kept = [x for x in changes if x.old or x.path in wanted]
    words = {
        word for x in kept if x.new for word in _words(x.new.data) - _words(x.old.data if x.old else b"")
    }
    stems = {
        x.path: posixpath.splitext(posixpath.basename(x.path))[0].encode(errors="replace") for x in changes
    }
    return [x for x in changes if x.old or x.path in wanted or stems[x.path] in words]


def _words(data: bytes) -> set[bytes]:
    return set(re.findall(rb"\w+", data))


def breaks_syntax(change: FileChange) -> bool:
    """Whether it leaves a Python file unreadable. For other languages their compilers tell."""
    if not (change.new and change.path.endswith(".py")):
        return False
    return (
        parse_python(change.new.data) is None
        and parse_python(change.old.data if change.old else b"") is not None
    )
