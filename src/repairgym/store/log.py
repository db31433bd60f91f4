"""Keeps a JSON Lines file that only grows, and that a killed writer cannot spoil."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from repairgym.store.home import explaining_disk_errors


@dataclass
class AppendLog:
    """A log that anyone may read at any time. Whoever appends must hold the run's lock.

    The last line is torn if a kill or a full disk cut it short, or if it is still being written.
    Readers skip a torn line, and the next `append` removes it.
    """

    path: Path

    def lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield the number, the offset and the text of each line that is neither blank nor torn."""
        if not self.path.exists():
            return
        offset = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip() and not _is_torn(line):
                    yield number, offset, line
                offset += len(line)

    def line_at(self, offset: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.readline()

    def append(self, text: str) -> int:
        """Add a line, wait until it is on the disk, and give its offset."""
        with explaining_disk_errors(self.path), self.path.open("a+b") as file:
            _end_last_line(file)
            offset = file.seek(0, os.SEEK_END)
            file.write(text.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        return offset


def _is_torn(line: bytes) -> bool:
    """Tell a torn line from one whose newline an editor dropped, which is still whole JSON."""
    if line.endswith(b"\n") or b"\r" in line:  # We never write a carriage return.
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


def _end_last_line(file: BinaryIO) -> None:
    """Cut the last line off if it is torn, and otherwise add any newline that it lacks."""
    size = end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - 4096))
        kept = file.read(end - start).rfind(b"\n") + 1
        end = start + kept
        if kept:
            break
    if end < size:
        file.seek(end)
        if _is_torn(file.read()):
            file.truncate(end)
        else:
            file.write(b"\n")
