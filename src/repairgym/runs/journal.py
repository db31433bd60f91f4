"""Keeps the journal of finished jobs beside an `--out` file, from which a run resumes."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

from repairgym.datasets.outputs import Output
from repairgym.errors import InputError
from repairgym.store.disk import AppendLog, locked_for_run
from repairgym.versions import parse_stored, versioned


def beside(out: Path, ending: str) -> Path:
    return out.with_name(f"{out.name.removesuffix('.jsonl')}.{ending}")


def journal_file(out: Path) -> Path:
    return beside(out, "journal.jsonl")


def check_json_lines(out: Path, journal_ending: str = "journal.jsonl") -> None:
    """Refuse an `--out` whose name promises another format, unless a run has already begun under it."""
    if os.path.isdir(out) or not out.name:
        raise InputError(f"{out}: this is a folder. Give --out the name of a file that ends in .jsonl.")
    if os.path.isfile(journal := beside(out, journal_ending)):
        next(read_entries(journal), None)  # A later release's is refused as such, and not as a stranger's.
    elif out.suffix.lower() in (".json", ".parquet", ".gz"):
        raise InputError(f"{out}: this command writes JSON Lines. Give --out a name that ends in .jsonl.")


def read_entries(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each entry with its offset. A damaged one is left out, so that its job runs again."""
    for _, offset, line in AppendLog(path).lines():
        with suppress(ValueError, RecursionError):
            if isinstance(entry := parse_stored(line, path), dict):
                yield offset, entry


def claim_journal(output: Output, path: Path, field: str) -> None:
    """Refuse a file at `path` that is not a journal whose entries have `field`."""

    def is_own() -> bool:
        if any({"key", field, "repairgym_format"} <= entry.keys() for _, entry in read_entries(path)):
            return True
        with path.open("rb") as file:  # A kill may have torn its only line.
            return file.read(2) in (b"{", b'{"') and not any(AppendLog(path).lines())

    output.claim(path, is_own)


class Journal(AppendLog):
    """A log with a versioned entry for each finished job.

    It keeps other runs out until it is closed, unless shards share it. They give the lock that they take
    `in_turn` to add an entry.
    """

    def __init__(self, path: Path, in_turn: Callable[[], AbstractContextManager[None]] | None = None) -> None:
        super().__init__(path)
        self._lock, self._in_turn = ExitStack(), in_turn or nullcontext
        if not in_turn:
            self._lock.enter_context(locked_for_run(path, path))

    def close(self) -> None:
        self._lock.close()

    def entries(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return read_entries(self.path)

    def read(self, offset: int) -> Any:
        return json.loads(self.line_at(offset))

    def add(self, entry: Mapping[str, object]) -> int:
        with self._in_turn():
            return self.append(json.dumps(versioned(entry), default=str))
