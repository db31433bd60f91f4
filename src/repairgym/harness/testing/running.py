"""Runs tests in a sandbox, restarts the runner after a crash, and caches the results."""

import re
import secrets
import shlex
import signal
import stat
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace

from pydantic import BaseModel

from repairgym.errors import SandboxError, SetupError
from repairgym.files import content_key
from repairgym.harness.testing.results import TestRun
from repairgym.images.snapshot import as_entries
from repairgym.languages.python.pytest_runner import PYTEST, Pytest, read_recording, without_addresses
from repairgym.languages.python.unittest_runner import R2EGymUnittest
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
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.pool import pool
from repairgym.sandbox.protocol import (
    REPO_ROOT,
    Backend,
    CommandResult,
    Entry,
    Limits,
    Sandbox,
    SandboxCrashed,
)
from repairgym.store.home import Store
from repairgym.store.layers import Image
from repairgym.verdict import TestResult, severity

# Running tests on given files, in a sandbox that no agent has touched.


RUNNER_DIR = f"{RUN_DIR}/tests"
_TIMED_OUT, _KILLED = 128 + signal.SIGALRM, (128 + signal.SIGKILL, 128 + signal.SIGTERM)
MOST_RESTARTS = 20
_MOST_UNLISTED_LOST = 3
_CONSOLE_BYTES = 100_000
_TOOLCHAINS = "/opt"
_PART_OF_A_TOOLCHAIN = re.compile(r"(?!.*/__editable__).*\.(py|pth|so|[cm]?js|go|rlib|jar|h)")

Files = Mapping[str, Blob | None]
"""What to put into the sandbox, by path from the repository's root. None deletes a file."""


@dataclass(frozen=True)
class Suite:
    files: tuple[str, ...] = ()
    """With none, whatever the project's settings collect."""
    only: tuple[str, ...] = ()
    """Ids or function names. With none, every test."""
    args: tuple[str, ...] = ()
    set_up: str = ""
    """A script to run first. The tests get the variables that it exports."""
    listed: tuple[str, ...] = ()
    """The names that `only` was made from. With them, Python's runners run earlier tests too."""
    watch: Watch | None = None


def as_script(commands: Sequence[str]) -> str:
    """A recipe's commands, up to the first that fails. Empty where there are none."""
    return "\n".join(("set -e", *commands)) if commands else ""


def runner_key(runner: TestRunner) -> tuple[object, ...]:
    """What a cache of results must know of the runner, beyond the image and the suite."""
    command = asdict(runner.command) if isinstance(runner, Pytest) else runner.recipe.test_command
    return (type(runner).__name__, command, runner.recipe.test_report)


@contextmanager
def fresh_sandbox(backend: Backend, image: Image, limits: Limits, run: TestRun) -> Iterator[Sandbox]:
    """What the graded code does to it goes into `run`."""
    sandbox = pool().take(backend, image, limits)
    try:
        yield sandbox
    except (OSError, SandboxCrashed) as error:
        run.crashed = True
        run.console += f"The tests could not run to their end: {error}"
    finally:
        pool().discard(sandbox)


def _run_recorded(
    sandbox: Sandbox, inputs: Mapping[str, bytes], command: str, timeout: float, max_output: int
) -> tuple[CommandResult, bytes]:
    sandbox.apply([Entry(f"{RUNNER_DIR}/{name}", REGULAR, 0, data) for name, data in inputs.items()])
    result = sandbox.run(command, timeout=timeout, max_output=max_output)
    try:
        return result, sandbox.read(f"{RUNNER_DIR}/{RESULTS}")
    except OSError:
        return result, b""


def run_driver(
    sandbox: Sandbox,
    inputs: Mapping[str, bytes],
    command: str,
    timeout: float,
    max_output: int = 3000,
    watch: Watch | None = None,
) -> tuple[CommandResult, Recording]:
    """For a command that records results as the pytest driver does, or none."""
    result, recorded = _run_recorded(sandbox, inputs, command, timeout, max_output)
    return result, read_recording(recorded, watch)


def run_request(
    sandbox: Sandbox, runner: TestRunner, request: Request, timeout: float, max_output: int, before: str = ""
) -> tuple[CommandResult, Recording]:
    """One start of the runner, in an episode as in grading."""
    invocation = runner.invocation(request)
    inputs = {**invocation.inputs, RESULTS: b""}
    result, recorded = _run_recorded(sandbox, inputs, before + invocation.command, timeout, max_output)
    if result.stopped_by and invocation.after_limit:
        sandbox.run(invocation.after_limit, timeout=timeout)
    return result, runner.read(request, recorded, result.exit_code, result.output)


def run_hidden_tests(
    backend: Backend,
    image: Image,
    limits: Limits,
    files: Files,
    suite: Suite,
    runner: TestRunner = PYTEST,
    given: Collection[str] = (),
) -> TestRun:
    """`given` are those of `files` that come from the task."""
    run = TestRun(
        aliases=None if isinstance(runner, Pytest) else {}, last_counts=isinstance(runner, R2EGymUnittest)
    )
    with fresh_sandbox(backend, image, limits, run) as sandbox:
        deadline = time.monotonic() + limits.grading_timeout
        sandbox.apply(as_entries(files.items()))
        if suite.set_up:
            if not set_up(sandbox, suite.set_up, limits, run):
                return run
            # Setting up runs the patch's build code, which must not have the last word on the tests.
            changed = {path: blob for path, blob in files.items() if _differs(sandbox, path, blob)}
            # But a patch may hold a stale copy of what the build makes, such as JavaScript from TypeScript.
            built = set() if isinstance(runner, Pytest) else {x for x in changed.keys() - given if changed[x]}
            sandbox.apply(as_entries(x for x in changed.items() if x[0] not in built))
            files = {path: blob for path, blob in files.items() if path not in built}
        runner = runner.with_files(files)
        canaries = run_with_restarts(sandbox, suite, limits, deadline, run, runner)
        if suite.watch:
            run.observations += _rewritten(sandbox, runner.tree, given, {*(files.keys() - given), *canaries})
    return run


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
    """Runs of whole files: an unlisted test may prepare for a listed one, but cannot decide a verdict.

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
        """Whether an unlisted test ended the process. If so, what has passed in `run` is to run again."""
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
    """A test that hangs or crashes takes the runner with it, so the runner starts again without it.

    Returns the paths at which tests that must fail were written.
    """
    token = secrets.token_hex(6)
    canary = runner.canary(suite.files, token)
    if canary and canary.files:
        sandbox.apply(as_entries((path, Blob(source)) for path, source in canary.files.items()))
    before = f". {RUNNER_DIR}/env 2>/dev/null; " if suite.set_up else ""
    unlisted = UnlistedTests(suite.listed if suite.only and isinstance(runner, Pytest) else (), limits)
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
        run.canary = min(canaries.values(), key=severity)
    run.needs_no_canary = canary is None and bool(run.tests)
    if run.aliases is not None:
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
    """The result of the test that was running when the runner ended."""
    if timed_out:
        return TIMED_OUT
    if result.stopped_by:
        return TestResult("failed", f"The test was stopped by the {result.stopped_by} limit.")
    return TestResult("failed", f"The test ended the process with exit status {result.exit_code}.")


# Making a run of tests once: tried again after a failure of ours, and stored by content.


_RUNS_VERSION = 4
"""Part of every key. Raise it when the same files could give other results."""
_ATTEMPTS = 3

MakeRun = Callable[[Backend], TestRun]


class _Stored(BaseModel):
    run: TestRun


def run_key(files: Files, inputs: object, limits: Limits) -> str:
    """`inputs` is all else that the results depend on, the image aside."""
    return content_key(_RUNS_VERSION, digests(files), inputs, asdict(limits))


def cached_run(image: Image, key: str, make: MakeRun, backend: str | Backend) -> TestRun:
    """The backend is not touched where the store has the run."""
    store, kind = Store.current(), f"results/{image.id}/runs"
    if stored := store.get(kind, key, _Stored):
        return stored.run
    run = fresh_run(make, backend)
    if run.is_repeatable:
        with suppress(SetupError):  # The store may be read-only.
            store.put(kind, key, _Stored(run=run))
    return run


def fresh_run(make: MakeRun, backend: str | Backend) -> TestRun:
    started = get_backend(backend)

    def timed() -> TestRun:
        start, run = time.monotonic(), make(started)
        run.seconds = time.monotonic() - start
        return run

    for _ in range(_ATTEMPTS - 1):
        with suppress(SandboxError):
            run = timed()
            # A kill is the patch's doing only if it repeats.
            return timed() if run.killed else run
    return timed()


# The `run_tests` tool's work: the repository's own tests in the agent's sandbox, and a short report.
#
# The report is made from structured results and holds no durations or addresses, so it repeats exactly.


_IN_FULL, _BY_NAME = 5, 40
_OUTPUT, _COMPILER_OUTPUT = 3000, 6000
_DURATION = re.compile(r" in \d+\.\d+ ?s(econds)?( \(\d+:\d\d:\d\d\))?")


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
    """`command` starts pytest in place of the usual one, as for tracing."""
    if not isinstance(runner, Pytest):
        if command:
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
    """One test id, which may hold spaces in its brackets, or several targets and options."""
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
