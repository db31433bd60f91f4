"""Turns a fix and its tests into a task that has been validated and has a statement."""

import ast
import logging
import math
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

from repairgym.agents.building import with_working_recipe
from repairgym.errors import BuildError, InputError, RepairGymError, SourceUnavailable
from repairgym.harness.evaluation.audit.findings import audit_task
from repairgym.harness.evaluation.audit.special_cases import is_hardcodable
from repairgym.harness.evaluation.validation import Fault, Validation, run_unfixed, validate_task, with_lists
from repairgym.harness.prepare import PreparedTask, prepare
from repairgym.harness.protection import GradedFiles, files_to_grade
from repairgym.harness.testing.results import TestRun, listed_tests
from repairgym.harness.testing.running import Suite
from repairgym.harness.testing.session import Runner, TestSession
from repairgym.images.steps import StepFailed
from repairgym.languages.braces.test_code import TestIndex
from repairgym.languages.python.conventions import file_of
from repairgym.languages.python.parsing import parse_python
from repairgym.mining.candidates import BUILD, STATEMENT, TESTS, CandidateRejected
from repairgym.mining.model_tests import write_test
from repairgym.mining.pipeline import TIMEOUT, Outcome
from repairgym.mining.statements import Evidence, ExampleRunner, Writer
from repairgym.mining.statements.sources import Function
from repairgym.mining.statements.writer import HARDCODABLE, NO_EXAMPLE
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.sandbox.backends import StoppableBackend
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.task import MEASURED_COLUMNS, Task
from repairgym.verdict import NOT_RUN

log = logging.getLogger(__name__)

_BUILDING = "building"
_MESSAGE = "commit_message"
"""The column in which a held task keeps its commit's message, for whatever writes its statement later."""
_WRITTEN = {"statement_origin", "statement_source", "unstated_names", *MEASURED_COLUMNS}
_STOPWATCHES = ("perf_counter", "perf_counter_ns", "process_time", "process_time_ns", "timeit")
SERVER_ADVICE = (
    "Start it with `services` in a --recipe file, as in "
    'toolchain = ["redis-server"] and services = ["redis-server"].'
)
_ONLY_SPEED = "only tests of speed show the fix"
_EARLY_FAILURES = 4
_MUTANTS = 8
"""How many wrong fixes each task is audited with. Each costs a short run of its tests."""
_SECONDS_WITHOUT_SERVER, _LEAST_SECONDS = 20, 3
_REFUSED = re.compile(
    r"(?m)^.*(?:[Cc]onnection refused|ECONNREFUSED|Connect call failed|Cannot assign requested address).*$"
)
_DOES_NOT_COMPILE = "the tests do not compile, even with the fix"
# What uv, go, cargo, npm and the C library say when the network or the disk fails a build.
_TRANSIENT_ERRORS = re.compile(
    r"Temporary failure in name resolution|No space left on device"
    r"|error sending request|Request failed after|operation timed out"
    r"|dial tcp|spurious network error|Could not resolve host|EAI_AGAIN|ECONN(RESET|REFUSED)|ETIMEDOUT"
)
_STOPWATCH = re.compile(
    r"\btime\.Since\(|\.elapsed\(\)|performance\.now|hrtime|nanoTime|steady_clock|\bclock\(\)"
)


class Reason(StrEnum):
    """The reasons for a rejection that decide what `mine` does next. Journals store the values."""

    NO_TEST_RUNS = "no test runs"
    NEEDS_SERVER = "the tests need a server"
    PASSES_UNFIXED = "the tests pass without the fix"
    BUILD_TIMED_OUT = f"out of time while {_BUILDING}"


@dataclass
class _Candidate:
    """The candidate that a thread is working on."""

    name: str
    backend: StoppableBackend
    phase: str = "starting"


_current = ContextVar[_Candidate | None]("candidate", default=None)


def enter_phase(phase: str) -> None:
    """Log the next phase of this thread's candidate, or raise if its time is up."""
    if (candidate := _current.get()) and phase != candidate.phase:
        candidate.backend.check()
        candidate.phase = phase
        log.info("%s: %s", candidate.name, phase)


def why_held(task: Task) -> str:
    """Say why a validated task is not fit for training. For one that is, give an empty string."""
    return NO_EXAMPLE if not task.problem_statement else HARDCODABLE if task.hardcodable else ""


def outcome_of(candidate: str, task: Task) -> Outcome:
    if reason := why_held(task):
        return Outcome(candidate=candidate, stage=STATEMENT, reason=f"held: {reason}", held=task)
    return Outcome(candidate=candidate, task=task)


def function_of(test_id: str) -> str:
    """Strip the parameters from a test's id."""
    path, separator, name = test_id.partition("::")
    return path + separator + name.partition("[")[0]


def timed_tests(path: str, file: Blob) -> set[str]:
    """Give the ids of the test functions that read a stopwatch, directly or through the file's helpers."""
    if not any(name.encode() in file.data for name in _STOPWATCHES):
        return set()
    module = parse_python(file.data) or ast.Module([], [])
    functions = [node for node in ast.walk(module) if isinstance(node, Function)]
    uses = {node: set(re.findall(r"\w+", ast.dump(node))) for node in functions}
    timed: set[ast.stmt] = set()
    names = set(_STOPWATCHES)
    while more := {node for node in functions if node not in timed and uses[node] & names}:
        timed |= more
        names |= {node.name for node in more}
    return {f"{path}::{name}" for name, node, _ in tests_in(module) if node in timed}


def tests_in(module: ast.Module) -> Iterator[tuple[str, ast.stmt, ast.ClassDef | None]]:
    """Yield each test function's name within its file, its node, and its class if it has one."""
    for top in module.body:
        owner = top if isinstance(top, ast.ClassDef) else None
        for node in owner.body if owner else [top]:
            if isinstance(node, Function) and node.name.startswith("test"):
                yield f"{owner.name}::{node.name}" if owner else node.name, node, owner


@contextmanager
def rejecting_failed_builds() -> Iterator[None]:
    """Turn a failed build into a rejection. If the network or the disk failed, it stays an error to retry."""
    try:
        yield
    except BuildError as error:
        if isinstance(error, SourceUnavailable) or _TRANSIENT_ERRORS.search(str(error)):
            raise
        raise CandidateRejected(BUILD, f"{_failed_step(error)} failed", str(error)) from error


def _failed_step(error: BaseException | None) -> str:
    """Name the build step that an error goes back to."""
    while error:
        if isinstance(error, StepFailed) and error.doing:
            return error.doing[0].lower() + error.doing[1:]
        error = error.__cause__
    return "it"


def _timed_among(names: Sequence[str], prepared: PreparedTask) -> set[str]:
    files = prepared.files_with_tests
    if prepared.runner.has_pytest_ids:
        paths = set(map(file_of, names))
        timed = {name for path in paths if path in files for name in timed_tests(path, files[path])}
        return {name for name in names if function_of(name) in timed}
    index = TestIndex(files, prepared.language)
    if not any(_STOPWATCH.search(files[path].data.decode(errors="replace")) for path in index.paths):
        return set()
    return {name for name in names if (test := index.named(name)) and _STOPWATCH.search(test.text)}


def _without_timed_tests(found: Validation, prepared: PreparedTask) -> Validation:
    """Drop the tests that read a stopwatch. They may pass here, and fail a right patch on a busy machine."""
    timed = _timed_among(found.fail_to_pass + found.pass_to_pass, prepared)
    fixed = tuple(name for name in found.fail_to_pass if name not in timed)
    kept = tuple(name for name in found.pass_to_pass if name not in timed)
    if not fixed:
        raise CandidateRejected(TESTS, _ONLY_SPEED)
    return found.model_copy(update={"fail_to_pass": fixed, "pass_to_pass": kept})


def _evidence(prepared: PreparedTask, fix: Sequence[FileChange], message: str) -> Evidence:
    language, has_pytest_ids = prepared.language, prepared.runner.has_pytest_ids
    return Evidence(
        prepared.task.repo,
        prepared.baseline,
        fix,
        message=message,
        language=language,
        has_pytest_ids=has_pytest_ids,
    )


@dataclass(frozen=True, kw_only=True)
class _ImpatientSession(TestSession):
    """A session that has run the tests with the fix, and waits only a little longer for them without it."""

    first_suite: Suite
    first_run: TestRun
    seconds: float
    hanging: frozenset[str] = frozenset()
    """The tests that have hung without the fix once, and are not waited for again."""

    def reference(self, runner: Runner, suite: Suite | None = None, attempt: int = 0) -> TestRun:
        is_first = (runner, suite, attempt) == ("structured", self.first_suite, 0)
        return self.first_run if is_first else super().reference(runner, suite, attempt)

    def run(
        self,
        runner: Runner,
        files: GradedFiles,
        suite: Suite | None = None,
        attempt: int = 0,
        *,
        remember: bool = False,
        decisive: tuple[str, ...] = (),
    ) -> TestRun:
        seconds = min(self.limits.test_timeout, _LEAST_SECONDS + math.ceil(2 * self.seconds))
        limits = replace(self.limits, test_timeout=seconds)
        hurried = TestSession(self.prepared, self.backend, limits, self.cache)
        if suite is None and self.hanging:
            others = tuple(name for name in listed_tests(self.prepared.task) if name not in self.hanging)
            suite = replace(self.suite(others or (min(self.hanging),)), listed=())
        return hurried.run(runner, files, suite, attempt, remember=remember, decisive=decisive)


def _run_with_fix(prepared: PreparedTask, backend: str | Backend) -> _ImpatientSession:
    """Run the tests with the fix, and stop early if they wait for a server, which takes seconds a test."""
    session = TestSession(prepared, backend, Limits(), cache=False)
    suite = session.suite(())

    can_stop, start = prepared.runner.runs_pytest_directly and bool(suite.files), time.monotonic()
    probe = replace(suite, args=(*suite.args, f"--maxfail={_EARLY_FAILURES}")) if can_stop else suite
    run = session.reference("structured", probe)
    if run.killed and run.compile_error and prepared.locked_recipe.services:
        raise CandidateRejected(BUILD, "a service does not start", run.compile_error)
    if can_stop and run.tests and not run.ran:
        spent, start = math.ceil(time.monotonic() - start), time.monotonic()
        if refusals := _refused_connections(run):
            brief = replace(session, limits=Limits(grading_timeout=2 * spent + _SECONDS_WITHOUT_SERVER))
            run = brief.run("structured", brief.reference_files, suite)
            if run.cut_short:
                raise CandidateRejected(TESTS, Reason.NEEDS_SERVER, refusals[0])
        else:
            run = session.reference("structured", suite)
    seconds = time.monotonic() - start
    return _ImpatientSession(
        prepared, backend, session.limits, cache=False, first_suite=suite, first_run=run, seconds=seconds
    )


def _refused_connections(run: TestRun) -> list[str]:
    """List each test that found nothing listening at an address, with the line of output that says so."""
    failed = {name: x.message for name, x in (run.collectors | run.tests).items() if not x.passed}
    outputs = failed if run.tests else {"": run.console}
    found = {name and f"{name}: ": _REFUSED.findall(text) for name, text in outputs.items()}
    return [label + lines[-1].removeprefix("E ").strip() for label, lines in found.items() if lines]


def _require_hang(impatient: TestSession, name: str) -> None:
    """Reject a test that was only slow: under grading's longer limit, it would pass with any patch."""
    enter_phase("waiting out a test that hangs without the fix")
    patient = TestSession(impatient.prepared, impatient.backend, Limits(), cache=False)
    alone = replace(patient.suite((name,)), listed=())
    run = patient.run("structured", files_to_grade(patient.prepared, ()), alone)
    if run.result_of(name).passed:
        raise CandidateRejected(TESTS, _ONLY_SPEED, f"{name} passes without the fix, but slowly.")


@dataclass(frozen=True, eq=False)
class CandidateValidator:
    """Builds a candidate's snapshot, runs its tests with and without the fix, and writes its statement."""

    _backend: str | Backend
    writer: Writer
    timeout: float
    """The seconds that one candidate may take."""

    @property
    def backend(self) -> str | Backend:
        candidate = _current.get()
        return candidate.backend if candidate else self._backend

    @contextmanager
    def working_on(self, name: str) -> Iterator[None]:
        """Hold a candidate to `timeout`. Then its sandboxes are closed, no more start, and it is rejected."""
        candidate, expired = _Candidate(name, StoppableBackend(self._backend)), threading.Event()

        def expire() -> None:
            expired.set()
            candidate.backend.stop()

        timer, token = threading.Timer(self.timeout, expire), _current.set(candidate)
        timer.daemon = True
        timer.start()
        try:
            yield
        except RepairGymError:
            # Whatever failed after its sandbox was closed says nothing of the candidate.
            if not expired.is_set():
                raise
        else:
            if not expired.is_set():
                return
        finally:
            _current.reset(token)
            timer.cancel()
            timer.join()
        detail = f"It was stopped after {self.timeout:g} seconds. A higher --timeout tries it again."
        reason = f"out of time while {candidate.phase}"
        raise CandidateRejected(TIMEOUT, reason, detail)

    def prepared(self, task: Task) -> PreparedTask:
        enter_phase(_BUILDING)
        with rejecting_failed_builds():
            if self.writer.llm:
                task = with_working_recipe(task, self.writer.llm, self.backend)
            return prepare(task, self.backend)

    def validate(
        self, base: Task, fix: Sequence[FileChange], tests: Sequence[FileChange], message: str
    ) -> Task:
        """Make a task on the snapshot `base`, if `tests` fail without `fix` and pass with it."""
        base = self.prepared(base).task
        task = base.model_copy(update={"patch": write_diff(fix), "test_patch": write_diff(tests)})
        try:
            # A copy, for which no earlier run of the fix is remembered.
            prepared = replace(prepare(task, self.backend))
        except InputError as error:  # Installing has rewritten a file that the change edits.
            raise CandidateRejected(TESTS, "it does not apply to the built snapshot", str(error)) from error
        enter_phase("running the tests with the fix")
        session = _run_with_fix(prepared, self.backend)
        enter_phase("running the tests without the fix")
        before = run_unfixed(session)
        results = [*before.tests.values(), *before.collectors.values()]
        if before.tests and all(result.passed or result.status in NOT_RUN for result in results):
            raise CandidateRejected(TESTS, Reason.PASSES_UNFIXED)
        enter_phase("validating")
        # Once with every test of the hidden files, and once more with those that are then listed.
        hanging = frozenset(name for name, result in before.tests.items() if result.status == "timeout")
        found = validate_task(replace(session, hanging=hanging), 1, before)
        refusals = _refused_connections(session.first_run)
        if found.fault is Fault.FIX_BREAKS_A_TEST:
            raise CandidateRejected(TESTS, "the fix breaks a test", found.reason)
        if refusals and found.outcome != "valid":
            raise CandidateRejected(TESTS, Reason.NEEDS_SERVER, refusals[0])
        if found.fault is Fault.NO_TEST_RUNS:
            reason = _DOES_NOT_COMPILE if before.compile_error else Reason.NO_TEST_RUNS
            raise CandidateRejected(TESTS if before.tests else BUILD, reason, found.reason)
        if found.outcome != "valid":
            raise CandidateRejected(TESTS, "the tests fail with the fix too", found.reason)
        if flaky := found.passing_without_fix:
            raise CandidateRejected(TESTS, "a test is flaky", f"{flaky[0]} can pass without the fix.")
        found = _without_timed_tests(found, prepared)
        if hanging.issuperset(found.fail_to_pass):
            _require_hang(session, found.fail_to_pass[0])
        if refusals:
            log.warning("%s leaves out tests that need a server. %s", task.instance_id, SERVER_ADVICE)
        return self._with_statement(replace(prepared, task=with_lists(task, found)), before, message)

    def restate(self, held: Task) -> Task:
        """Write anew the statement of a task that has been validated."""
        message = str(getattr(held, _MESSAGE, ""))
        row = held.model_dump(exclude_unset=True, exclude={*_WRITTEN, _MESSAGE})
        prepared = self.prepared(Task.model_validate(row | {"problem_statement": ""}))
        enter_phase("running the tests without the fix")
        before = run_unfixed(TestSession(prepared, self.backend, Limits(), cache=False))
        return self._with_statement(prepared, before, message)

    def _with_statement(self, prepared: PreparedTask, before: TestRun, message: str) -> Task:
        """Fill in the statement and the audit's columns. With no statement to be had, it is left empty."""
        enter_phase("writing the statement")
        task, fix = prepared.task, prepared.reference
        failures = {
            name: (name not in before.tests and before.compile_error) or before.result_of(name).message
            for name in task.fail_to_pass
        }
        evidence = replace(
            _evidence(prepared, fix, message),
            tests=prepared.hidden_tests,
            failures=failures,
            compile_error=before.compile_error,
        )
        session = TestSession(prepared, self.backend, Limits(), cache=False)
        with closing(ExampleRunner(prepared, self.backend, fix)) as runner, suppress(CandidateRejected):
            task = task.model_copy(
                update=self.writer.write(evidence, runner, partial(is_hardcodable, session))
            )
        if task.problem_statement:
            enter_phase("auditing")
            session = replace(session, prepared=replace(prepared, task=task))
            task = audit_task(session, mutants=_MUTANTS, repeats=1).applied_to(task)
        return task.model_copy(update={_MESSAGE: message}) if why_held(task) else task

    def validate_with_new_test(self, base: Task, fix: Sequence[FileChange], message: str) -> Task:
        """Make a task with a test by the policy, which has two tries and is told why the first failed."""
        assert self.writer.llm, "Without a policy, a fix that has no test is filtered out."
        evidence = _evidence(self.prepared(base), fix, message)
        base = base.model_copy(update={"test_author": self.writer.author})
        test, feedback = None, ""
        for _ in range(2):
            test = write_test(self.writer.llm, evidence, test, feedback)
            try:
                return self.validate(base, fix, [test], message)
            except CandidateRejected as rejection:
                reason, detail = rejection.reason, rejection.detail
            passes = reason is Reason.PASSES_UNFIXED
            feedback = "It passes without the fix." if passes else f"It fails with the fix:\n{detail}"
        raise CandidateRejected(TESTS, f"model-written test: {reason}", detail)
