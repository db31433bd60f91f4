"""Loading and selecting tasks."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from repairgym.datasets.hub import split_files
from repairgym.datasets.rows import Row, read_rows
from repairgym.datasets.starter import starter_tasks
from repairgym.errors import InputError
from repairgym.task import Task

TaskSource: TypeAlias = str | os.PathLike[str] | Task | Iterable[Task | Mapping[str, Any]]
"""A path, `"starter"`, `"hf:NAME"`, a task, or tasks and rows in memory."""

# As in git, a colon before the first slash marks a URL or `host:path`; `pypi:` fits the same rule.
_REMOTE_SOURCE = re.compile(r"[^/]+:")


def load_tasks(
    source: TaskSource,
    *,
    split: str | None = None,
    ids: Iterable[str] | None = None,
    limit: int | None = None,
    shard: tuple[int, int] | None = None,
) -> Sequence[Task]:
    """Read tasks, in the source's order.

    `split` picks part of an `hf:` data set. Then `ids`, `limit` and `shard` (index from 0, count) apply
    in that order, so the shards of one selection add up to it. Only a shard can come out empty.
    """
    if limit is not None and limit < 1:
        raise InputError(f"The limit is {limit}. Give 1 or more, or leave it out to take every task.")
    index, count = shard or (0, 1)
    if not 0 <= index < count:
        raise InputError(f"There is no shard {index}/{count}. Give I/N with I from 0 to N-1, such as 0/4.")

    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the given tasks"
    tasks = _by_id(_read(source, split))
    if not tasks:
        raise InputError(f'{name}: there are no tasks. Give at least one row, or try "starter".')
    selected = list(tasks.values()) if ids is None else _with_ids(tasks, ids, name)
    return tuple(selected[:limit][index::count])


def _read(source: TaskSource, split: str | None) -> Iterator[tuple[str, Task]]:
    """Each task with its place."""
    if isinstance(source, str) and source.startswith("hf:"):
        for path in split_files(source.removeprefix("hf:"), split):
            yield from ((row.place, _parse(row)) for row in read_rows(path))
    elif split is not None:
        raise InputError(
            f"Split {split!r} was asked for, but only an hf:NAME source has splits. Leave it out."
        )
    elif source == "starter":
        yield from (("starter", task) for task in starter_tasks())
    elif isinstance(source, str | os.PathLike):
        folder = Path(os.path.expanduser(source)).absolute().parent
        yield from ((row.place, _anchor_source(_parse(row), folder)) for row in read_rows(source))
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
            yield place, _parse(Row(place, dict(item)))
        else:
            raise InputError(f"{place}: got a {type(item).__name__}. Give a Task or a dict of its columns.")


def _parse(row: Row) -> Task:
    if "model_patch" in row.fields and "problem_statement" not in row.fields:
        raise row.error("this is a prediction, not a task. Give the tasks that it was made for.")
    try:
        return Task.model_validate(row.fields)
    except ValidationError as error:
        raise row.invalid(error) from None


def _anchor_source(task: Task, folder: Path) -> Task:
    """A task file means the same wherever it is loaded from."""
    if not task.source or _REMOTE_SOURCE.match(task.source):
        return task
    return task.model_copy(update={"source": os.path.realpath(folder / os.path.expanduser(task.source))})


def _by_id(placed: Iterable[tuple[str, Task]]) -> dict[str, Task]:
    tasks: dict[str, Task] = {}
    places: dict[str, str] = {}
    for place, task in placed:
        if task.instance_id in tasks:
            raise InputError(
                f"{place} ({task.instance_id}): this `instance_id` is already used at "
                f"{places[task.instance_id]}. Remove or rename one of the two."
            )
        tasks[task.instance_id] = task
        places[task.instance_id] = place
    return tasks


def _with_ids(tasks: Mapping[str, Task], ids: Iterable[str], name: str) -> list[Task]:
    wanted = dict.fromkeys([ids] if isinstance(ids, str) else ids)
    if not wanted:
        raise InputError("The list of ids is empty. Name a task, or leave the list out to take every task.")
    unknown = [instance_id for instance_id in wanted if instance_id not in tasks]
    if unknown:
        others = f" (nor {len(unknown) - 1} more of the ids asked for)" if len(unknown) > 1 else ""
        raise InputError(f"{name}: there is no task {unknown[0]!r}{others}. {_suggest(unknown[0], tasks)}")
    return [task for instance_id, task in tasks.items() if instance_id in wanted]


def _suggest(unknown: str, known: Iterable[str]) -> str:
    candidates = list(known)
    close = [candidate for candidate in candidates if str(unknown) in candidate][:3]
    close = close or difflib.get_close_matches(str(unknown), candidates, n=3)
    if close:
        return f"Did you mean {' or '.join(close)}?"
    return f"Give one of its ids, such as {candidates[0]}."
