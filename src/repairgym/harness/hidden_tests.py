"""Running pytest on given files, in a sandbox that no agent has touched."""

import posixpath
import secrets
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from repairgym.harness.test_run import TestRun
from repairgym.images.snapshot import as_entries
from repairgym.languages.python import pytest_runner
from repairgym.languages.python.test_names import file_of
from repairgym.patches.changes import REGULAR, Blob
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.pool import pool
from repairgym.sandbox.protocol import Backend, CommandResult, Entry, Limits, Sandbox, SandboxCrashed
from repairgym.store.image import Image
from repairgym.verdict import TestResult, severity

RUNNER_DIR = f"{RUN_DIR}/tests"
_TIMED_OUT, _KILLED = 128 + signal.SIGALRM, (128 + signal.SIGKILL, 128 + signal.SIGTERM)
_MOST_RESTARTS = 20
_CONSOLE_BYTES = 100_000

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


def run_driver(
    sandbox: Sandbox, inputs: Mapping[str, bytes], command: str, timeout: float, max_output: int = 3000
) -> tuple[CommandResult, pytest_runner.Recording]:
    sandbox.apply([Entry(f"{RUNNER_DIR}/{name}", REGULAR, 0, data) for name, data in inputs.items()])
    result = sandbox.run(command, timeout=timeout, max_output=max_output)
    try:
        recorded = sandbox.read(f"{RUNNER_DIR}/{pytest_runner.RESULTS}")
    except OSError:
        recorded = b""
    return result, pytest_runner.read_recording(recorded)


def run_hidden_tests(backend: Backend, image: Image, limits: Limits, files: Files, suite: Suite) -> TestRun:
    run = TestRun()
    with fresh_sandbox(backend, image, limits, run) as sandbox:
        deadline = time.monotonic() + limits.grading_seconds
        sandbox.apply(as_entries(files.items()))
        if suite.set_up:
            if not _set_up(sandbox, suite.set_up, limits, run):
                return run
            # Setting up runs the patch's build code, which must not have the last word on the tests.
            sandbox.apply(as_entries(x for x in files.items() if _differs(sandbox, *x)))
        run_to_the_end(sandbox, suite, limits, deadline, run)
    return run


def _set_up(sandbox: Sandbox, script: str, limits: Limits, run: TestRun) -> bool:
    inputs = {"set-up.sh": f"{script}\nexport -p > {RUNNER_DIR}/env\n".encode(errors="replace")}
    result, _ = run_driver(sandbox, inputs, f"bash {RUNNER_DIR}/set-up.sh", limits.grading_seconds, 20_000)
    run.console = result.output
    note_ending(run, result, result.exit_code)
    return not (result.exit_code or result.stopped_by)


def _differs(sandbox: Sandbox, path: str, blob: Blob | None) -> bool:
    try:
        return blob is None or sandbox.read(path) != blob.data
    except OSError:
        return True


def run_to_the_end(sandbox: Sandbox, suite: Suite, limits: Limits, deadline: float, run: TestRun) -> None:
    """A test that hangs or crashes takes the runner with it, so the runner starts again without it."""
    canary, files = "", list(suite.files)
    if files:
        canary, source = pytest_runner.canary(posixpath.dirname(files[0]), secrets.token_hex(6))
        files.append(file_of(canary))
        sandbox.apply(as_entries([(files[-1], Blob(source))]))
    command = pytest_runner.cold_command(RUNNER_DIR)
    if suite.set_up:
        command = f". {RUNNER_DIR}/env 2>/dev/null; {command}"
    for _ in range(_MOST_RESTARTS):
        inputs = pytest_runner.input_files(
            args=suite.args,
            files=files,
            only=suite.only,
            done=run.tests,
            last=canary,
            test_seconds=limits.test_seconds,
        )
        seconds = max(deadline - time.monotonic(), 0.001)
        result, recording = run_driver(sandbox, inputs, command, seconds, _CONSOLE_BYTES)
        run.tests |= recording.tests
        run.collectors |= recording.collectors
        run.console += result.output
        timed_out = note_ending(run, result, result.exit_code)
        if recording.unfinished is None:
            break
        run.tests[recording.unfinished] = ending_of(result, timed_out)
        if run.cut_short:
            break
    canaries = {name: run.tests.pop(name) for name in list(run.tests) if file_of(name) == file_of(canary)}
    run.canary = min(canaries.values(), key=severity) if canary in canaries else None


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
        return TestResult("timeout", "The test did not finish within the time limit.")
    if result.stopped_by:
        return TestResult("failed", f"The test was stopped by the {result.stopped_by} limit.")
    return TestResult("failed", f"The test ended the process with exit status {result.exit_code}.")
