"""`validate`: keep the tasks whose reference patch passes and whose empty patch fails."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from repairgym.datasets.task_list import TaskList
from repairgym.datasets.tasks import TaskSource, load_tasks, write_rows, write_tasks
from repairgym.errors import InputError, RepairGymError
from repairgym.executors.jobs import check_executor, run_jobs
from repairgym.files import content_key
from repairgym.harness.grading.grader import RULES_VERSION
from repairgym.harness.identity import task_key
from repairgym.harness.kin import kin_of
from repairgym.harness.prepare import prepare
from repairgym.harness.testing.session import TestSession
from repairgym.harness.vetting import Validation, vet, with_lists
from repairgym.images.holding import holds_image
from repairgym.sandbox.backends import check_backend
from repairgym.sandbox.protocol import Backend, Limits, with_timeout
from repairgym.store.journal import Journal, beside
from repairgym.task import Task
from repairgym.versions import without_defaults


def validate(
    tasks: TaskSource,
    *,
    out: str | os.PathLike[str],
    repeats: int = 3,
    backend: str | Backend = "auto",
    workers: int | None = None,
    executor: str = "local",
    limits: Limits | None = None,
    timeout: int | None = None,
    on_result: Callable[[Validation], object] | None = None,
) -> list[Validation]:
    """Write the valid tasks to `out` as JSON Lines, with their test lists filled in and cleaned.

    The tests run `repeats` times with the reference patch and without, past the cache. What was found on
    every task is returned, and kept beside `out` in a report from which the same call resumes.
    `timeout` sets both timeouts of `limits`.
    """
    if not isinstance(repeats, int) or repeats < 1:
        raise InputError(f"repeats is {repeats!r}. Give a whole number of at least 1.")
    check_backend(backend)
    check_executor(executor)
    selected, limits, path = load_tasks(tasks), with_timeout(limits, timeout), Path(out).expanduser()
    _refuse_to_overwrite(selected, path)
    stored: dict[str, Validation] = {}

    def key_of(task: Task) -> str:
        has_list = "pass_to_pass" in task.model_fields_set
        return content_key(
            RULES_VERSION, task_key(task), task.location, has_list, repeats, without_defaults(limits)
        )

    def vet_one(task: Task) -> Validation:
        if (earlier := stored.get(key_of(task))) and earlier.outcome != "error":
            return earlier
        try:
            # A copy, for which no earlier run of the reference patch is remembered.
            return vet(TestSession(replace(prepare(task, backend)), backend, limits, cache=False), repeats)
        except InputError as error:  # Such as a patch that does not apply.
            reason = str(error).removeprefix(f"{task.instance_id}: ")
            return Validation(instance_id=task.instance_id, outcome="invalid", reason=reason)

    def job(task: Task) -> tuple[Validation, Task | None]:
        """Also gives a task that only pointed to its fix, filled in."""
        found = vet_one(task)
        return found, prepare(task, backend).task if task.patch is None and found.outcome == "valid" else None

    results: dict[str, tuple[str, Validation]] = {}
    filled: dict[str, Task] = {}

    def valid_tasks() -> Iterator[Task]:
        for task in selected:
            if (found := results[task.instance_id][1]).outcome == "valid":
                yield with_lists(filled.get(task.instance_id, task), found)

    with closing(Journal(report_file(path))) as journal:
        for _, entry in journal.entries():
            with suppress(ValueError, KeyError, TypeError):
                stored[entry["key"]] = Validation.model_validate(entry)
        with closing(run_jobs(job, selected, workers, executor, holds_image, kin_of)) as finished:
            for task, ended in finished:
                if isinstance(ended, RepairGymError):
                    ended = Validation(instance_id=task.instance_id, outcome="error", reason=str(ended)), None
                found, whole = ended
                if whole:
                    filled[task.instance_id] = whole
                results[task.instance_id] = (key := key_of(task), found)
                journal.add(_entry(key, found))
                if on_result:
                    on_result(found)
        write_tasks(valid_tasks(), path)
        ordered = [results[name] for name in selected.ids]
        write_rows((_entry(*each) for each in ordered), journal.path)
    return [found for _, found in ordered]


def report_file(out: Path) -> Path:
    return beside(out, "report.jsonl")


def _refuse_to_overwrite(tasks: TaskList, out: Path) -> None:
    if out.is_dir() or not out.name:
        raise InputError(f"{out}: this is a folder. Give --out the name of a file, such as valid.jsonl.")
    with suppress(OSError):
        if tasks.origin and tasks.origin.samefile(out):
            raise InputError(f"{out}: the tasks that are dropped would be lost. Give --out another file.")


def _entry(key: str, found: Validation) -> dict[str, object]:
    return found.model_dump(mode="json") | {"key": key}
