"""Loads, selects and writes tasks, and holds them in little memory."""

import datetime
import difflib
import json
import logging
import operator
import os
import pickle
import sys
import tempfile
import weakref
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, TypeAlias, overload

from repairgym.datasets import formats
from repairgym.datasets.audit_filter import AuditFilter, flags_of
from repairgym.datasets.formats import parse_task
from repairgym.datasets.harbor import read_folder
from repairgym.datasets.rows import Row, read_rows
from repairgym.datasets.sources import Clones, anchored, split_files, without_image
from repairgym.datasets.starter import starter_tasks
from repairgym.errors import InputError, SetupError
from repairgym.files import replacing
from repairgym.task import Task

log = logging.getLogger(__name__)

_KEPT_IN_MEMORY = 16_000_000

TaskSource: TypeAlias = str | os.PathLike[str] | Task | Iterable[Task | Mapping[str, Any]]
"""A file, a folder in Harbor's format, `"starter"`, `"hf:NAME"`, a task, or tasks and rows in memory."""


class _Spool:
    """Stores bytes in memory, and in a temporary file once they grow. It is unnamed, so never left behind."""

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
    """An immutable sequence of tasks with distinct ids, stored compressed and decoded at each access."""

    ids: tuple[str, ...]
    origin: Path | None = None
    """The file that they were read from."""
    id_files: tuple[Path, ...] = ()
    """The files whose ids chose them. Like `origin`, these are inputs that no output may replace."""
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
        """Select tasks by id, without decoding or copying any."""
        part = TaskList()
        part._spool, part._extents = self._spool, {name: self._extents[name] for name in ids}
        part.ids, part.origin, part.id_files = tuple(part._extents), self.origin, self.id_files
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
        """Pickle the tasks by value, since the process that reads them may be on another machine."""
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


def load_tasks(
    source: TaskSource,
    *,
    split: str | None = None,
    ids: Iterable[str] | None = None,
    drop_flags: Iterable[str] | str | None = None,
    min_mutants_caught: float | None = None,
    limit: int | None = None,
    shard: tuple[int, int] | None = None,
    rebuild: bool = False,
    repos: str | os.PathLike[str] | None = None,
) -> TaskList:
    """Read tasks of any known set, in the source's order.

    `split` picks part of an `hf:` data set. Then `ids`, the audit's `drop_flags` (or `any`) and
    `min_mutants_caught`, `limit` and `shard` (index from 0, count) apply in that order, so the shards of one
    selection add up to it. Only a shard can come out empty.
    `rebuild` has tasks built from source in place of their published images, and `repos` is a folder
    of clones to build from.
    """
    selection, audited = _Selection(ids, limit, shard), AuditFilter(drop_flags, min_mutants_caught)
    clones = None if repos is None else Clones(repos)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the given tasks"
    tasks: Iterable[Task]
    if isinstance(source, TaskList) and split is None and not audited:
        tasks = source.only(filter(selection.takes, source.ids))
    else:
        rows = _distinct(_read(source, split, selection.wanted))
        tasks = (
            x for x in rows if selection.takes(x.instance_id, audited.keeps(flags_of(x), x.mutants_caught))
        )
    if rebuild:
        tasks = (without_image(task, has_clones=bool(clones)) for task in tasks)
    if clones:
        tasks = _from_clones(tasks, clones)
    loaded = tasks if isinstance(tasks, TaskList) else TaskList(tasks)
    selection.check(name)
    if dropped := selection.dropped:
        log.info("%s: leaving out %d of %d tasks by their audit.", name, dropped, dropped + selection.matched)
    if isinstance(source, TaskList):
        loaded.origin, loaded.id_files = source.origin, source.id_files
    elif isinstance(source, str | os.PathLike):
        loaded.origin = Path(os.path.expanduser(name)).absolute()
    return loaded


def with_statements(tasks: TaskList) -> TaskList:
    """Leaves out the tasks whose statement is empty, and says how many they are. No agent can solve them."""
    empty = [name for name in tasks.ids if name in blank_statements(tasks)]
    if empty and len(empty) == len(tasks):
        raise empty_statement(empty[0], others=len(empty) - 1)
    if empty:
        message = "Leaving out %d of %d tasks, such as %s, because their `problem_statement` is empty."
        log.warning(message, len(empty), len(tasks), empty[0])
    return tasks.only(name for name in tasks.ids if name not in blank_statements(tasks)) if empty else tasks


def empty_statement(instance_id: str, others: int = 0) -> InputError:
    also = f", as are those of the other {others} tasks" if others else ""
    return InputError(
        f"{instance_id}: `problem_statement` is empty{also}, so an agent would not know what to fix. "
        "Write one, or choose other tasks."
    )


def checked_shard(shard: tuple[int, int] | None) -> tuple[int, int]:
    index, count = shard or (0, 1)
    if not 0 <= index < count:
        raise InputError(f"There is no shard {index}/{count}. Give I/N with I from 0 to N-1, such as 0/4.")
    return index, count


def write_tasks(tasks: Iterable[Task], path: str | os.PathLike[str]) -> int:
    """Write JSON Lines that load as the same tasks, and return their number."""
    # A column that was left out stays so: `validate` fills in a missing list, but not an empty one.
    rows = (x.model_dump(exclude_unset=True) | {"repairgym_format": x.repairgym_format} for x in tasks)
    return write_rows(rows, path)


def write_rows(rows: Iterable[Mapping[str, Any]], path: str | os.PathLike[str]) -> int:
    """Write JSON Lines atomically, and return their number. The file is ASCII, so any locale reads it."""
    count, target = 0, Path(os.path.expanduser(path))
    try:
        if target.is_dir():
            raise InputError(f"{os.fspath(path)}: this is a folder. Give the name of a file to write.")
        with replacing(target) as partial, partial.open("w", encoding="ascii", newline="\n") as file:
            for row in rows:
                file.write(json.dumps(row, default=plain_value) + "\n")
                count += 1
    except OSError as error:
        raise InputError(
            f"{os.fspath(path)}: could not be written ({error.strerror or error}). "
            "Check the path, its permissions and the free space."
        ) from error
    return count


def plain_value(value: object) -> object:
    """Convert a value from a Parquet file or a data frame to its nearest form in JSON."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.tolist() if hasattr(value, "tolist") else str(value)


class _Selection:
    """Selects tasks one id at a time, so that a task that is left out is never stored."""

    def __init__(self, ids: Iterable[str] | None, limit: int | None, shard: tuple[int, int] | None) -> None:
        if limit is not None and limit < 1:
            raise InputError(f"The limit is {limit}. Give 1 or more, or leave it out to take every task.")
        index, count = checked_shard(shard)
        self.wanted = dict.fromkeys([ids] if isinstance(ids, str) else () if ids is None else ids)
        if ids is not None and not self.wanted:
            raise InputError(
                "The list of ids is empty. Name a task, or leave the list out to take every task."
            )
        self._positions = range(index, sys.maxsize if limit is None else limit, count)
        self._seen: dict[str, None] = {}
        self.matched = self.dropped = 0

    def takes(self, instance_id: str, is_eligible: bool = True) -> bool:
        self._seen[instance_id] = None
        if self.wanted and instance_id not in self.wanted:
            return False
        if not is_eligible:
            self.dropped += 1
            return False
        self.matched += 1
        return self.matched - 1 in self._positions

    def check(self, name: str) -> None:
        if not self._seen:
            raise InputError(f'{name}: there are no tasks. Give at least one row, or try "starter".')
        if unknown := [instance_id for instance_id in self.wanted if instance_id not in self._seen]:
            others = f" (nor {len(unknown) - 1} more of the ids asked for)" if len(unknown) > 1 else ""
            raise InputError(
                f"{name}: there is no task {unknown[0]!r}{others}. {_suggest(unknown[0], self._seen)}"
            )
        if not self.matched:
            raise InputError(
                f"{name}: no task has an audit that meets --drop-flags and --min-mutants-caught. "
                "Give the --out file of `repairgym audit`, or ask for less."
            )


def _read(source: TaskSource, split: str | None, wanted: Collection[str]) -> Iterator[tuple[str, Task]]:
    """Yield each task with its place in the source."""
    if isinstance(source, str) and source.startswith("hf:"):
        for path in split_files(source.removeprefix("hf:"), split):
            yield from ((row.place, parse_task(row)) for row in read_rows(path))
    elif split is not None:
        raise InputError(
            f"Split {split!r} was asked for, but only an hf:NAME source has splits. Leave it out."
        )
    elif isinstance(source, str) and source == "starter":
        yield from (("starter", task) for task in starter_tasks())
    elif isinstance(source, str | os.PathLike) and source and os.path.isdir(os.path.expanduser(source)):
        yield from read_folder(Path(os.path.abspath(os.path.expanduser(source))), wanted)
    elif isinstance(source, str | os.PathLike):
        folder = Path(os.path.expanduser(source)).absolute().parent
        for row in read_rows(source):
            yield row.place, anchored(parse_task(formats.with_scripts(row, folder)), folder)
    elif isinstance(source, Task | Mapping):
        yield from _in_memory([source])
    elif isinstance(source, Iterable):
        yield from _in_memory(source)
    else:
        raise InputError(f'Cannot read tasks from {source!r}. Give a path, "starter", "hf:NAME" or tasks.')


def _in_memory(items: Iterable[object]) -> Iterator[tuple[str, Task]]:
    for index, item in enumerate(items):
        place = f"tasks[{index}]"
        if isinstance(item, Task):
            yield place, item
        elif isinstance(item, Mapping):
            yield place, parse_task(Row(place, dict(item)))
        else:
            raise InputError(f"{place}: got a {type(item).__name__}. Give a Task or a dict of its columns.")


def _distinct(placed: Iterable[tuple[str, Task]]) -> Iterator[Task]:
    places: dict[str, str] = {}
    for place, task in placed:
        if task.instance_id in places:
            raise InputError(
                f"{place} ({task.instance_id}): this `instance_id` is already used at "
                f"{places[task.instance_id]}. Remove or rename one of the two."
            )
        places[task.instance_id] = place
        yield task


def _from_clones(tasks: Iterable[Task], clones: Clones) -> Iterator[Task]:
    with_images = 0
    for task in tasks:
        task = clones.redirect(task)
        with_images += bool(task.published_image)
        yield task
    if with_images:
        log.warning("%d tasks run on published images and use no clone. Add --rebuild for that.", with_images)


def _suggest(unknown: str, known: Iterable[str]) -> str:
    candidates = list(known)
    close = [candidate for candidate in candidates if str(unknown) in candidate][:3]
    close = close or difflib.get_close_matches(str(unknown), candidates, n=3)
    if close:
        return f"Did you mean {' or '.join(close)}?"
    return f"Give one of its ids, such as {candidates[0]}."
