"""A sequence of tasks that takes little memory, however large its rows are."""

import operator
import os
import pickle
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, overload

from repairgym.errors import InputError, SetupError
from repairgym.task import Task

_KEPT_IN_MEMORY = 16_000_000


class _Spool:
    """Bytes that move to a temporary file as they grow. The file has no name, so it is never left behind."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._written = 0
        self._tail = bytearray()

    def add(self, data: bytes) -> tuple[int, int]:
        start = self._written + len(self._tail)
        self._tail += data
        if len(self._tail) > _KEPT_IN_MEMORY:
            self._spill()
        return start, len(data)

    def read(self, start: int, size: int) -> bytes:
        if self._file and start < self._written:
            # Threads and forked workers share the descriptor, so its position must not matter.
            return os.pread(self._file.fileno(), size, start)
        return bytes(self._tail[start - self._written : start - self._written + size])

    def _spill(self) -> None:
        try:
            if not self._file:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, _discard, self._file)
            self._file.write(self._tail)
            self._file.flush()
        except OSError as error:
            raise SetupError(
                f"A large task set is kept in a temporary file, which could not be written "
                f"({error.strerror}). Set TMPDIR to a folder with more room."
            ) from error
        self._written += len(self._tail)
        self._tail.clear()


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):
        file.close()


class TaskList(Sequence[Task]):
    """Tasks with distinct ids, stored compressed and decoded at each access. It never changes."""

    ids: tuple[str, ...]
    origin: Path | None = None
    """The file that they were read from."""
    _blank: frozenset[str]

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        blank: set[str] = set()

        def record(task: Task) -> tuple[str, bytes]:
            if not task.problem_statement.strip():
                blank.add(task.instance_id)
            return task.instance_id, _pack(task)

        self._fill(map(record, tasks))
        self._blank = frozenset(blank)

    def _fill(self, records: Iterable[tuple[str, bytes]]) -> None:
        self._spool = _Spool()
        self._extents = {instance_id: self._spool.add(data) for instance_id, data in records}
        self.ids = tuple(self._extents)

    def by_id(self, instance_id: str) -> Task:
        task: Task = pickle.loads(zlib.decompress(self._spool.read(*self._extents[instance_id])))
        return task

    def only(self, ids: Iterable[str]) -> "TaskList":
        """Some of these tasks, with nothing decoded or copied."""
        part = TaskList()
        part._spool, part._extents = self._spool, {name: self._extents[name] for name in ids}
        part.ids, part.origin = tuple(part._extents), self.origin
        part._blank = self._blank
        return part

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> "TaskList": ...
    def __getitem__(self, index: int | slice) -> "Task | TaskList":
        return self.only(self.ids[index]) if isinstance(index, slice) else self.by_id(self.ids[index])

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Task]:
        return map(self.by_id, self.ids)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TaskList | tuple | list):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __hash__(self) -> int:
        return hash(self.ids)

    def __repr__(self) -> str:
        return f"<{len(self)} tasks: {', '.join(self.ids[:3])}{', ...' if len(self) > 3 else ''}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """By value, since the process that reads it may be on another machine."""
        records = [(name, self._spool.read(*extent)) for name, extent in self._extents.items()]
        return {"records": records, "blank": self._blank.intersection(self.ids)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._fill(state["records"])
        self._blank = state["blank"]


def blank_statements(tasks: TaskList) -> frozenset[str]:
    """Gives the ids of tasks with a blank statement. For a part of a list, it covers the whole list."""
    return tasks._blank


def _pack(task: Task) -> bytes:
    try:
        return zlib.compress(pickle.dumps(task, pickle.HIGHEST_PROTOCOL), level=1)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{task.instance_id}: a column cannot be stored ({error}). Give plain values."
        ) from None
