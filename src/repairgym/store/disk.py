"""Makes writes survive other processes, a full disk and a killed writer."""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from repairgym.errors import SetupError

# Locks between processes that the kernel releases when the holder dies.


def acquire(path: Path, *, shared: bool = False, wait: bool = True) -> int:
    """Lock `path` until the returned descriptor is closed. Without `wait`, may raise BlockingIOError."""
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


# Surviving a full disk and a killed writer.


_FULL = re.compile(r"no space left|quota exceeded|enough free space", re.IGNORECASE)
_LEAST_FREE_BYTES = 1 << 20


def blame_full_disk(said: str, folder: Path) -> None:
    """Raise if a tool that worked in scratch `folder` failed for want of room, which is no task's fault."""
    if _FULL.search(said) or shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise SetupError(f"The disk of {folder} is full. Free some space, or set REPAIRGYM_SCRATCH.")


@contextmanager
def partial_file(folder: Path) -> Iterator[Path]:
    """An empty file to fill and rename. If its writer is killed, the next one in `folder` removes it."""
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
