"""Makes writes survive other processes, a full disk and a killed writer."""

import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from repairgym.errors import InputError, SetupError

_FULL = re.compile(r"no space left|quota exceeded|enough free space", re.IGNORECASE)
_LEAST_FREE_BYTES = 1 << 20
_PROBE_BYTES = 1 << 18


def acquire(path: Path, *, shared: bool = False, wait: bool = True) -> int:
    """Lock `path` until the returned descriptor is closed, or this process dies.

    Without `wait`, a lock that another holds raises BlockingIOError.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BaseException:
        os.close(fd)
        raise
    return fd


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    fd = acquire(path, shared=shared, wait=wait)
    try:
        yield
    finally:
        # Closing alone would leave the lock with any child forked meanwhile.
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


@contextmanager
def locked_for_run(path: Path, out: object) -> Iterator[None]:
    """Lock `path` to keep other runs out of `out`, or raise `InputError` if that cannot be done at once."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(path, wait=False))
        except BlockingIOError:
            raise InputError(f"{out}: another run is writing here. Wait, or give another --out.") from None
        except OSError as error:
            raise InputError(f"{out}: cannot write here ({error.strerror}). Give another --out.") from None
        yield


@contextmanager
def explaining_disk_errors(place: Path, variable: str = "") -> Iterator[None]:
    """Turn a failed write into a `SetupError`. `variable` is the environment variable that sets `place`."""
    try:
        yield
    except OSError as error:
        step = f"set {variable} to a writable folder" if variable else "make it writable, and resume"
        raise SetupError(f"Cannot write to {place}: {error}. Free some space, or {step}.") from error


def blame_full_disk(said: str, folder: Path) -> None:
    """Raise `SetupError` if a tool's output, or the free space in `folder`, shows that the disk is full."""
    if _FULL.search(said) or shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise SetupError(f"The disk of {folder} is full. Free some space, or set REPAIRGYM_SCRATCH.")


def blame_spent_quota(folder: Path) -> None:
    """Raise `SetupError` if the user may write no more in `folder`. Its free space does not show that."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            os.posix_fallocate(probe.fileno(), 0, _PROBE_BYTES)
    except OSError as error:
        if error.errno == errno.EDQUOT:
            raise SetupError(
                f"Your disk quota for {folder} is spent. Free some space, or set REPAIRGYM_SCRATCH."
            ) from None


@contextmanager
def partial_file(folder: Path) -> Iterator[Path]:
    """Give an empty file to fill and rename. If its writer is killed, the next writer removes it."""
    remove_abandoned(folder)
    while True:
        fd = acquire(partial := folder / f".{secrets.token_hex(8)}.partial")
        try:
            if os.fstat(fd).st_nlink:  # Until it was locked, it looked abandoned.
                yield partial
                return
        finally:
            partial.unlink(missing_ok=True)
            os.close(fd)


def remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(f".{'[0-9a-f]' * 16}.partial"):
        with suppress(OSError), locked(partial, wait=False):
            partial.unlink()


@dataclass
class AppendLog:
    """A JSON Lines file that only grows. Anyone may read it, and whoever appends holds the run's lock.

    The last line is torn if a kill or a full disk cut it short, or if it is still being written.
    Readers skip a torn line, and the next `append` removes it.
    """

    path: Path

    def lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield the number, the offset and the text of each line that is neither blank nor torn."""
        if not self.path.exists():
            return
        offset = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip() and not _is_torn(line):
                    yield number, offset, line
                offset += len(line)

    def line_at(self, offset: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.readline()

    def append(self, text: str) -> int:
        """Add a line, wait until it is on the disk, and give its offset."""
        with explaining_disk_errors(self.path), self.path.open("a+b") as file:
            _end_last_line(file)
            offset = file.seek(0, os.SEEK_END)
            file.write(text.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        return offset


def _is_torn(line: bytes) -> bool:
    """Tell a torn line from one whose newline an editor dropped, which is still whole JSON."""
    if line.endswith(b"\n") or b"\r" in line:  # We never write a carriage return.
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


def _end_last_line(file: BinaryIO) -> None:
    """Cut the last line off if it is torn, and otherwise add any newline that it lacks."""
    size = end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - 4096))
        kept = file.read(end - start).rfind(b"\n") + 1
        end = start + kept
        if kept:
            break
    if end < size:
        file.seek(end)
        if _is_torn(file.read()):
            file.truncate(end)
        else:
            file.write(b"\n")
