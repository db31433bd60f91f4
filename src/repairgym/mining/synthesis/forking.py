"""Trying bugs with pytest, each in a fork of a process that is already running."""

import json
import math
import signal
from collections.abc import Mapping, Sequence

from repairgym.errors import PatchError
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.testing.coverage import add_plugin
from repairgym.harness.testing.running import RUNNER_DIR, run_driver
from repairgym.languages.python import pytest_runner
from repairgym.languages.python.pytest_runner import RESULTS, Recording
from repairgym.languages.python.test_names import file_of, selector
from repairgym.mining.synthesis.suite import SurveyedTest
from repairgym.mining.synthesis.trials import Trial, Trials
from repairgym.patches.changes import REGULAR, Blob
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import Backend, CommandResult, Entry, Limits, Sandbox, SandboxCrashed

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


class Forks(Trials):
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
