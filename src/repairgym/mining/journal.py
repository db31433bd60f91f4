"""The file beside `--out` that holds every finished job's outcomes, a line each, for resuming."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from repairgym.errors import InputError, SetupError
from repairgym.mining.funnel import ERROR, Outcome
from repairgym.store.locks import acquire

_FORMAT = 1


def beside(out: Path, ending: str) -> Path:
    return out.with_name(f"{out.name.removesuffix('.jsonl')}.{ending}")


def journal_file(out: Path) -> Path:
    return beside(out, "journal.jsonl")


class Journal:
    """Only added to, and by one process at a time. Memory holds where each line is, not what it says."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[str, tuple[int, int]] = {}
        self._settled: set[str] = set()
        self.settings: set[str] = set()
        """The keys of the settings under which lines were written."""
        try:
            self._fd = acquire(path, wait=False)
        except BlockingIOError:
            raise InputError(f"{path}: another run is writing here. Wait, or give another --out.") from None
        except OSError as error:
            raise InputError(f"{path}: cannot write here ({error.strerror}). Give another --out.") from None
        try:
            self._read()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._fd)

    def is_settled(self, key: str) -> bool:
        """Whether the job has finished with no failure of ours."""
        return key in self._settled

    def outcomes(self, key: str) -> list[Outcome]:
        start, size = self._places[key]
        return _outcomes(json.loads(os.pread(self._fd, size, start)))

    def add(self, key: str, settings: str, outcomes: Sequence[Outcome]) -> None:
        rows = [outcome.model_dump(exclude_unset=True) for outcome in outcomes]
        entry = {"repairgym_format": _FORMAT, "outcomes": rows, "key": key, "settings": settings}
        line = json.dumps(entry, default=str).encode() + b"\n"
        self._note(key, outcomes, self._append(line), len(line))

    def _append(self, data: bytes) -> int:
        try:
            start = os.lseek(self._fd, 0, os.SEEK_END)
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError as error:
            raise SetupError(f"Cannot write to {self._path}: {error.strerror}. Free some space.") from error
        return start

    def _note(self, key: str, outcomes: Sequence[Outcome], start: int, size: int) -> None:
        self._places[key] = (start, size)
        if all(outcome.stage != ERROR for outcome in outcomes):
            self._settled.add(key)

    def _read(self) -> None:
        start, line = 0, b"\n"
        with self._path.open("rb") as file:
            for line in file:
                try:
                    entry = json.loads(line)
                    if entry["repairgym_format"] != _FORMAT:
                        raise InputError(
                            f"{self._path}: another version of repairgym wrote it. Give another --out."
                        )
                    self._note(entry["key"], _outcomes(entry), start, len(line))
                    self.settings.add(entry["settings"])
                except (ValueError, TypeError, KeyError, ValidationError):
                    pass  # A kill cut the line short, so its job runs again.
                start += len(line)
        if not line.endswith(b"\n"):
            self._append(b"\n")


def _outcomes(entry: dict[str, Any]) -> list[Outcome]:
    return [Outcome.model_validate(row) for row in entry["outcomes"]]
