"""Reads TOML files and lists of ids, writes files atomically, and hashes plain values."""

import csv
import hashlib
import io
import json
import os
import re
import secrets
import shutil
import stat
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from repairgym.errors import InputError

_MOST_ID_BYTES = 32 * 2**20
MAX_FOLDER_BYTES = 2 << 30
_ID_HEADER = re.compile(r"(?i)\binstance[_ ]id\b")


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    name = os.fspath(path)
    try:
        return tomllib.loads(Path(os.path.expanduser(name)).read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. Give the path of a TOML file.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: this is not valid TOML in UTF-8 ({error}). Correct the file.") from None


def read_ids(path: str | os.PathLike[str]) -> list[str]:
    """Read task ids: a JSON list, a table's `instance_id` column, or ids between line ends and commas."""
    name, advice = os.fspath(path), "Give a UTF-8 file with one id a line."
    try:
        with open(os.path.expanduser(name), "rb") as file:
            data = file.read(_MOST_ID_BYTES + 1)
        if len(data) > _MOST_ID_BYTES:
            raise InputError(f"{name}: it is over the limit of {_MOST_ID_BYTES:,} bytes. {advice}")
        # Joining files leaves their byte-order marks between lines, and on Windows a Ctrl-Z at the end.
        text = re.sub("[\ufeff\x1a]", "", data.decode()).strip()
        ids = json.loads(text) if text.startswith(("[", "{")) else _cells(text)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. {advice}") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise InputError(f"{name}: this is no list of ids ({error}). {advice}") from None
    if not (isinstance(ids, list) and ids and all(isinstance(x, str) and "\0" not in x for x in ids)):
        raise InputError(f"{name}: it holds no list of ids. {advice}")
    return ids


def _cells(text: str) -> list[str]:
    lines = [line for line in io.StringIO(text, newline=None) if not line.lstrip().startswith("#")]
    start = next((at for at, line in enumerate(lines) if _ID_HEADER.search(line)), None)
    delimiter = "," if start is None else max(",;\t", key=lines[start].count)
    table = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = [[cell.strip() for cell in row] for row in table]
    if start is not None:
        column = [bool(_ID_HEADER.fullmatch(cell)) for cell in rows[0]].index(True)
        rows = [row[column : column + 1] for row in rows[1:]]
    return [cell for row in rows for cell in row if cell]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that then replaces `path`. Readers see the old file or the whole new one.

    A folder can take a folder's place too, though for a moment neither is there.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        if partial.is_dir() and path.is_dir():
            old = path.rename(partial.with_suffix(".old"))
            partial.rename(path)
            partial = old
        else:
            os.replace(partial, path)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data.encode() if isinstance(data, str) else data)


def folder_digest(folder: Path, names: Iterable[str] = (".",)) -> str:
    """Hash the files at or under `names` in a folder. A symlink counts as its target's name."""
    waiting, found, size = [folder / name for name in names], [], 0
    try:
        while waiting:
            if os.path.lexists(path := waiting.pop()):
                found.append((path, status := path.lstat()))
                waiting += path.iterdir() if stat.S_ISDIR(status.st_mode) else ()
                if (size := size + status.st_size) > MAX_FOLDER_BYTES:
                    raise InputError(
                        f"{folder}: its files are over the limit of {MAX_FOLDER_BYTES >> 30} GB. "
                        "Put large data into an image."
                    )
        rows = ((str(path.relative_to(folder)), _contents_digest(path, x.st_mode)) for path, x in found)
        return content_key(sorted(rows))
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Check its permissions.") from None


def _contents_digest(path: Path, mode: int) -> str:
    if not stat.S_ISREG(mode):
        return f"-> {os.readlink(path)}" if stat.S_ISLNK(mode) else ""
    with path.open("rb") as file:
        return "x" * bool(mode & stat.S_IXUSR) + hashlib.file_digest(file, "sha256").hexdigest()


def content_key(*parts: object) -> str:
    """Hash JSON-like values with SHA-256."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
