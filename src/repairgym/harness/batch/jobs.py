"""Grading a plan's jobs in parallel, each once, whatever other processes share the folder."""

import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from repairgym.errors import BuildError, InputError, RepairGymError
from repairgym.executors.jobs import run_jobs
from repairgym.harness.batch.folder import Folder
from repairgym.harness.batch.plan import Job
from repairgym.harness.batch.stopping import StoppableBackend
from repairgym.harness.grading import Grader
from repairgym.harness.prepare import PreparedTask, prepare, require_tests
from repairgym.task import Task
from repairgym.verdict import Verdict

_SIGNAL_LAG = 0.2
"""A scheduler signals every process of a job, so tests may die of it a moment before this one hears."""


def needs_sandbox(job: Job) -> bool:
    return job.prediction is None or bool((job.prediction.patch or "").strip())


class Runner:
    def __init__(self, tasks: Sequence[Task], folder: Folder, grader: Grader) -> None:
        self._tasks, self._folder, self._results = tasks, folder, folder.results
        self._backend = StoppableBackend(grader.backend)
        grader = replace(grader, backend=self._backend)
        self._graders = (grader, replace(grader, rules="strict"))
        self._failed_builds: dict[str, str] = {}

    def run(self, jobs: Sequence[Job], workers: int | None, on_done: Callable[[Job], object]) -> None:
        """However this ends, no sandbox is left and nothing more is recorded."""
        try:
            if any(map(needs_sandbox, jobs)):
                self._backend.set_up()  # A machine that can run nothing gets one error, not one a task.
            # What another process is grading is left for last, when it will mostly be done.
            for wait in (False, True):
                taken = []
                with closing(run_jobs(partial(self._do, wait=wait), jobs, workers)) as finished:
                    for job, done in finished:
                        if isinstance(done, RepairGymError):
                            raise done
                        if done:
                            on_done(job)
                        else:
                            taken.append(job)
                jobs = taken
        finally:
            self._backend.stop()

    def _do(self, job: Job, wait: bool) -> bool:
        keys = job.samples[0].keys
        with self._folder.explaining_disk_errors(), ExitStack() as claims:
            try:
                for key in keys:
                    claims.enter_context(self._results.claim(key, wait=wait))
            except BlockingIOError:
                return False
            for key, grader in zip(keys, self._graders, strict=False):
                if not self._results.has_verdict(key):
                    self._record(job, key, grader)
        self._folder.show(job.instance_id, job.samples)
        return True

    def _record(self, job: Job, key: str, grader: Grader) -> None:
        task = self._tasks[job.index]
        patch = job.prediction.patch if job.prediction else task.patch
        try:
            task, verdict = self._grade(job, task, grader)
        except Exception as error:  # noqa: BLE001 - recorded as this task's error, so that it stops no other.
            self._backend.check()
            if isinstance(error, RepairGymError):
                self._results.save_error(key, patch, str(error), f"{error}\n")
            else:
                reason = f"Unexpected {type(error).__name__}: {error}. Its traceback is in run_instance.log."
                self._results.save_error(key, patch, reason, traceback.format_exc())
        else:
            if verdict.outcome == "unresolved":
                time.sleep(_SIGNAL_LAG)
            self._backend.check()
            self._results.save_verdict(key, task, patch if job.prediction else task.patch, verdict)

    def _grade(self, job: Job, task: Task, grader: Grader) -> tuple[Task, Verdict]:
        """Also gives the task with its reference fix and test lists filled in."""
        given = job.prediction
        if given and given.refused:
            return task, Verdict(task.instance_id, "patch_failed", "", given.refused, rules=grader.rules)
        if not needs_sandbox(job):
            return task, Verdict(
                task.instance_id, "empty_patch", "", "The patch is empty.", rules=grader.rules
            )
        require_tests(task)
        prepared = self._prepare(task)
        if not (patch := given.patch if given else prepared.task.patch):
            raise InputError(
                f"{task.instance_id}: it has no `patch`, so `gold` has nothing to grade. Add one."
            )
        return prepared.task, grader.grade(prepared, patch)

    def _prepare(self, task: Task) -> PreparedTask:
        """A build that fails is not tried again for each of the task's samples."""
        if reason := self._failed_builds.get(task.instance_id):
            raise BuildError(reason)
        try:
            return prepare(task, self._backend)
        except BuildError as error:
            self._failed_builds[task.instance_id] = str(error)
            raise
