"""The file beside an `--out` file that holds a JSON line for each finished job, for resuming."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from repairgym.errors import InputError, SetupError
from repairgym.store.disk import acquire
from repairgym.versions import parse_stored, versioned

Place = tuple[int, int]
"""Where a line starts, and its size."""


def beside(out: Path, ending: str) -> Path:
    return out.with_name(f"{out.name.removesuffix('.jsonl')}.{ending}")


def journal_file(out: Path) -> Path:
    return beside(out, "journal.jsonl")


class Journal:
    """Only added to, and by one process at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._fd = acquire(path, wait=False)
        except BlockingIOError:
            raise InputError(f"{path}: another run is writing here. Wait, or give another --out.") from None
        except OSError as error:
            raise InputError(f"{path}: cannot write here ({error.strerror}). Give another --out.") from None

    def close(self) -> None:
        os.close(self._fd)

    def entries(self) -> Iterator[tuple[Place, dict[str, Any]]]:
        """A line that a kill or a full disk cut short is left out, so its job runs again."""
        end = 0
        with self.path.open("rb") as file:
            for line in file:
                start, end = end, end + len(line)
                try:
                    entry = parse_stored(line, self.path)
                except (ValueError, RecursionError):
                    continue
                if isinstance(entry, dict):
                    yield (start, len(line)), entry

    def read(self, place: Place) -> Any:
        start, size = place
        return json.loads(os.pread(self._fd, size, start))

    def add(self, entry: Mapping[str, object]) -> Place:
        line = json.dumps(versioned(entry), default=str).encode() + b"\n"
        try:
            end = os.lseek(self._fd, 0, os.SEEK_END)
            gap = b"\n" if end and os.pread(self._fd, 1, end - 1) != b"\n" else b""
            left = gap + line
            while left:
                left = left[os.write(self._fd, left) :]
        except OSError as error:
            raise SetupError(f"Cannot write to {self.path}: {error.strerror}. Free some space.") from error
        return end + len(gap), len(line)
