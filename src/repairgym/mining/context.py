"""The files that a similarity-only task shows: those to edit, hidden among others like them."""

import hashlib
import posixpath
import re
from collections.abc import Sequence

from repairgym.errors import PatchError
from repairgym.languages.interface import Language
from repairgym.languages.python import conventions
from repairgym.languages.registry import PYTHON
from repairgym.mining.layout import is_around_the_code, is_product
from repairgym.mining.statements.evidence import Rejected, text_of, words
from repairgym.patches.changes import SYMLINK, Blob, FileChange, Tree
from repairgym.patches.edits import write_edits
from repairgym.task import ContextFile

MAX_CHARACTERS = 100_000
"""About 25,000 tokens, which leaves room for a reply in the default context."""
_MAX_FILES_READ = 200
_MIN_DECOY_CHARACTERS = 200
_IMPORT = re.compile(r"^\s*(?:from|import|use|#include)\b.*", re.M)


def choose_context(
    files: Tree, fix: Sequence[FileChange], language: Language = PYTHON
) -> tuple[ContextFile, ...]:
    """The files that `fix` edits and two to four related ones, sorted by path. Raises `Rejected`."""
    try:
        write_edits(fix)
    except PatchError as error:
        raise Rejected("search/replace edits cannot make the fix", str(error)) from None
    for change in fix:
        if change.old and not _is_text(change.old):
            raise Rejected("a file to edit is not UTF-8", change.path)
    chosen = {change.path: change.old.data.decode() for change in fix if change.old}
    room = MAX_CHARACTERS - sum(map(len, chosen.values()))
    if room < 0:
        raise Rejected("the files to edit are too long to show")
    related = _related(files, fix, language)
    # A fixed number would tell how many files to edit.
    wanted = 2 + hashlib.sha256(b"".join(x.new.data for x in fix if x.new)).digest()[0] % 3
    decoys: dict[str, str] = {}
    for path, text in related:
        if len(decoys) < wanted and len(text) <= room:
            decoys[path] = text
            room -= len(text)
    if related and not decoys:
        raise Rejected("the files to edit are too long to show")
    if not (chosen or decoys):
        raise Rejected("there are no files to show")
    return tuple(ContextFile(path=path, text=text) for path, text in sorted((chosen | decoys).items()))


def _related(files: Tree, fix: Sequence[FileChange], language: Language) -> list[tuple[str, str]]:
    """Unchanged source files, the likeliest to be taken for the faulty one first."""
    edited = {change.path: text_of(change.old or change.new) for change in fix}
    suffixes = {posixpath.splitext(path)[1] for path in edited}
    vocabulary = words("\n".join(edited.values()))
    imported = words("\n".join(_IMPORT.findall("\n".join(edited.values()))))
    modules = set(map(_module, edited))

    def nearness(path: str) -> int:
        return -min(_steps(path, other) for other in edited)

    paths = [
        path
        for path in files
        if posixpath.splitext(path)[1] in suffixes and path not in edited
        if _is_like_source(path, language)
    ]
    scored = []
    for path in sorted(paths, key=lambda x: (_module(x) not in imported, -nearness(x), x))[:_MAX_FILES_READ]:
        blob = files[path]
        if _MIN_DECOY_CHARACTERS <= len(blob.data) <= MAX_CHARACTERS and _is_text(blob):
            text = blob.data.decode()
            own = words(text)
            links = (_module(path) in imported) + bool(modules & words("\n".join(_IMPORT.findall(text))))
            shared = len(own & vocabulary) / (len(own | vocabulary) or 1)
            scored.append((-(shared + 0.1 * links + 0.05 * nearness(path)), path, text))
    return [(path, text) for _, path, text in sorted(scored)]


def _is_like_source(path: str, language: Language) -> bool:
    if language is not PYTHON:
        return is_product(path, language)
    return not (conventions.is_test(path) or conventions.is_hook(path) or is_around_the_code(path))


def _steps(path: str, other: str) -> int:
    """How many folders lie between two files."""
    ours, theirs = path.split("/")[:-1], other.split("/")[:-1]
    return len(ours) + len(theirs) - 2 * len(posixpath.commonprefix([ours, theirs]))


def _module(path: str) -> str:
    return posixpath.basename(posixpath.splitext(path)[0].removesuffix("/__init__"))


def _is_text(blob: Blob) -> bool:
    try:
        return blob.mode != SYMLINK and "\0" not in blob.data.decode()
    except UnicodeDecodeError:
        return False
