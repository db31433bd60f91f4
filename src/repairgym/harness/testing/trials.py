"""Tries one bug after another in a warm sandbox: in forks of pytest, or by rebuilding for other runners.

A `TestSession` starts a fresh sandbox for each run, which is too slow for thousands of bugs.
"""

import json
import math
import signal
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, Field

from repairgym.errors import BuildError, PatchError, SandboxError
from repairgym.harness.grading.workspace_diff import workspace_changes
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.testing.coverage import add_plugin
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import (
    RUNNER_DIR,
    Files,
    Suite,
    as_script,
    empty_run,
    run_driver,
    run_with_restarts,
    set_up,
)
from repairgym.harness.testing.services import service_failure, with_services
from repairgym.images.snapshot import as_entries
from repairgym.languages.python import pytest_runner
from repairgym.languages.python.conventions import file_of, selector
from repairgym.languages.python.pytest_runner import RESULTS, Recording
from repairgym.patches.changes import REGULAR, Blob
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import Backend, CommandResult, Entry, Limits, Sandbox, SandboxCrashed

_EMPTY_TMP = Entry("/tmp", stat.S_IFDIR | 0o1777, 0, b"")

_COLLECTED = f"{RUN_DIR}/collected"
_CANNOT_SWAP = 99
_LEAST_CPU_SECONDS, _LEAST_SECONDS = 0.3, 10
_SLOWDOWN = 5
_LEAST_REBUILD_SECONDS, _REBUILD_SLOWDOWN = 10, 3


class SurveyedTest(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    id: str
    seconds: float
    """The test's duration. For other runners than pytest, the whole suite's, including a full rebuild."""
    definitions: tuple[tuple[str, str], ...]
    """Each file and qualified name that defines the test. Doctests and other runners' tests have none."""
    stable: bool = Field(default=False, alias="steady")
    """Whether the test passed forwards, backwards and as graded. No other is ever listed in a task."""


def whole_suite(prepared: PreparedTask) -> Suite:
    return Suite(args=prepared.test_args, set_up=as_script(prepared.rebuild))


@dataclass
class Trial(TestRun):
    """One run of some tests, with a bug or without."""

    import_error: str = ""
    aborted: bool = False
    """Whether a test met a limit, or ended the process."""
    is_lost: bool = False
    """Whether it was aborted because the sandbox failed, which need not be the fault of the code."""
    swapped: bool = False

    @property
    def failed(self) -> list[str]:
        return [name for name, result in self.tests.items() if result.status in ("failed", "error")]

    @property
    def passed(self) -> set[str]:
        return {name for name, result in self.tests.items() if result.passed}


class BugRunner(ABC):
    """Runs tests in one sandbox, which starts at the first run, and again after a `close`.

    The files of `base` count as the snapshot's. They may be a task's reference fix and hidden tests.
    """

    def __init__(
        self,
        prepared: PreparedTask,
        backend: Backend,
        suite: Sequence[SurveyedTest],
        base: Files | None = None,
    ) -> None:
        self._prepared, self._backend, self._suite, self._base = prepared, backend, suite, base or {}
        self._slowest = max(test.seconds for test in suite)
        self._sandbox: Sandbox | None = None

    @abstractmethod
    def run(
        self,
        files: Mapping[str, Blob],
        tests: Sequence[SurveyedTest],
        *,
        swap: bool = False,
        tracebacks: Sequence[str] = (),
        stop_at: int = 0,
    ) -> Trial:
        """Run `tests` with `files` in place of the snapshot's, until `stop_at` of them have failed.

        Only the ids in `tracebacks` get one. With `swap`, the new code replaces that of functions already
        imported, if it can. That is only right if no changed statement runs on import. Otherwise the project
        is imported anew, as in grading.
        """

    def is_due_to_bug(self, trial: Trial) -> bool:
        """Give False if the way in which the trial ran may have made it fail, so that it must run again."""
        return True

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        self._sandbox = None

    def _start(self) -> Sandbox:
        """Start a sandbox with the services running. Their failure is a BuildError, and no bug's fault."""
        prepared = self._prepared
        self._sandbox = with_services(self._backend.start(prepared.image, Limits()), prepared.locked_recipe)
        if failure := service_failure(self._sandbox):
            self.close()
            raise BuildError(failure.output.strip())
        if self._base:
            self._sandbox.apply(as_entries(self._base.items()))
        return self._sandbox

    def _ready(self, files: Files, swap: bool = False) -> Sandbox:
        """Give the sandbox with `files` in place.

        They have not run yet, so a failure is no verdict on them.
        """
        is_new = self._sandbox is None
        try:
            self._sandbox = self._sandbox or self._start()
            self._set_up(self._sandbox, is_new, swap)
            self._sandbox.apply(as_entries(files.items()))
        except (OSError, SandboxCrashed) as error:
            self.close()
            if is_new:
                raise SandboxError(f"A sandbox failed before any bug ran in it: {error}") from error
            return self._ready(files, swap)
        return self._sandbox

    def _set_up(self, sandbox: Sandbox, is_new: bool, swap: bool) -> None:  # noqa: B027 - only pytest has any.
        """Prepare the sandbox for a run, while its files are still the snapshot's."""

    def _tidy(self, sandbox: Sandbox) -> None:
        """Restore the snapshot's files.

        Build products stay, but restored files are dated now, to be rebuilt.
        """
        changes, left_out = workspace_changes(sandbox, self._prepared)
        undone = {x.path: x.old for x in changes} | dict.fromkeys(left_out) | dict(self._base)
        for change in changes:
            if undone[change.path] == change.new:
                del undone[change.path]
        sandbox.apply([*as_entries(undone.items()), _EMPTY_TMP])


def trial_command(folder: str) -> str:
    """Give the shell command that asks the fork server in `folder` for a trial, and exits as that did.

    It reads until the server closes the pipe. If it left sooner, on a busy machine the next command could
    open the pipe first, and take that closing for the server's death.
    """
    return f"""
read -r server < {folder}/server && kill -0 "$server" || exit {_CANNOT_SWAP}
echo > {folder}/requests
read -r -d '' code < {folder}/replies
exit "${{code:-{_CANNOT_SWAP}}}"
"""


class ForkServerRunner(BugRunner):
    """Runs each trial in a fork of a process that has imported pytest, or that has collected `suite`."""

    _args: tuple[str, ...] = ()
    _has_collected, _trusts_swaps = False, True
    checks_swaps = False
    """Whether the server notes what runs on import, so that any change may be given with `swap`."""

    def run(
        self,
        files: Mapping[str, Blob],
        tests: Sequence[SurveyedTest],
        *,
        swap: bool = False,
        tracebacks: Sequence[str] = (),
        stop_at: int = 0,
    ) -> Trial:
        swap = swap and self._trusts_swaps
        # Any test may be the first to pay for a slow import or fixture.
        expected = self._slowest + _SLOWDOWN * max(test.seconds for test in tests)
        seconds = _LEAST_SECONDS + math.ceil(expected)
        options: dict[str, object] = {
            "repairgym_cpu_seconds": _LEAST_CPU_SECONDS + expected,
            "repairgym_tracebacks": json.dumps(list(tracebacks)),
            "maxfail": stop_at,
        }
        sandbox = self._ready(files, swap)
        try:
            # A busy virtual machine can bill its page faults to a test, so the tight limit must be met twice.
            for _ in range(2):
                swapped = self._swapped(sandbox, files, tests, options, seconds) if swap else None
                result, recording = swapped or self._imported(sandbox, tests, options, seconds)
                if result.exit_code != 128 + signal.SIGPROF:
                    break
            if not result.stopped_by:
                self._tidy(sandbox)
        except (OSError, PatchError, SandboxCrashed):
            self.close()
            return Trial({}, aborted=True, is_lost=True)
        if result.stopped_by:
            self.close()
        if result.stopped_by or recording.unfinished or result.exit_code > 128:
            return Trial(recording.tests, aborted=True)
        errors = [x.message or name for name, x in recording.collectors.items() if x.status == "error"]
        if not (errors or recording.tests):
            errors.append(result.output or "No test ran.")
        return Trial(recording.tests, import_error=next(iter(errors), ""), swapped=bool(swapped))

    def is_due_to_bug(self, trial: Trial) -> bool:
        """Tell whether what failed after a swap passes without the bug. If not, stop swapping from now on."""
        failed = set(trial.failed)
        if trial.swapped and (tests := [test for test in self._suite if test.stable and test.id in failed]):
            self._trusts_swaps = len(self.run({}, tests, swap=True).passed) == len(tests)
            return self._trusts_swaps
        return True

    def _set_up(self, sandbox: Sandbox, is_new: bool, swap: bool) -> None:
        if is_new:
            self._args = (*self._prepared.test_args, *add_plugin(sandbox, "trial_runner"), "-qq")
            self._has_collected = False
        if swap and not self._has_collected:
            self._collect(sandbox)

    def _imported(
        self, sandbox: Sandbox, tests: Sequence[SurveyedTest], options: Mapping[str, object], seconds: int
    ) -> tuple[CommandResult, Recording]:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        inputs = pytest_runner.input_files(
            args=(*self._args, *flags),
            files=_files_of(tests),
            only=[selector(test.id) for test in tests],
            test_timeout=seconds,
        )
        return run_driver(sandbox, inputs, pytest_runner.warm_command(RUNNER_DIR), Limits().grading_timeout)

    def _collect(self, sandbox: Sandbox) -> None:
        args = (*self._args, f"--repairgym-serve={_COLLECTED}")
        env = {"REPAIRGYM_NOTE_CALLS": "1"} if self.checks_swaps else {}
        inputs = pytest_runner.input_files(args=args, files=_files_of(self._suite), env=env)
        sandbox.apply([Entry(f"{_COLLECTED}/{name}", REGULAR, 0, data) for name, data in inputs.items()])
        sandbox.run(pytest_runner.cold_command(_COLLECTED), timeout=Limits().grading_timeout)
        self._has_collected = True

    def _swapped(
        self,
        sandbox: Sandbox,
        files: Mapping[str, Blob],
        tests: Sequence[SurveyedTest],
        options: Mapping[str, object],
        seconds: int,
    ) -> tuple[CommandResult, Recording] | None:
        originals = {path: f"{_COLLECTED}/original-{number}" for number, path in enumerate(files)}
        for path, copy in originals.items():
            sandbox.write(copy, (self._base.get(path) or self._prepared.baseline[path]).data)
        rank = {path: at for at, path in enumerate(_files_of(tests))}
        position = {test.id: at for at, test in enumerate(self._suite)}
        names = sorted((test.id for test in tests), key=lambda x: (rank[file_of(x)], position[x]))
        request = {"originals": originals, "tests": names, "options": options, "test_timeout": seconds}
        sandbox.write(f"{_COLLECTED}/trial.json", json.dumps(request).encode())
        sandbox.write(f"{_COLLECTED}/{RESULTS}", b"")
        result = sandbox.run(trial_command(_COLLECTED), timeout=Limits().grading_timeout)
        if result.exit_code == _CANNOT_SWAP:
            return None
        return result, pytest_runner.read_recording(sandbox.read(f"{_COLLECTED}/{RESULTS}"))


def _files_of(tests: Sequence[SurveyedTest]) -> list[str]:
    """List the tests' files, in the order in which grading runs them."""
    return list(dict.fromkeys(file_of(test.id) for test in tests))


class RebuildRunner(BugRunner):
    """Runs trials with grading's own code, in a sandbox whose build tool compiles only what changed."""

    _was_lost = False

    def run(self, files: Mapping[str, Blob], tests: Sequence[SurveyedTest], **_: object) -> Trial:
        """Run `tests` to the end, with every message. These runners cannot swap code."""
        runner, names, whole = self._prepared.runner, [test.id for test in tests], whole_suite(self._prepared)
        only = tuple(dict.fromkeys(map(runner.selector, names)))
        run = self._run(files, Suite(tuple(runner.files_of(names, {})), only, whole.args, whole.set_up))
        found = {name: run.tests[name] for name in names if name in run.tests}
        if run.timed_out or run.compile_error:
            return Trial(
                found, aborted=run.timed_out, is_lost=self._was_lost, compile_error=run.compile_error
            )
        errors = [x.message or place for place, x in run.collectors.items() if x.status == "error"]
        is_cut_off = len(found) < len(names) and (errors or not found)
        error = next(iter(errors), run.ending or "No test ran.") if is_cut_off else ""
        return Trial(found, import_error=error)

    def run_remaining_tests(self, files: Files) -> TestRun:
        """Run whatever tests are left with `files` in place, as the agent would."""
        return self._run(files, whole_suite(self._prepared))

    def _run(self, files: Files, suite: Suite) -> TestRun:
        seconds = _LEAST_REBUILD_SECONDS + math.ceil(_REBUILD_SLOWDOWN * self._slowest)
        # One hang uses up the run's time, so that no other test is waited for.
        run, limits = empty_run(self._prepared.runner), Limits(test_timeout=seconds, grading_timeout=seconds)
        sandbox, self._was_lost = self._ready(files), False
        try:
            if not suite.set_up or set_up(sandbox, suite.set_up, limits, run):
                runner = self._prepared.runner.with_files(files)
                run_with_restarts(sandbox, suite, limits, time.monotonic() + seconds, run, runner)
            if not (run.timed_out or run.crashed):
                self._tidy(sandbox)
                return run
        except (OSError, PatchError, SandboxCrashed):
            run.timed_out = self._was_lost = True
        self.close()
        return run
