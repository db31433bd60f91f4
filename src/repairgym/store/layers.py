"""A layer is a plain OCI tar file: equal contents give equal bytes, whoever writes it and whenever."""

import io
import os
import posixpath
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from repairgym.errors import BuildError

MTIME = 946_684_800
"""Our files are dated 2000-01-01, so any later edit is newer than all that was built from them."""
WHITEOUT = ".wh."


class Extent(NamedTuple):
    """Bytes that stay on disk until they are needed."""

    file: Path
    offset: int
    size: int

    def read(self) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


class Member(NamedTuple):
    """A file, symlink or folder of a layer. A mode of 0 hides the path in lower layers."""

    path: str
    """Relative to the image's root."""
    mode: int
    data: bytes | Extent = b""
    mtime: int = MTIME
    same_as: str = ""
    """For a hard link, an earlier member."""


def members_of(folder: Path, prefix: str, skip: Callable[[str], bool]) -> Iterator[Member]:
    """What `folder` holds, placed under `prefix`. `skip` is asked about paths relative to `folder`."""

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


def write_tar(members: Iterable[Member], file: BinaryIO) -> None:
    """Write `members`, parents first, adding any parent that is not among them."""
    folders = {""}

    def add(tar: tarfile.TarFile, member: Member) -> None:
        parent, name = posixpath.split(member.path)
        if name in ("", ".", "..") or name.startswith(WHITEOUT):
            raise BuildError(f"A layer cannot hold a file named {member.path!r}. Rename or remove it.")
        if parent not in folders:
            add(tar, Member(parent, stat.S_IFDIR | 0o755))
        info = tarfile.TarInfo(member.path if member.mode else posixpath.join(parent, WHITEOUT + name))
        info.mtime, info.mode = member.mtime, member.mode & 0o755
        if stat.S_ISDIR(member.mode):
            info.type, info.mode = tarfile.DIRTYPE, 0o1777 if member.mode & stat.S_ISVTX else 0o755
            folders.add(member.path)
        elif member.same_as:
            info.type, info.linkname = tarfile.LNKTYPE, member.same_as
        elif isinstance(member.data, Extent):
            info.size = member.data.size
            with member.data.file.open("rb") as source:
                source.seek(member.data.offset)
                return tar.addfile(info, source)
        elif stat.S_ISLNK(member.mode):
            info.type, info.mode, info.linkname = tarfile.SYMTYPE, 0o777, os.fsdecode(member.data)
        else:
            info.size = len(member.data)
            return tar.addfile(info, io.BytesIO(member.data))
        return tar.addfile(info)

    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for member in members:
            add(tar, member)


def unpack(archive: Path, target: Path) -> None:
    """Unpack a layer for overlayfs, as the invoking user. Nothing is written outside `target`."""
    target.mkdir(mode=0o755)
    # A member may only go into a folder made here, which rules out `..`, absolute paths and symlinks.
    folders, files = {"": MTIME}, set[str]()
    with tarfile.open(archive) as tar:
        for info in tar:
            parent, name = posixpath.split(info.name)
            links_out = info.islnk() and info.linkname not in files
            if parent not in folders or name.removeprefix(WHITEOUT) in ("", ".", "..") or links_out:
                raise BuildError(f"Layer {archive} holds the unsafe path {info.name!r}. Delete the layer.")
            path = target / info.name
            if name.startswith(WHITEOUT):
                os.mknod(target / parent / name.removeprefix(WHITEOUT), stat.S_IFCHR, 0)
            elif info.isdir():
                path.mkdir()
                path.chmod(info.mode)
                folders[info.name] = int(info.mtime)
            elif info.issym():
                path.symlink_to(info.linkname)
                os.utime(path, (info.mtime, info.mtime), follow_symlinks=False)
            elif info.islnk():
                os.link(target / info.linkname, path)
            elif source := tar.extractfile(info):
                with path.open("xb") as file:
                    shutil.copyfileobj(source, file)
                path.chmod(info.mode & 0o777)
                os.utime(path, (info.mtime, info.mtime))
                files.add(info.name)
    for folder, mtime in folders.items():
        os.utime(target / folder, (mtime, mtime))
