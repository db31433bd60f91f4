"""A repository's files at one moment, and their passage into and out of a sandbox."""

import datetime
import posixpath
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass

from repairgym.patches.changes import EXECUTABLE, REGULAR, SYMLINK, Blob, Tree
from repairgym.sandbox.protocol import REPO_ROOT, Entry

_BYTECODE = re.compile(r"(.*?/)??(?:__pycache__/([^/]+?)\.(?:cpython|pypy)[^/]*|([^/]+))\.py[co]", re.DOTALL)


@dataclass(frozen=True)
class Snapshot:
    files: Tree
    date: datetime.date
    version: str | None
    """For projects that take their version from git tags. A source release states its own."""


def blob_of(mode: int, data: bytes) -> Blob | None:
    """What git would record for a path with this `os.stat` mode."""
    if stat.S_ISLNK(mode):
        return Blob(data, SYMLINK)
    return Blob(data, EXECUTABLE if mode & stat.S_IXUSR else REGULAR) if stat.S_ISREG(mode) else None


def hidden_among(paths: Iterable[str], hidden_paths: Iterable[str]) -> list[str]:
    roots = tuple(f"{posixpath.normpath(posixpath.join(REPO_ROOT, path))}/" for path in hidden_paths)
    return [path for path in paths if f"{REPO_ROOT}/{path}/".startswith(roots)]


def bytecode_source(path: str) -> str | None:
    """The module that `path` was compiled from, if it is bytecode."""
    found = _BYTECODE.fullmatch(path)
    return f"{found[1] or ''}{found[2] or found[3]}.py" if found else None


def as_entries(files: Iterable[tuple[str, Blob | None]], mtime: int = 0) -> list[Entry]:
    """Entries that put each file in place, or delete it. Deletions first, to make room."""
    return [
        Entry(
            posixpath.join(REPO_ROOT, path),
            blob.mode if blob else 0,
            mtime * 10**9,
            blob.data if blob else b"",
        )
        for path, blob in sorted(files, key=lambda file: file[1] is not None)
    ]
