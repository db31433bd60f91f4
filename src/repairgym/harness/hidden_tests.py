"""Running a task's tests on given files, in a sandbox that no agent has touched."""

import posixpath
import secrets
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from repairgym.images.snapshot import as_entries
from repairgym.languages.python import pytest_runner
from repairgym.patches.changes import REGULAR, Blob
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.pool import pool
from repairgym.sandbox.protocol import Backend, CommandResult, Entry, Limits, Sandbox, SandboxCrashed
from repairgym.store.image import Image
from repairgym.verdict import TestResult

RUNNER_DIR = f"{RUN_DIR}/tests"
_TIMED_OUT, _KILLED = 128 + signal.SIGALRM, 128 + signal.SIGKILL
_MOST_RESTARTS = 20


@dataclass
class TestRun:
    __test__ = False

    tests: dict[str, TestResult] = field(default_factory=dict)
    collectors: dict[str, TestResult] = field(default_factory=dict)
    console: str = ""
    """Only ever used to explain a missing result."""
    timed_out: bool = False
    crashed: bool = False
    canary: TestResult | None = None

    def result_of(self, test_id: str) -> TestResult:
        if test_id in self.tests:
            return self.tests[test_id]
        # A published id that was cut at a space stands for every test that it matches.
        if matches := [result for name, result in self.tests.items() if name.startswith(f"{test_id} ")]:
            return min(matches, key=lambda result: result.passed)
        for name, result in self.collectors.items():
            if test_id.startswith((f"{name}::", f"{name}/")) or name in ("", "."):
                return result
        return TestResult("missing", self.console)


def run_driver(
    sandbox: Sandbox, inputs: Mapping[str, bytes], command: str, timeout: float
) -> tuple[CommandResult, pytest_runner.Recording]:
    sandbox.apply([Entry(f"{RUNNER_DIR}/{name}", REGULAR, 0, data) for name, data in inputs.items()])
    result = sandbox.run(command, timeout=timeout, max_output=3000)
    try:
        recorded = sandbox.read(f"{RUNNER_DIR}/{pytest_runner.RESULTS}")
    except OSError:
        recorded = b""
    return result, pytest_runner.read_recording(recorded)


def run_hidden_tests(
    backend: Backend,
    image: Image,
    limits: Limits,
    files: Mapping[str, Blob | None],
    targets: Sequence[str],
    args: Sequence[str],
) -> TestRun:
    """Put `files` into the repository and run `targets`, which are all test ids or all test files."""
    test_files = list(dict.fromkeys(map(pytest_runner.file_of, targets)))
    canary, source = pytest_runner.canary(posixpath.dirname(test_files[0]), secrets.token_hex(6))
    only = [*targets, canary] if any("::" in target for target in targets) else []
    test_files.append(pytest_runner.file_of(canary))
    run = TestRun()
    sandbox = pool().take(backend, image, limits)
    try:
        sandbox.apply(as_entries([*files.items(), (test_files[-1], Blob(source))]))
        deadline, killed_before = time.monotonic() + limits.grading_seconds, False
        # A test that hangs or crashes takes the runner with it, so the runner starts again without it.
        for _ in range(_MOST_RESTARTS):
            inputs = pytest_runner.input_files(
                args=args,
                files=test_files,
                only=only,
                done=run.tests,
                last=canary,
                test_seconds=limits.test_seconds,
            )
            command = pytest_runner.cold_command(RUNNER_DIR)
            result, recording = run_driver(sandbox, inputs, command, max(deadline - time.monotonic(), 0.001))
            run.tests |= recording.tests
            run.collectors |= recording.collectors
            run.console = pytest_runner.without_addresses(result.output.strip())
            timed_out = result.stopped_by == "time" or result.exit_code == _TIMED_OUT
            if result.exit_code == _KILLED and not result.stopped_by and not killed_before:
                killed_before = True  # Perhaps from outside; it is the patch's doing only if it repeats.
                continue
            run.timed_out |= timed_out
            run.crashed |= bool(result.stopped_by) or result.exit_code > 128
            if recording.unfinished is None:
                break
            run.tests[recording.unfinished] = ending_of(result, timed_out)
            if result.stopped_by == "time":
                break
    except (OSError, SandboxCrashed) as error:
        run.crashed, run.console = True, f"The tests could not run to their end: {error}"
    finally:
        pool().discard(sandbox)
    run.canary = run.tests.pop(canary, None)
    return run


def ending_of(result: CommandResult, timed_out: bool) -> TestResult:
    """The result of the test that was running when the runner ended."""
    if timed_out:
        return TestResult("timeout", "The test did not finish within the time limit.")
    if result.stopped_by:
        return TestResult("failed", f"The test was stopped by the {result.stopped_by} limit.")
    return TestResult("failed", f"The test ended the process with exit status {result.exit_code}.")
