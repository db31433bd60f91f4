"""Files and changes to them, as plain values."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

REGULAR = 0o100644
EXECUTABLE = 0o100755
SYMLINK = 0o120000


@dataclass(frozen=True, slots=True)
class Blob:
    """A file's bytes (for a symlink, its target) and its mode as git records it."""

    data: bytes
    mode: int = REGULAR


Tree = Mapping[str, Blob]
"""A repository's files by relative path. Names that are not UTF-8 use surrogate escapes."""


@dataclass(frozen=True, slots=True)
class FileChange:
    """One path before and after; None where it does not exist. A rename is two changes."""

    path: str
    old: Blob | None
    new: Blob | None


def digests(files: Mapping[str, Blob | None]) -> dict[str, tuple[int, str] | None]:
    """Each file's mode and hash: what stands for it in a cache key."""
    return {path: (x.mode, hashlib.sha256(x.data).hexdigest()) if x else None for path, x in files.items()}
