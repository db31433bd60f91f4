"""Reading a published layer. Its paths only ever name places in a FileTree, never on the host."""

import gzip
import io
import posixpath
import shutil
import stat
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from repairgym.errors import BuildError
from repairgym.images.filetree import File, FileTree, Folder, symlink
from repairgym.sandbox.guest.wire import PRIVATE_DIR
from repairgym.store.layers import WHITEOUT, Extent

_OPAQUE = f"{WHITEOUT}{WHITEOUT}.opq"
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_MOST_DEPTH = 200
_END_OF_TIME = 1 << 32
"""git's index holds no later time."""
_MOUNTED = ("/dev/", "/proc/", "/sys/", f"{PRIVATE_DIR}/")
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, OSError)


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
    # First, since a whiteout hides only what lower layers have, wherever it stands in its own.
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
    """Whether the layer puts a folder in place of a symlink on the way, which then leads nowhere."""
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
    with tarfile.open(fileobj=_decompressed(blob), mode="r|", bufsize=1 << 16) as tar:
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


def _decompressed(blob: IO[bytes]) -> IO[bytes]:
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
    if ".." in parts or len(parts) > _MOST_DEPTH:
        raise BuildError(f"A layer holds the unsafe path {name[:200]!r}.")
    return "/" + "/".join(parts)
