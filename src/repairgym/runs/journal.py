"""Checks an `--out` file, and keeps the journal of finished jobs beside it, from which a run resumes."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from repairgym.errors import InputError
from repairgym.store.disk import locked_for_run
from repairgym.store.log import AppendLog
from repairgym.versions import parse_stored, versioned


def beside(out: Path, ending: str) -> Path:
    return out.with_name(f"{out.name.removesuffix('.jsonl')}.{ending}")


def journal_file(out: Path) -> Path:
    return beside(out, "journal.jsonl")


def check_out_file(
    out: Path, inputs: Iterable[str | Path | None] = (), journal_ending: str = "journal.jsonl"
) -> None:
    """Refuse an `--out` that cannot hold JSON Lines, or whose contents would be lost."""
    if os.path.isdir(out) or not out.name:
        raise InputError(f"{out}: this is a folder. Give --out the name of a file that ends in .jsonl.")
    for given in filter(None, inputs):
        with suppress(OSError):
            if out.samefile(os.path.expanduser(given)):
                raise InputError(f"{out}: this is an input, and would be lost. Give --out another file.")
    if os.path.exists(journal := beside(out, journal_ending)):
        return
    if out.suffix.lower() in (".json", ".parquet", ".gz"):
        raise InputError(f"{out}: this command writes JSON Lines. Give --out a name that ends in .jsonl.")
    if os.path.exists(out) and out.stat().st_size:
        raise InputError(
            f"{out} has no {journal.name} beside it, so its contents would be lost. Give another --out."
        )


class Journal(AppendLog):
    """A log with a versioned entry for each finished job. It keeps other runs out until it is closed."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._lock = ExitStack()
        self._lock.enter_context(locked_for_run(path, path))

    def close(self) -> None:
        self._lock.close()

    def entries(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each entry with its offset. A damaged one is left out, so that its job runs again."""
        for _, offset, line in self.lines():
            with suppress(ValueError, RecursionError):
                if isinstance(entry := parse_stored(line, self.path), dict):
                    yield offset, entry

    def read(self, offset: int) -> Any:
        return json.loads(self.line_at(offset))

    def add(self, entry: Mapping[str, object]) -> int:
        return self.append(json.dumps(versioned(entry), default=str))
