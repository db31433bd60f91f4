"""Implements `eval`, which grades predictions in parallel and records each result once."""

import os
import tempfile
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from repairgym.datasets.predictions import PredictionSource, load_predictions
from repairgym.datasets.tasks import TaskSource, checked_shard, load_tasks
from repairgym.errors import BuildError, InputError, RepairGymError, SandboxError
from repairgym.harness.evaluation.folder import Folder, merge
from repairgym.harness.evaluation.plan import Job, Settings, make_plan, safe_name
from repairgym.harness.grading.grader import Grader
from repairgym.harness.prepare import PreparedTask, image_affinity_key, prepare, require_tests
from repairgym.images.published import is_image_cached
from repairgym.runs.driver import Driver, Progress, Tally
from repairgym.sandbox.protocol import Backend, Limits, with_timeout
from repairgym.store.disk import explaining_disk_errors
from repairgym.task import Task
from repairgym.verdict import Rules, Verdict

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
    overwrite: bool = False,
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
    driver = Driver(workers, executor, backend)
    if limits is None and timeout is None and (run_id or rules != "strict"):
        timeout = _OFFICIAL_TIMEOUT
    limits = with_timeout(limits, timeout)
    # The folder is the only cache, so that a new one means a new run of every test.
    grader = Grader(driver.backend, None, limits, False, rules, full_suite)
    selected = load_tasks(tasks)
    given = None if predictions == "gold" else load_predictions(predictions)
    plan, jobs = make_plan(selected, given, Settings(rules, bool(full_suite), limits), (index, count))
    if given is not None and len(plan.unmatched_ids) == len(given):
        raise InputError(
            f"No prediction is for one of these tasks, whose ids look like {selected[0].instance_id!r}. "
            "Check that both files belong to the same set."
        )
    plan = replace(plan, duplicate_predictions=given.duplicates if given else 0)
    files = predictions if isinstance(predictions, list | tuple) else [predictions] if given else []
    with _folder(out, run_id, report_dir, overwrite) as folder:
        folder.create(plan, [selected, *files])
        try:
            folder.report_on(plan)  # From here on, not even SIGKILL leaves an earlier run's report in place.
            left, tally = _resume(folder, jobs, on_progress)
            with driver, closing(_run_jobs(driver, _JobGrader(selected, grader), left, folder)) as saved:
                for job in saved:
                    # The result is absent only while another process replaces an error.
                    result = folder.results.get(job.samples[0].key)
                    outcome, reason = (result.outcome, result.reason) if result else ("pending", "")
                    for sample in job.samples:
                        tally.add(outcome)
                        if on_result:
                            on_result(Graded(job.instance_id, sample.number, outcome, reason))
        finally:
            report = folder.report_on(plan)
    return report


def merge_reports(folders: Iterable[Place], *, out: Place, overwrite: bool = False) -> dict[str, Any]:
    """Join the `out` folders of shards into the folder, and the report, that one run would have given.

    Different rules or limits, and different rows, predictions or verdicts for one task, are refused.
    """
    places = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    if not places:
        raise InputError("There are no folders to merge. Give the `out` folder of each shard.")
    target = Folder(Path(out).expanduser(), overwrite=overwrite)
    return target.report_on(merge([Folder(Path(place).expanduser()) for place in places], target))


def official_folder(run_id: str) -> Path:
    return Path("logs/run_evaluation", safe_name(run_id))


@contextmanager
def _folder(
    out: Place | None, run_id: str | None, report_dir: Place | None, overwrite: bool
) -> Iterator[Folder]:
    reports = None if report_dir is None else Path(report_dir).expanduser()
    if run_id == "" or (reports and run_id is None):
        raise InputError("The run's id is missing. Give --run_id, which names the file in --report_dir.")
    if out is not None:
        yield Folder(Path(out).expanduser(), run_id, reports, overwrite)
    elif run_id:
        yield Folder(official_folder(run_id), run_id, reports or Path(), overwrite)
    else:
        with tempfile.TemporaryDirectory(prefix="repairgym-", ignore_cleanup_errors=True) as temporary:
            yield Folder(Path(temporary))


def _resume(
    folder: Folder, jobs: list[Job], on_progress: Callable[[Progress], object] | None
) -> tuple[list[Job], Tally]:
    """Give the jobs that still lack a verdict, and a tally of the others."""
    left = []
    done = resolved = 0
    for job in jobs:
        results = [folder.results.get(key) for key in job.keys]
        if results[0] and all(result and result.outcome != "error" for result in results):
            done += len(job.samples)
            resolved += len(job.samples) * (results[0].outcome == "resolved")
        else:
            left.append(job)
    return left, Tally(sum(len(job.samples) for job in jobs), done, resolved, on_progress)


@dataclass(frozen=True)
class _Success:
    task: Task
    """The task with its reference fix and its test lists filled in."""
    verdict: Verdict


@dataclass(frozen=True)
class _Failure:
    reason: str
    details: str

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        if isinstance(error, RepairGymError):
            return cls(str(error), f"{error}\n")
        reason = f"Unexpected {type(error).__name__}: {error}. Its traceback is in run_instance.log."
        return cls(reason, "".join(traceback.format_exception(error)))


_Results = dict[str, _Success | _Failure]
"""A job's results by key."""


def _needs_sandbox(job: Job) -> bool:
    return job.prediction is None or bool((job.prediction.patch or "").strip())


@dataclass
class _JobGrader:
    """Grades jobs. It writes nothing to the evaluation's folder, so it can run on any node."""

    tasks: Sequence[Task]
    grader: Grader
    _failed_builds: dict[str, str] = field(default_factory=dict)

    def __call__(self, job: Job) -> _Results:
        results: _Results = {}
        for key in job.keys:
            grader = self.grader if key == job.samples[0].key else replace(self.grader, rules="strict")
            try:
                results[key] = self._grade(job, self.tasks[job.index], grader)
            except Exception as error:  # noqa: BLE001 - recorded as this task's error, so that it stops no other.
                results[key] = _Failure.of(error)
        return results

    def _grade(self, job: Job, task: Task, grader: Grader) -> _Success:
        given, name = job.prediction, task.instance_id
        if given and given.refused:
            refused = Verdict(name, "patch_failed", "", given.refused, rules=grader.rules)
            return _Success(task, grader.rewarded(refused, task))
        if not _needs_sandbox(job):
            empty = Verdict(name, "empty_patch", "", "The patch is empty.", rules=grader.rules)
            return _Success(task, grader.rewarded(empty, task))
        require_tests(task)
        prepared = self._prepare(task)
        if not (patch := given.patch if given else prepared.task.patch):
            raise InputError(f"{name}: it has no `patch`, so `gold` has nothing to grade. Add one.")
        return _Success(prepared.task, grader.grade(prepared, patch))

    def _prepare(self, task: Task) -> PreparedTask:
        """Prepare a task. A build that has failed is not tried again for the task's other samples."""
        if reason := self._failed_builds.get(task.instance_id):
            raise BuildError(reason)
        try:
            return prepare(task, self.grader.backend)
        except BuildError as error:
            self._failed_builds[task.instance_id] = str(error)
            raise


class _Claimed(RepairGymError):
    """Another process that shares the folder is grading this job."""


def _run_jobs(
    driver: Driver, grade: _JobGrader, jobs: list[Job], folder: Folder
) -> Generator[Job, None, None]:
    """Grade the jobs, and yield each once it is saved. Those that another process has claimed come last."""
    for wait in (False, True):
        finished = driver.run(
            grade,
            jobs,
            around=partial(_claim_and_save, folder, grade.tasks, wait),
            needs_sandbox=_needs_sandbox,
            is_cached=lambda job: is_image_cached(grade.tasks[job.index]),
            affinity=lambda job: image_affinity_key(grade.tasks[job.index]),
        )
        jobs = []
        with closing(finished):
            for job, result in finished:
                if isinstance(result, _Claimed):
                    jobs.append(job)
                elif isinstance(result, RepairGymError):
                    raise result
                else:
                    yield job


def _claim_and_save(
    folder: Folder, tasks: Sequence[Task], wait: bool, grade: Callable[[Job], _Results], job: Job
) -> _Results:
    """Lock a job's keys against other processes, and grade and save those that still have no verdict."""
    saved: _Results = {}
    with explaining_disk_errors(folder.root), ExitStack() as claims:
        try:
            for key in job.keys:
                claims.enter_context(folder.results.claim(key, wait=wait))
        except BlockingIOError:
            raise _Claimed from None
        for key in job.keys:
            if folder.results.has_verdict(key):
                continue
            try:
                found = saved[key] = grade(replace(job, keys=(key,)))[key]
            except SandboxError as error:  # The job's node was lost too often.
                found = saved[key] = _Failure.of(error)
            task = found.task if isinstance(found, _Success) else tasks[job.index]
            patch = job.prediction.patch if job.prediction else task.patch
            if isinstance(found, _Success):
                folder.results.save_verdict(key, task, patch, found.verdict)
            else:
                folder.results.save_error(key, patch, found.reason, found.details)
    folder.show(job.instance_id, job.samples)
    return saved
