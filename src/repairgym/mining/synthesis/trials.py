"""Tries one bug after another in a warm sandbox: in forks of pytest, or by rebuilding under any other
runner.
"""

import json
import math
import signal
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from pydantic import BaseModel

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
from repairgym.verdict import TestResult

# One of a project's tests, and the sandbox that runs them.


class SurveyedTest(BaseModel):
    id: str
    seconds: float
    """Beyond pytest, those of a whole run, with the compiling of every source."""
    definitions: tuple[tuple[str, str], ...]
    """Each file and qualified name that defines it. A doctest has none, nor has any test beyond pytest."""
    steady: bool = False
    """It passed forwards, backwards and as graded. No other test is ever listed in a task."""


def whole_suite(prepared: PreparedTask) -> Suite:
    return Suite(args=prepared.test_args, set_up=as_script(prepared.rebuild))


def start_sandbox(prepared: PreparedTask, backend: Backend, limits: Limits) -> Sandbox:
    """Starts one with the services running. Raises BuildError if they fail, which is then no bug's doing."""
    with ExitStack() as on_failure:
        sandbox = with_services(backend.start(prepared.image, limits), prepared.locked_recipe)
        on_failure.callback(sandbox.close)
        if failure := service_failure(sandbox):
            raise BuildError(failure.output.strip())
        on_failure.pop_all()
    return sandbox


# A warm sandbox in which one bug after another meets some of the tests.


_EMPTY_TMP = Entry("/tmp", stat.S_IFDIR | 0o1777, 0, b"")


@dataclass(frozen=True)
class Trial:
    tests: Mapping[str, TestResult]
    """In the order in which they ran."""
    import_error: str = ""
    overran: bool = False
    """A test met a limit, or ended the process."""
    swapped: bool = False
    compile_error: str = ""

    @property
    def failed(self) -> list[str]:
        return [name for name, result in self.tests.items() if result.status in ("failed", "error")]

    @property
    def passed(self) -> set[str]:
        return {name for name, result in self.tests.items() if result.passed}


class BugRunner(ABC):
    """The sandbox starts at the first run, and again after a `close`."""

    def __init__(self, prepared: PreparedTask, backend: Backend, suite: Sequence[SurveyedTest]) -> None:
        self._prepared, self._backend, self._suite = prepared, backend, suite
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
        """With `files` in place of the snapshot's, until `stop_at` tests have failed. `tracebacks` are ids.

        With `swap`, the new code replaces that of functions already imported, if it can. That is only right
        if no changed statement runs on import. Otherwise the project is imported anew, as in grading.
        """

    def is_the_bugs_doing(self, trial: Trial) -> bool:
        """False if the way in which the trial ran may have made it fail, so that it must run again."""
        return True

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        self._sandbox = None

    def _ready(self, files: Files, swap: bool = False) -> Sandbox:
        """None of the new code has run yet, so a failure here is no verdict on it."""
        is_new = self._sandbox is None
        try:
            self._sandbox = self._sandbox or start_sandbox(self._prepared, self._backend, Limits())
            self._set_up(self._sandbox, is_new, swap)
            self._sandbox.apply(as_entries(files.items()))
        except (OSError, SandboxCrashed) as error:
            self.close()
            if is_new:
                raise SandboxError(f"A sandbox failed before any bug ran in it: {error}") from error
            return self._ready(files, swap)
        return self._sandbox

    def _set_up(self, sandbox: Sandbox, is_new: bool, swap: bool) -> None:  # noqa: B027 - only pytest has any.
        """What a run needs done while the files are still the snapshot's."""

    def _tidy(self, sandbox: Sandbox) -> None:
        """Build products stay. A file that comes back is dated now, so that they are made again."""
        changes, left_out = workspace_changes(sandbox, self._prepared)
        undone = [*((change.path, change.old) for change in changes), *((path, None) for path in left_out)]
        sandbox.apply([*as_entries(undone), _EMPTY_TMP])


# Trying bugs with pytest, each in a fork of a process that is already running.


_COLLECTED = f"{RUN_DIR}/collected"
_CANNOT_SWAP = 99
_ASK = f"""
read -r server < {_COLLECTED}/server && kill -0 "$server" || exit {_CANNOT_SWAP}
echo > {_COLLECTED}/requests
read -r code < {_COLLECTED}/replies || exit {_CANNOT_SWAP}
exit "$code"
"""
_LEAST_CPU_SECONDS, _LEAST_SECONDS = 0.3, 10
_SLOWDOWN = 5


class ForkServerRunner(BugRunner):
    """Each run is a fork: of a process that has pytest imported, or of one that has collected `suite`."""

    def __init__(self, prepared: PreparedTask, backend: Backend, suite: Sequence[SurveyedTest]) -> None:
        super().__init__(prepared, backend, suite)
        self._args: tuple[str, ...] = ()
        self._has_collected, self._trusts_swaps = False, True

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
            return Trial({}, overran=True)
        if result.stopped_by:
            self.close()
        if result.stopped_by or recording.unfinished or result.exit_code > 128:
            return Trial(recording.tests, overran=True)
        errors = [x.message or name for name, x in recording.collectors.items() if x.status == "error"]
        if not (errors or recording.tests):
            errors.append(result.output or "No test ran.")
        return Trial(recording.tests, next(iter(errors), ""), swapped=bool(swapped))

    def is_the_bugs_doing(self, trial: Trial) -> bool:
        """Whether what failed after a swap passes without it. If not, nothing is swapped from now on."""
        failed = set(trial.failed)
        if trial.swapped and (tests := [test for test in self._suite if test.steady and test.id in failed]):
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
        inputs = pytest_runner.input_files(args=args, files=_files_of(self._suite))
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
            sandbox.write(copy, self._prepared.baseline[path].data)
        rank = {path: at for at, path in enumerate(_files_of(tests))}
        position = {test.id: at for at, test in enumerate(self._suite)}
        names = sorted((test.id for test in tests), key=lambda x: (rank[file_of(x)], position[x]))
        request = {"originals": originals, "tests": names, "options": options, "test_timeout": seconds}
        sandbox.write(f"{_COLLECTED}/trial.json", json.dumps(request).encode())
        sandbox.write(f"{_COLLECTED}/{RESULTS}", b"")
        result = sandbox.run(_ASK, timeout=Limits().grading_timeout)
        if result.exit_code == _CANNOT_SWAP:
            return None
        return result, pytest_runner.read_recording(sandbox.read(f"{_COLLECTED}/{RESULTS}"))


def _files_of(tests: Sequence[SurveyedTest]) -> list[str]:
    """In the order in which grading runs them."""
    return list(dict.fromkeys(file_of(test.id) for test in tests))


# Trying bugs with any runner but pytest: in a warm sandbox, whose build tool compiles only what changed.


_LEAST_REBUILD_SECONDS, _REBUILD_SLOWDOWN = 10, 3


class RebuildRunner(BugRunner):
    """Each run goes through the code that grading uses."""

    def run(self, files: Mapping[str, Blob], tests: Sequence[SurveyedTest], **_: object) -> Trial:
        """These runners swap nothing, give every message, and run to the end."""
        runner, names, whole = self._prepared.runner, [test.id for test in tests], whole_suite(self._prepared)
        only = tuple(dict.fromkeys(map(runner.selector, names)))
        run = self._run(files, Suite(tuple(runner.files_of(names, {})), only, whole.args, whole.set_up))
        found = {name: run.tests[name] for name in names if name in run.tests}
        if run.timed_out or run.compile_error:
            return Trial(found, overran=run.timed_out, compile_error=run.compile_error)
        errors = [x.message or place for place, x in run.collectors.items() if x.status == "error"]
        is_cut_off = len(found) < len(names) and (errors or not found)
        return Trial(found, next(iter(errors), run.ending or "No test ran.") if is_cut_off else "")

    def as_the_agent(self, files: Files) -> TestRun:
        """Whatever tests are left among `files`."""
        return self._run(files, whole_suite(self._prepared))

    def _run(self, files: Files, suite: Suite) -> TestRun:
        seconds = _LEAST_REBUILD_SECONDS + math.ceil(_REBUILD_SLOWDOWN * self._slowest)
        # One hang uses up the run's time, so that no other test is waited for.
        run, limits = TestRun(aliases={}), Limits(test_timeout=seconds, grading_timeout=seconds)
        sandbox = self._ready(files)
        try:
            if not suite.set_up or set_up(sandbox, suite.set_up, limits, run):
                runner = self._prepared.runner.with_files(files)
                run_with_restarts(sandbox, suite, limits, time.monotonic() + seconds, run, runner)
            if not (run.timed_out or run.crashed):
                self._tidy(sandbox)
                return run
        except (OSError, PatchError, SandboxCrashed):
            run.timed_out = True
        self.close()
        return run
