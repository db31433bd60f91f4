"""Rates how often each task was resolved, from the episodes of past runs."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from repairgym.datasets.outputs import TaskOutput, name_from, same_rows
from repairgym.datasets.runs import Run, load_run, run_files
from repairgym.datasets.tasks import TaskList, TaskSource, load_tasks
from repairgym.errors import InputError
from repairgym.task import Task

log = logging.getLogger(__name__)

RunSource = Run | str | os.PathLike[str]


@dataclass
class _Tally:
    resolved: int = 0
    attempts: int = 0
    policies: set[str] = field(default_factory=set)


def rate_tasks(
    tasks: TaskSource,
    runs: RunSource | Iterable[RunSource] = (),
    *,
    min_rate: float | None = None,
    max_rate: float | None = None,
    min_episodes: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> TaskList:
    """Give the tasks with `resolve_rate`, `rated_episodes` and `rated_policy` from the rollouts in `runs`.

    Episodes that ended in `error` do not count. A task that no run played keeps the columns it has. Any
    bound, which includes its end, drops the tasks outside it and those that have no rate.
    """
    for name, bound in (("lowest", min_rate), ("highest", max_rate)):
        if bound is not None and not 0 <= bound <= 1:
            raise InputError(f"The {name} resolve rate is {bound}. Give a share from 0 to 1, such as 0.25.")
    low, high = min_rate or 0, 1 if max_rate is None else max_rate
    if low > high:
        raise InputError(f"The lowest resolve rate, {low}, is above the highest, {high}. Swap them.")
    filters = (min_rate, max_rate, min_episodes) != (None, None, None)
    sources = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
    if not (sources or filters):
        raise InputError("There is nothing to do. Give a run to take resolve rates from, or a bound.")
    loaded, tallies = load_tasks(tasks), _tallies(sources)
    if sources and tallies.keys().isdisjoint(loaded.ids):
        raise InputError(
            "No episode of these runs has a verdict on any of these tasks. Give the tasks that were played."
        )
    unrated = 0

    def kept() -> Iterator[Task]:
        nonlocal unrated
        for task in (_rated(each, tallies.get(each.instance_id)) for each in loaded):
            unrated += task.resolve_rate is None
            is_within = task.resolve_rate is not None and low <= task.resolve_rate <= high
            if not filters or (is_within and (task.rated_episodes or 1) >= (min_episodes or 1)):
                yield task

    result = TaskList(kept())
    if unrated == len(loaded):
        raise InputError("No task has a resolve rate. Give a rollout of them, which needs tasks with tests.")
    if unrated:
        log.warning(
            "%d of %d tasks have no resolve rate%s.", unrated, len(loaded), " and are dropped" * filters
        )
    if out is not None:
        if not result:
            raise InputError("No task lies within these bounds, so nothing is written. Widen them.")
        path, folders = Path(out).expanduser(), [x.path if isinstance(x, Run) else x for x in sources]
        output = TaskOutput(
            path,
            ("rate", [name_from(path, x) for x in folders], min_rate, max_rate, min_episodes),
            loaded,
            inputs=run_files(folders),
            overwrite=overwrite,
            is_own=lambda: same_rows(load_tasks(path), result),
        )
        output.write(result)
    return result


def _tallies(sources: Iterable[RunSource]) -> dict[str, _Tally]:
    runs = [source if isinstance(source, Run) else load_run(source) for source in sources]
    tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
    for run in {run.path.resolve() if run.path else id(run): run for run in runs}.values():
        for episode in run:
            if episode.outcome != "error":
                tally = tallies[episode.instance_id]
                tally.resolved += episode.resolved
                tally.attempts += 1
                tally.policies.add(episode.policy)
    return dict(tallies)


def _rated(task: Task, tally: _Tally | None) -> Task:
    """Add the rate to a task, unless it is similarity-only: nothing resolves one, so 0 would mislead."""
    if tally is None or task.similarity_only:
        return task
    columns = {
        "resolve_rate": tally.resolved / tally.attempts,
        "rated_episodes": tally.attempts,
        "rated_policy": ", ".join(sorted(tally.policies)),
    }
    return task.model_copy(update=columns)
