"""Loading, selecting and writing tasks."""

import datetime
import difflib
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from repairgym.datasets.formats import parse_task, swe_bench_pro
from repairgym.datasets.hub import split_files
from repairgym.datasets.row import Row
from repairgym.datasets.rows import read_rows
from repairgym.datasets.sources import Clones, anchored, without_image
from repairgym.datasets.starter import starter_tasks
from repairgym.datasets.task_list import TaskList, blank_statements
from repairgym.errors import InputError
from repairgym.files import replacing
from repairgym.task import Task

log = logging.getLogger(__name__)

TaskSource: TypeAlias = str | os.PathLike[str] | Task | Iterable[Task | Mapping[str, Any]]
"""A path, `"starter"`, `"hf:NAME"`, a task, or tasks and rows in memory."""


def load_tasks(
    source: TaskSource,
    *,
    split: str | None = None,
    ids: Iterable[str] | None = None,
    limit: int | None = None,
    shard: tuple[int, int] | None = None,
    rebuild: bool = False,
    repos: str | os.PathLike[str] | None = None,
) -> TaskList:
    """Read tasks of any known set, in the source's order.

    `split` picks part of an `hf:` data set. Then `ids`, `limit` and `shard` (index from 0, count) apply
    in that order, so the shards of one selection add up to it. Only a shard can come out empty.
    `rebuild` has tasks built from source in place of their published images, and `repos` is a folder
    of clones to build from.
    """
    selection = _Selection(ids, limit, shard)
    clones = None if repos is None else Clones(repos)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the given tasks"
    tasks: Iterable[Task]
    if isinstance(source, TaskList) and split is None:
        tasks = source.only(filter(selection.takes, source.ids))
    else:
        tasks = (task for task in _distinct(_read(source, split)) if selection.takes(task.instance_id))
    if rebuild:
        tasks = (without_image(task, has_clones=bool(clones)) for task in tasks)
    if clones:
        tasks = _from_clones(tasks, clones)
    loaded = tasks if isinstance(tasks, TaskList) else TaskList(tasks)
    selection.check(name)
    if isinstance(source, TaskList):
        loaded.origin = source.origin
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
    """Write JSON Lines that load as the same tasks, and give their number."""
    # A column that was left out stays so: `validate` fills in a missing list, but not an empty one.
    rows = (x.model_dump(exclude_unset=True) | {"repairgym_format": x.repairgym_format} for x in tasks)
    return write_rows(rows, path)


def write_rows(rows: Iterable[Mapping[str, Any]], path: str | os.PathLike[str]) -> int:
    """Readers see the old file or the whole new one. It is ASCII, and so survives any locale."""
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
    """JSON's nearest form of a value from a Parquet file or a data frame."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.tolist() if hasattr(value, "tolist") else str(value)


class _Selection:
    """Decides as the ids go by, so that a task that is left out is never stored."""

    def __init__(self, ids: Iterable[str] | None, limit: int | None, shard: tuple[int, int] | None) -> None:
        if limit is not None and limit < 1:
            raise InputError(f"The limit is {limit}. Give 1 or more, or leave it out to take every task.")
        index, count = checked_shard(shard)
        self._wanted = dict.fromkeys([ids] if isinstance(ids, str) else () if ids is None else ids)
        if ids is not None and not self._wanted:
            raise InputError(
                "The list of ids is empty. Name a task, or leave the list out to take every task."
            )
        self._positions = range(index, sys.maxsize if limit is None else limit, count)
        self._seen: dict[str, None] = {}
        self._matched = 0

    def takes(self, instance_id: str) -> bool:
        self._seen[instance_id] = None
        if self._wanted and instance_id not in self._wanted:
            return False
        self._matched += 1
        return self._matched - 1 in self._positions

    def check(self, name: str) -> None:
        if not self._seen:
            raise InputError(f'{name}: there are no tasks. Give at least one row, or try "starter".')
        if unknown := [instance_id for instance_id in self._wanted if instance_id not in self._seen]:
            others = f" (nor {len(unknown) - 1} more of the ids asked for)" if len(unknown) > 1 else ""
            raise InputError(
                f"{name}: there is no task {unknown[0]!r}{others}. {_suggest(unknown[0], self._seen)}"
            )


def _read(source: TaskSource, split: str | None) -> Iterator[tuple[str, Task]]:
    """Each task with its place."""
    if isinstance(source, str) and source.startswith("hf:"):
        for path in split_files(source.removeprefix("hf:"), split):
            yield from ((row.place, parse_task(row)) for row in read_rows(path))
    elif split is not None:
        raise InputError(
            f"Split {split!r} was asked for, but only an hf:NAME source has splits. Leave it out."
        )
    elif isinstance(source, str) and source == "starter":
        yield from (("starter", task) for task in starter_tasks())
    elif isinstance(source, str | os.PathLike):
        folder = Path(os.path.expanduser(source)).absolute().parent
        for row in read_rows(source):
            yield row.place, anchored(parse_task(swe_bench_pro.with_scripts(row, folder)), folder)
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
