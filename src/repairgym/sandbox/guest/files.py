"""Reading and writing files, finding what changed, and making the same changes elsewhere."""

import errno
import posix
import time

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from os import stat_result

    Vet = Callable[[stat_result], None]
    Visitor = Callable[[bytes, stat_result, list[bytes]], None]

KIND, FOLDER, REGULAR, SYMLINK, FIFO = 0o170000, 0o040000, 0o100000, 0o120000, 0o010000
WRITABLE_LAYER = wire.WRITABLE_LAYER.encode()
NOT_STATE = {
    *(wire.PRIVATE_DIR.encode(), b"/proc", b"/sys", b"/dev"),
    *(b"/.dockerenv", b"/etc/hosts", b"/etc/hostname", b"/etc/resolv.conf", b"/etc/mtab"),
}


def read(path: bytes, most: int = 1 << 62, vet: "Vet | None" = None) -> bytes:
    # Without O_NONBLOCK, opening a FIFO would hang the guest.
    fd = posix.open(path, posix.O_RDONLY | posix.O_NONBLOCK)
    try:
        size = _regular_size(fd, vet)
        chunks, total = [], 0
        while max(size, total) <= most and (chunk := posix.read(fd, max(size - total + 1, 4096))):
            chunks.append(chunk)
            total += len(chunk)
        if max(size, total) > most:
            raise OSError(errno.EFBIG, f"File is larger than {most >> 20} MB")
        return b"".join(chunks)
    finally:
        posix.close(fd)


def write(path: bytes, data: bytes, vet: "Vet | None" = None) -> None:
    flags = posix.O_WRONLY | posix.O_CREAT | posix.O_NONBLOCK
    try:
        fd = posix.open(path, flags, 0o644)
    except FileNotFoundError:
        make_folder(path.rpartition(b"/")[0])
        fd = posix.open(path, flags, 0o644)
    try:
        # Cut afterwards: ext4 flushes a file to disk when it is emptied and then rewritten.
        longer = _regular_size(fd, vet) > len(data)
        write_all(fd, data)
        if longer:
            posix.ftruncate(fd, len(data))
    finally:
        posix.close(fd)


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[posix.write(fd, rest) :]


def make_folder(path: bytes) -> None:
    if path and not _mode(path):
        make_folder(path.rpartition(b"/")[0])
        posix.mkdir(path, 0o755)


def _regular_size(fd: int, vet: "Vet | None") -> int:
    status = posix.fstat(fd)
    if vet:
        vet(status)
    if status.st_mode & KIND == FOLDER:
        raise OSError(errno.EISDIR, "Is a directory")
    if status.st_mode & KIND != REGULAR:
        raise OSError(errno.EINVAL, "Not a regular file")
    return status.st_size


def _mode(path: bytes) -> int:
    try:
        return posix.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _child(folder: bytes, name: bytes) -> bytes:
    return folder.rstrip(b"/") + b"/" + name


def content(path: bytes, mode: int, on_piece: "Callable[[int, bytes], None]") -> bytes:
    """Return a small file's bytes, even if its mode forbids reading.

    A large file goes to `on_piece`, with offsets. Its last piece is empty, and marks its size.
    """
    if not mode & 0o400:
        posix.chmod(path, 0o400)
    try:
        fd = posix.open(path, posix.O_RDONLY | posix.O_NONBLOCK)
    finally:
        if not mode & 0o400:
            posix.chmod(path, mode & 0o7777)
    try:
        if (size := _regular_size(fd, None)) <= wire.PIECE:
            return posix.read(fd, size)
        zeros = bytes(wire.PIECE)
        for offset in range(0, size, wire.PIECE):
            piece = posix.pread(fd, min(wire.PIECE, size - offset), offset)
            if not zeros.startswith(piece):
                on_piece(offset, piece)
        on_piece(size, b"")
        return b""
    finally:
        posix.close(fd)


def write_piece(path: bytes, offset: int, piece: bytes) -> None:
    """Write into a file that `place` made. An empty piece sets its size."""
    fd = posix.open(path, posix.O_WRONLY | posix.O_NONBLOCK | posix.O_NOFOLLOW)
    try:
        posix.lseek(fd, offset, 0)
        if piece:
            write_all(fd, piece)
        else:
            posix.ftruncate(fd, offset)
    finally:
        posix.close(fd)


class Changes:
    """Finds the paths that differ from the image.

    The upper folder only says where to look: everything is read through the overlay, and a folder is
    reported with all its names, so no storage driver's way of marking deletions matters. Where the
    upper folder is out of reach, every path's ctime is checked, which no process can set back.
    """

    def __init__(self) -> None:
        # File times come from a clock that lags by up to a tick.
        self._started_ns = time.time_ns() - 20_000_000
        # The image has a file of this name, which the mount covers.
        self.tracked = _mode(WRITABLE_LAYER + b"/absent") == 0

    def walk(self, path: bytes, visit: "Visitor") -> None:
        try:
            status = posix.lstat(path)
        except OSError:
            return
        changed = self.tracked or status.st_ctime_ns >= self._started_ns
        if status.st_mode & KIND != FOLDER:
            if changed:
                visit(path, status, [])
            return
        closed = status.st_mode & 0o500 != 0o500
        try:
            if closed:
                posix.chmod(path, 0o700)
            names = sorted(posix.listdir(path))
            suspects = self._written_in(path) if self.tracked else set(names)
        except OSError:
            return
        if changed:
            visit(path, status, names)
        for name in names:
            if name in suspects and (child := _child(path, name)) not in NOT_STATE:
                self.walk(child, visit)
        if closed:
            posix.chmod(path, status.st_mode & 0o7777)

    def _written_in(self, folder: bytes) -> set[bytes]:
        try:
            return set(posix.listdir(WRITABLE_LAYER + folder))
        except FileNotFoundError:
            return set()

    def size(self) -> int:
        """Bytes in the writable layer. Sparse files count in full, as a snapshot would hold them."""
        sizes: list[int] = []

        def measure(path: bytes, status: "stat_result", names: list[bytes]) -> None:
            sizes.append(max(status.st_size, status.st_blocks * 512, 4096))

        self.walk(b"/", measure)
        self.walk(wire.RUN_DIR.encode(), measure)
        return sum(sizes)


def remove(path: bytes) -> None:
    mode = _mode(path)
    if mode & KIND == FOLDER:
        posix.chmod(path, 0o700)
        for name in posix.listdir(path):
            remove(_child(path, name))
        posix.rmdir(path)
    elif mode:
        posix.unlink(path)


def place(path: bytes, mode: int, data: bytes) -> None:
    """Make one path. Its mode and time are left for `finish`, since more may be written first."""
    kind = mode & KIND
    if kind != FOLDER or _mode(path) & KIND != FOLDER:
        remove(path)
    if kind == FOLDER:
        make_folder(path)
        if _mode(path) & 0o700 != 0o700:
            posix.chmod(path, 0o700)
        for name in set(posix.listdir(path)).difference(data.split(b"\0")):
            if _child(path, name) not in NOT_STATE:
                remove(_child(path, name))
    elif kind == REGULAR:
        write(path, data)
    elif kind == SYMLINK:
        make_folder(path.rpartition(b"/")[0])
        posix.symlink(data, path)
    elif kind == FIFO:
        posix.mkfifo(path)


def finish(entries: list[tuple[bytes, int, int]]) -> None:
    """Set modes and times, children first: a folder may end up closed, and filling it changes its time."""
    for path, mode, mtime_ns in reversed(entries):
        if mode & KIND in (FOLDER, REGULAR, FIFO) and _mode(path) != mode:
            posix.chmod(path, mode & 0o7777)
        if mode & KIND in (FOLDER, REGULAR, SYMLINK) and mtime_ns:
            posix.utime(path, ns=(mtime_ns, mtime_ns), follow_symlinks=False)
