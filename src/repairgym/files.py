"""Reads TOML files, writes files atomically, and hashes plain values."""

import hashlib
import json
import os
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from repairgym.errors import InputError


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    name = os.fspath(path)
    try:
        return tomllib.loads(Path(os.path.expanduser(name)).read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. Give the path of a TOML file.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: this is not valid TOML in UTF-8 ({error}). Correct the file.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that then replaces `path`. Readers see the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data.encode() if isinstance(data, str) else data)


def content_key(*parts: object) -> str:
    """Hash JSON-like values with SHA-256."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
