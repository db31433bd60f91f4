"""Implements `validate`, which checks that each task can be trusted.

A task is kept if its tests steadily pass with the reference fix, and steadily fail without it.
"""

import datetime
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import Field

from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.errors import BuildError, InputError
from repairgym.files import content_key
from repairgym.harness.evaluation.task_report import Finding, TaskCheck
from repairgym.harness.grading.grader import (
    RULES_VERSION,
    check_security_tests,
    without_unlisted_security_tests,
)
from repairgym.harness.grading.harbor import fault_of
from repairgym.harness.harbor import prepare_folder
from repairgym.harness.prepare import (
    PreparedTask,
    on_its_own_day,
    prepare,
    task_key,
    with_recipe,
)
from repairgym.harness.protection import files_to_grade
from repairgym.harness.testing.results import (
    TestRun,
    failing_tests,
    has_altered_parameters,
    is_no_test,
    lacks_lists,
    listed_tests,
)
from repairgym.harness.testing.running import Suite
from repairgym.harness.testing.session import Runner, TestSession, runners_for
from repairgym.languages.python import conventions
from repairgym.runs.driver import Driver
from repairgym.runs.journal import beside
from repairgym.sandbox.protocol import Backend, Limits, with_timeout
from repairgym.task import Task
from repairgym.verdict import NOT_RUN, TestResult
from repairgym.versions import without_defaults

_REPORT_ENDING = "report.jsonl"

_NO_INTERNET = re.compile(
    r"Network is unreachable|Temporary failure in name resolution|Name or service not known|gaierror"
)
_SKIPPED_OFFLINE = re.compile(r"(?i)\b(internet|network|online|offline|remote[-_ ]data)\b")
_OTHER_PLATFORM = re.compile(
    r"(?i)\b(windows|win32|mac ?os|os ?x|darwin|cygwin|\w*bsd|solaris|aix|linux|posix|unix|pypy|jython"
    r"|cpython|32.?bit|python ?2|py2\w*)\b"
)
_SKIPPED_FOR_DEPENDENCY = re.compile(
    r"(?i)\b(requir|need(?!s? (--|to |an? |\w+ing\b|rew|refactor|fix|work|more))"
    r"|install|import|missing|unavailable|dependenc|cannot (find|load|connect)"
    r"|could ?n.t (find|load|connect)|not (be )?(available|found|present|running|built|compiled)"
    r"|too old|no (?!longer|need|way|point|reason)\w)"
)
_PROGRAMS = re.compile(r"(?i)\b(ffmpeg|ghostscript|graphviz|imagemagick|pandoc)\b")
"""Programs that tests commonly skip without. Each is also the name of its conda-forge package."""
_SKIPPED_FOR_SERVICE = re.compile(r"(?i)\b(server|service|daemon|connect|running)")
_SKIPPED_FOR_INTERPRETER = re.compile(r"(?i)\bpy(thon)? ?[<>=]* ?3")

_PACKAGE = (
    "Add the package, or the version that the tests expect, to the recipe's `dependencies`. "
    "A program belongs in its `toolchain`."
)
_LIBRARY = "Add the conda-forge package that has it to the recipe's `toolchain`."
_SERVICE = "Start the server that they use with the recipe's `services`."
_INTERPRETER = "Name the Python that they need in the recipe's `toolchain`."
_UNKNOWN = (
    "They passed where the lists were made, so check the recipe's `date`, `dependencies` and `toolchain`."
)
_FAILS_FOR_DEPENDENCY = (
    (r"cannot open shared object file|: command not found|unsupported locale setting", _LIBRARY),
    (r"FileNotFoundError: .*No such file or directory: '[\w+-]+'", _LIBRARY),
    (r"No module named|ImportError: |DistributionNotFound|PackageNotFoundError|VersionConflict", _PACKAGE),
    (r"fixture '\w+' not found|Missing optional dependency", _PACKAGE),
    (r"Connection refused|ConnectionRefusedError|could not connect to server", _SERVICE),
)


class Fault(Enum):
    """The kinds of invalid task that callers tell apart."""

    NO_TEST_RUNS = auto()
    FIX_BREAKS_A_TEST = auto()


class Validation(Finding):
    """What `validate` found out about one task."""

    outcome: Literal["valid", "invalid", "error"]
    fail_to_pass: tuple[str, ...] = ()
    pass_to_pass: tuple[str, ...] = ()
    filled: bool = False
    """A list was missing, and was found by running the tests."""
    dropped_tests: dict[str, str] = Field(default_factory=dict)
    """The tests that were removed from the lists, each with the reason."""
    flaky_tests: tuple[str, ...] = ()
    passing_without_fix: tuple[str, ...] = ()
    """The tests that stay in FAIL_TO_PASS although they pass without the fix."""
    log_only: bool = False
    skipped_tests: dict[str, str] = Field(default_factory=dict)
    """The tests that are skipped with the reference fix, each with the reason that it gives."""
    lost_tests: dict[str, str] = Field(default_factory=dict)
    """The listed tests that this environment cannot run, each with the cause. Any makes the task invalid."""
    internet_tests: tuple[str, ...] = ()
    """The tests that fail or are skipped for want of the public internet, which no sandbox has."""
    stray_names: tuple[str, ...] = ()
    """Listed names that can be no test. They stay in the list, and grading sets them aside."""
    date: datetime.date | None = None
    """The `date` that the task's recipe was given, since it is not valid under its quarter's lock."""
    toolchain: tuple[str, ...] = ()
    """The `toolchain` that the task's recipe was given, since it is not valid under the inferred one."""
    fault: Fault | None = Field(default=None, exclude=True)
    """The kind of `reason`, for mining. It is not stored."""


def validate(
    tasks: TaskSource,
    *,
    out: str | os.PathLike[str],
    repeats: int = 3,
    backend: str | Backend = "auto",
    workers: int | None = None,
    executor: str = "local",
    limits: Limits | None = None,
    timeout: int | None = None,
    overwrite: bool = False,
    on_result: Callable[[Validation], object] | None = None,
) -> list[Validation]:
    """Write the valid tasks to `out` as JSON Lines, with their test lists filled in and cleaned.

    The tests run `repeats` times with the reference patch and without, past the cache. What was found on
    every task is returned, and kept beside `out` in a report from which the same call resumes.
    Shards of one source add up in one `out`. `timeout` sets both timeouts of `limits`.
    """
    if not isinstance(repeats, int) or repeats < 1:
        raise InputError(f"repeats is {repeats!r}. Give a whole number of at least 1.")
    driver = Driver(workers, executor, backend)
    selected, limits, backend = load_tasks(tasks), with_timeout(limits, timeout), driver.backend

    def key_of(task: Task) -> str:
        has_list = "pass_to_pass" in task.model_fields_set
        return content_key(
            RULES_VERSION, task_key(task), task.location, has_list, repeats, without_defaults(limits)
        )

    def row_of(task: Task, found: Validation) -> Task | None:
        return with_lists(task, found) if found.outcome == "valid" else None

    validate_one = partial(_validate_anew, backend=backend, limits=limits, repeats=repeats)
    check = TaskCheck("validate", _REPORT_ENDING, Validation, key_of, validate_one, row_of)
    return check.run(selected, Path(out).expanduser(), driver, overwrite, on_result)


def report_file(out: Path) -> Path:
    return beside(out, _REPORT_ENDING)


def _validate_anew(task: Task, backend: str | Backend, limits: Limits, repeats: int) -> Validation:
    def validate_in(prepared: PreparedTask) -> Validation:
        # The copy remembers no earlier run of the reference patch.
        return validate_task(TestSession(replace(prepared), backend, limits, cache=False), repeats)

    try:
        if task.harbor:
            fault = fault_of(prepare_folder(task, backend, None if limits == Limits() else limits), repeats)
            return (
                _invalid(task, fault) if fault else Validation(instance_id=task.instance_id, outcome="valid")
            )
        found = validate_in(prepared := prepare(task, backend))
    except InputError as error:  # The row is at fault, as when a patch does not apply.
        return _invalid(task, str(error).removeprefix(f"{task.instance_id}: "))
    if found.outcome != "invalid" or not task.patch:
        return found
    changes: dict[str, object] = {}
    with suppress(BuildError, InputError):
        if dated := on_its_own_day(prepared, backend):
            found, changes, prepared = validate_in(dated), {"date": prepared.own_day}, dated
    with suppress(BuildError, InputError):
        if found.outcome == "invalid" and (toolchain := _other_toolchain(prepared, found)):
            again = validate_in(prepare(with_recipe(task, toolchain=toolchain, **changes), backend))
            if again.outcome == "valid":
                found, changes = again, changes | {"toolchain": toolchain}
    return found.model_copy(update=changes)


def _other_toolchain(prepared: PreparedTask, found: Validation) -> tuple[str, ...]:
    """Propose the programs that lost tests name, or else the previous interpreter.

    Only lists from another environment are evidence for that. Later patch releases change the standard
    library too, so a bug or a test may need a version that has stopped getting them.
    """
    task, locked = prepared.task, prepared.locked_recipe.toolchain or ()
    if task.published_image or (task.recipe and task.recipe.toolchain):
        return ()
    if programs := sorted({x.lower() for x in _PROGRAMS.findall("\n".join(found.lost_tests.values()))}):
        return (*locked, *programs)
    if not task.eval_script or (found.internet_tests and not found.fail_to_pass):
        return ()
    return prepared.language.older_toolchain(prepared.baseline, locked)


# Validating one task.


def validate_task(session: TestSession, repeats: int, unfixed: TestRun | None = None) -> Validation:
    """Run a task's tests `repeats` times with the reference fix and without, and judge the task.

    `unfixed` comes from `run_unfixed`, and counts as the first of the runs without the fix.
    """
    task = session.prepared.task
    if not session.prepared.reference:
        return _invalid(task, "It has no reference fix: `patch` is empty.")
    # With no tests listed, the reference fix would resolve the task under any runner.
    runner = session.runner() if listed_tests(task) else runners_for(task)[0]
    found = _validate_with(session, runner, repeats, unfixed)
    if found.outcome == "valid" and (
        flaw := check_security_tests(
            task, with_lists(task, found), found.dropped_tests, found.passing_without_fix
        )
    ):
        found = found.model_copy(update={"outcome": "invalid", "reason": flaw})
    return found.model_copy(update={"log_only": runner == "log"})


def with_lists(task: Task, found: Validation) -> Task:
    lists = {"fail_to_pass": found.fail_to_pass, "pass_to_pass": found.pass_to_pass}
    task = with_recipe(task, date=found.date, toolchain=found.toolchain)
    return without_unlisted_security_tests(task.model_copy(update=lists))


def run_unfixed(session: TestSession, runner: Runner = "structured") -> TestRun:
    return session.run(runner, files_to_grade(session.prepared, ()), _suite(session))


def _suite(session: TestSession) -> Suite | None:
    """Choose whole test files if a test list has to be found, and otherwise give None."""
    if not lacks_lists(session.prepared.task):
        return None
    if session.prepared.task.fail_to_pass:
        return replace(session.suite(), only=())
    hidden, listed = session.suite(()), session.suite()
    return replace(hidden, files=session.in_order(dict.fromkeys(hidden.files + listed.files)))


def _validate_with(
    session: TestSession, runner: Runner, repeats: int, unfixed: TestRun | None = None
) -> Validation:
    task = session.prepared.task
    fill, suite = lacks_lists(task), _suite(session)
    after = [session.reference(runner, suite, attempt) for attempt in range(repeats)]
    if not any(run.tests for run in after):
        cause = next(iter(after[0].collectors.values()), TestResult("", after[0].ending)).message
        found = _invalid(task, f"No test runs with the reference fix:\n{cause[-1500:]}", Fault.NO_TEST_RUNS)
        return found.model_copy(update=_unavailable(task, after, fill)[0])
    if any(run.canary and run.canary.passed for run in after):
        return _invalid(
            task, "A test that must fail passes with the reference fix, so no pass could be trusted."
        )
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
    again = _validate_with(replace(session, prepared=replace(session.prepared, task=changed)), runner, 1)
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
    """Give the report's fields on tests that never pass with the fix, and a message if any are lost."""
    run, listed = after[0], listed_tests(task)
    stray = tuple(name for name in listed if _is_stray(task, name, run))
    known = {match for name in listed for match in run.matches(name)}
    others = (
        [x for x in run.tests if x not in known and not conventions.is_skipped_subtest(x)] if fill else []
    )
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
        "internet_tests": tuple(name for name, result in results.items() if _needs_internet(result)),
        "stray_names": stray,
    }
    return fields, _explain_losses(losses, len(listed)) if losses else ""


def _is_stray(task: Task, name: str, run: TestRun) -> bool:
    is_cut_off = conventions.is_cut(name) and has_altered_parameters(task, name, run)
    return run.result_of(name).status == "missing" and (is_no_test(task, name, run) or is_cut_off)


def _passes(task: Task, run: TestRun, name: str) -> bool:
    unmentioned = (
        run.result_of(name).status == "missing" and run.read_from_log and task.eval_type == "fail_only"
    )
    return run.passes_in_part(name) or unmentioned


def _passes_or_shares_a_name(task: Task, run: TestRun, name: str) -> bool:
    """Say whether a test of this name passes, even if another with the same name is skipped."""
    has_passing_match = any(run.tests[test].passed for test in run.matches(name))
    return _passes(task, run, name) or (has_passing_match and run.result_of(name).status in NOT_RUN)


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
            return _invalid(
                task, f"The reference fix breaks {name}:\n{result.message}", Fault.FIX_BREAKS_A_TEST
            )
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
    """Judge a task by its expected results. They must match exactly, so no test can be dropped."""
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
    if _needs_internet(result):
        return "It needs the network."
    return f"With the reference fix its status is {result.status}. {_main_error_line(result)}".strip()


def _invalid(task: Task, reason: str, fault: Fault | None = None) -> Validation:
    return Validation(instance_id=task.instance_id, outcome="invalid", reason=reason.strip(), fault=fault)


# Telling the listed tests that an environment has lost from those that would not run anywhere.


@dataclass(frozen=True)
class Loss:
    cause: str
    next_step: str


def _needs_internet(result: TestResult) -> bool:
    """Say whether a test failed or was skipped for lack of the internet, which no recipe can provide."""
    if result.status == "skipped":
        return bool(_SKIPPED_OFFLINE.search(result.message))
    return not result.passed and any(map(_NO_INTERNET.search, _message_lines(result)))


def _message_lines(result: TestResult) -> list[str]:
    """List the lines of a failure's message, without the source code that its traceback quotes."""
    return [line for line in result.message.splitlines() if not line.startswith((" ", "\t", ">"))]


def loss_of(result: TestResult, passed_elsewhere: bool) -> Loss | None:
    """Say what the environment lacks, for a listed test with this result under the reference fix.

    If the test is known to have passed elsewhere, any failure or skip is a loss. Otherwise its message must
    name something that is missing, and not a platform.
    """
    if result.passed or result.status == "xfailed" or _needs_internet(result):
        return None
    if result.status == "skipped":
        reason = " ".join(result.message.split())[:300]
        return _loss_by_skip(reason) or (Loss(f"skipped: {reason}", _UNKNOWN) if passed_elsewhere else None)
    for pattern, next_step in _FAILS_FOR_DEPENDENCY:
        if lines := [line for line in _message_lines(result) if re.search(pattern, line)]:
            return Loss(f"{result.status}: {lines[-1].removeprefix('E ').strip()[:300]}", next_step)
    if not passed_elsewhere:
        return None
    detail = "no test of this name runs" if result.status == "missing" else _main_error_line(result)
    return Loss(f"{result.status}: {detail}", _UNKNOWN)


def _loss_by_skip(reason: str) -> Loss | None:
    if _OTHER_PLATFORM.search(reason):
        return None
    if _SKIPPED_FOR_INTERPRETER.search(reason):
        return Loss(f"skipped: {reason}", _INTERPRETER)
    if not _SKIPPED_FOR_DEPENDENCY.search(reason):
        return None
    return Loss(f"skipped: {reason}", _SERVICE if _SKIPPED_FOR_SERVICE.search(reason) else _PACKAGE)


def _main_error_line(result: TestResult) -> str:
    """Pick the main line of a failure's message: the one that pytest marks, or a traceback's last."""
    said = [line[1:].strip() for line in result.message.splitlines() if line.startswith("E ")]
    return (said or result.message.strip().splitlines()[-1:] or [""])[0][:300]


def _explain_losses(losses: Mapping[str, Loss], listed: int) -> str:
    """Name the commonest causes, each with one of its tests, and what to do about them."""
    common = Counter(losses.values()).most_common(3)
    causes = (
        f"\n{count} {loss.cause} ({next(name for name, x in losses.items() if x == loss)})"
        for loss, count in common
    )
    steps = " ".join(dict.fromkeys(loss.next_step for loss, _ in common))
    opening = f"The environment loses {len(losses)} of {listed} listed tests, even with the reference fix:"
    return f"{opening}{''.join(causes)}\n{steps}"
