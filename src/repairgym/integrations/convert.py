"""Writing tasks in another format."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from repairgym.datasets.task_list import TaskList
from repairgym.datasets.tasks import TaskSource, load_tasks, with_statements, write_rows, write_tasks
from repairgym.errors import InputError, RepairGymError, joined
from repairgym.executors.jobs import check_workers, run_jobs
from repairgym.harness.prepare import prepare, require_tests
from repairgym.harness.testing.session import TestSession
from repairgym.images.results import ImageResult
from repairgym.integrations import harbor, swebench_rows, verl_rows
from repairgym.sandbox.backends import check_backend, get_backend
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.task import Task

FORMATS = ("swebench", "harbor", "verl", "repairgym")


def convert_tasks(
    tasks: TaskSource,
    *,
    format: str,
    out: str | os.PathLike[str],
    backend: str | Backend = "auto",
    workers: int | None = None,
    on_result: Callable[[ImageResult], object] | None = None,
) -> int:
    """Write tasks as `swebench` rows, `harbor` folders, `verl` rows or our own, and give their number.

    The images that the first two name are built on `backend` and loaded into Docker. A task that fails
    stops no other: the rest are written, and then `BuildError`, or `InputError` for bad rows, is raised.
    """
    if format not in FORMATS:
        raise InputError(f"There is no task format {format!r}. Give one of {', '.join(FORMATS)}.")
    check_backend(backend)
    check_workers(workers)
    selected, target = load_tasks(tasks), Path(os.path.expanduser(out))
    if format in ("harbor", "verl"):  # Agents play these.
        selected = with_statements(selected)
    if format == "harbor" and os.path.isfile(target):
        raise InputError(f"{os.fspath(out)}: this is a file. Give a folder for the tasks' folders.")
    if format == "verl":
        if target.suffix != ".parquet" or os.path.isdir(target):
            raise InputError(f"{os.fspath(out)}: verl reads Parquet. Give a file named NAME.parquet.")
        return verl_rows.write_tasks(selected, target)
    # SWE-bench's harness goes by the name.
    if format != "harbor" and (target.suffix != ".jsonl" or os.path.isdir(target)):
        raise InputError(f"{os.fspath(out)}: rows are written as JSON Lines. Give a file named NAME.jsonl.")
    if format == "repairgym":
        return write_tasks(selected, out)

    def convert(task: Task) -> Task:
        if format == "swebench" and swebench_rows.runs_as_it_is(task):
            return task
        require_tests(task)
        # Asked first, so that a machine without Docker says so before any build.
        load = getattr(get_backend("docker"), "load")  # noqa: B009 - not every backend has it.
        session = TestSession(prepare(task, backend), backend, Limits(), cache=True)
        if format == "harbor":
            harbor.write_task(session, target)
        else:
            task = swebench_rows.on_our_image(session)
        load(session.prepared.image)
        return task

    errors: dict[str, RepairGymError] = {}

    def succeeding() -> Iterator[Task]:
        for task, result in run_jobs(convert, selected, workers):
            if isinstance(result, RepairGymError):
                errors[task.instance_id] = result
            else:
                yield result
            if on_result:
                on_result(
                    ImageResult.of(task.instance_id, result.image if isinstance(result, Task) else result)
                )

    converted = TaskList(succeeding()).only(name for name in selected.ids if name not in errors)
    if format == "swebench" and converted:
        write_rows(map(swebench_rows.row, converted), out)
    if errors:
        rest = f" The others are in {os.fspath(out)}." if converted else ""
        summary = f"{len(errors)} of {len(selected)} tasks could not be converted.{rest}"
        raise joined(summary, errors.values())
    return len(converted)
