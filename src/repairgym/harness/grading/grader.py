"""Gives the verdict on a patch, from the patch alone, under the strict rules or a leaderboard's."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import get_args

from repairgym.datasets.formats import FIX_PATCH, FIX_SCRIPT, eval_script, must_not_fail
from repairgym.datasets.rows import Row
from repairgym.errors import BuildError, InputError, PatchError, require_extra
from repairgym.harness.grading.integrity import tampering_in
from repairgym.harness.grading.regressions import Regressions
from repairgym.harness.grading.rewards import (
    Reward,
    breaks_syntax,
    check_reward,
    is_cosmetic,
    scored,
    source_changes,
)
from repairgym.harness.prepare import (
    PreparedTask,
    SimilarityOnlyTask,
    on_its_own_day,
    prepare,
    require_tests,
    retrying_after_damage,
)
from repairgym.harness.protection import GradedFiles, files_to_grade
from repairgym.harness.testing import logs
from repairgym.harness.testing.eval_script import official_form, script_parts
from repairgym.harness.testing.results import (
    TestRun,
    failing_tests,
    is_ambiguous_test_id,
    listed_tests,
    lost_test,
)
from repairgym.harness.testing.session import Runner, TestSession, runners_for
from repairgym.images.git import apply_to_checkout
from repairgym.languages.registry import DEFAULT_LANGUAGE
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.similarity import similarity
from repairgym.sandbox.backends import check_backend
from repairgym.sandbox.protocol import REPO_ROOT, Backend, Limits
from repairgym.store.layers import StoreDamaged
from repairgym.task import Task
from repairgym.verdict import Outcome, Rules, Verdict, severity

_GIT_REFUSES = re.compile(
    r"^error: (?:No valid patches|corrupt patch|patch fragment|.*: patch does not apply$).*", re.MULTILINE
)

RULES_VERSION = 3
"""Raise it when the same patch could get another verdict."""
_READS_A_CLOCK = re.compile(
    rb"(?i)\btime\.(time|monotonic|perf_counter|since)|timeout|sleep|elapsed|deadline|\.now\("
)


class TaskNotWorking(InputError):
    """In this image a task's tests cannot tell a fix from none, so no patch gets a verdict."""


def grade(
    task: Task,
    patch: str,
    *,
    backend: str | Backend = "auto",
    reward: Reward | None = None,
    limits: Limits | None = None,
    cache: bool = True,
    rules: Rules = "strict",
    full_suite: bool = False,
) -> Verdict:
    """Grade `patch`, a unified diff, building the task first if need be.

    A failure of ours raises `SandboxError` and is never a verdict. With `cache`, test results are
    reused for a patch that makes the same files. `rules="swebench"` gives the official harness's verdict,
    and `"multi-swe-bench"` that set's.
    With `full_suite`, every other test that passes with the reference fix must pass too. A task that `mine`
    or `synth` made always fails a patch that breaks a test of the project.
    """
    if not isinstance(task, Task):
        raise InputError(f"grade() takes one Task, not {type(task).__name__}. Pick one from load_tasks().")
    if not isinstance(patch, str):
        raise InputError(
            f"{task.instance_id}: the patch is {type(patch).__name__}, not text. A starter task has no "
            "`patch` until it is built: use the task that repairgym.build() returns."
        )
    grader = Grader(backend, reward, limits or Limits(), cache, rules, full_suite)
    require_tests(task)
    return grader.grade(prepare(task, backend), patch)


@dataclass(frozen=True)
class Grader:
    """Grades patches under one set of options, which it checks when it is made."""

    backend: str | Backend
    reward: Reward | None
    limits: Limits
    cache: bool
    rules: Rules = "strict"
    full_suite: bool = False
    fail_fast: bool = False
    """Whether the hidden tests stop at the first failure, where the rest could not change the reward."""

    def __post_init__(self) -> None:
        check_backend(self.backend)
        check_reward(self.reward)
        if not isinstance(self.limits, Limits):
            raise InputError(f"limits is {self.limits!r}. Give a repairgym.Limits.")
        if self.rules not in get_args(Rules):
            raise InputError(f"rules is {self.rules!r}. Give {' or '.join(get_args(Rules))}.")
        if self.rules != "strict":
            if self.full_suite:
                raise InputError(
                    f"The {self.rules} rules run only the listed tests. Use the full suite with strict."
                )
            require_extra("swebench", f"`--rules {self.rules}`")

    def grade(self, prepared: PreparedTask | SimilarityOnlyTask, patch: str) -> Verdict:
        """Give the verdict on `patch`. If the task's image proves damaged, it is built again first."""
        try:
            with suppress(StoreDamaged):
                return self._grade(prepared, patch)
            return retrying_after_damage(lambda: self._grade(prepare(prepared.task, self.backend), patch))()
        except TaskNotWorking:
            with suppress(BuildError, InputError):
                if isinstance(prepared, PreparedTask) and (dated := on_its_own_day(prepared, self.backend)):
                    return self.grade(dated, patch)
            raise

    def _grade(self, prepared: PreparedTask | SimilarityOnlyTask, patch: str) -> Verdict:
        changes: Sequence[FileChange] = ()
        mended: tuple[str, ...] = ()
        left_out: tuple[str, ...] = ()
        try:
            applied = apply_to_checkout(patch, prepared.baseline)
            changes, mended, left_out = applied.changes, applied.mended, applied.left_out
            verdict = Verdict(prepared.task.instance_id, "empty_patch", "", "The patch changes nothing.")
        except PatchError as error:
            verdict = Verdict(prepared.task.instance_id, "patch_failed", "", str(error))
        if isinstance(prepared, SimilarityOnlyTask):
            if changes:
                verdict = replace(verdict, outcome="untested", reason="The task has no tests.", mended=mended)
        else:
            session = TestSession(prepared, self.backend, self.limits, self.cache)
            if self.rules != "strict" and patch.strip():
                verdict = (_by_swebench if self.rules == "swebench" else _by_multi_swe_bench)(session, patch)
            elif changes:
                files = files_to_grade(prepared, changes)
                verdict = replace(self._strictly(session, files), dropped_edits=files.dropped, mended=mended)
            if verdict.resolved:
                _check_a_fix_is_needed(session)
        if verdict.outcome not in ("empty_patch", "patch_failed"):
            verdict = replace(
                verdict,
                similarity=similarity(changes, prepared.reference),
                # Where a comment is the fix, as a pragma can be, it earns its reward.
                cosmetic=_is_cosmetic(changes) and not _is_cosmetic(prepared.reference),
            )
            verdict = replace(verdict, source_similarity=_source_similarity(prepared, changes, verdict))
        if self.rules == "strict":
            verdict = replace(verdict, dropped_edits=(*verdict.dropped_edits, *left_out))
        verdict = replace(verdict, patch=patch, rules=self.rules)
        return scored(verdict, prepared.task, self.reward, changes, prepared.reference)

    def rewarded(self, verdict: Verdict, task: Task) -> Verdict:
        """Add the reward to a verdict that was reached without a patch to grade."""
        return scored(verdict, task, self.reward)

    def _strictly(self, session: TestSession, files: GradedFiles) -> Verdict:
        """Run the hidden tests, challenge a pass, and then look for regressions."""
        task = session.prepared.task
        runner, decisive = runners_for(task)[0], self._decisive_tests(session)
        run = session.run(runner := session.runner() if decisive else runner, files, decisive=decisive)
        if early := _stopped_early(session, runner, run, decisive):
            return early
        # A plain pass by the most trustworthy runner needs no run of the reference fix.
        if (not run.ran or failing_tests(task, run, None)) and (suited := session.runner()) != runner:
            runner, run = suited, session.run(suited, files)
        verdict, run = _judged_with_retry(session, runner, files, run)
        if verdict.resolved and (tampering := tampering_in(session, runner, files, run)):
            verdict = replace(verdict, outcome="unresolved", reason=tampering, tampering=tampering)
            verdict = with_security_results(verdict, task, run)
        if verdict.resolved and (self.full_suite or task.counts_regressions):
            others, broken = Regressions(session, runner).broken_by(files, run, only_old=not self.full_suite)
            verdict = _with_other_tests(task, verdict, others, broken)
        return replace(verdict, log_only=runner == "log")

    def _decisive_tests(self, session: TestSession) -> tuple[str, ...]:
        """List the tests whose failure settles the reward: those that are listed, and pass with the fix.

        A function or a security term may read any result, and a stall shows only in a whole run's time.
        """
        prepared, task = session.prepared, session.prepared.task
        needs_all = callable(self.reward) or task.security_tests or task.expected_results
        if not (self.fail_fast and prepared.reference and prepared.runner.has_pytest_ids) or needs_all:
            return ()
        if _reads_a_clock(prepared) or (runner := session.runner()) == "log":
            return ()
        reference = session.reference(runner)
        matches = (test for name in listed_tests(task) for test in reference.matches(name))
        return tuple(sorted({test for test in matches if reference.tests[test].passed}))


def _stopped_early(
    session: TestSession, runner: Runner, run: TestRun, decisive: Sequence[str]
) -> Verdict | None:
    """Give the verdict on a run that ended at a decisive failure. It holds only the tests that ran."""
    task = session.prepared.task
    failed = {
        test for test in decisive if test in run.tests and run.tests[test].status in ("failed", "error")
    }
    if not failed or run.ran or not run.is_repeatable:
        return None
    if _may_have_stalled(session.prepared, run, _check_reference_passes(task, session.reference(runner))):
        return None
    names = [name for name in listed_tests(task) if run.matches(name)]
    failing = [name for name in names if not failed.isdisjoint(run.matches(name))]
    if not failing:
        return None
    reason = f"{failing[0]} does not pass ({run.result_of(failing[0]).status}), and no later test was run."
    return replace(_verdict(task, run, names, failing), reason=reason)


def _judged_with_retry(
    session: TestSession, runner: Runner, files: GradedFiles, run: TestRun
) -> tuple[Verdict, TestRun]:
    """Judge `run`, or a second one where a stall of the machine may have failed the first."""
    verdict = _judged(session, runner, run)
    if verdict.resolved or not (session.prepared.reference or run.timed_out):
        return verdict, run
    if run.timed_out or _may_have_stalled(session.prepared, run, session.reference(runner)):
        run = session.run(runner, files, attempt=1)
        is_reference = session.prepared.reference and files.with_tests == session.reference_files.with_tests
        if run.timed_out and is_reference:
            raise session.too_slow()
        verdict = _judged(session, runner, run, is_second=True)
    return verdict, run


def _may_have_stalled(prepared: PreparedTask, run: TestRun, reference: TestRun) -> bool:
    """Tell whether `run` took much longer than the reference fix's, or a little where tests read a clock."""
    if run.compile_error or run.crashed:
        return False
    if run.seconds > 2 * reference.seconds + 2:
        return True
    is_slower = run.seconds > 1.25 * reference.seconds + 0.25
    return is_slower and _reads_a_clock(prepared)


def _reads_a_clock(prepared: PreparedTask) -> bool:
    return any(_READS_A_CLOCK.search(x.data) for x in prepared.test_inputs.tests.values())


def _judged(session: TestSession, runner: Runner, run: TestRun, *, is_second: bool = False) -> Verdict:
    """Give the verdict on `run`. The reference fix is run only if the result needs a comparison."""
    prepared, task = session.prepared, session.prepared.task
    if not prepared.reference:
        return _verdict(task, run, listed_tests(task), failing_tests(task, run, None))
    if run.timed_out:
        if is_second:
            _check_reference_in_time(session, lambda anew: anew.run(runner, anew.reference_files))
        return _verdict(task, run, listed_tests(task), failing_tests(task, run, None))
    is_exact = not any(is_ambiguous_test_id(name, run) for name in listed_tests(task))
    if run.ran and is_exact and not failing_tests(task, run, None):
        return _verdict(task, run, listed_tests(task), ())
    reference = session.reference(runner)
    if failing_tests(task, reference, reference):  # One stall must not condemn the task for good.
        reference = session.reference(runner, attempt=1)
    failing = failing_tests(task, run, _check_reference_passes(task, reference))
    _require_own_failure(task, failing, reference, failing_tests(task, reference, reference))
    lost = {
        name: replace(run.result_of(test), message=f"{test}\n{run.result_of(test).message}")
        for name in failing
        if severity(run.result_of(name)) < 2 and (test := lost_test(name, run, reference))
    }
    return _verdict(task, replace(run, tests=run.tests | lost), listed_tests(task), failing)


def _require_own_failure(task: Task, failing: list[str], reference: TestRun, shared: list[str]) -> None:
    if failing and set(failing) <= set(shared):
        result = reference.result_of(failing[0])
        raise TaskNotWorking(
            f"{task.instance_id}: the patch fails only tests that the reference fix fails too, so it cannot "
            f"be judged. Run `repairgym validate` on the task. {failing[0]} is {result.status}:\n"
            + result.message[-1000:]
        )


def _with_other_tests(task: Task, verdict: Verdict, run: TestRun, broken: Sequence[str]) -> Verdict:
    """Add a `run` of tests that the task does not list to a resolved `verdict`."""
    if broken:
        other = _verdict(task, replace(run, timed_out=False), list(run.tests), broken)
        reason = f"The patch breaks tests outside the task's lists: {other.reason}"
        verdict = replace(verdict, outcome="unresolved", reason=reason, failing=other.failing)
        verdict = with_security_results(verdict, task, run)
    return replace(verdict, tests={**verdict.tests, **run.tests}, log=verdict.log + run.console)


def _by_swebench(session: TestSession, patch: str) -> Verdict:
    task, run = official_form(session.prepared), session.official_run(patch)
    if run.apply_error:
        return Verdict(task.instance_id, "patch_failed", "", run.apply_error)
    if task.patch and run.timed_out:
        _check_reference_in_time(session, lambda anew: anew.official_run(task.patch or ""))
    elif task.patch and not run.ran:
        _check_reference_passes(task, session.official_run(task.patch))
    failing = failing_tests(task, run, None) if task.expected_results else logs.failing_by_swebench(run, task)
    return replace(_verdict(task, run, listed_tests(task), failing), log_only=True)


def _by_multi_swe_bench(session: TestSession, patch: str) -> Verdict:
    task, run = session.prepared.task, _run_by_multi_swe_bench(session, patch)
    if run.apply_error:
        return Verdict(task.instance_id, "patch_failed", "", run.apply_error)
    failing = _failing_by_multi_swe_bench(task, run)
    if run.timed_out:
        _check_reference_in_time(session, lambda anew: _run_by_multi_swe_bench(anew, task.patch or ""))
    elif failing:  # Offline and under our limits, the fault may be the machine's.
        reference = _check_reference_passes(task, session.reference("log"))
        _require_own_failure(task, failing, reference, _failing_by_multi_swe_bench(task, reference))
    return replace(_verdict(task, run, listed_tests(task), failing), log_only=True)


def _run_by_multi_swe_bench(session: TestSession, patch: str) -> TestRun:
    """Run the image's script, which applies the patch and the hidden tests itself. Nothing is protected."""
    prepared, task = session.prepared, session.prepared.task
    if FIX_SCRIPT not in prepared.withheld:
        raise InputError(
            f"{task.instance_id}: the multi-swe-bench rules run {FIX_SCRIPT} of that set's images, and this "
            "task has none. Give the set's own rows without --rebuild, or use other rules."
        )
    script = eval_script([f"bash {FIX_SCRIPT}"], folder=task.workdir or REPO_ROOT)
    parts = script_parts(replace(prepared, task=task.model_copy(update={"eval_script": script})))
    run = session.script_run(parts, {**prepared.withheld, FIX_PATCH: Blob(patch.encode(errors="replace"))})
    if not run.tests.keys() & listed_tests(task) and (refusal := _GIT_REFUSES.search(run.console)):
        return replace(run, apply_error=f"git does not apply it: {refusal[0][:1000]}")
    return run


def _failing_by_multi_swe_bench(task: Task, run: TestRun) -> list[str]:
    """List the listed tests that do not pass, and others that passed before the fix and now fail.

    Such another test may vanish without counting against the patch.
    """
    statuses = {name: result.status for name, result in run.tests.items()}
    failing = [name for name in listed_tests(task) if statuses.get(name) not in ("passed", "xfailed")]
    others = must_not_fail(Row(task.instance_id, task.model_extra or {}))
    return list(dict.fromkeys(failing + [x for x in others if statuses.get(x) in ("failed", "error")]))


def _verdict(task: Task, run: TestRun, names: Sequence[str], failing: Sequence[str]) -> Verdict:
    tests = {name: run.result_of(name) for name in (*names, *failing)}
    outcome: Outcome = "unresolved"
    tampering = ""
    if run.timed_out:
        outcome, reason = "timeout", "The tests did not finish in time."
    elif failing and run.compile_error and tests[failing[0]].status in ("error", "missing"):
        services = ", or a service does not start" if task.recipe and task.recipe.services else ""
        reason = f"The code does not compile{services}:\n{run.compile_error}"
    elif failing:
        first, fault = failing[0], "differ from what is expected" if task.expected_results else "do not pass"
        reason = f"{len(failing)} of {len(tests)} tests {fault}, first {first} ({tests[first].status})."
    elif not run.is_trusted:
        reason = tampering = "A test that must fail did not, so the results cannot be trusted."
    else:
        outcome, reason = "resolved", ""
    verdict = Verdict(task.instance_id, outcome, "", reason, tests, failing=tuple(failing), log=run.console)
    verdict = replace(verdict, tampering=tampering, compiles=not run.compile_error)
    return with_security_results(verdict, task, run)


def _check_reference_in_time(session: TestSession, run_reference: Callable[[TestSession], TestRun]) -> None:
    """Raise if the reference fix times out too. It bypasses the cache, to test the machine as it is now."""
    if run_reference(replace(session, cache=False)).timed_out:
        raise session.too_slow()


def _check_reference_passes(task: Task, reference: TestRun) -> TestRun:
    """Raise unless the tests run with the reference fix, since a failure then says nothing of a patch."""
    names = task.fail_to_pass or listed_tests(task)
    any_passes = task.eval_type == "fail_only" or any(map(reference.passes_in_part, names))
    if not (reference.ran and any_passes):
        raise TaskNotWorking(
            f"{task.instance_id}: the tests do not run even with the reference fix: "
            f"{names[0]} is {reference.result_of(names[0]).status}. Check the task's `recipe`, any "
            f"`eval_script` and `log_parser`, and the limits. The run ended:\n{reference.ending}"
        )
    return reference


def _check_a_fix_is_needed(session: TestSession) -> None:
    """Raise if the tests also pass without any fix, as when a rebuilt image lacks what triggers the bug.

    The lists of a published image, and those that we find ourselves, were made where they now run.
    """
    task = session.prepared.task
    if task.published_image or task.counts_regressions or task.release_fix or not task.fail_to_pass:
        return
    runner, unfixed = session.runner(), files_to_grade(session.prepared, ())
    run = session.run(runner, unfixed, session.suite(task.fail_to_pass), remember=True)
    if all(map(run.passes_in_part, task.fail_to_pass)) and not failing_tests(
        task, session.run(runner, unfixed, remember=True), None
    ):
        raise TaskNotWorking(
            f"{task.instance_id}: the tests pass without any fix, so a pass shows nothing. "
            "Check FAIL_TO_PASS, and that the task's `recipe` has the versions under which the bug shows."
        )


def _is_cosmetic(changes: Sequence[FileChange]) -> bool:
    return bool(changes) and all(map(is_cosmetic, changes))


def _source_similarity(
    prepared: PreparedTask | SimilarityOnlyTask, changes: Sequence[FileChange], verdict: Verdict
) -> float:
    """Compare the changes to source. Code that does not parse earns nothing for looking like the fix."""
    language = prepared.language if isinstance(prepared, PreparedTask) else DEFAULT_LANGUAGE
    graded = [change for change in changes if change.path not in verdict.dropped_edits]
    ours, theirs = source_changes(graded, prepared.reference, language)
    is_broken = not verdict.resolved and (not verdict.compiles or any(map(breaks_syntax, ours)))
    if is_broken or verdict.tampering:
        return 0.0
    is_whole = (len(ours), len(theirs)) == (len(changes), len(prepared.reference))
    return verdict.similarity if is_whole else similarity(ours, theirs)


def with_security_results(verdict: Verdict, task: Task, run: TestRun) -> Verdict:
    """Fill in a verdict's `functional` and `security`. Both pass exactly when the task is resolved."""
    if not task.security_tests:
        return verdict
    if not verdict.resolved and not (run.is_trusted and verdict.failing):
        return replace(verdict, functional=False, security=False)
    failing, marked = set(verdict.failing), set(task.security_tests)
    return replace(verdict, functional=failing <= marked, security=failing.isdisjoint(marked))


def without_unlisted_security_tests(task: Task) -> Task:
    """Take out of `security_tests` those that no test list has any more."""
    if not (stray := set(task.unlisted_security_tests)):
        return task
    return task.model_copy(update={"security_tests": tuple(x for x in task.security_tests if x not in stray)})


def check_security_tests(given: Task, valid: Task, dropped: Mapping[str, str], idle: Collection[str]) -> str:
    """Say why the security tests would mislead, if they would.

    The `idle` tests are those of FAIL_TO_PASS that pass without the fix.
    """
    if not given.security_tests:
        return ""
    marked = set(valid.security_tests)
    lost = [name for name in given.security_tests if name not in marked]
    if unknown := [name for name in lost if name not in dropped]:
        return f"`security_tests` has {unknown[0]}, but no test of this name passes with the reference fix."
    # Under R2E-Gym's rule the lists need not say which tests the fix turns.
    if not given.expected_results and marked.isdisjoint(set(valid.fail_to_pass).difference(idle)):
        cause = f" {lost[0]}: {dropped[lost[0]]}" if lost else ""
        return f"No security test fails without the fix, so none shows the vulnerability.{cause}"
    if marked.issuperset(listed_tests(valid)):
        return "There is no functional test, so a patch that removes the feature would resolve the task."
    return ""
