"""Whether one task can be trusted: its tests, run again and again with the reference fix and without."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from repairgym.harness.grading.security import flaw_in_marks, without_stray_marks
from repairgym.harness.lost_tests import explain, last_words, loss_of, needs_internet
from repairgym.harness.protection import files_to_grade
from repairgym.harness.testing.comparison import (
    failing_tests,
    has_altered_parameters,
    is_no_test,
    lacks_lists,
    listed_tests,
)
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import Suite
from repairgym.harness.testing.session import Runner, TestSession, runners_for
from repairgym.languages.python import test_names
from repairgym.task import Task
from repairgym.verdict import NOT_RUN, TestResult
from repairgym.versions import FORMAT_VERSION, FormatVersion


class Validation(BaseModel):
    """What `validate` found out about one task."""

    repairgym_format: FormatVersion = FORMAT_VERSION
    instance_id: str
    outcome: Literal["valid", "invalid", "error"]
    reason: str = ""
    """Why the task is not valid."""
    fail_to_pass: tuple[str, ...] = ()
    pass_to_pass: tuple[str, ...] = ()
    filled: bool = False
    """A list was missing, and was found by running the tests."""
    dropped_tests: dict[str, str] = {}
    """Each with the reason."""
    flaky_tests: tuple[str, ...] = ()
    passing_without_fix: tuple[str, ...] = ()
    """Listed in FAIL_TO_PASS, and kept there, though they pass on the snapshot."""
    log_only: bool = False
    skipped_tests: dict[str, str] = {}
    """The tests that are skipped with the reference fix, each with the reason that it gives."""
    lost_tests: dict[str, str] = {}
    """The listed tests that this environment cannot run, each with the cause. Any makes the task invalid."""
    internet_tests: tuple[str, ...] = ()
    """The tests that fail or are skipped for want of the public internet, which no sandbox has."""
    stray_names: tuple[str, ...] = ()
    """Listed names that can be no test. They stay in the list, and grading sets them aside."""


def vet(session: TestSession, repeats: int, unfixed: TestRun | None = None) -> Validation:
    """`unfixed` is from `run_unfixed`, and counts as the first of the runs without the fix."""
    task = session.prepared.task
    if not session.prepared.reference:
        return _invalid(task, "It has no reference fix: `patch` is empty.")
    # With no tests listed, the reference fix would resolve the task under any runner.
    runner = session.runner() if listed_tests(task) else runners_for(task)[0]
    found = _vet_with(session, runner, repeats, unfixed)
    if found.outcome == "valid" and (
        flaw := flaw_in_marks(task, with_lists(task, found), found.dropped_tests, found.passing_without_fix)
    ):
        found = found.model_copy(update={"outcome": "invalid", "reason": flaw})
    return found.model_copy(update={"log_only": runner == "log"})


def with_lists(task: Task, found: Validation) -> Task:
    lists = {"fail_to_pass": found.fail_to_pass, "pass_to_pass": found.pass_to_pass}
    return without_stray_marks(task.model_copy(update=lists))


def run_unfixed(session: TestSession, runner: Runner = "structured") -> TestRun:
    return session.run(runner, files_to_grade(session.prepared, ()), _suite(session))


def _suite(session: TestSession) -> Suite | None:
    """Whole files, where a list has to be found."""
    if not lacks_lists(session.prepared.task):
        return None
    if session.prepared.task.fail_to_pass:
        return replace(session.suite(), only=())
    hidden, listed = session.suite(()), session.suite()
    return replace(hidden, files=session.in_order(dict.fromkeys(hidden.files + listed.files)))


def _vet_with(
    session: TestSession, runner: Runner, repeats: int, unfixed: TestRun | None = None
) -> Validation:
    task = session.prepared.task
    fill, suite = lacks_lists(task), _suite(session)
    after = [session.reference(runner, suite, attempt) for attempt in range(repeats)]
    if not any(run.tests for run in after):
        cause = next(iter(after[0].collectors.values()), TestResult("", after[0].ending)).message
        found = _invalid(task, f"No test runs with the reference fix:\n{cause[-1500:]}")
        return found.model_copy(update=_unavailable(task, after, fill)[0])
    before = [unfixed] if unfixed else []
    before += [run_unfixed(session, runner) for _ in range(len(before), repeats)]
    if task.expected_results:
        return _by_expected_results(task, before, after)

    counts, losses = _unavailable(task, after, fill)
    found = _by_lists(task, before, after, fill).model_copy(update=counts)
    if losses:
        return found.model_copy(update={"outcome": "invalid", "reason": losses})
    changed = with_lists(task, found)
    if found.outcome != "valid" or (listed_tests(changed) == listed_tests(task) and not fill):
        return found
    # Grading runs only the files that still hold a listed test, and one may have leaned on another.
    again = _vet_with(replace(session, prepared=replace(session.prepared, task=changed)), runner, 1)
    return again.model_copy(
        update={
            "filled": fill,
            "dropped_tests": found.dropped_tests | again.dropped_tests,
            "flaky_tests": found.flaky_tests,
            "skipped_tests": found.skipped_tests | again.skipped_tests,
            "internet_tests": found.internet_tests,
        }
    )


def _unavailable(task: Task, after: Sequence[TestRun], fill: bool) -> tuple[dict[str, object], str]:
    """The report's fields on tests that never pass with the reference fix, and why any of them are lost."""
    run, listed = after[0], listed_tests(task)
    stray = tuple(name for name in listed if _is_stray(task, name, run))
    known = {match for name in listed for match in run.matches(name)}
    others = [x for x in run.tests if x not in known and not test_names.is_skipped_subtest(x)] if fill else []
    results = {
        name: run.result_of(name)
        for name in (*listed, *others)
        if name not in stray and not any(_passes_or_shares_a_name(task, each, name) for each in after)
    }
    # Such lists come from a run in the authors' environment, and this one was rebuilt.
    passed_elsewhere = bool(task.eval_script) and not task.published_image and not run.read_from_log
    losses = {
        name: loss
        for name in listed
        if name in results
        and not (results[name].status == "missing" and has_altered_parameters(task, name, run))
        if (loss := loss_of(results[name], passed_elsewhere))
    }
    fields: dict[str, object] = {
        "skipped_tests": {name: x.message for name, x in results.items() if x.status == "skipped"},
        "lost_tests": {name: loss.cause for name, loss in losses.items()},
        "internet_tests": tuple(name for name, result in results.items() if needs_internet(result)),
        "stray_names": stray,
    }
    return fields, explain(losses, len(listed)) if losses else ""


def _is_stray(task: Task, name: str, run: TestRun) -> bool:
    is_cut_off = test_names.is_cut(name) and has_altered_parameters(task, name, run)
    return run.result_of(name).status == "missing" and (is_no_test(task, name, run) or is_cut_off)


def _passes(task: Task, run: TestRun, name: str) -> bool:
    unmentioned = (
        run.result_of(name).status == "missing" and run.read_from_log and task.eval_type == "fail_only"
    )
    return run.passes_in_part(name) or unmentioned


def _passes_or_shares_a_name(task: Task, run: TestRun, name: str) -> bool:
    """A name is listed if one test passed under it, though a namesake may be skipped everywhere."""
    has_passing_namesake = any(run.tests[test].passed for test in run.matches(name))
    return _passes(task, run, name) or (has_passing_namesake and run.result_of(name).status in NOT_RUN)


def _by_lists(task: Task, before: Sequence[TestRun], after: Sequence[TestRun], fill: bool) -> Validation:
    def passes(runs: Sequence[TestRun], name: str) -> bool:
        return _passes(task, runs[0], name)

    listed = listed_tests(task)
    known = {match for name in listed for match in after[0].matches(name)}
    others = [name for name in after[0].tests if name not in known] if fill else []
    flaky = _flaky((*listed, *others), before, after)
    dropped = dict.fromkeys(flaky, "It is flaky.")
    for name in (*listed, *others):
        result = after[0].result_of(name)
        if name in flaky or passes(after, name) or (result.status in NOT_RUN and name not in others):
            continue
        if _is_stray(task, name, after[0]):
            continue
        if passes(before, name) and result.status not in (*NOT_RUN, "missing"):
            return _invalid(task, f"The reference fix breaks {name}:\n{result.message}")
        if result.status not in NOT_RUN:
            dropped[name] = _why_it_fails(result)

    new = [name for name in others if name not in dropped and passes(after, name)]
    fail_to_pass = task.fail_to_pass or [name for name in new if not passes(before, name)]
    pass_to_pass = task.pass_to_pass or [name for name in new if passes(before, name)]
    kept = tuple(name for name in fail_to_pass if name not in dropped)
    found = Validation(
        instance_id=task.instance_id,
        outcome="valid",
        fail_to_pass=kept,
        pass_to_pass=tuple(name for name in pass_to_pass if name not in dropped),
        dropped_tests=dropped,
        flaky_tests=flaky,
        passing_without_fix=tuple(name for name in kept if passes(before, name)),
    )
    if any(passes(after, name) and not passes(before, name) for name in kept):
        return found
    if lost := [name for name in task.fail_to_pass or dropped if name in dropped]:
        reason = f"No test is left that the reference fix turns to passing. {lost[0]}: {dropped[lost[0]]}"
    elif kept and not found.passing_without_fix:
        reason = f"{kept[0]} is {after[0].result_of(kept[0]).status} with the reference fix."
    else:
        reason = "The tests pass without any fix."
    return found.model_copy(update={"outcome": "invalid", "reason": reason})


def _by_expected_results(task: Task, before: Sequence[TestRun], after: Sequence[TestRun]) -> Validation:
    """The rule is an exact match, so no test can be dropped."""
    if flaky := _flaky(listed_tests(task), before, after):
        return _invalid(task, f"{flaky[0]} is flaky.").model_copy(update={"flaky_tests": flaky})
    if failing := failing_tests(task, after[0], None):
        status = after[0].result_of(failing[0]).status
        return _invalid(task, f"With the reference fix {failing[0]} is {status}, which is not as expected.")
    if not failing_tests(task, before[0], None):
        return _invalid(task, "The tests pass without any fix.")
    lists = {"fail_to_pass": task.fail_to_pass, "pass_to_pass": task.pass_to_pass}
    return Validation(instance_id=task.instance_id, outcome="valid").model_copy(update=lists)


def _flaky(names: Sequence[str], *repeated: Sequence[TestRun]) -> tuple[str, ...]:
    return tuple(
        name
        for name in names
        if any(len({run.result_of(name).passed for run in runs}) > 1 for runs in repeated)
    )


def _why_it_fails(result: TestResult) -> str:
    if result.status == "missing":
        return "No test of this name runs with the reference fix."
    if needs_internet(result):
        return "It needs the network."
    return f"With the reference fix its status is {result.status}. {last_words(result)}".strip()


def _invalid(task: Task, reason: str) -> Validation:
    return Validation(instance_id=task.instance_id, outcome="invalid", reason=reason.strip())
