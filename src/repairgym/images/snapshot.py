"""Holds a repository's files at one moment, and reads them back from an image's snapshot layer.

The host reads that layer from the store, where no agent can alter it.
"""

import datetime
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from repairgym.patches.changes import EXECUTABLE, REGULAR, SYMLINK, Blob, Tree
from repairgym.sandbox.protocol import REPO_ROOT, Entry
from repairgym.store.home import Store
from repairgym.store.layers import MTIME, Image, Layer, Member

_BYTECODE = re.compile(r"(.*?/)??(?:__pycache__/([^/]+?)\.(?:cpython|pypy)[^/]*|([^/]+))\.py[co]", re.DOTALL)

GIT_INDEX = f"{REPO_ROOT}/.git/index"
INDEX_MTIME = MTIME + 1
"""git reads every file again that is as recent as its index."""
TRACKED_LIST = ".git/repairgym-tracked"
IGNORED_LIST = ".git/info/exclude"
"""Holds the patterns of the language's build products."""

_Rule = tuple[str, int | None]
"""A folder, and a pattern's number among its rules."""


@dataclass(frozen=True)
class Snapshot:
    files: Tree
    date: datetime.date
    version: str | None
    """The version, for a project that takes it from git tags. A source release states its own."""
    origin: str = field(default="", compare=False)
    """The repository, or the package on the index, that it was read from."""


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
    store, layers = Store.current(), image.repository_layers
    return _open(store, layers, tuple(map(store.layer_file, layers)))


@lru_cache(maxsize=256)
def _open(store: Store, layers: tuple[Layer, ...], files: tuple[Path, ...]) -> "Baseline":
    """Index the snapshot layer and any above it. `files` renew an entry once a layer has been converted."""
    shared = (_shared_files_in(store, x, file) for x, file in zip(layers[:-1], files, strict=False))
    return Baseline([*shared, _files_in(store, layers[-1])], files)


def _files_in(store: Store, layer: Layer) -> dict[str, Member]:
    prefix = f"{REPO_ROOT[1:]}/"
    files = (x for x in store.members(layer) if x.mode and not (stat.S_ISDIR(x.mode) or x.same_as))
    return {x.path[len(prefix) :]: x for x in files if x.path.startswith(prefix)}


@lru_cache(maxsize=16)
def _shared_files_in(store: Store, layer: Layer, file: Path) -> dict[str, Member]:
    """Index a layer once for all the variants above it. `file` is only part of the cache's key."""
    return _files_in(store, layer)


class Baseline(Mapping[str, Blob]):
    """Maps an image's tracked files to their contents, which are read on demand."""

    def __init__(self, layers: Sequence[Mapping[str, Member]], layer_files: tuple[Path, ...]) -> None:
        self.layer_files = layer_files
        """The store's files that it reads through. Pruning replaces those that are tar files."""
        self._members: dict[str, Member] = {}
        for files in layers:
            self._members |= files
        self._products = self.get(IGNORED_LIST, Blob(b"")).data.decode(errors="replace").splitlines()
        tracked = self[TRACKED_LIST].data.decode(errors="surrogateescape").split("\0")
        self._members = {path: self._members[path] for path in tracked if path in self._members}
        self._rules: dict[str, GitIgnoreSpec | None] = {}
        self._overruled: dict[str, set[tuple[_Rule, str]]] = {}

    def __getitem__(self, path: str) -> Blob:
        member = self._members[path]
        blob = blob_of(member.mode, member.read())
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
