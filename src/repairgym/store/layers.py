"""Defines images and the members of their layers, and turns a layer into an OCI tar file or a folder.

Equal members give an equal tar file, whoever writes it and whenever. Its digest is the layer's name.
"""

import hashlib
import os
import posixpath
import re
import stat
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple, NoReturn

from pydantic import BaseModel, ConfigDict

from repairgym.errors import BuildError, SandboxError, SetupError
from repairgym.files import content_key
from repairgym.store.contents import LARGEST_CHUNK, Contents, write_all
from repairgym.task import OUR_IMAGES

MTIME = 946_684_800
"""Our files are dated 2000-01-01, so any later edit is newer than all that was built from them."""
WHITEOUT = ".wh."
MOUNT_POINTS = {".repairgym", ".repairgym/changes", "dev", "proc"}
"""bubblewrap makes these while it can still see the host's files, so a symlink there is not unpacked."""
_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 3000
"""Linux allows 4,096, which must also hold the path of the scratch space."""
RECHECK_SECONDS = 86_400
"""Any write shows at once in a file's change time. A disk's own decay does not, so all is read again."""
_LAYER_FILE = re.compile(r"[0-9a-f]{64}\.tar")
_sound: dict[Path, tuple[tuple[int, ...], float]] = {}
"""For each tar file that this process has hashed, its state then and the time."""


class StoreDamaged(SandboxError):
    """Something in the store was damaged. It has been restored or removed, so trying again can succeed."""


class Layer(BaseModel):
    model_config = ConfigDict(frozen=True)

    role: str
    """Such as `system`, `published`, `guest`, `dependencies` or `snapshot`; see docs/reference/images.md."""
    digest: str
    """SHA-256 of the layer's tar file, which is also its id in Docker."""


class Image(BaseModel):
    """A stack of content-addressed layers and their environment variables, which a backend runs."""

    model_config = ConfigDict(frozen=True)

    architecture: str
    layers: tuple[Layer, ...]
    """The layers, lowest first."""
    env: tuple[tuple[str, str], ...]

    @cached_property
    def id(self) -> str:
        return content_key(self.architecture, [layer.digest for layer in self.layers], self.env)

    @property
    def repository_layers(self) -> tuple[Layer, ...]:
        """Return the highest layer with files. For a variant, add the two shared layers beneath it."""
        layers = tuple(layer for layer in self.layers if layer.role != "cover")
        return layers[-3:] if layers[-1].role == "variant" else layers[-1:]

    @property
    def tag(self) -> str:
        """Return the image's name, in the store and in Docker."""
        return f"{OUR_IMAGES}:{self.id[:24]}"


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Open a file. A layer's tar file is checked against its digest, before and after the block."""
    if not _LAYER_FILE.fullmatch(path.name):
        with path.open("rb") as file:
            yield file
        return
    with open_layer(path) as file:
        _check(path, file)
        try:
            yield file
        finally:
            _check(path, file)


def open_layer(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except FileNotFoundError as error:
        raise _missing(path) from error
    except OSError as error:
        raise _unreadable(path, error) from error


def _check(path: Path, file: BinaryIO) -> None:
    """Hash a layer, unless this process has done so since it last changed. A damaged layer is removed."""
    try:
        status = os.fstat(file.fileno())
        state = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        known, since = _sound.get(path, ((), 0.0))
        if state == known and time.monotonic() - since < RECHECK_SECONDS:
            return
        digest, offset = hashlib.sha256(), 0
        while block := os.pread(file.fileno(), 1 << 20, offset):  # A buffer could hold older bytes.
            digest.update(block)
            offset += len(block)
    except OSError as error:
        raise _unreadable(path, error) from error
    if digest.hexdigest() != path.stem:
        remove_damaged(path, status.st_ino)
    _sound[path] = state, time.monotonic()


def remove_damaged(path: Path, inode: int) -> NoReturn:
    """Remove the file of a damaged layer, so that it is built again, and raise `StoreDamaged`."""
    try:
        if path.stat().st_ino == inode:  # Another process may have built it again already.
            path.unlink()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise SetupError(
            f"The layer {path} is damaged, and cannot be removed: {error.strerror}. "
            "Run `repairgym build` on the task where the store is writable."
        ) from error
    raise StoreDamaged(f"The layer {path} was damaged, and is removed. Try again, which builds it again.")


def forget_checks() -> None:
    """Have each layer hashed again when it is next read."""
    _sound.clear()


def _missing(path: Path) -> StoreDamaged:
    return StoreDamaged(f"The layer {path} is missing. Try again, which builds it again.")


def _unreadable(path: Path, error: OSError) -> SetupError:
    return SetupError(f"Cannot read the layer {path}: {error.strerror}. Check its disk, or delete it.")


class Extent(NamedTuple):
    """Bytes that stay on disk until they are needed."""

    file: Path
    offset: int
    size: int

    def read(self) -> bytes:
        with reading(self.file) as file:
            file.seek(self.offset)
            return file.read(self.size)

    def pieces(self) -> Iterator[bytes]:
        with reading(self.file) as file:
            file.seek(self.offset)
            for start in range(0, self.size, LARGEST_CHUNK):
                yield file.read(min(LARGEST_CHUNK, self.size - start))


class Chunks(NamedTuple):
    """The bytes of a stored layer's file. If they prove damaged, the layer is removed."""

    contents: Contents
    digests: Sequence[str]
    size: int
    layer_file: Path

    def read(self) -> bytes:
        return b"".join(self.pieces())

    def pieces(self) -> Iterator[bytes]:
        for digest in self.digests:
            if (chunk := self.contents.get(digest)) is None:
                with suppress(FileNotFoundError):
                    remove_damaged(self.layer_file, self.layer_file.stat().st_ino)
                raise _missing(self.layer_file)
            yield chunk


Data = bytes | Extent | Chunks


def size_of(data: Data) -> int:
    return len(data) if isinstance(data, bytes) else data.size


def pieces_of(data: Data) -> Iterable[bytes]:
    return (data,) if isinstance(data, bytes) else data.pieces()


class Member(NamedTuple):
    """A file, symlink or folder of a layer. A mode of 0 hides the path in lower layers."""

    path: str
    """The path, relative to the image's root."""
    mode: int
    data: Data = b""
    mtime: int = MTIME
    same_as: str = ""
    """For a hard link, the path of the earlier member that it links to."""

    def read(self) -> bytes:
        return b"".join(pieces_of(self.data))


def members_of(folder: Path, prefix: str, skip: Callable[[str], bool]) -> Iterator[Member]:
    """Yield what `folder` holds, placed under `prefix`. `skip` gets paths relative to `folder`."""

    def walk(relative: str) -> Iterator[Member]:
        for name in sorted(os.listdir(folder / relative)):
            child = posixpath.join(relative, name)
            if skip(child):
                continue
            source, path = folder / child, posixpath.join(prefix, child)
            mode = source.lstat().st_mode
            if stat.S_ISLNK(mode):
                yield Member(path, mode, os.readlink(bytes(source)))
            elif stat.S_ISREG(mode):
                yield Member(path, mode, source.read_bytes())
            elif stat.S_ISDIR(mode):
                yield Member(path, mode)
                yield from walk(child)

    return walk("")


class _PathChecker:
    """Keeps a layer inside its folder. It checks members when they are stored, and again when unpacked.

    A member takes a new name in a folder that the layer itself has made, and a hard link names one of the
    layer's own files. So no `..`, absolute path or symlink is ever followed, and nothing is written twice.
    """

    def __init__(self) -> None:
        self.folders, self._files, self._taken = {""}, set[str](), set[str]()

    def admit(self, member: Member) -> None:
        """Raise BuildError if the member is unsafe."""
        path, kind = member.path, stat.S_IFMT(member.mode)
        parent, slash, name = path.rpartition("/")
        if name.startswith(WHITEOUT):
            raise BuildError(f"A layer cannot hold a file named {path!r}. Rename or remove it.")
        if parent not in self.folders or (slash and not parent) or name in ("", ".", "..") or "\0" in name:
            problem = "is not a name in one of the layer's own folders"
        elif path in self._taken:
            problem = "is there twice, or has a file or symlink for a folder"
        elif _is_longer(name, _MAX_NAME_BYTES) or _is_longer(path, _MAX_PATH_BYTES):
            problem = "is too long"
        elif member.same_as and member.same_as not in self._files:
            problem = "is a hard link to no file of the layer"
        elif kind == stat.S_IFLNK and not _is_target(member.read()):
            problem = "is a symlink with an impossible target"
        elif member.mode and kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            problem = "is a device or a pipe"
        else:
            self._taken.add(path)
            if kind == stat.S_IFDIR:
                self.folders.add(path)
            elif kind == stat.S_IFREG and not member.same_as:
                self._files.add(path)
            return
        raise BuildError(f"A layer cannot hold the unsafe path {path[:200]!r}, which {problem}.")


def _is_longer(text: str, most: int) -> bool:
    return len(text if text.isascii() else os.fsencode(text)) > most


def _is_target(target: bytes) -> bool:
    return 0 < len(target) < 4096 and b"\0" not in target


def _kept_mode(mode: int) -> int:
    """Drop what a layer does not keep of a mode, such as setuid bits and others' right to write."""
    if stat.S_ISDIR(mode):
        is_closed = mode & 0o700 and not mode & 0o007
        return stat.S_IFDIR | (0o1777 if mode & stat.S_ISVTX else 0o700 if is_closed else 0o755)
    return stat.S_IFLNK | 0o777 if stat.S_ISLNK(mode) else stat.S_IFMT(mode) | mode & 0o755


def completed(members: Iterable[Member]) -> Iterator[Member]:
    """Yield `members` as a layer keeps them, with any parent that is not among them. Unsafe ones raise."""
    checker = _PathChecker()
    for member in members:
        missing, folder = [], member.path
        while (folder := folder.rpartition("/")[0]) not in checker.folders:
            missing.append(Member(folder, stat.S_IFDIR))
        for path, mode, data, mtime, same_as in (*reversed(missing), member):
            if stat.S_ISLNK(mode):
                data = member.read()
            elif same_as or not stat.S_ISREG(mode):
                data = b""
            checker.admit(kept := Member(path, _kept_mode(mode), data, mtime, same_as))
            yield kept


def tar_header(member: Member) -> bytes:
    parent, slash, name = member.path.rpartition("/")
    info = tarfile.TarInfo(member.path if member.mode else parent + slash + WHITEOUT + name)
    info.mtime, info.mode = member.mtime, stat.S_IMODE(member.mode)
    if stat.S_ISDIR(member.mode):
        info.type = tarfile.DIRTYPE
    elif member.same_as:
        info.type, info.linkname = tarfile.LNKTYPE, member.same_as
    elif stat.S_ISLNK(member.mode):
        info.type, info.linkname = tarfile.SYMTYPE, os.fsdecode(member.read())
    else:
        info.size = size_of(member.data)
    return info.tobuf(tarfile.GNU_FORMAT)


def tar_padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def tar_ending(size: int) -> bytes:
    """Give the zeros that end a tar file whose members take `size` bytes."""
    return bytes(2 * tarfile.BLOCKSIZE + -(size + 2 * tarfile.BLOCKSIZE) % tarfile.RECORDSIZE)


def tar_size(members: Iterable[Member]) -> int:
    sizes = (len(tar_header(x)) + (size_of(x.data) if stat.S_ISREG(x.mode) else 0) for x in members)
    total = sum(size + -size % tarfile.BLOCKSIZE for size in sizes)
    return total + len(tar_ending(total))


def tar_blocks(members: Iterable[Member]) -> Iterator[bytes]:
    """Yield the tar file of a stored layer's members, a few megabytes at a time."""
    block, size = bytearray(), 0
    for member in members:
        block += tar_header(member)
        for piece in pieces_of(member.data) if stat.S_ISREG(member.mode) else ():
            block += piece
            if len(block) >= LARGEST_CHUNK:
                yield bytes(block)
                block, size = bytearray(), size + len(block)
        block += tar_padding(size + len(block))
    yield bytes(block) + tar_ending(size + len(block))


def members_in(archive: Path) -> list[Member]:
    """List the members of a layer's tar file. Their bytes stay in it."""

    def member(info: tarfile.TarInfo) -> Member:
        parent, slash, name = info.name.rpartition("/")
        mode, mtime = stat.S_IMODE(info.mode), int(info.mtime)
        if name.startswith(WHITEOUT):
            return Member(parent + slash + name.removeprefix(WHITEOUT), 0, mtime=mtime)
        if info.issym():
            return Member(info.name, stat.S_IFLNK | mode, os.fsencode(info.linkname), mtime)
        if info.islnk():
            return Member(info.name, stat.S_IFREG | mode, b"", mtime, info.linkname or ".")
        if info.isfile():
            return Member(info.name, stat.S_IFREG | mode, Extent(archive, info.offset_data, info.size), mtime)
        return Member(info.name, (stat.S_IFDIR if info.isdir() else stat.S_IFIFO) | mode, b"", mtime)

    with reading(archive) as packed, tarfile.open(fileobj=packed) as tar:
        return list(map(member, tar))


def unpack(members: Iterable[Member], target: Path) -> None:
    """Unpack a layer for overlayfs, as the invoking user. Nothing is written outside `target`.

    Each file is a copy of its own. A link to a shared one would show, by its count and its times, which
    files other commits change.
    """
    # Closed to other users, since a layer may have a /tmp. An overlay's root has the upper folder's mode.
    target.mkdir(mode=0o700)
    checker, folders = _PathChecker(), [Member(".", stat.S_IFDIR)]
    root = os.open(target, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for member in members:
            checker.admit(member)
            _place(member, root)
            if stat.S_ISDIR(member.mode):
                folders.append(member)
        for folder in folders:
            os.utime(folder.path, (folder.mtime, folder.mtime), dir_fd=root)
    finally:
        os.close(root)


def _place(member: Member, root: int) -> None:
    path, mode, data, mtime, same_as = member
    if _hides(member):
        os.mknod(path, stat.S_IFCHR, 0, dir_fd=root)
    elif stat.S_ISDIR(mode):
        os.mkdir(path, dir_fd=root)
        os.chmod(path, stat.S_IMODE(_kept_mode(mode)), dir_fd=root)
    elif same_as:
        os.link(same_as, path, src_dir_fd=root, dst_dir_fd=root)
    elif stat.S_ISLNK(mode):
        os.symlink(member.read(), path, dir_fd=root)
        os.utime(path, (mtime, mtime), dir_fd=root, follow_symlinks=False)
    else:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=root)
        try:
            for piece in pieces_of(data):
                write_all(fd, piece)
            os.fchmod(fd, mode & 0o755)
            os.utime(fd, (mtime, mtime))
        finally:
            os.close(fd)


def _hides(member: Member) -> bool:
    return not member.mode or (stat.S_ISLNK(member.mode) and member.path in MOUNT_POINTS)


def unpacked_size(members: Iterable[Member]) -> int:
    """Estimate a layer's disk space as a folder, in blocks of 4 kB."""
    sizes = (1 if stat.S_ISDIR(x.mode) else size_of(x.data) for x in members)
    return sum(size + -size % 4096 for size in sizes)


def is_unpacked(members: Sequence[Member], target: Path) -> bool:
    """Tell whether `target` holds just what `unpack` would put there, byte for byte."""
    checker = _PathChecker()
    try:
        for member in members:
            checker.admit(member)
            if not _is_in_place(member, target):
                return False
        return len(members) == sum(len(os.listdir(target / folder)) for folder in checker.folders)
    except OSError:
        return False


def _is_in_place(member: Member, target: Path) -> bool:
    status = os.lstat(path := f"{target}/{member.path}")
    if _hides(member):
        return stat.S_ISCHR(status.st_mode) and not status.st_rdev
    if stat.S_ISDIR(member.mode):
        return status.st_mode & ~stat.S_ISGID == _kept_mode(member.mode)
    if member.same_as:
        return os.path.samestat(status, (target / member.same_as).lstat())
    if stat.S_ISLNK(member.mode):
        return os.readlink(os.fsencode(path)) == member.read()
    wanted = (_kept_mode(member.mode), size_of(member.data), member.mtime)
    if (status.st_mode, status.st_size, status.st_mtime) != wanted:
        return False
    if not member.mode & stat.S_IRUSR and os.geteuid():
        return status.st_ctime_ns <= target.stat().st_ctime_ns  # Nothing has touched it since unpacking.
    with open(path, "rb") as file:
        return all(piece == file.read(len(piece)) for piece in pieces_of(member.data))
