"""A warm sandbox in which one bug after another meets some of the tests."""

import json
import math
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from repairgym.errors import PatchError, SandboxError
from repairgym.harness.hidden_tests import RUNNER_DIR, run_driver
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.workspace_diff import workspace_changes
from repairgym.images.snapshot import as_entries
from repairgym.languages.python import pytest_runner
from repairgym.languages.python.pytest_runner import RESULTS, Recording
from repairgym.languages.python.test_names import file_of, selector
from repairgym.mining.synthesis.suite import SurveyedTest, add_plugin
from repairgym.patches.changes import REGULAR, Blob
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import Backend, CommandResult, Entry, Limits, Sandbox, SandboxCrashed
from repairgym.verdict import TestResult

_COLLECTED = f"{RUN_DIR}/collected"
_CANNOT_SWAP = 99
_ASK = f"""
read -r server < {_COLLECTED}/server && kill -0 "$server" || exit {_CANNOT_SWAP}
echo > {_COLLECTED}/requests
read -r code < {_COLLECTED}/replies || exit {_CANNOT_SWAP}
exit "$code"
"""
_EMPTY_TMP = Entry("/tmp", stat.S_IFDIR | 0o1777, 0, b"")
_LEAST_CPU_SECONDS, _LEAST_SECONDS = 0.3, 10
_SLOWDOWN = 5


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


class Trials:
    """Each run is a fork: of a process that has pytest imported, or of one that has collected `suite`."""

    def __init__(self, prepared: PreparedTask, backend: Backend, suite: Sequence[SurveyedTest]) -> None:
        self._prepared, self._backend, self._suite = prepared, backend, suite
        self._slowest = max(test.seconds for test in suite)
        self._sandbox: Sandbox | None = None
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
        """With `files` in place of the snapshot's, until `stop_at` tests have failed. `tracebacks` are ids.

        With `swap`, the new code replaces that of functions already imported, if it can. That is only right
        if no changed statement runs on import. Otherwise the project is imported anew, as in grading.
        """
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
            swapped = self._swapped(sandbox, files, tests, options, seconds) if swap else None
            result, recording = swapped or self._imported(sandbox, tests, options, seconds)
            if not result.stopped_by:
                tidy(sandbox, self._prepared)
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

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        self._sandbox, self._has_collected = None, False

    def _ready(self, files: Mapping[str, Blob], swap: bool) -> Sandbox:
        """None of the new code has run yet, so a failure here is no verdict on it."""
        is_new = self._sandbox is None
        try:
            sandbox = self._sandbox or self._start()
            if swap and not self._has_collected:
                self._collect(sandbox)
            sandbox.apply(as_entries(files.items()))
        except (OSError, SandboxCrashed) as error:
            self.close()
            if is_new:
                raise SandboxError(f"A sandbox failed before any bug ran in it: {error}") from error
            return self._ready(files, swap)
        return sandbox

    def _start(self) -> Sandbox:
        self._sandbox = self._backend.start(self._prepared.image, Limits())
        self._args = (*self._prepared.test_args, *add_plugin(self._sandbox, "trial_runner"), "-qq")
        return self._sandbox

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


def tidy(sandbox: Sandbox, prepared: PreparedTask) -> None:
    """Build products stay. A file that comes back is dated now, so that they are made again."""
    undone = [(change.path, change.old) for change in workspace_changes(sandbox, prepared)]
    sandbox.apply([*as_entries(undone), _EMPTY_TMP])


def _files_of(tests: Sequence[SurveyedTest]) -> list[str]:
    """In the order in which grading runs them."""
    return list(dict.fromkeys(file_of(test.id) for test in tests))
