"""Runs a check on each task of a set, for `validate` and `audit`.

The tasks go to one file, and what was found on each to a report beside it, from which the same call resumes.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from repairgym.datasets.outputs import TaskOutput, added_up, real_path, same_rows
from repairgym.datasets.tasks import TaskList, load_tasks, write_rows
from repairgym.errors import InputError, RepairGymError
from repairgym.harness.prepare import image_affinity_key, prepare
from repairgym.images.published import is_image_cached
from repairgym.runs.driver import Driver
from repairgym.runs.journal import Journal, beside, check_json_lines, claim_journal, read_entries
from repairgym.task import Task
from repairgym.versions import FORMAT_VERSION, FormatVersion


class Finding(BaseModel):
    """What a check found out about one task."""

    repairgym_format: FormatVersion = FORMAT_VERSION
    instance_id: str
    outcome: str
    """`error` is a failure of ours or of the build. Such a task is checked again by the next call."""
    reason: str = ""
    """Why the task did not get through the check."""


_Found = TypeVar("_Found", bound=Finding)


@dataclass(frozen=True)
class TaskCheck(Generic[_Found]):
    job: object
    """What makes two calls the same job, so that the later may replace the earlier one's file."""
    report_ending: str
    model: type[_Found]
    key_of: Callable[[Task], str]
    """Hashes all that a task's finding depends on."""
    check: Callable[[Task], _Found]
    row_of: Callable[[Task, _Found], Task | None]
    """Gives the task as the file is to hold it, or None to leave it out."""

    def run(
        self,
        selected: TaskList,
        out: Path,
        driver: Driver,
        overwrite: bool,
        on_result: Callable[[_Found], object] | None,
    ) -> list[_Found]:
        """Check the tasks that the report does not have yet, write both files, and give every finding."""
        check_json_lines(out, self.report_ending)
        report, backend = beside(out, self.report_ending), driver.backend
        output = TaskOutput(
            out, self.job, selected, overwrite=overwrite, is_own=lambda: self._wrote(out, selected)
        )
        claim_journal(output, report, "outcome")
        stored: dict[str, _Found] = {}
        results: dict[str, tuple[str, _Found]] = {}
        filled: dict[str, Task] = {}

        def job(task: Task) -> tuple[_Found, Task | None]:
            """Check a task. If it is kept and only points to its fix, also give it with the fix filled in."""
            found = stored.get(self.key_of(task)) or self.check(task)
            if not (_points(task) and self.row_of(task, found)):
                return found, None
            try:
                return found, prepare(task, backend).task
            except InputError:
                if found.outcome != "invalid":
                    raise
                return found, None  # The check has reported this fault of the row.

        def recall(task: Task) -> tuple[_Found, None] | None:
            found = None if _points(task) else stored.get(self.key_of(task))
            return (found, None) if found else None

        def rows(tasks: TaskList) -> Iterator[Task]:
            for task in tasks:
                if row := self.row_of(filled.get(task.instance_id, task), results[task.instance_id][1]):
                    yield row

        with closing(Journal(report, output.locked)) as journal:
            for _, entry in journal.entries():
                with suppress(ValueError, KeyError, TypeError):  # It is damaged, so its task runs again.
                    if (found := self.model.model_validate(entry)).outcome != "error":
                        stored[entry["key"]] = found
            finished = driver.run(
                job, selected, recall=recall, is_cached=is_image_cached, affinity=image_affinity_key
            )
            with driver, closing(finished):
                for task, ended in finished:
                    if isinstance(ended, RepairGymError):
                        ended = (
                            self.model(instance_id=task.instance_id, outcome="error", reason=str(ended)),
                            None,
                        )
                    found, whole = ended
                    if whole:
                        filled[task.instance_id] = whole
                    results[task.instance_id] = (key := self.key_of(task), found)
                    if key not in stored:
                        journal.add(_entry(key, found))
                    if on_result:
                        on_result(found)
            failed = {name for name, (_, found) in results.items() if found.outcome == "error"}
            # A task that only failed to have its fix filled in again keeps its finding and its row.
            settled = {name: stored[key] for name in failed if (key := results[name][0]) in stored}
            held = settled.keys() & load_tasks(out).ids if settled and output.has_earlier(out) else set()
            output.write(TaskList(rows(selected.only(x for x in selected.ids if x not in held))), failed)
            with output.locked():
                entries = {} if overwrite else _latest_entries(report)
                names = added_up(selected, entries)
                entries |= {name: _entry(key, settled.get(name, x)) for name, (key, x) in results.items()}
                write_rows((entries[name] for name in names), real_path(report))
        return [results[name][1] for name in selected.ids]

    def _wrote(self, out: Path, given: TaskList) -> bool:
        """Tell whether a file holds what its report found, with the given tasks' rows unedited."""
        rows, reported = load_tasks(out), _latest_entries(beside(out, self.report_ending))
        source = load_tasks(given.origin) if given.origin and given.origin.is_file() else given
        if not set(rows.ids) <= reported.keys() & set(source.ids):
            return False

        def is_unedited(row: Task) -> bool:
            task = source.by_id(row.instance_id)
            filled = ("patch", "test_patch", "fail_to_pass", "pass_to_pass") if _points(task) else ()
            expected = self.row_of(task, self.model.model_validate(reported[row.instance_id]))
            return expected is not None and same_rows([row], [expected], ignoring=("source", *filled))

        return all(map(is_unedited, rows))


def _points(task: Task) -> bool:
    """Tell whether a task only points to its fix, which is filled in when it is built."""
    return task.patch is None and task.release_fix is not None


def _latest_entries(report: Path) -> dict[str, dict[str, Any]]:
    entries = (entry for _, entry in read_entries(report))
    return {x["instance_id"]: x for x in entries if isinstance(x.get("instance_id"), str)}


def _entry(key: str, found: Finding) -> dict[str, Any]:
    return found.model_dump(mode="json") | {"key": key}
