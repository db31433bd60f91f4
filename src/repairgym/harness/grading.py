"""The verdict on a patch, from the patch alone: hidden tests in a fresh sandbox, and similarity."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from pydantic import BaseModel

from repairgym.errors import InputError, PatchError, SandboxError, SetupError
from repairgym.files import content_key
from repairgym.harness.hidden_tests import TestRun, run_hidden_tests
from repairgym.harness.prepare import PreparedTask, prepare, require_tests
from repairgym.harness.protection import files_to_grade
from repairgym.harness.rewards import Reward, check_reward, reward_for
from repairgym.languages.syntax import only_comments_differ
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import Blob, FileChange, digests
from repairgym.patches.similarity import similarity
from repairgym.sandbox.backends import check_backend, get_backend
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.store.home import Store
from repairgym.task import Task
from repairgym.verdict import Outcome, Rules, TestResult, Verdict

_RULES = 1
"""Part of every cache key. Raise it when the same files could get another verdict."""
_ATTEMPTS = 3
_NOT_RUN = ("skipped", "xfailed")

_reference_runs: weakref.WeakKeyDictionary[PreparedTask, TestRun] = weakref.WeakKeyDictionary()


def grade(
    task: Task,
    patch: str,
    *,
    backend: str | Backend = "auto",
    reward: Reward | None = None,
    limits: Limits | None = None,
    cache: bool = True,
) -> Verdict:
    """Grade `patch`, a unified diff, building the task first if need be.

    A failure of ours raises `SandboxError` and is never a verdict. With `cache`, test results are
    reused for a patch that makes the same files.
    """
    if not isinstance(task, Task):
        raise InputError(f"grade() takes one Task, not {type(task).__name__}. Pick one from load_tasks().")
    if not isinstance(patch, str):
        raise InputError(
            f"{task.instance_id}: the patch is {type(patch).__name__}, not text. A starter task has no "
            "`patch` until it is built: use the task that repairgym.build() returns."
        )
    grader = Grader(backend, reward, limits or Limits(), cache)
    require_tests(task)
    return grader.grade(prepare(task, backend), patch)


class _Tested(BaseModel):
    outcome: Outcome
    reason: str
    tests: dict[str, TestResult]


@dataclass(frozen=True)
class Grader:
    backend: str | Backend
    reward: Reward | None
    limits: Limits
    cache: bool
    rules: Rules = "strict"
    full_suite: bool = False

    def __post_init__(self) -> None:
        check_backend(self.backend)
        check_reward(self.reward)
        if not isinstance(self.limits, Limits):
            raise InputError(f"limits is {self.limits!r}. Give a repairgym.Limits.")

    def grade(self, prepared: PreparedTask, patch: str) -> Verdict:
        instance_id = prepared.task.instance_id
        try:
            applied = apply_patch(patch, prepared.baseline)
        except PatchError as error:
            return self.rewarded(Verdict(instance_id, "patch_failed", patch, str(error)))
        if not applied.changes:
            return self.rewarded(Verdict(instance_id, "empty_patch", patch, "The patch changes nothing."))
        files, dropped = files_to_grade(prepared, applied.changes)
        tested = self._cached_test(prepared, files)
        verdict = Verdict(
            instance_id,
            tested.outcome,
            patch,
            tested.reason,
            tested.tests,
            similarity=similarity(applied.changes, prepared.reference),
            # Where a comment is the fix, as a pragma can be, it earns its reward.
            cosmetic=_is_cosmetic(applied.changes) and not _is_cosmetic(prepared.reference),
            dropped_edits=dropped,
            mended=applied.mended,
            rules=self.rules,
            failing=tuple(name for name, result in tested.tests.items() if not result.passed),
        )
        return self.rewarded(verdict)

    def rewarded(self, verdict: Verdict) -> Verdict:
        return replace(verdict, reward=reward_for(verdict, self.reward))

    def _cached_test(self, prepared: PreparedTask, files: Mapping[str, Blob | None]) -> _Tested:
        store, key = Store.current(), self._key(prepared, files) if self.cache else ""
        kind = f"results/{prepared.image.id}/verdicts"
        if self.cache and (stored := store.get(kind, key, _Tested)):
            return stored
        run = self._run(prepared, files)
        tested = self._judge(prepared, run)
        # A run that a limit or a signal ended may go otherwise on a quieter machine.
        if self.cache and not (run.timed_out or run.crashed):
            with suppress(SetupError):  # The store may be read-only.
                store.put(kind, key, tested)
        return tested

    def _key(self, prepared: PreparedTask, files: Mapping[str, Blob | None]) -> str:
        reference = digests({change.path: change.new for change in prepared.reference})
        tests = (prepared.task.fail_to_pass, prepared.task.pass_to_pass, prepared.test_args)
        return content_key(_RULES, digests(files), reference, tests, asdict(self.limits))

    def _run(self, prepared: PreparedTask, files: Mapping[str, Blob | None]) -> TestRun:
        def run() -> TestRun:
            backend, targets = get_backend(self.backend), _targets(prepared)
            return run_hidden_tests(backend, prepared.image, self.limits, files, targets, prepared.test_args)

        for _ in range(_ATTEMPTS - 1):
            with suppress(SandboxError):
                return run()
        return run()

    def _run_reference(self, prepared: PreparedTask) -> TestRun:
        run = self._run(prepared, files_to_grade(prepared, prepared.reference)[0])
        if run.timed_out:
            raise SandboxError(
                f"{prepared.task.instance_id}: even the reference fix does not finish its tests in time. "
                "Run fewer workers, or raise `test_seconds` and `grading_seconds` in Limits."
            )
        return run

    def _sound_reference(self, prepared: PreparedTask) -> TestRun:
        """Asked when tests did not run. That says something of a patch only if they do run with the fix."""
        if run := _reference_runs.get(prepared):
            return run
        run, task = self._run_reference(prepared), prepared.task
        if run.canary is None or not any(run.result_of(name).passed for name in task.fail_to_pass):
            first = run.result_of(task.fail_to_pass[0])
            raise InputError(
                f"{task.instance_id}: the tests do not run even with the reference fix: "
                f"{task.fail_to_pass[0]} is {first.status}. Check the task's `recipe` and the limits. "
                f"The run ended:\n{run.console[-1000:]}"
            )
        return _reference_runs.setdefault(prepared, run)

    def _judge(self, prepared: PreparedTask, run: TestRun) -> _Tested:
        tests = {name: run.result_of(name) for name in _targets(prepared)}
        if run.timed_out:
            # Each time anew: the question is whether this machine is fast enough now.
            if prepared.reference:
                self._run_reference(prepared)
            return _Tested(outcome="timeout", reason="The tests did not finish in time.", tests=tests)
        bad = [name for name, result in tests.items() if not result.passed]
        only_left_out = bad and all(tests[name].status in _NOT_RUN for name in bad)
        if prepared.reference and (only_left_out or run.canary is None):
            reference = self._sound_reference(prepared)
            if only_left_out:
                bad = [name for name in bad if reference.result_of(name).status != tests[name].status]
        if bad:
            reason = f"{len(bad)} of {len(tests)} tests do not pass, first {bad[0]} ({tests[bad[0]].status})."
        elif run.canary is None or run.canary.passed:
            reason = "A test that must fail did not, so the results cannot be trusted."
        else:
            return _Tested(outcome="resolved", reason="", tests=tests)
        return _Tested(outcome="unresolved", reason=reason, tests=tests)


def _targets(prepared: PreparedTask) -> tuple[str, ...]:
    return prepared.task.fail_to_pass + prepared.task.pass_to_pass


def _is_cosmetic(changes: Sequence[FileChange]) -> bool:
    return bool(changes) and all(
        change.old is not None
        and change.new is not None
        and change.old.mode == change.new.mode
        and only_comments_differ(change.path, change.old.data, change.new.data)
        for change in changes
    )
