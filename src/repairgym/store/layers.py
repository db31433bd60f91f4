"""Defines images, writes their layers as plain OCI tar files, and checks those when they are read.

Equal contents give equal bytes, whoever writes the layer and whenever.
"""

import hashlib
import io
import os
import posixpath
import re
import shutil
import stat
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pydantic import BaseModel, ConfigDict

from repairgym.errors import BuildError, SandboxError, SetupError
from repairgym.files import content_key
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
"""For each layer file that this process has hashed, its state then and the time."""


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
    """Open a file. If it is a layer, check it against the digest in its name, before and after the block."""
    if not _LAYER_FILE.fullmatch(path.name):
        with path.open("rb") as file:
            yield file
        return
    try:
        file = path.open("rb")
    except FileNotFoundError as error:
        raise StoreDamaged(f"The layer {path} is missing. Try again, which builds it again.") from error
    except OSError as error:
        raise _unreadable(path, error) from error
    with file:
        _check(path, file)
        try:
            yield file
        finally:
            _check(path, file)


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
    if digest.hexdigest() == path.stem:
        _sound[path] = state, time.monotonic()
        return
    try:
        if path.stat().st_ino == status.st_ino:  # Another process may have built it again already.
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


class Member(NamedTuple):
    """A file, symlink or folder of a layer. A mode of 0 hides the path in lower layers."""

    path: str
    """The path, relative to the image's root."""
    mode: int
    data: bytes | Extent = b""
    mtime: int = MTIME
    same_as: str = ""
    """For a hard link, the path of the earlier member that it links to."""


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
    """Keeps a layer inside its folder. It checks members when they are written, and again when unpacked.

    A member takes a new name in a folder that the layer itself has made, and a hard link names one of the
    layer's own files. So no `..`, absolute path or symlink is ever followed, and nothing is written twice.
    """

    def __init__(self) -> None:
        self.folders, self._files, self._taken = {""}, set[str](), set[str]()

    def admit(self, info: tarfile.TarInfo) -> str:
        """Return the path that the member takes or hides. Raises BuildError if it is unsafe."""
        parent, slash, name = info.name.rpartition("/")
        path = parent + slash + (name := name.removeprefix(WHITEOUT))
        if parent not in self.folders or (slash and not parent) or name in ("", ".", "..") or "\0" in name:
            problem = "is not a name in one of the layer's own folders"
        elif path in self._taken:
            problem = "is there twice, or has a file or symlink for a folder"
        elif len(os.fsencode(name)) > _MAX_NAME_BYTES or len(os.fsencode(path)) > _MAX_PATH_BYTES:
            problem = "is too long"
        elif info.islnk() and info.linkname not in self._files:
            problem = "is a hard link to no file of the layer"
        elif info.issym() and not _is_target(os.fsencode(info.linkname)):
            problem = "is a symlink with an impossible target"
        elif not (info.isdir() or info.issym() or info.islnk() or info.isfile()):
            problem = "is a device or a pipe"
        else:
            self._taken.add(path)
            if path == info.name and (info.isdir() or info.isfile()):
                (self.folders if info.isdir() else self._files).add(path)
            return path
        raise BuildError(f"A layer cannot hold the unsafe path {info.name[:200]!r}, which {problem}.")


def _is_target(target: bytes) -> bool:
    return 0 < len(target) < 4096 and b"\0" not in target


def _folder_mode(mode: int) -> int:
    return 0o1777 if mode & stat.S_ISVTX else 0o755


def _header(member: Member) -> tarfile.TarInfo:
    parent, slash, name = member.path.rpartition("/")
    if name.startswith(WHITEOUT):
        raise BuildError(f"A layer cannot hold a file named {member.path!r}. Rename or remove it.")
    info = tarfile.TarInfo(member.path if member.mode else parent + slash + WHITEOUT + name)
    info.mtime, info.mode = member.mtime, member.mode & 0o755
    if stat.S_ISDIR(member.mode):
        info.type, info.mode = tarfile.DIRTYPE, _folder_mode(member.mode)
    elif member.same_as:
        info.type, info.linkname = tarfile.LNKTYPE, member.same_as
    elif isinstance(member.data, Extent):
        info.size = member.data.size
    elif stat.S_ISLNK(member.mode):
        info.type, info.mode, info.linkname = tarfile.SYMTYPE, 0o777, os.fsdecode(member.data)
    else:
        info.size = len(member.data)
    return info


def write_tar(members: Iterable[Member], file: BinaryIO) -> None:
    """Write `members`, parents first, adding any parent that is not among them."""
    checker = _PathChecker()

    def add(member: Member) -> None:
        checker.admit(info := _header(member))
        if isinstance(member.data, Extent):
            with reading(member.data.file) as source:
                source.seek(member.data.offset)
                tar.addfile(info, source)
        else:
            tar.addfile(info, io.BytesIO(member.data))

    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for member in members:
            missing, folder = [], member.path
            while (folder := folder.rpartition("/")[0]) not in checker.folders:
                missing.append(folder)
            for folder in reversed(missing):
                add(Member(folder, stat.S_IFDIR))
            add(member)


def unpack(archive: Path, target: Path) -> None:
    """Unpack a layer for overlayfs, as the invoking user. Nothing is written outside `target`.

    tarfile only reads here, so its extraction filters, which differ between Pythons, play no part.
    """
    # Closed to other users, since a layer may have a /tmp. An overlay's root has the upper folder's mode.
    target.mkdir(mode=0o700)
    checker, times = _PathChecker(), {target: MTIME}
    with reading(archive) as packed, tarfile.open(fileobj=packed) as tar:
        for info in tar:
            name = checker.admit(info)
            path = target / name
            if _hides(info, name):
                os.mknod(path, stat.S_IFCHR, 0)
            elif info.isdir():
                path.mkdir()
                path.chmod(_folder_mode(info.mode))
                times[path] = int(info.mtime)
            elif info.issym():
                path.symlink_to(info.linkname)
                os.utime(path, (info.mtime, info.mtime), follow_symlinks=False)
            elif info.islnk():
                os.link(target / info.linkname, path)
            elif source := tar.extractfile(info):
                with path.open("xb") as file:
                    shutil.copyfileobj(source, file)
                path.chmod(info.mode & 0o755)
                os.utime(path, (info.mtime, info.mtime))
    for folder, mtime in times.items():
        os.utime(folder, (mtime, mtime))


def _hides(info: tarfile.TarInfo, name: str) -> bool:
    return name != info.name or (info.issym() and name in MOUNT_POINTS)


def is_unpacked(archive: Path, target: Path) -> bool:
    """Tell whether `target` holds just what `unpack` would put there, byte for byte."""
    checker, count = _PathChecker(), 0
    with reading(archive) as packed, tarfile.open(fileobj=packed) as tar:
        try:
            for info in tar:
                if not _is_in_place(tar, info, checker.admit(info), target):
                    return False
                count += 1
            return count == sum(len(os.listdir(target / folder)) for folder in checker.folders)
        except OSError:
            return False


def _is_in_place(tar: tarfile.TarFile, info: tarfile.TarInfo, name: str, target: Path) -> bool:
    status = (path := target / name).lstat()
    if _hides(info, name):
        return stat.S_ISCHR(status.st_mode) and not status.st_rdev
    if info.isdir():
        return status.st_mode & ~stat.S_ISGID == stat.S_IFDIR | _folder_mode(info.mode)
    if info.issym():
        return os.readlink(bytes(path)) == os.fsencode(info.linkname)
    if info.islnk():
        return os.path.samestat(status, (target / info.linkname).lstat())
    wanted = (stat.S_IFREG | info.mode & 0o755, info.size, info.mtime)
    if (status.st_mode, status.st_size, status.st_mtime) != wanted:
        return False
    if not info.mode & stat.S_IRUSR and os.geteuid():
        return status.st_ctime_ns <= target.stat().st_ctime_ns  # Nothing has touched it since unpacking.
    source = tar.extractfile(info)
    assert source
    with path.open("rb") as file:
        return all(block == file.read(len(block)) for block in iter(lambda: source.read(1 << 20), b""))
