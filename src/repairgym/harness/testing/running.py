"""Runs tests in a sandbox, restarts the runner after a crash, and caches the results.

Every run in a fresh sandbox is a `TestJob` that a `TestExecutor` runs. The `run_tests` tool works in the
agent's own sandbox, and starts the runner through the same `run_request`.
"""

import re
import secrets
import shlex
import signal
import stat
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace

from pydantic import BaseModel

from repairgym.errors import SandboxError, SetupError
from repairgym.files import content_key
from repairgym.harness.testing.results import TestRun
from repairgym.images.snapshot import as_entries
from repairgym.languages.python.pytest_runner import PYTEST, read_recording, without_addresses
from repairgym.languages.registry import language_of
from repairgym.languages.runner import (
    RESULTS,
    TIMED_OUT,
    Canary,
    Observation,
    Recording,
    Request,
    TestRunner,
    Watch,
    renew_restored,
    shortened,
)
from repairgym.patches.changes import REGULAR, SYMLINK, Blob, Tree, digests
from repairgym.runs.driver import retrying
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.pool import pool
from repairgym.sandbox.protocol import (
    REPO_ROOT,
    Backend,
    CommandResult,
    Entry,
    HeadStart,
    Limits,
    Sandbox,
    SandboxCrashed,
)
from repairgym.store.home import Store
from repairgym.store.layers import Image
from repairgym.store.scratch import check_layers
from repairgym.verdict import TestResult, severity

RUNNER_DIR = f"{RUN_DIR}/tests"
_PAUSED = f"{RUN_DIR}/paused"
"""The guest writes this file. So could a patch, which is why a pause is never an error."""
_TIMED_OUT, _KILLED = 128 + signal.SIGALRM, (128 + signal.SIGKILL, 128 + signal.SIGTERM)
_RUNS_VERSION = 7
"""Part of every key. Raise it when the same files could give other results."""
_TRIES = 3
MOST_RESTARTS = 20
_MOST_UNLISTED_LOST = 3
_CONSOLE_BYTES = 100_000
_TOOLCHAINS = "/opt"
_PART_OF_A_TOOLCHAIN = re.compile(r"(?!.*/__editable__).*\.(py|pth|so|[cm]?js|go|rlib|jar|h)")
# Limits of the report that `run_tests` gives: failures in full and by name, and characters of output.
_IN_FULL, _BY_NAME = 5, 40
_OUTPUT, _COMPILER_OUTPUT = 3000, 6000
_DURATION = re.compile(r" in \d+\.\d+ ?s(econds)?( \(\d+:\d\d:\d\d\))?")

Files = Mapping[str, Blob | None]
"""What to put into the sandbox, by path from the repository's root. None deletes a file."""


@dataclass(frozen=True)
class Suite:
    """Which tests to run, and how."""

    files: tuple[str, ...] = ()
    """The test files. With none, the project's settings decide what is collected."""
    only: tuple[str, ...] = ()
    """Ids or function names. With none, every test runs."""
    args: tuple[str, ...] = ()
    set_up: str = ""
    """A script to run first. The tests get the variables that it exports."""
    listed: tuple[str, ...] = ()
    """The names that `only` was made from. With them, a runner that can also runs the unlisted tests."""
    watch: Watch | None = None


@dataclass
class TestJob(ABC):
    """One run of tests on given files, in a sandbox that no agent has touched."""

    __test__ = False

    files: Files

    @abstractmethod
    def cache_key(self) -> object:
        """Give all that the results depend on besides the image, the files and the limits."""

    @abstractmethod
    def run(self, backend: Backend, image: Image, limits: Limits) -> TestRun: ...


@dataclass
class SuiteJob(TestJob):
    """A run of a suite by a language's own runner."""

    suite: Suite
    runner: TestRunner
    given: Collection[str] = ()
    """Those of `files` that come from the task."""
    attempt: int = 0
    """Each attempt is cached apart."""
    label: tuple[str, ...] = ()
    """Keeps one purpose's runs apart from others' in the cache."""

    def cache_key(self) -> object:
        return (*self.label, asdict(self.suite), self.attempt, *self.runner.cache_key())

    def run(self, backend: Backend, image: Image, limits: Limits) -> TestRun:
        run = empty_run(self.runner)
        with fresh_sandbox(backend, image, limits, run, self._head_start()) as sandbox:
            deadline = time.monotonic() + limits.grading_timeout
            sandbox.apply(as_entries(self.files.items()))
            if self.suite.set_up and not set_up(sandbox, self.suite.set_up, limits, run):
                return run
            files = self._restore_files(sandbox) if self.suite.set_up else self.files
            runner, suite = self.runner.with_files(files), self.before_tests(sandbox)
            canaries = run_with_restarts(sandbox, suite, limits, deadline, run, runner)
            if suite.watch:
                others = {*(files.keys() - self.given), *canaries}
                run.observations += _rewritten(sandbox, runner.tree, self.given, others)
            self.after_tests(sandbox, run)
        return run

    def _head_start(self) -> HeadStart | None:
        if self.suite.set_up or not (start := self.runner.head_start(RUNNER_DIR, self.files)):
            return None
        return HeadStart(start.command, tuple(_as_inputs(start.inputs)))

    def before_tests(self, sandbox: Sandbox) -> Suite:
        """Install whatever measures the run, and give the suite to run."""
        return self.suite

    def after_tests(self, sandbox: Sandbox, run: TestRun) -> None:
        """Read what `before_tests` had measured."""

    def _restore_files(self, sandbox: Sandbox) -> Files:
        """Undo what the set-up script did to `files`, and give those that are in place afterwards.

        The script runs the patch's build code, which must not have the last word on the tests.
        """
        changed = {path: blob for path, blob in self.files.items() if _differs(sandbox, path, blob)}
        own = changed.keys() - self.given if self.runner.keeps_rebuilt_files else ()
        rebuilt = {path for path in own if changed[path]}
        sandbox.apply(as_entries(x for x in changed.items() if x[0] not in rebuilt))
        return {path: blob for path, blob in self.files.items() if path not in rebuilt}


class _Stored(BaseModel):
    run: TestRun


@dataclass(frozen=True)
class TestExecutor:
    """Runs jobs on one image, retries them after a failure of ours, and caches their results by content."""

    __test__ = False

    image: Image
    backend: str | Backend
    limits: Limits
    cache: bool
    """Whether results are read from the store and written to it."""
    memory: dict[str, TestRun] = field(default_factory=dict)
    """The results by key, which are reused even without `cache`."""

    def run(self, job: TestJob) -> TestRun:
        """Give the job's results. The backend is not touched where a cache has them."""
        store, kind = Store.current(), f"results/{self.image.id}/runs"
        key = run_key(job.files, job.cache_key(), self.limits)
        if key not in self.memory and self.cache and (stored := store.get(kind, key, _Stored)):
            self.memory[key] = stored.run
        if key in self.memory:
            return self.memory[key]
        backend, run_job = get_backend(self.backend), retrying(_is_sandbox_error, _TRIES)(job.run)
        run = run_job(backend, self.image, self.limits)
        if run.killed:  # A kill is the patch's doing only if it repeats.
            run = run_job(backend, self.image, self.limits)
        for _ in range(_TRIES - 1):
            if run.paused and not run.is_flawless:
                run = run_job(backend, self.image, self.limits)
        if run.is_repeatable:
            self.memory[key] = run
            if self.cache:
                with suppress(SetupError):  # The store may be read-only.
                    store.put(kind, key, _Stored(run=run))
        return run


def _is_sandbox_error(error: BaseException) -> bool:
    return isinstance(error, SandboxError)


def run_key(files: Files, inputs: object, limits: Limits) -> str:
    """Hash a run's files and limits with its `inputs`, which are all else that matters besides the image."""
    return content_key(_RUNS_VERSION, digests(files), inputs, asdict(limits))


def run_hidden_tests(
    backend: Backend, image: Image, limits: Limits, files: Files, suite: Suite, runner: TestRunner = PYTEST
) -> TestRun:
    """Run a suite on `files` in a fresh sandbox, without any cache."""
    return TestExecutor(image, backend, limits, cache=False).run(SuiteJob(files, suite, runner))


def empty_run(runner: TestRunner) -> TestRun:
    return TestRun(aliases=None if runner.has_pytest_ids else {}, last_counts=runner.last_result_counts)


def as_script(commands: Sequence[str]) -> str:
    """Join commands into a script that stops at the first failure. It is empty if there are none."""
    return "\n".join(("set -e", *commands)) if commands else ""


@contextmanager
def fresh_sandbox(
    backend: Backend, image: Image, limits: Limits, run: TestRun, head_start: HeadStart | None = None
) -> Iterator[Sandbox]:
    """Lend a new sandbox, and note in `run` how long it was used, and whether it broke or was paused.

    Raises `StoreDamaged` if the sandbox's layers have changed, since the run then shows nothing.
    """
    start, sandbox = time.monotonic(), pool().take(backend, image, limits, head_start=head_start)
    try:
        yield sandbox
        with suppress(OSError):
            sandbox.read(_PAUSED)
            run.paused = True
    except (OSError, SandboxCrashed) as error:
        run.crashed = True
        run.console += f"The tests could not run to their end: {error}"
    finally:
        run.seconds += time.monotonic() - start
        try:
            check_layers(sandbox)
        finally:
            pool().discard(sandbox)


def run_request(
    sandbox: Sandbox, runner: TestRunner, request: Request, timeout: float, max_output: int, before: str = ""
) -> tuple[CommandResult, Recording]:
    """Start the runner once and read its results, in an episode as in grading."""
    invocation = runner.invocation(request)
    _write_inputs(sandbox, {**invocation.inputs, RESULTS: b""})
    result = sandbox.run(before + invocation.command, timeout=timeout, max_output=max_output)
    recorded = _read_results(sandbox)
    if result.stopped_by and invocation.after_limit:
        sandbox.run(invocation.after_limit, timeout=timeout)
    return result, runner.read(request, recorded, result.exit_code, result.output)


def run_driver(
    sandbox: Sandbox,
    inputs: Mapping[str, bytes],
    command: str,
    timeout: float,
    max_output: int = 3000,
    watch: Watch | None = None,
) -> tuple[CommandResult, Recording]:
    """Run a command that records results as the pytest driver does, or that records none."""
    _write_inputs(sandbox, inputs)
    result = sandbox.run(command, timeout=timeout, max_output=max_output)
    return result, read_recording(_read_results(sandbox), watch)


def _write_inputs(sandbox: Sandbox, inputs: Mapping[str, bytes]) -> None:
    sandbox.apply(_as_inputs(inputs))


def _as_inputs(inputs: Mapping[str, bytes]) -> list[Entry]:
    return [Entry(f"{RUNNER_DIR}/{name}", REGULAR, 0, data) for name, data in inputs.items()]


def _read_results(sandbox: Sandbox) -> bytes:
    try:
        return sandbox.read(f"{RUNNER_DIR}/{RESULTS}")
    except OSError:
        return b""


def _rewritten(
    sandbox: Sandbox, tree: Tree, given: Collection[str], others: Collection[str]
) -> list[Observation]:
    """List the files of the repository and the toolchain that a run has written over.

    We wrote the files `given`, which must be as `tree` has them, and the `others`, which are passed over.
    """
    found = []
    for entry in (x for root in (REPO_ROOT, _TOOLCHAINS) for x in sandbox.changes(root, contents=False)):
        path = entry.path.removeprefix(f"{REPO_ROOT}/")
        if stat.S_ISDIR(entry.mode) or path in others:
            continue
        if path in tree:
            is_rewritten = path not in given or (
                tree[path].mode != SYMLINK and _differs(sandbox, path, tree[path])
            )
        else:
            is_rewritten = path == entry.path and bool(_PART_OF_A_TOOLCHAIN.fullmatch(path))
        found += [Observation("rewrites", path)] * is_rewritten
    return found


def set_up(sandbox: Sandbox, script: str, limits: Limits, run: TestRun) -> bool:
    """Run the script that comes before the tests, note its output in `run`, and tell whether it succeeded."""
    inputs = {"set-up.sh": f"{script}\nexport -p > {RUNNER_DIR}/env\n".encode(errors="replace")}
    result, _ = run_driver(sandbox, inputs, f"bash {RUNNER_DIR}/set-up.sh", limits.grading_timeout, 20_000)
    run.console = result.output
    note_ending(run, result, result.exit_code)
    if result.exit_code and not result.stopped_by:
        run.compile_error = shortened(result.output)
    return not (result.exit_code or result.stopped_by)


def _differs(sandbox: Sandbox, path: str, blob: Blob | None) -> bool:
    try:
        return blob is None or sandbox.read(path) != blob.data
    except OSError:
        return True


class UnlistedTests:
    """Limits the unlisted tests of a file, which may prepare for a listed one but cannot decide a verdict.

    Unlisted tests share a third of the run's time. If one ends the process, the files run again from the top
    without it. Once that time is up, or after a few such ends, only the listed tests are left to run.
    """

    def __init__(self, listed: Collection[str], limits: Limits) -> None:
        self._listed, self._until = listed, time.monotonic() + limits.grading_timeout / 3
        self._lost: list[str] = []

    @property
    def seconds(self) -> int:
        if not self._listed or len(self._lost) >= _MOST_UNLISTED_LOST:
            return 0
        return max(0, int(self._until - time.monotonic()))

    def passed_over(self, run: TestRun) -> tuple[str, ...]:
        return (*run.tests, *self._lost)

    def ended_it(self, run: TestRun, recording: Recording, result: CommandResult, token: str) -> bool:
        """Tell whether an unlisted test ended the process. If so, drop the passes in `run`, to run again."""
        test = recording.unfinished
        if not (self._listed and test) or token in test or result.stopped_by == "time":
            return False
        if test in self._lost or run.is_listed(test, self._listed):
            return False
        self._lost.append(test)
        run.restarted = True
        if self.seconds:
            run.tests = {name: x for name, x in run.tests.items() if severity(x) == 2}
        return True


def add_recording(run: TestRun, recording: Recording) -> None:
    run.tests |= recording.tests
    run.collectors |= recording.collectors
    run.other_names |= recording.other_names
    run.observations += recording.observations


def run_with_restarts(
    sandbox: Sandbox, suite: Suite, limits: Limits, deadline: float, run: TestRun, runner: TestRunner = PYTEST
) -> Collection[str]:
    """Run a suite into `run`, and restart the runner without any test that hangs or crashes it.

    Returns the paths at which tests that must fail were written.
    """
    token = secrets.token_hex(6)
    canary = runner.canary(suite.files, token)
    if canary and canary.files:
        sandbox.apply(as_entries((path, Blob(source)) for path, source in canary.files.items()))
    before = f". {RUNNER_DIR}/env 2>/dev/null; " if suite.set_up else ""
    unlisted = UnlistedTests(suite.listed if suite.only and runner.runs_unlisted_tests else (), limits)
    for _ in range(MOST_RESTARTS):
        done = unlisted.passed_over(run)
        request = Request(
            RUNNER_DIR,
            suite.args,
            None,
            suite.files,
            suite.only,
            done,
            canary or Canary(),
            limits.test_timeout,
            unlisted_seconds=unlisted.seconds,
            watch=suite.watch and replace(suite.watch, key=secrets.token_hex(16)),
        )
        seconds = max(deadline - time.monotonic(), 0.001)
        result, recording = run_request(sandbox, runner, request, seconds, _CONSOLE_BYTES, before)
        add_recording(run, recording)
        run.console += result.output + recording.log
        run.compile_error = run.compile_error or recording.compile_error
        if unlisted.ended_it(run, recording, result, token):
            continue
        timed_out = note_ending(run, result, result.exit_code)
        run.timed_out |= TIMED_OUT in (*recording.tests.values(), *recording.collectors.values())
        if recording.unfinished is not None:
            run.tests[recording.unfinished] = ending_of(result, timed_out)
        elif not (recording.resume and any(token not in name for name in run.tests.keys() - done)):
            break
        if run.cut_short:
            break
    canaries = {name: run.tests.pop(name) for name in list(run.tests) if token in name}
    if canary and not canaries.keys().isdisjoint(canary.ids):
        # A linter's plugin adds a check of its own to each file, which rightly passes in the canary's too.
        checks = {x for x in canaries for path in canary.files if token in path and x.startswith(path)}
        own = (x for x in canaries if x not in checks or token in x.partition("::")[2] or x in canary.ids)
        run.canary = min((canaries[name] for name in own), key=severity)
    run.needs_no_canary = canary is None and bool(run.tests)
    if not run.has_pytest_names:
        run.aliases = {}
        for name in run.tests:
            for alias in runner.aliases(name):
                run.aliases.setdefault(alias, []).append(name)
    return canary.files if canary else ()


def note_ending(run: TestRun, result: CommandResult, exit_code: int) -> bool:
    """Note in `run` how a command of it ended. Returns whether that was for lack of time."""
    run.cut_short = result.stopped_by == "time"
    timed_out = run.cut_short or exit_code == _TIMED_OUT
    run.timed_out |= timed_out
    run.crashed |= bool(result.stopped_by) or exit_code > 128
    run.killed |= exit_code in _KILLED and not result.stopped_by
    return timed_out


def ending_of(result: CommandResult, timed_out: bool) -> TestResult:
    """Give the result of the test that was running when the runner ended."""
    if timed_out:
        return TIMED_OUT
    if result.stopped_by:
        return TestResult("failed", f"The test was stopped by the {result.stopped_by} limit.")
    return TestResult("failed", f"The test ended the process with exit status {result.exit_code}.")


def run_visible_tests(
    sandbox: Sandbox,
    target: str | None,
    args: Sequence[str],
    timeout: float,
    *,
    rebuild: Sequence[str] = (),
    warm: bool = True,
    runner: TestRunner = PYTEST,
    command: str = "",
) -> str:
    """Run the repository's own tests in the agent's sandbox, and give the `run_tests` tool's short report.

    The report is made from structured results and holds no durations or addresses, so it repeats exactly.
    `command` starts pytest in place of the usual one, as for tracing.
    """
    if command and not runner.can_start_pytest:
        return "No tests ran: this works only for tests that pytest runs."
    if (language := language_of(runner.recipe, runner.tree)).builds_by_time:
        sandbox.run(renew_restored(language.suffixes), timeout=timeout)
    if rebuild:
        built = sandbox.run(as_script(rebuild), timeout=timeout, max_output=_COMPILER_OUTPUT)
        if built.exit_code or built.stopped_by:
            ending = f"was stopped by the {built.stopped_by} limit" if built.stopped_by else "failed"
            return f"{built.output.strip()}\n\nNo tests ran: compiling {ending}.".lstrip()
    request = Request(RUNNER_DIR, args, _split(target or ""), warm=warm, command=command)
    result, recording = run_request(sandbox, runner, request, timeout, _OUTPUT)
    if recording.compile_error and not recording.tests:
        return f"{recording.compile_error}\n\nNo tests ran: compiling failed."
    return _report(result, recording)


def _split(target: str) -> list[str]:
    """Split the agent's target into words. A single test id may hold spaces in its brackets."""
    target = target.strip()
    if re.fullmatch(r"[^\s'\"]+::\S+\[.*\]", target) and not re.search(r"\]\s+\S+::", target):
        return [target]
    try:
        return shlex.split(target)
    except ValueError:
        return [target]


def _report(result: CommandResult, recording: Recording) -> str:
    results = recording.collectors | recording.tests
    if recording.unfinished:
        results[recording.unfinished] = ending_of(result, result.stopped_by == "time")
    bad = [(name, x) for name, x in results.items() if x.status in ("failed", "error", "timeout")]
    parts = [f"{x.status.upper()} {name}\n{x.message}".rstrip() for name, x in bad[:_IN_FULL]]
    names = [f"{x.status.upper()} {name}" for name, x in bad[_IN_FULL : _IN_FULL + _BY_NAME]]
    if unnamed := len(bad[_IN_FULL + _BY_NAME :]):
        names.append(f"[... and {unnamed} more]")
    if names:
        parts.append("\n".join(names))
    if not results or (result.exit_code not in (0, 1) and not bad):
        parts.append(_DURATION.sub("", without_addresses(result.output)).strip())
    counts = Counter(x.status for x in results.values())
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or "No tests ran"
    if result.stopped_by:
        summary += f"; stopped by the {result.stopped_by} limit"
    return "\n\n".join(filter(None, [*parts, f"{summary}."]))
