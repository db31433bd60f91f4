"""Looks up what an audit found in the tasks of a run, whether it was done before the run or after it."""

import logging
import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from repairgym.datasets.audit_filter import NOT_AUDITED, flags_of
from repairgym.datasets.tasks import TaskList, TaskSource, load_tasks
from repairgym.errors import InputError
from repairgym.task import Task

NO_FLAGS = "no_flags"
_AUDITED_COLUMNS = (
    *("problem_statement", "patch", "test_patch", "bug_patch"),
    *("fail_to_pass", "pass_to_pass", "expected_results"),
)
_POINTER_COLUMNS = ("problem_statement", "test_author")

log = logging.getLogger(__name__)


class Findings(NamedTuple):
    flags: tuple[str, ...] = (NOT_AUDITED,)
    mutants_caught: float | None = None

    @property
    def groups(self) -> tuple[str, ...]:
        """Name the groups that a report counts the task in."""
        return self.flags or (NO_FLAGS,)


def findings_for(
    ids: Collection[str] | None, played: Iterable[Task], audit: TaskSource | None
) -> dict[str, Findings]:
    """Give each task's findings, from `audit` or else from the rows that were played.

    Without `ids`, it covers all of `audit`. The result is empty if no task has been audited. An audit says
    nothing of a task whose statement, fix or tests were others when it was played.
    """
    try:
        audited = TaskList() if audit is None else load_tasks(audit)
    except InputError as error:  # The audit's report lies beside its tasks, under a similar name.
        raise InputError(f"{error} --audit takes the --out file of `repairgym audit`.") from None
    wanted = set(audited.ids if ids is None else ids)
    later = {x.instance_id: found for x in audited.only(wanted & set(audited.ids)) if (found := _findings(x))}
    source = os.fspath(audit) if isinstance(audit, str | os.PathLike) else "the given audit"
    if audited and not later:
        raise InputError(
            f"{source}: it holds no audit of these tasks. Give the --out file of `repairgym audit`."
        )
    own, changed = {}, set()
    for task in (x for x in played if x.instance_id in wanted):
        if found := _findings(task):
            own[task.instance_id] = found
        if task.instance_id in later and _differ(task, audited.by_id(task.instance_id)):
            changed.add(task.instance_id)
    if changed:
        message = "%s: %d of its tasks, such as %s, were played with another statement, fix or tests. %s"
        log.warning(message, source, len(changed), min(changed), "Their audit is not used.")
    known = own | {name: found for name, found in later.items() if name not in changed}
    return {name: known.get(name, Findings()) for name in wanted} if own or later else {}


def _findings(task: Task) -> Findings | None:
    found = Findings(flags_of(task), task.mutants_caught)
    return None if found == Findings() else found


def _differ(played: Task, audited: Task) -> bool:
    """Compare two rows. One that only points to its fix has no patches yet."""
    if any(task.release_fix and task.patch is None for task in (played, audited)):
        # Only an audit gives such a task tests by a model.
        return _columns(played, _POINTER_COLUMNS) != _columns(audited, _POINTER_COLUMNS)
    return _columns(played, _AUDITED_COLUMNS) != _columns(audited, _AUDITED_COLUMNS)


def _columns(task: Task, names: Iterable[str]) -> list[object]:
    values = (getattr(task, name) for name in names)
    return [set(value) if isinstance(value, tuple) else value for value in values]
