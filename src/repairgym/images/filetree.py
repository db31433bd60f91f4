"""Holds an image's files as the host sees them, and reads published layers into that tree.

Every name is in memory, and every file's bytes stay on disk. Paths are absolute, and only ever name places in
the tree, never on the host. Any two trees give the layer that leads from one to the other.
"""

import gzip
import io
import os
import posixpath
import shutil
import stat
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple, cast

from repairgym.errors import BuildError
from repairgym.images.snapshot import blob_of
from repairgym.patches.changes import Blob
from repairgym.sandbox.guest.wire import PIECE, PRIVATE_DIR
from repairgym.sandbox.protocol import Entry, SavedEntry, Spooled
from repairgym.store.home import Store
from repairgym.store.layers import MTIME, WHITEOUT, Data, Extent, Layer, Member, pieces_of, size_of

_MAX_SYMLINKS = 40

_OPAQUE = f"{WHITEOUT}{WHITEOUT}.opq"
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
MAX_DEPTH = 200
_END_OF_TIME = 1 << 32
"""git's index holds no later time."""
_MOUNTED = ("/dev/", "/proc/", "/sys/", f"{PRIVATE_DIR}/")
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, OSError)


@dataclass(frozen=True, eq=False, slots=True)
class File:
    """A regular file or a symlink. Two paths that hold the same object are hard links."""

    mode: int
    data: Data
    mtime: int = MTIME

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def size(self) -> int:
        return size_of(self.data)

    def read(self, most: int | None = None) -> bytes:
        """Give the file's bytes, or its first `most`, which must be a few."""
        pieces = pieces_of(self.data)
        return b"".join(pieces) if most is None else next(iter(pieces), b"")[:most]

    def blob(self) -> Blob:
        blob = blob_of(self.mode, self.read())
        assert blob
        return blob


@dataclass(eq=False, slots=True)
class Folder:
    mode: int = stat.S_IFDIR | 0o755
    children: "dict[str, File | Folder]" = field(default_factory=dict)
    owner: object = None
    """Identifies the one tree that may change this folder. Any other tree makes a copy first."""


def symlink(target: str) -> File:
    return File(stat.S_IFLNK | 0o777, os.fsencode(target))


def _is_same(old: File | None, new: File) -> bool:
    """Tell whether a layer would keep the same of both files."""
    if not old or (old.mode ^ new.mode) & ~0o7022 or (old.mtime, old.size) != (new.mtime, new.size):
        return False
    return old.read() == new.read()


def _spooled(data: Data) -> Spooled:
    def pieces() -> Iterator[tuple[int, bytes]]:
        offset = 0
        for piece in chain(pieces_of(data), [b""]):
            yield offset, piece
            offset += len(piece)

    return Spooled(pieces())


class FileTree:
    def __init__(self, root: Folder | None = None) -> None:
        self._root, self._owner = root or Folder(), object()

    def copy(self) -> "FileTree":
        """Copy the tree at no cost. The two share every folder that neither changes."""
        self._owner = object()
        return FileTree(self._root)

    def get(self, path: str) -> File | Folder | None:
        """Return what is at `path`, following no symlink."""
        node: File | Folder | None = self._root
        for name in filter(None, path.split("/")):
            node = node.children.get(name) if isinstance(node, Folder) else None
        return node

    def file(self, path: str) -> File | None:
        return node if isinstance(node := self.get(path), File) else None

    def real_path(self, path: str) -> str:
        """Follow symlinks as the image's own processes would, and so never out of the image."""
        real, waiting, followed = "/", path.split("/")[::-1], 0
        while waiting:
            here = posixpath.normpath(posixpath.join(real, waiting.pop()))
            if (file := self.file(here)) and file.is_symlink:
                if (followed := followed + 1) > _MAX_SYMLINKS:
                    raise BuildError(f"The image's path {path!r} leads into a loop of symlinks.")
                target = os.fsdecode(file.read())
                real = "/" if target.startswith("/") else real
                waiting += target.split("/")[::-1]
            else:
                real = here
        return real

    def place_of(self, path: str) -> str:
        """Follow the symlinks above `path`, but not `path` itself."""
        parent, name = posixpath.split(path)
        return posixpath.join(self.real_path(parent), name)

    def has(self, path: str) -> bool:
        return self.get(self.real_path(path)) is not None

    def put(self, path: str, node: File | Folder) -> None:
        parent, name = posixpath.split(path)
        self.make_folder(parent).children[name] = node

    def remove(self, path: str) -> None:
        if self.get(path):
            parent, name = posixpath.split(path)
            del self.make_folder(parent).children[name]

    def make_folder(self, path: str) -> Folder:
        """Return the folder at `path`, made safe to change. A file in the way is replaced."""
        folder = self._root = self._own(self._root)
        for name in filter(None, path.split("/")):
            child = folder.children[name] = self._own(folder.children.get(name))
            folder = child
        return folder

    def _own(self, node: File | Folder | None) -> Folder:
        if not isinstance(node, Folder):
            return Folder(owner=self._owner)
        return node if node.owner is self._owner else Folder(node.mode, dict(node.children), self._owner)

    def walk(self, top: str = "/") -> Iterator[tuple[str, File | Folder]]:
        """Yield `top` and all beneath it, parents first."""
        waiting = [(top, node)] if (node := self.get(top)) else []
        while waiting:
            path, node = waiting.pop()
            yield path, node
            if isinstance(node, Folder):
                waiting += [(f"{path.rstrip('/')}/{name}", x) for name, x in node.children.items()]

    def files(self, top: str = "/") -> dict[str, File]:
        return {path: node for path, node in self.walk(top) if isinstance(node, File)}

    def apply_changes(self, entries: Iterable[Entry]) -> None:
        """Make the changes that a sandbox reports."""
        for entry in entries:
            if stat.S_ISDIR(entry.mode):
                self._keep_only(entry.path, entry.data)
            elif stat.S_ISREG(entry.mode) or stat.S_ISLNK(entry.mode):
                self.put(entry.path, File(entry.mode | 0o600, entry.data))

    def apply_exactly(self, entries: Iterable[SavedEntry]) -> None:
        """Make those changes, and keep their modes and times. The entries must outlast the tree."""
        for path, mode, mtime_ns, data in entries:
            if stat.S_ISDIR(mode):
                self._keep_only(path, bytes(data)).mode = mode
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                mtime = min(max(mtime_ns // 10**9, 0), _END_OF_TIME - 1)
                new = File(mode, data.extent if isinstance(data, Spooled) else data, mtime)
                if not _is_same(self.file(path), new):  # A sandbox reports a file that only has an owner.
                    self.put(path, new)

    def _keep_only(self, path: str, names: bytes) -> Folder:
        folder = self.make_folder(path)
        for name in folder.children.keys() - set(os.fsdecode(names).split("\0")):
            del folder.children[name]
        return folder

    def entries_above(self, lower: "FileTree") -> Iterator[SavedEntry]:
        """Yield the changes that turn a sandbox of `lower` into this tree. Large files stay on disk."""
        for member in self.members_above(lower):
            node, data = self.get(path := f"/{member.path}"), member.data
            if isinstance(node, Folder):
                data = os.fsencode("\0".join(node.children))
            is_large = stat.S_ISREG(member.mode) and size_of(data) > PIECE
            kept = _spooled(data) if is_large else b"".join(pieces_of(data))
            yield SavedEntry(path, member.mode, member.mtime * 10**9, kept)

    def set_mtime(self, path: str, mtime: int) -> None:
        """Set a file's time. This also breaks its hard links, and puts it into the next layer."""
        if file := self.file(path):
            self.put(path, replace(file, mtime=mtime))

    def members_above(self, lower: "FileTree") -> Iterator[Member]:
        """Yield the layer that turns `lower` into this tree. It names each deletion: no folder is opaque."""
        first_names: dict[File, str] = {}

        def compare(path: str, old: File | Folder | None, new: Folder) -> Iterator[Member]:
            before = old.children if isinstance(old, Folder) else {}
            for name in sorted(before.keys() | new.children.keys()):
                child, node = posixpath.join(path, name), new.children.get(name)
                if node is before.get(name):
                    continue
                if node is None:
                    yield Member(child, 0)
                elif isinstance(node, Folder):
                    yield Member(child, node.mode)
                    yield from compare(child, before.get(name), node)
                else:
                    first = child if node.is_symlink else first_names.setdefault(node, child)
                    yield Member(child, node.mode, node.data, node.mtime, "" if first == child else first)

        return compare("", lower._root, self._root)

    def stack(self, members: Iterable[Member]) -> None:
        """Add one of the store's layers."""
        for name, mode, data, mtime, same_as in members:
            if not mode:
                self.remove(f"/{name}")
            elif stat.S_ISDIR(mode):
                self.make_folder(f"/{name}").mode = mode
            else:
                self.put(f"/{name}", (same_as and self.file(f"/{same_as}")) or File(mode, data, mtime))


def tree_of(store: Store, layers: Iterable[Layer]) -> FileTree:
    return _stacked(store, tuple((layer, store.layer_file(layer)) for layer in layers)).copy()


@lru_cache(maxsize=8)
def _stacked(store: Store, layers: tuple[tuple[Layer, Path], ...]) -> FileTree:
    """Read layers into a tree. It is cached, since tasks share images and each step extends the last."""
    if not layers:
        return FileTree()
    tree = _stacked(store, layers[:-1]).copy()
    tree.stack(store.members(layers[-1][0]))
    return tree


# Reading a published layer.


class _Item(NamedTuple):
    path: str
    node: File | Folder | None
    """None for a hard link, and for a device or FIFO, which only hides what was there."""
    same_as: str = ""


def apply_layer(tree: FileTree, blob: IO[bytes], spool: Path) -> None:
    """Change `tree` as a container runtime would. The files' bytes go to `spool`, which must outlast it."""
    try:
        with spool.open("wb") as file:
            items = list(_read(blob, file, spool))
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:  # The disk's fault, not the data's.
            raise
        raise BuildError(f"A layer is damaged, or is no tar file: {error}.") from error
    own = {item.path for item in items}
    # Whiteouts go first: they hide only what lower layers have, wherever they stand in their own.
    for item in items:
        parent, name = posixpath.split(item.path)
        if name.startswith(WHITEOUT) and not _is_replaced(tree, parent, own):
            parent = _checked(tree.real_path(parent))
            if name == _OPAQUE:
                tree.make_folder(parent).children.clear()
            elif name.removeprefix(WHITEOUT) not in ("", ".", ".."):
                tree.remove(posixpath.join(parent, name.removeprefix(WHITEOUT)))
    for item in items:
        if f"/{WHITEOUT}" not in item.path:
            _add(tree, item)


def _is_replaced(tree: FileTree, folder: str, own: set[str]) -> bool:
    """Tell whether the layer replaces a symlink on the way to `folder` with a real folder."""
    while folder != "/":
        if folder in own and tree.file(tree.place_of(folder)):
            return True
        folder = posixpath.dirname(folder)
    return False


def _add(tree: FileTree, item: _Item) -> None:
    known_parent = isinstance(tree.get(posixpath.dirname(item.path)), Folder)
    path, node = item.path if known_parent else _checked(tree.place_of(item.path)), item.node
    if path.startswith(_MOUNTED):
        return
    if item.same_as and not (node := tree.file(tree.place_of(item.same_as))):
        if item.same_as.startswith(_MOUNTED):
            return
        raise BuildError(f"A layer links {path!r} to {item.same_as!r}, which is no file of the image.")
    if isinstance(node, Folder):
        tree.make_folder(path).mode = node.mode
    elif node:
        tree.put(path, node)
    else:
        tree.remove(path)


def _read(blob: IO[bytes], file: IO[bytes], spool: Path) -> Iterator[_Item]:
    with tarfile.open(fileobj=decompressed_layer(blob), mode="r|", bufsize=1 << 16) as tar:
        for info in tar:
            path = _checked(info.name)
            mtime = int(info.mtime) if 0 <= info.mtime < _END_OF_TIME else 0
            if path == "/":
                continue
            if info.isdir():
                yield _Item(path, Folder(stat.S_IFDIR | info.mode & 0o7777))
            elif info.issym():
                yield _Item(path, symlink(info.linkname) if info.linkname else None)
            elif info.islnk():
                yield _Item(path, None, _checked(info.linkname))
            elif info.isfile() and (source := tar.extractfile(info)):
                extent = Extent(spool, file.tell(), info.size)
                shutil.copyfileobj(source, file)
                # Root has no capabilities in a sandbox, so a mode must grant what root could do anyway.
                mode = info.mode & 0o777 | (0o700 if info.mode & 0o111 else 0o600)
                yield _Item(path, File(stat.S_IFREG | mode, extent, mtime))
            else:
                yield _Item(path, None)


def decompressed_layer(blob: IO[bytes]) -> IO[bytes]:
    start = blob.read(4)
    blob.seek(0)
    if start.startswith(_GZIP):
        return cast("IO[bytes]", gzip.GzipFile(fileobj=blob))
    if start == _ZSTD:
        import pyarrow

        return cast("IO[bytes]", pyarrow.CompressedInputStream(blob, "zstd"))
    return blob if start else io.BytesIO(bytes(tarfile.RECORDSIZE))


def _checked(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts or len(parts) > MAX_DEPTH:
        raise BuildError(f"A layer holds the unsafe path {name[:200]!r}.")
    return "/" + "/".join(parts)
