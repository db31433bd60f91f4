"""`validate`: keep the tasks whose reference fix passes and whose empty patch fails."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from repairgym.datasets.tasks import TaskSource, load_tasks, write_tasks
from repairgym.errors import InputError, RepairGymError
from repairgym.executors.jobs import check_executor, run_jobs
from repairgym.files import content_key, write_atomically
from repairgym.harness.examiner import Examiner
from repairgym.harness.grading import RULES_VERSION
from repairgym.harness.kin import kin_of
from repairgym.harness.prepare import prepare
from repairgym.harness.vetting import Validation, vet, with_lists
from repairgym.images.holding import holds_image
from repairgym.sandbox.backends import check_backend
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.task import DIFFICULTY_COLUMNS, Task


class _Key(BaseModel):
    key: str


def validate(
    tasks: TaskSource,
    *,
    out: str | os.PathLike[str],
    repeats: int = 3,
    backend: str | Backend = "auto",
    workers: int | None = None,
    executor: str = "local",
    limits: Limits | None = None,
    on_result: Callable[[Validation], object] | None = None,
) -> list[Validation]:
    """Write the valid tasks to `out` as JSON Lines, with their test lists filled in and cleaned.

    The tests run `repeats` times with the reference fix and without, past the cache. What was found on
    every task is returned, and kept beside `out` in a report from which the same call resumes.
    """
    if not isinstance(repeats, int) or repeats < 1:
        raise InputError(f"repeats is {repeats!r}. Give a whole number of at least 1.")
    check_backend(backend)
    check_executor(executor)
    selected, limits, path = load_tasks(tasks), limits or Limits(), Path(out).expanduser()
    refuse_to_overwrite(tasks, path)
    report = report_file(path)
    stored = _read_report(report)

    def key_of(task: Task) -> str:
        row = task.model_dump_json(exclude=DIFFICULTY_COLUMNS, fallback=str)
        return content_key(
            RULES_VERSION, row, "pass_to_pass" in task.model_fields_set, repeats, asdict(limits)
        )

    def vet_one(task: Task) -> Validation:
        if (earlier := stored.get(key_of(task))) and earlier.outcome != "error":
            return earlier
        try:
            # A copy, for which no earlier run of the reference fix is remembered.
            return vet(Examiner(replace(prepare(task, backend)), backend, limits, cache=False), repeats)
        except InputError as error:  # Such as a patch that does not apply.
            reason = str(error).removeprefix(f"{task.instance_id}: ")
            return Validation(instance_id=task.instance_id, outcome="invalid", reason=reason)

    def job(task: Task) -> tuple[Validation, Task | None]:
        """Also gives a task that only pointed to its fix, filled in."""
        found = vet_one(task)
        return found, prepare(task, backend).task if task.patch is None and found.outcome == "valid" else None

    results: dict[str, tuple[str, Validation]] = {}
    filled: dict[str, Task] = {}
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        journal = report.open("a", encoding="utf-8", buffering=1)
    except OSError as error:
        raise InputError(f"{report}: cannot write here ({error.strerror}). Give another --out.") from None
    with journal, closing(run_jobs(job, selected, workers, executor, holds_image, kin_of)) as finished:
        journal.write("\n")  # Ends a line that a kill cut short.
        for task, ended in finished:
            if isinstance(ended, RepairGymError):
                ended = Validation(instance_id=task.instance_id, outcome="error", reason=str(ended)), None
            found, whole = ended
            if whole:
                filled[task.instance_id] = whole
            results[task.instance_id] = (key := key_of(task), found)
            journal.write(_line(key, found))
            if on_result:
                on_result(found)

    def valid_tasks() -> Iterator[Task]:
        for task in selected:
            if (found := results[task.instance_id][1]).outcome == "valid":
                yield with_lists(filled.get(task.instance_id, task), found)

    write_tasks(valid_tasks(), path)
    ordered = [results[task.instance_id] for task in selected]
    write_atomically(report, "".join(_line(*each) for each in ordered))
    return [found for _, found in ordered]


def report_file(out: Path) -> Path:
    return out.with_name(f"{out.name.removesuffix('.jsonl')}.report.jsonl")


def refuse_to_overwrite(tasks: TaskSource, out: Path) -> None:
    if out.is_dir() or not out.name:
        raise InputError(f"{out}: this is a folder. Give --out the name of a file, such as valid.jsonl.")
    with suppress(OSError):
        if isinstance(tasks, str | os.PathLike) and Path(tasks).expanduser().samefile(out.expanduser()):
            raise InputError(f"{out}: the tasks that are dropped would be lost. Give --out another file.")


def _line(key: str, found: Validation) -> str:
    return f'{found.model_dump_json()[:-1]},"key":"{key}"}}\n'


def _read_report(report: Path) -> dict[str, Validation]:
    stored = {}
    with suppress(OSError), report.open("rb") as file:
        for line in file:
            with suppress(ValidationError):
                stored[_Key.model_validate_json(line).key] = Validation.model_validate_json(line)
    return stored
