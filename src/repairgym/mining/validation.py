"""Turns a fix and its tests into a task that has been validated and has a statement."""

import ast
import logging
import math
import re
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from repairgym.agents.building import with_working_recipe
from repairgym.errors import BuildError, InputError, RepairGymError
from repairgym.harness.evaluation.validation import Fault, Validation, run_unfixed, validate_task, with_lists
from repairgym.harness.prepare import PreparedTask, prepare
from repairgym.harness.protection import GradedFiles, files_to_grade
from repairgym.harness.testing.results import TestRun, listed_tests
from repairgym.harness.testing.running import Suite
from repairgym.harness.testing.session import Runner, TestSession
from repairgym.languages.braces.test_code import TestIndex
from repairgym.languages.python.conventions import file_of
from repairgym.languages.python.parsing import parse_python
from repairgym.languages.python.pytest_runner import Pytest
from repairgym.mining.fixes import BUILD, STATEMENT, TESTS, Unfit
from repairgym.mining.pipeline import TIMEOUT
from repairgym.mining.statements import Evidence, Rejected, Writer
from repairgym.mining.statements.sources import Function, bound_name
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.runs.stopping import StoppableBackend
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.task import Task
from repairgym.verdict import NOT_RUN

# The candidate that a thread is working on: its phase, which is logged, and its time limit.


log = logging.getLogger(__name__)

BUILDING = "building"


@dataclass
class _Candidate:
    name: str
    backend: StoppableBackend
    phase: str = "starting"


_current = ContextVar[_Candidate | None]("candidate", default=None)


def out_of_time(phase: str) -> str:
    return f"out of time while {phase}"


@contextmanager
def working_on(name: str, backend: str | Backend, seconds: float) -> Iterator[None]:
    """After `seconds`, closes every sandbox of `current_backend`, lets none start, and raises `Unfit`."""
    candidate, expired = _Candidate(name, StoppableBackend(backend)), threading.Event()

    def expire() -> None:
        expired.set()
        candidate.backend.stop()

    timer, token = threading.Timer(seconds, expire), _current.set(candidate)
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
    detail = f"It was stopped after {seconds:g} seconds. A higher --timeout tries it again."
    raise Unfit(TIMEOUT, out_of_time(candidate.phase), detail)


def current_backend() -> StoppableBackend | None:
    candidate = _current.get()
    return candidate.backend if candidate else None


def enter_phase(phase: str) -> None:
    if (candidate := _current.get()) and phase != candidate.phase:
        candidate.backend.check()
        candidate.phase = phase
        log.info("%s: %s", candidate.name, phase)


# Reading a test file's functions, and fitting a release's file to a fix that is only a part of it.


_STOPWATCHES = ("perf_counter", "perf_counter_ns", "process_time", "process_time_ns", "timeit")
_Edit = tuple[ast.stmt, list[str]]
"""A statement, and the lines to put in its place."""


def function_of(test_id: str) -> str:
    """The id without parameters."""
    path, separator, name = test_id.partition("::")
    return path + separator + name.partition("[")[0]


def rewritten_tests(change: FileChange) -> set[str]:
    """The ids of the test functions that are new or changed."""
    old, new = _modules(change)
    before = {name: ast.dump(node) for name, node, _ in _tests(old)}
    return {f"{change.path}::{name}" for name, node, _ in _tests(new) if before.get(name) != ast.dump(node)}


def timed_tests(path: str, file: Blob) -> set[str]:
    """The ids of the test functions that read a stopwatch, themselves or through their file's helpers."""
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
    return {f"{path}::{name}" for name, node, _ in _tests(module) if node in timed}


def with_tolerant_imports(change: FileChange) -> FileChange:
    """So that a name which does not exist yet fails the tests that use it, and not the whole file."""
    old, new = _modules(change)
    known = {text for node in old.body for _, text in _imports(node)}
    edits = [
        (node, [line for _, x in _imports(node) for line in (f"try: {x}", "except ImportError: pass")])
        for node in new.body
        if any(text not in known for _, text in _imports(node))
    ]
    return _edited(change, edits)


def without_tests(change: FileChange, unwanted: Collection[str]) -> FileChange:
    """Without those test functions, and without the new imports and helpers that only they used."""
    old, new = _modules(change)
    edits: list[_Edit] = []
    gone = [(node, owner) for name, node, owner in _tests(new) if f"{change.path}::{name}" in unwanted]
    for node, owner in gone:
        is_last = owner and node is owner.body[-1] and sum(x is owner for _, x in gone) == len(owner.body)
        edits.append((node, [" " * node.col_offset + "pass"] if is_last else []))
    known = {name for node in old.body for name in _defined(node)}
    was_used = _words(change)
    while edits:
        change = _edited(change, edits)
        module, used = _modules(change)[1], _words(change)
        emptied = {owner.name for _, owner in gone if owner} - {x.name for _, _, x in _tests(module) if x}
        unused = {x for x in was_used if used.get(x) == 1 and (was_used[x] > 1 or x in emptied)} - known
        edits = [edit for node in module.body if (edit := _without_names(node, unused, emptied))]
        if _edited(change, edits) == change:
            break
    return change


def _without_names(node: ast.stmt, unused: set[str], emptied: set[str]) -> _Edit | None:
    if not unused & set(_defined(node)):
        return None
    if isinstance(node, ast.Import | ast.ImportFrom):
        node.names = [x for x in node.names if bound_name(x) not in unused]
        return node, [ast.unparse(node)] if node.names else []
    is_test = isinstance(node, ast.ClassDef | Function) and "test" in node.name.lower()
    return None if is_test and not emptied & set(_defined(node)) else (node, [])


def _modules(change: FileChange) -> tuple[ast.Module, ast.Module]:
    old, new = (
        (blob and change.path.endswith(".py") and parse_python(blob.data)) or ast.Module([], [])
        for blob in (change.old, change.new)
    )
    return old, new


def _tests(module: ast.Module) -> Iterator[tuple[str, ast.stmt, ast.ClassDef | None]]:
    for top in module.body:
        owner = top if isinstance(top, ast.ClassDef) else None
        for node in owner.body if owner else [top]:
            if isinstance(node, Function) and node.name.startswith("test"):
                yield f"{owner.name}::{node.name}" if owner else node.name, node, owner


def _imports(node: ast.stmt) -> list[tuple[str, str]]:
    """Each name that the statement imports, with a statement for that name alone."""
    if isinstance(node, ast.Import):
        return [(bound_name(x), ast.unparse(ast.Import([x]))) for x in node.names]
    if isinstance(node, ast.ImportFrom) and node.module != "__future__":
        alone = [ast.unparse(ast.ImportFrom(node.module, [x], node.level)) for x in node.names]
        return [(bound_name(x), text) for x, text in zip(node.names, alone, strict=True)]
    return []


def _defined(node: ast.stmt) -> list[str]:
    match node:
        case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            return [name]
        case ast.Assign([ast.Name(name)]):
            return [name]
    return [name for name, _ in _imports(node)]


def _words(change: FileChange) -> dict[str, int]:
    """Counted in the text, since a fixture may be named in a string or an argument."""
    return Counter(re.findall(r"\w+", change.new.data.decode(errors="replace") if change.new else ""))


def _edited(change: FileChange, edits: list[_Edit]) -> FileChange:
    """Unchanged if the result is not Python, as when statements share a line."""
    if not (edits and change.new):
        return change
    lines = change.new.data.splitlines(keepends=True)
    for node, text in sorted(edits, key=lambda edit: -edit[0].lineno):
        start = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())]) - 1
        while not text and start and not lines[start - 1].strip():
            start -= 1
        ending = b"\r\n" if lines[start].endswith(b"\r\n") else b"\n"
        lines[start : node.end_lineno] = [line.encode() + ending for line in text]
    data = b"".join(lines)
    return FileChange(change.path, change.old, Blob(data, change.new.mode)) if parse_python(data) else change


# From a fix and its tests to a task that has been seen to hold, with its statement.


NO_TEST_RUNS = "no test runs"
NEEDS_SERVER = "the tests need a server"
SERVER_ADVICE = (
    "Start it with `services` in a --recipe file, as in "
    'toolchain = ["redis-server"] and services = ["redis-server"].'
)
_ONLY_SPEED = "only tests of speed show the fix"
_FEW_FAILURES = 4
_SECONDS_WITHOUT_SERVER, _LEAST_SECONDS = 20, 3
_REFUSED = re.compile(
    r"(?m)^.*(?:[Cc]onnection refused|ECONNREFUSED|Connect call failed|Cannot assign requested address).*$"
)
PASSES_UNFIXED = "the tests pass without the fix"
_DOES_NOT_COMPILE = "the tests do not compile, even with the fix"
_FAILS_FIXED = "the tests fail with the fix too"
_BREAKS = "the fix breaks a test"
_TRANSIENT_ERRORS = re.compile(
    r"could not be fetched from the package index|git could not read|Temporary failure in name resolution"
    r"|error sending request|Request failed after|operation timed out|No space left on device"
    r"|dial tcp|spurious network error|Could not resolve host|EAI_AGAIN|ECONN(RESET|REFUSED)|ETIMEDOUT"
)
_STOPWATCH = re.compile(
    r"\btime\.Since\(|\.elapsed\(\)|performance\.now|hrtime|nanoTime|steady_clock|\bclock\(\)"
)


@contextmanager
def building() -> Iterator[None]:
    """A build that the network or the disk has failed stays an error, and so is tried again."""
    try:
        yield
    except BuildError as error:
        if _TRANSIENT_ERRORS.search(str(error)):
            raise
        step = re.search(r"(\w+ dependencies) failed|(Running) `", str(error))
        reason = f"{step[1].lower() if step[1] else 'installing the project'} failed" if step else "it failed"
        raise Unfit(BUILD, reason, str(error)) from error


@contextmanager
def stating() -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        raise Unfit(STATEMENT, error.reason, str(error)) from error


def _timed(names: Sequence[str], prepared: PreparedTask) -> set[str]:
    files = prepared.files_with_tests
    if isinstance(prepared.runner, Pytest):
        paths = set(map(file_of, names))
        timed = {name for path in paths if path in files for name in timed_tests(path, files[path])}
        return {name for name in names if function_of(name) in timed}
    index = TestIndex(files, prepared.language)
    if not any(_STOPWATCH.search(files[path].data.decode(errors="replace")) for path in index.paths):
        return set()
    return {name for name in names if (test := index.named(name)) and _STOPWATCH.search(test.text)}


def _without_timed_tests(found: Validation, prepared: PreparedTask) -> Validation:
    """They may pass twice here, and then fail a right patch on a busy machine."""
    timed = _timed(found.fail_to_pass + found.pass_to_pass, prepared)
    fixed, kept = (
        tuple(name for name in names if name not in timed)
        for names in (found.fail_to_pass, found.pass_to_pass)
    )
    if not fixed:
        raise Unfit(TESTS, _ONLY_SPEED)
    return found.model_copy(update={"fail_to_pass": fixed, "pass_to_pass": kept})


def _evidence(prepared: PreparedTask, fix: Sequence[FileChange], message: str) -> Evidence:
    language, by_pytest = prepared.language, isinstance(prepared.runner, Pytest)
    return Evidence(
        prepared.task.repo, prepared.baseline, fix, message=message, language=language, by_pytest=by_pytest
    )


@dataclass(frozen=True, kw_only=True)
class _ImpatientSession(TestSession):
    """Has run the tests with the fix once, and without the fix waits only a little longer than that took."""

    first_suite: Suite
    first_run: TestRun
    seconds: float
    hanging: frozenset[str] = frozenset()
    """These have hung without the fix once, and are not waited for again."""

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
    ) -> TestRun:
        seconds = min(self.limits.test_timeout, _LEAST_SECONDS + math.ceil(2 * self.seconds))
        hurried = TestSession(
            self.prepared, self.backend, replace(self.limits, test_timeout=seconds), self.cache
        )
        if suite is None and self.hanging:
            others = tuple(name for name in listed_tests(self.prepared.task) if name not in self.hanging)
            suite = replace(self.suite(others or (min(self.hanging),)), listed=())
        return hurried.run(runner, files, suite, attempt, remember=remember)


def _run_with_fix(prepared: PreparedTask, backend: str | Backend) -> _ImpatientSession:
    """Raises `Unfit` early if the tests wait for a server, since clients retry for seconds in every test."""
    session = TestSession(prepared, backend, Limits(), cache=False)
    suite = session.suite(())

    can_stop, start = type(prepared.runner) is Pytest and bool(suite.files), time.monotonic()
    probe = replace(suite, args=(*suite.args, f"--maxfail={_FEW_FAILURES}")) if can_stop else suite
    run = session.reference("structured", probe)
    if run.killed and run.compile_error and prepared.locked_recipe.services:
        raise Unfit(BUILD, "a service does not start", run.compile_error)
    if can_stop and run.tests and not run.ran:
        spent, start = math.ceil(time.monotonic() - start), time.monotonic()
        if refusals := _refusals(run):
            brief = replace(session, limits=Limits(grading_timeout=2 * spent + _SECONDS_WITHOUT_SERVER))
            run = brief.run("structured", brief.reference_files, suite)
            if run.cut_short:
                raise Unfit(TESTS, NEEDS_SERVER, refusals[0])
        else:
            run = session.reference("structured", suite)
    seconds = time.monotonic() - start
    return _ImpatientSession(
        prepared, backend, session.limits, cache=False, first_suite=suite, first_run=run, seconds=seconds
    )


def _refusals(run: TestRun) -> list[str]:
    """For each test that found nothing listening at an address, its name and the line that says so."""
    said = {name: x.message for name, x in (run.collectors | run.tests).items() if not x.passed}
    lines = {
        name: _REFUSED.findall(text) for name, text in (said if run.tests else {"": run.console}).items()
    }
    return [
        f"{name}: {x[-1].removeprefix('E ').strip()}".removeprefix(": ") for name, x in lines.items() if x
    ]


def _require_hang(impatient: TestSession, name: str) -> None:
    """Grading waits longer, and a test that was only slow would let any patch resolve the task."""
    enter_phase("waiting out a test that hangs without the fix")
    patient = TestSession(impatient.prepared, impatient.backend, Limits(), cache=False)
    alone = replace(patient.suite((name,)), listed=())
    run = patient.run("structured", files_to_grade(patient.prepared, ()), alone)
    if run.result_of(name).passed:
        raise Unfit(TESTS, _ONLY_SPEED, f"{name} passes without the fix, but slowly.")


@dataclass(frozen=True, eq=False)
class CandidateValidator:
    _backend: str | Backend
    writer: Writer
    timeout: float
    """The seconds that one candidate may take."""

    @property
    def backend(self) -> str | Backend:
        return current_backend() or self._backend

    def working_on(self, candidate: str) -> AbstractContextManager[None]:
        return working_on(candidate, self._backend, self.timeout)

    def prepared(self, task: Task) -> PreparedTask:
        enter_phase(BUILDING)
        with building():
            if self.writer.asker:
                task = with_working_recipe(task, self.writer.asker, self.backend)
            return prepare(task, self.backend)

    def prove(self, base: Task, fix: Sequence[FileChange], tests: Sequence[FileChange], message: str) -> Task:
        """`base` names the snapshot. Raises `Unfit` unless `tests` fail without `fix` and pass with it."""
        base = self.prepared(base).task
        task = base.model_copy(update={"patch": write_diff(fix), "test_patch": write_diff(tests)})
        try:
            prepared = replace(prepare(task, self.backend))
        except InputError as error:  # Installing has rewritten a file that the change edits.
            raise Unfit(TESTS, "it does not apply to the built snapshot", str(error)) from error
        enter_phase("running the tests with the fix")
        session = _run_with_fix(prepared, self.backend)
        enter_phase("running the tests without the fix")
        before = run_unfixed(session)
        results = [*before.tests.values(), *before.collectors.values()]
        if before.tests and all(result.passed or result.status in NOT_RUN for result in results):
            raise Unfit(TESTS, PASSES_UNFIXED)
        enter_phase("validating")
        # Once with every test of the hidden files, and once more with those that are then listed.
        hanging = frozenset(name for name, result in before.tests.items() if result.status == "timeout")
        found = validate_task(replace(session, hanging=hanging), 1, before)
        refusals = _refusals(session.first_run)
        if refusals and found.outcome != "valid" and found.fault is not Fault.FIX_BREAKS_A_TEST:
            raise Unfit(TESTS, NEEDS_SERVER, refusals[0])
        if found.fault is Fault.NO_TEST_RUNS:
            reason = _DOES_NOT_COMPILE if before.compile_error else NO_TEST_RUNS
            raise Unfit(TESTS if before.tests else BUILD, reason, found.reason)
        if found.outcome != "valid":
            raise Unfit(
                TESTS, _BREAKS if found.fault is Fault.FIX_BREAKS_A_TEST else _FAILS_FIXED, found.reason
            )
        if found.passing_without_fix:
            raise Unfit(TESTS, "a test is flaky", f"{found.passing_without_fix[0]} can pass without the fix.")
        found = _without_timed_tests(found, prepared)
        if hanging.issuperset(found.fail_to_pass):
            _require_hang(session, found.fail_to_pass[0])
        if refusals:
            log.warning("%s leaves out tests that need a server. %s", task.instance_id, SERVER_ADVICE)
        enter_phase("writing the statement")
        failures = {
            name: (name not in before.tests and before.compile_error) or before.result_of(name).message
            for name in found.fail_to_pass
        }
        evidence = replace(
            _evidence(prepared, fix, message),
            tests=tests,
            failures=failures,
            compile_error=before.compile_error,
        )
        with stating():
            return with_lists(task, found).model_copy(update=self.writer.write(evidence))

    def prove_with_new_test(self, base: Task, fix: Sequence[FileChange], message: str) -> Task:
        """The policy has two tries at a test, and is told what was wrong with the first."""
        evidence = _evidence(self.prepared(base), fix, message)
        base = base.model_copy(update={"test_author": self.writer.author})
        with stating():
            test = self.writer.write_test(evidence)
        try:
            return self.prove(base, fix, [test], message)
        except Unfit as unfit:
            if unfit.stage == STATEMENT:
                raise
            passes = unfit.reason == PASSES_UNFIXED
            feedback = "It passes without the fix." if passes else f"It fails with the fix:\n{unfit.detail}"
        with stating():
            test = self.writer.write_test(evidence, test, feedback)
        try:
            return self.prove(base, fix, [test], message)
        except Unfit as unfit:
            if unfit.stage == STATEMENT:
                raise
            raise Unfit(TESTS, f"model-written test: {unfit.reason}", unfit.detail) from unfit
