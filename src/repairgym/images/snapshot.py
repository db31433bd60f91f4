"""Holds a repository's files at one moment, and reads them back from an image's snapshot layer.

The host reads that layer from the store, where no agent can alter it.
"""

import datetime
import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from repairgym.errors import SetupError
from repairgym.patches.changes import EXECUTABLE, REGULAR, SYMLINK, Blob, Tree
from repairgym.sandbox.protocol import REPO_ROOT, Entry
from repairgym.store.home import Store
from repairgym.store.layers import Extent, Image, reading

_BYTECODE = re.compile(r"(.*?/)??(?:__pycache__/([^/]+?)\.(?:cpython|pypy)[^/]*|([^/]+))\.py[co]", re.DOTALL)

TRACKED_LIST = ".git/repairgym-tracked"
IGNORED_LIST = ".git/info/exclude"
"""Holds the patterns of the language's build products."""

_Member = Blob | tuple[Extent, int]
"""A symlink, or where a file's bytes lie and its mode."""
_Rule = tuple[str, int | None]
"""A folder, and a pattern's number among its rules."""


@dataclass(frozen=True)
class Snapshot:
    files: Tree
    date: datetime.date
    version: str | None
    """The version, for a project that takes it from git tags. A source release states its own."""


def blob_of(mode: int, data: bytes) -> Blob | None:
    """Return what git would record for a path with this `os.stat` mode."""
    if stat.S_ISLNK(mode):
        return Blob(data, SYMLINK)
    return Blob(data, EXECUTABLE if mode & stat.S_IXUSR else REGULAR) if stat.S_ISREG(mode) else None


def hidden_among(paths: Iterable[str], hidden_paths: Iterable[str]) -> list[str]:
    roots = tuple(f"{posixpath.normpath(posixpath.join(REPO_ROOT, path))}/" for path in hidden_paths)
    return [path for path in paths if f"{REPO_ROOT}/{path}/".startswith(roots)]


def bytecode_source(path: str) -> str | None:
    """Return the source file that `path` was compiled from, if it is bytecode."""
    found = _BYTECODE.fullmatch(path)
    return f"{found[1] or ''}{found[2] or found[3]}.py" if found else None


def as_entries(files: Iterable[tuple[str, Blob | None]], mtime: int = 0) -> list[Entry]:
    """Make the entries that put each file in place or delete it. Deletions come first, to make room."""
    return [
        Entry(
            posixpath.join(REPO_ROOT, path),
            blob.mode if blob else 0,
            mtime * 10**9,
            blob.data if blob else b"",
        )
        for path, blob in sorted(files, key=lambda file: file[1] is not None)
    ]


def baseline_of(image: Image) -> "Baseline":
    return _open(tuple(map(Store.current().layer_file, image.repository_layers)))


@lru_cache(maxsize=256)
def _open(archives: tuple[Path, ...]) -> "Baseline":
    return Baseline(archives)


def _members_in(archive: Path) -> dict[str, _Member]:
    prefix = f"{REPO_ROOT[1:]}/"
    try:
        with reading(archive) as packed, tarfile.open(fileobj=packed) as tar:
            found = {x.name.removeprefix(prefix): x for x in tar if x.name.startswith(prefix)}
    except (OSError, tarfile.TarError) as error:
        raise _unreadable(archive, error) from error
    return {
        path: Blob(os.fsencode(info.linkname), SYMLINK)
        if info.issym()
        else (Extent(archive, info.offset_data, info.size), info.mode)
        for path, info in found.items()
        if info.issym() or info.isfile()
    }


_shared_members_in = lru_cache(maxsize=16)(_members_in)


def _unreadable(archive: Path, error: Exception) -> SetupError:
    return SetupError(f"Cannot read the layer {archive}: {error}. Delete it and build the task again.")


class Baseline(Mapping[str, Blob]):
    """Maps an image's tracked files to their contents, which are read on demand."""

    def __init__(self, archives: Sequence[Path]) -> None:
        """Index `archives`, which are the snapshot layer and any above it."""
        self._members: dict[str, _Member] = {}
        for archive in archives[:-1]:
            self._members |= _shared_members_in(archive)
        self._members |= _members_in(archives[-1])
        self._products = self.get(IGNORED_LIST, Blob(b"")).data.decode(errors="replace").splitlines()
        tracked = self[TRACKED_LIST].data.decode(errors="surrogateescape").split("\0")
        self._members = {path: self._members[path] for path in tracked if path in self._members}
        self._rules: dict[str, GitIgnoreSpec | None] = {}
        self._overruled: dict[str, set[tuple[_Rule, str]]] = {}

    def __getitem__(self, path: str) -> Blob:
        member = self._members[path]
        if isinstance(member, Blob):
            return member
        extent, mode = member
        try:
            blob = blob_of(stat.S_IFREG | mode, extent.read())
        except OSError as error:
            raise _unreadable(extent.file, error) from error
        assert blob
        return blob

    def __contains__(self, path: object) -> bool:
        return path in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    @cached_property
    def children(self) -> dict[str, set[str]]:
        """Map each folder to the tracked names in it. The root is the empty string."""
        children: dict[str, set[str]] = {}
        for path in self._members:
            while path:
                path, name = posixpath.split(path)
                children.setdefault(path, set()).add(name)
        return children

    def files_at(self, path: str) -> Iterator[str]:
        """Yield `path` if it is a file, or else every file beneath it."""
        if path in self._members:
            yield path
        for name in self.children.get(path, ()):
            yield from self.files_at(posixpath.join(path, name))

    def ignores(self, path: str) -> bool:
        """Tell whether a new file is a cache or build product, by the snapshot's rules and the usual ones.

        It is not ignored if its folder has a tracked file with the same suffix that the same rule covers.
        """
        if (rule := self._rule_against(path)) is None:
            return False
        folder = posixpath.dirname(path)
        while folder and folder not in self.children:
            folder = posixpath.dirname(folder)
        return (rule, posixpath.splitext(path)[1]) not in self._overruled_in(folder)

    def _rule_against(self, path: str) -> _Rule | None:
        folder = path
        while folder:
            folder = posixpath.dirname(folder)
            rules = self._rules_in(folder)
            if rules and (found := rules.check_file(path.removeprefix(f"{folder}/"))).include is not None:
                return (folder, found.index) if found.include else None
        return None

    def _overruled_in(self, folder: str) -> set[tuple[_Rule, str]]:
        """Pair each rule that covers a tracked file there with its suffix. Files without one do not count."""
        if folder not in self._overruled:
            paths = (posixpath.join(folder, name) for name in self.children.get(folder, ()))
            self._overruled[folder] = {
                (rule, suffix)
                for path in paths
                if path in self._members
                and (suffix := posixpath.splitext(path)[1])
                and (rule := self._rule_against(path))
            }
        return self._overruled[folder]

    def _rules_in(self, folder: str) -> GitIgnoreSpec | None:
        if folder not in self.children:
            return None
        if folder not in self._rules:
            own = self.get(posixpath.join(folder, ".gitignore"), Blob(b"")).data.decode(errors="replace")
            lines = [*([] if folder else self._products), *filter(_is_pattern, own.splitlines())]
            self._rules[folder] = GitIgnoreSpec.from_lines(lines) if lines else None
        return self._rules[folder]


def _is_pattern(line: str) -> bool:
    """Tell whether a .gitignore line is well formed. git skips one that is not, but pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True
