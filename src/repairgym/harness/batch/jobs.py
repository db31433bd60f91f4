"""Grading a plan's jobs in parallel, and recording each once, whatever other processes share the folder."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from repairgym.errors import RepairGymError
from repairgym.executors.jobs import run_jobs
from repairgym.harness.batch.attempt import Attempts, Failure, Graded, needs_sandbox
from repairgym.harness.batch.folder import Folder
from repairgym.harness.batch.plan import Job
from repairgym.harness.batch.stopping import StoppableBackend
from repairgym.harness.grading.grader import Grader
from repairgym.task import Task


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

        def attempt(job: Job, key: str) -> Graded | Failure:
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
        with closing(run_jobs(attempts, jobs, workers, executor, attempts.is_at_home, attempts.kin)) as ended:
            for job, found in ended:
                if isinstance(found, RepairGymError):
                    found = dict.fromkeys(job.samples[0].keys, Failure.of(found))
                self._record(partial(_look_up, found), job, wait=True)
                self._on_done(job)

    def _record(self, find: Callable[[Job, str], Graded | Failure], job: Job, wait: bool) -> bool:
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

    def _save(self, job: Job, key: str, found: Graded | Failure) -> None:
        task = found.task if isinstance(found, Graded) else self._tasks[job.index]
        patch = job.prediction.patch if job.prediction else task.patch
        if isinstance(found, Graded):
            self._results.save_verdict(key, task, patch, found.verdict)
        else:
            self._results.save_error(key, patch, found.reason, found.details)


def _look_up(found: dict[str, Graded | Failure], _: Job, key: str) -> Graded | Failure:
    return found[key]
