"""Grading predictions in bulk, and joining the reports of shards."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repairgym.datasets.predictions import PredictionSource, load_predictions
from repairgym.datasets.tasks import TaskSource, checked_shard, load_tasks
from repairgym.errors import InputError
from repairgym.executors.jobs import check_executor, check_workers
from repairgym.harness.batch.folder import Folder
from repairgym.harness.batch.jobs import Runner
from repairgym.harness.batch.merging import merge
from repairgym.harness.batch.names import safe_name
from repairgym.harness.batch.plan import Job, Settings, make_plan
from repairgym.harness.grading.grader import Grader
from repairgym.harness.progress import Progress, Tally
from repairgym.sandbox.protocol import Backend, Limits, with_timeout
from repairgym.verdict import Rules

Place = str | os.PathLike[str]

_OFFICIAL_TIMEOUT = 1800


@dataclass(frozen=True)
class Graded:
    """What `on_result` gets for each prediction that this call grades."""

    instance_id: str
    sample: int
    outcome: str
    reason: str
    """Why the patch did not resolve the task, or what the error was."""


def evaluate(
    tasks: TaskSource,
    predictions: PredictionSource,
    *,
    out: Place | None = None,
    rules: Rules = "strict",
    full_suite: bool = False,
    limits: Limits | None = None,
    timeout: int | None = None,
    shard: tuple[int, int] | None = None,
    backend: str | Backend = "auto",
    workers: int | None = None,
    executor: str = "local",
    run_id: str | None = None,
    report_dir: Place | None = None,
    on_result: Callable[[Graded], object] | None = None,
    on_progress: Callable[[Progress], object] | None = None,
) -> dict[str, Any]:
    """Grade each task's predictions, and give the report; the predictions `"gold"` are the reference fixes.

    Files go to `out`, where the same call resumes. `shard` is (index, count), as in `load_tasks`; given here,
    it lets shards share one `out`. `run_id` and `report_dir` put files where SWE-bench's harness has them.
    `timeout` sets both timeouts of `limits`; with a `run_id` or a leaderboard's `rules`, and neither of
    those two, it is that harness's 1,800 seconds.
    One task's failure is an `error` in the report, and stops no other.
    """
    index, count = checked_shard(shard)
    check_workers(workers)
    check_executor(executor)
    if limits is None and timeout is None and (run_id or rules != "strict"):
        timeout = _OFFICIAL_TIMEOUT
    limits = with_timeout(limits, timeout)
    # The folder is the only cache, so that a new one means a new run of every test.
    grader = Grader(backend, None, limits, False, rules, full_suite)
    selected = load_tasks(tasks)
    given = None if predictions == "gold" else load_predictions(predictions)
    plan, jobs = make_plan(selected, given, Settings(rules, bool(full_suite), limits), (index, count))
    if given is not None and len(plan.unmatched_ids) == len(given):
        raise InputError(
            f"No prediction is for one of these tasks, whose ids look like {selected[0].instance_id!r}. "
            "Check that both files belong to the same set."
        )
    with _folder(out, run_id, report_dir) as folder:
        folder.create()
        try:
            folder.report_on(plan)  # From here on, not even SIGKILL leaves an earlier run's report in place.
            left, tally = _resume(folder, jobs, on_progress)

            def record(job: Job) -> None:
                for graded in _graded(folder, job):
                    tally.add(graded)
                    if on_result:
                        on_result(graded)

            Runner(selected, folder, record).run(left, grader, workers, executor)
        finally:
            report = folder.report_on(plan)
    return report


def merge_reports(folders: Iterable[Place], *, out: Place) -> dict[str, Any]:
    """Join the `out` folders of shards into the folder, and the report, that one run would have given.

    Different rules or limits, and different rows, predictions or verdicts for one task, are refused.
    """
    places = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    if not places:
        raise InputError("There are no folders to merge. Give the `out` folder of each shard.")
    target = Folder(Path(out).expanduser())
    return target.report_on(merge([Folder(Path(place).expanduser()) for place in places], target))


def official_folder(run_id: str) -> Path:
    return Path("logs/run_evaluation", safe_name(run_id))


@contextmanager
def _folder(out: Place | None, run_id: str | None, report_dir: Place | None) -> Iterator[Folder]:
    reports = None if report_dir is None else Path(report_dir).expanduser()
    if run_id == "" or (reports and run_id is None):
        raise InputError("The run's id is missing. Give --run_id, which names the file in --report_dir.")
    if out is not None:
        yield Folder(Path(out).expanduser(), run_id, reports)
    elif run_id:
        yield Folder(official_folder(run_id), run_id, reports or Path())
    else:
        with tempfile.TemporaryDirectory(prefix="repairgym-", ignore_cleanup_errors=True) as temporary:
            yield Folder(Path(temporary))


def _resume(
    folder: Folder, jobs: list[Job], tell: Callable[[Progress], object] | None
) -> tuple[list[Job], Tally]:
    """The jobs that still lack a verdict, and the count of the others."""
    left = []
    done = resolved = 0
    for job in jobs:
        results = [folder.results.get(key) for key in job.samples[0].keys]
        if results[0] and all(result and result.outcome != "error" for result in results):
            done += len(job.samples)
            resolved += len(job.samples) * (results[0].outcome == "resolved")
        else:
            left.append(job)
    return left, Tally(sum(len(job.samples) for job in jobs), done, resolved, tell)


def _graded(folder: Folder, job: Job) -> list[Graded]:
    # Absent only while another process replaces an error.
    result = folder.results.get(job.samples[0].key)
    outcome, reason = (result.outcome, result.reason) if result else ("pending", "")
    return [Graded(job.instance_id, sample.number, outcome, reason) for sample in job.samples]
