"""Implements `eval`, which grades predictions in parallel and records each result once."""

import os
import tempfile
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from repairgym.datasets.predictions import PredictionSource, load_predictions
from repairgym.datasets.tasks import TaskSource, checked_shard, load_tasks
from repairgym.errors import BuildError, InputError, RepairGymError
from repairgym.harness.evaluation.folder import Folder, merge
from repairgym.harness.evaluation.plan import Job, Settings, make_plan, safe_name
from repairgym.harness.grading.grader import Grader
from repairgym.harness.prepare import PreparedTask, image_affinity_key, prepare, require_tests
from repairgym.images.published import is_image_cached
from repairgym.runs.jobs import check_executor, check_workers, run_jobs
from repairgym.runs.progress import Progress, Tally
from repairgym.runs.stopping import StoppableBackend
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend, Limits, with_timeout
from repairgym.task import Task
from repairgym.verdict import Rules, Verdict

# Grading one of a plan's jobs. It writes nothing to the evaluation's folder, so any node can do it.


@dataclass(frozen=True)
class JobResult:
    task: Task
    """With its reference fix and test lists filled in."""
    verdict: Verdict


@dataclass(frozen=True)
class Failure:
    reason: str
    details: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, RepairGymError):
            return cls(str(error), f"{error}\n")
        reason = f"Unexpected {type(error).__name__}: {error}. Its traceback is in run_instance.log."
        return cls(reason, "".join(traceback.format_exception(error)))


def needs_sandbox(job: Job) -> bool:
    return job.prediction is None or bool((job.prediction.patch or "").strip())


@dataclass
class Attempts:
    tasks: Sequence[Task]
    grader: Grader
    _failed_builds: dict[str, str] = field(default_factory=dict)

    def __call__(self, job: Job) -> dict[str, JobResult | Failure]:
        """The result for each of the job's keys."""
        if needs_sandbox(job):
            get_backend(self.grader.backend)  # A node that can run nothing gets one error, not one a task.
        return {key: self.attempt(job, key) for key in job.samples[0].keys}

    def is_cached(self, job: Job) -> bool:
        return is_image_cached(self.tasks[job.index])

    def affinity(self, job: Job) -> Hashable:
        return image_affinity_key(self.tasks[job.index])

    def attempt(self, job: Job, key: str) -> JobResult | Failure:
        grader = self.grader if key == job.samples[0].key else replace(self.grader, rules="strict")
        try:
            return self._grade(job, self.tasks[job.index], grader)
        except Exception as error:  # noqa: BLE001 - recorded as this task's error, so that it stops no other.
            return Failure.of(error)

    def _grade(self, job: Job, task: Task, grader: Grader) -> JobResult:
        given, name = job.prediction, task.instance_id
        if given and given.refused:
            refused = Verdict(name, "patch_failed", "", given.refused, rules=grader.rules)
            return JobResult(task, grader.rewarded(refused, task))
        if not needs_sandbox(job):
            empty = Verdict(name, "empty_patch", "", "The patch is empty.", rules=grader.rules)
            return JobResult(task, grader.rewarded(empty, task))
        require_tests(task)
        prepared = self._prepare(task)
        if not (patch := given.patch if given else prepared.task.patch):
            raise InputError(f"{name}: it has no `patch`, so `gold` has nothing to grade. Add one.")
        return JobResult(prepared.task, grader.grade(prepared, patch))

    def _prepare(self, task: Task) -> PreparedTask:
        """A build that fails is not tried again for each of the task's samples."""
        if reason := self._failed_builds.get(task.instance_id):
            raise BuildError(reason)
        try:
            return prepare(task, self.grader.backend)
        except BuildError as error:
            self._failed_builds[task.instance_id] = str(error)
            raise


# Grading a plan's jobs in parallel, and recording each once, whatever other processes share the folder.


class Runner:
    def __init__(self, tasks: Sequence[Task], folder: Folder, on_done: Callable[[Job], object]) -> None:
        self._tasks, self._folder, self._results, self._on_done = tasks, folder, folder.results, on_done

    def run(self, jobs: Sequence[Job], grader: Grader, workers: int | None, executor: str) -> None:
        """However this ends, no sandbox is left and nothing more is recorded."""
        if executor == "local":
            self._run_here(jobs, grader, workers)
        else:
            self._run_on_cluster(jobs, grader, workers, executor)

    def _run_here(self, jobs: Sequence[Job], grader: Grader, workers: int | None) -> None:
        backend = StoppableBackend(grader.backend)
        attempts = Attempts(self._tasks, replace(grader, backend=backend))

        def attempt(job: Job, key: str) -> JobResult | Failure:
            found = attempts.attempt(job, key)
            backend.check()
            return found

        try:
            if any(map(needs_sandbox, jobs)):
                backend.set_up()  # A machine that can run nothing gets one error, not one a task.
            # What another process is grading is left for last, when it will mostly be done.
            for wait in (False, True):
                taken = []
                with closing(run_jobs(partial(self._record, attempt, wait=wait), jobs, workers)) as finished:
                    for job, done in finished:
                        if isinstance(done, RepairGymError):
                            raise done
                        if done:
                            self._on_done(job)
                        else:
                            taken.append(job)
                jobs = taken
        finally:
            backend.stop()

    def _run_on_cluster(
        self, jobs: Sequence[Job], grader: Grader, workers: int | None, executor: str
    ) -> None:
        attempts = Attempts(self._tasks, grader)
        with closing(
            run_jobs(attempts, jobs, workers, executor, attempts.is_cached, attempts.affinity)
        ) as ended:
            for job, found in ended:
                if isinstance(found, RepairGymError):
                    found = dict.fromkeys(job.samples[0].keys, Failure.of(found))
                self._record(partial(_look_up, found), job, wait=True)
                self._on_done(job)

    def _record(self, find: Callable[[Job, str], JobResult | Failure], job: Job, wait: bool) -> bool:
        """False if another process has claimed the job."""
        keys = job.samples[0].keys
        with self._folder.explaining_disk_errors(), ExitStack() as claims:
            try:
                for key in keys:
                    claims.enter_context(self._results.claim(key, wait=wait))
            except BlockingIOError:
                return False
            for key in keys:
                if not self._results.has_verdict(key):
                    self._save(job, key, find(job, key))
        self._folder.show(job.instance_id, job.samples)
        return True

    def _save(self, job: Job, key: str, found: JobResult | Failure) -> None:
        task = found.task if isinstance(found, JobResult) else self._tasks[job.index]
        patch = job.prediction.patch if job.prediction else task.patch
        if isinstance(found, JobResult):
            self._results.save_verdict(key, task, patch, found.verdict)
        else:
            self._results.save_error(key, patch, found.reason, found.details)


def _look_up(found: dict[str, JobResult | Failure], _: Job, key: str) -> JobResult | Failure:
    return found[key]


# Grading predictions in bulk, and joining the reports of shards.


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
