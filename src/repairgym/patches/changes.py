"""Defines files and their changes as plain values, and which paths a patch may touch."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from repairgym.errors import PatchError

REGULAR = 0o100644
EXECUTABLE = 0o100755
SYMLINK = 0o120000

REPO_ROOT = "/testbed"
"""The repository's place in a sandbox. The guest cannot import this, so it has its own copy."""

# Linux's limits: a longer name is the patch's fault, and must not surface as a sandbox failure.
_MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 4000
MAX_PATH_DEPTH = 100

QUOTED_NAME = r'"(?:[^"\\]|\\[0-3][0-7]{2}|\\[abtnvfr"\\])*+"'
_ESCAPES = dict(zip(b'\a\b\t\n\v\f\r"\\', 'abtnvfr"\\', strict=True))
_UNESCAPES = {letter.encode(): byte for byte, letter in _ESCAPES.items()}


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
    """Return each file's mode and hash, which stand for the file in a cache key."""
    return {path: (x.mode, hashlib.sha256(x.data).hexdigest()) if x else None for path, x in files.items()}


def quote_name(name: str) -> str:
    """Spell a file name in ASCII, in C-style quotes where git would use them."""
    escaped = "".join(
        f"\\{_ESCAPES[byte]}" if byte in _ESCAPES else chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"
        for byte in name.encode(errors="surrogateescape")
    )
    return name if escaped == name else f'"{escaped}"'


def unquote_name(text: str) -> str:
    if not re.fullmatch(QUOTED_NAME, text):
        return text
    raw = re.sub(
        rb"\\([0-7]{3}|.)",
        lambda escape: bytes([_UNESCAPES.get(escape[1]) or int(escape[1], 8)]),
        text[1:-1].encode(errors="surrogateescape"),
    )
    return raw.decode(errors="surrogateescape")


def checked_path(name: str) -> str:
    """Normalise a file name. Raises PatchError unless it stays in the repository and out of `.git`."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    raw = name.encode(errors="surrogateescape")
    if name.startswith("/"):
        problem = "is absolute"
    elif ".." in parts:
        problem = "contains `..`"
    elif any(part.casefold() == ".git" for part in parts):
        problem = "leads into .git"
    elif not parts or name.endswith("/") or "\0" in name:
        problem = "is not a file's name"
    elif len(raw) > MAX_PATH_BYTES or max(map(len, raw.split(b"/"))) > _MAX_NAME_BYTES:
        problem = "is too long"
    elif len(parts) > MAX_PATH_DEPTH:
        problem = f"is over {MAX_PATH_DEPTH} folders deep"
    else:
        return "/".join(parts)
    raise PatchError(f"The path {name[:200]!r} {problem}. Name a working file, relative to the repository.")


def from_root(path: str) -> str:
    """Replace a leading `/testbed/` with `./`. Any other text stays as it is."""
    return re.sub(f"^{REPO_ROOT}(/|$)", "./", path)


def look_up(path: str, tree: Tree) -> Blob | None:
    """Return the file at `path`, without asking a tree that reads from disk to follow a symlink."""
    if any(folder in tree for folder in _folders_above(path)):
        return None
    return tree.get(path)


def missing_file(path: str, tree: Tree) -> PatchError:
    for folder in _folders_above(path):
        if blob := tree.get(folder):
            return _not_a_folder(path, folder, blob)
    return PatchError(f"{path!r} does not exist. Check the path, and that the change is not already applied.")


def check_layout(changes: Sequence[FileChange], tree: Tree) -> None:
    """Refuse new files that would lie beneath a file or symlink, or in the place of a folder."""
    created = [change.path for change in changes if change.old is None]
    if not created:
        return
    after = {change.path: change.new for change in changes}
    # A tree lists no folders, so only its names can tell whether one is in the way.
    files = {path for path in tree if path not in after or after[path]}.union(created)
    for path in created:
        for folder in _folders_above(path):
            if folder in files:
                raise _not_a_folder(path, folder, after.get(folder) or tree[folder])
    parents = {path.rpartition("/")[0] for path in files}
    folders = parents.union(*map(_folders_above, parents))
    for path in created:
        if path in folders:
            raise PatchError(f"{path!r} is a folder. Delete the files in it, or choose another name.")


def _folders_above(path: str) -> Iterator[str]:
    end = 0
    while (end := path.find("/", end + 1)) > 0:
        yield path[:end]


def _not_a_folder(path: str, folder: str, blob: Blob) -> PatchError:
    kind = "symlink" if blob.mode == SYMLINK else "file"
    return PatchError(f"The path {path!r} leads through the {kind} {folder!r}. Name the file's real place.")
