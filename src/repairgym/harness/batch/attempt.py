"""Grading one of a plan's jobs. It writes nothing to the evaluation's folder, so any node can do it."""

import traceback
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from repairgym.errors import BuildError, InputError, RepairGymError
from repairgym.harness.batch.plan import Job
from repairgym.harness.grading.grader import Grader
from repairgym.harness.kin import kin_of
from repairgym.harness.prepare import PreparedTask, prepare, require_tests
from repairgym.images.holding import holds_image
from repairgym.sandbox.backends import get_backend
from repairgym.task import Task
from repairgym.verdict import Verdict


@dataclass(frozen=True)
class Graded:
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

    def __call__(self, job: Job) -> dict[str, Graded | Failure]:
        """The result for each of the job's keys."""
        if needs_sandbox(job):
            get_backend(self.grader.backend)  # A node that can run nothing gets one error, not one a task.
        return {key: self.attempt(job, key) for key in job.samples[0].keys}

    def is_at_home(self, job: Job) -> bool:
        return holds_image(self.tasks[job.index])

    def kin(self, job: Job) -> Hashable:
        return kin_of(self.tasks[job.index])

    def attempt(self, job: Job, key: str) -> Graded | Failure:
        grader = self.grader if key == job.samples[0].key else replace(self.grader, rules="strict")
        try:
            return self._grade(job, self.tasks[job.index], grader)
        except Exception as error:  # noqa: BLE001 - recorded as this task's error, so that it stops no other.
            return Failure.of(error)

    def _grade(self, job: Job, task: Task, grader: Grader) -> Graded:
        given, name = job.prediction, task.instance_id
        if given and given.refused:
            refused = Verdict(name, "patch_failed", "", given.refused, rules=grader.rules)
            return Graded(task, grader.rewarded(refused, task))
        if not needs_sandbox(job):
            empty = Verdict(name, "empty_patch", "", "The patch is empty.", rules=grader.rules)
            return Graded(task, grader.rewarded(empty, task))
        require_tests(task)
        prepared = self._prepare(task)
        if not (patch := given.patch if given else prepared.task.patch):
            raise InputError(f"{name}: it has no `patch`, so `gold` has nothing to grade. Add one.")
        return Graded(prepared.task, grader.grade(prepared, patch))

    def _prepare(self, task: Task) -> PreparedTask:
        """A build that fails is not tried again for each of the task's samples."""
        if reason := self._failed_builds.get(task.instance_id):
            raise BuildError(reason)
        try:
            return prepare(task, self.grader.backend)
        except BuildError as error:
            self._failed_builds[task.instance_id] = str(error)
            raise
