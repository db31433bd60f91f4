"""Locks between processes that the kernel releases when the holder dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
