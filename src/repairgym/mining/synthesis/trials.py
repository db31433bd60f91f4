"""A warm sandbox in which one bug after another meets some of the tests."""

import math
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from repairgym.errors import PatchError
from repairgym.harness.hidden_tests import RUNNER_DIR, run_driver
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.workspace_diff import workspace_changes
from repairgym.images.snapshot import as_entries
from repairgym.languages.python import pytest_runner
from repairgym.languages.python.test_names import file_of, selector
from repairgym.mining.synthesis.survey import SurveyedTest, add_plugin
from repairgym.patches.changes import Blob
from repairgym.sandbox.protocol import Backend, Entry, Limits, Sandbox, SandboxCrashed
from repairgym.verdict import TestResult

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

    @property
    def failed(self) -> list[str]:
        return [name for name, result in self.tests.items() if result.status in ("failed", "error")]

    @property
    def passed(self) -> set[str]:
        return {name for name, result in self.tests.items() if result.passed}


class Trials:
    """pytest stays imported, and each run is a fork that loads the project anew. Close it when done."""

    def __init__(self, prepared: PreparedTask, backend: Backend, slowest_test: float) -> None:
        self._prepared, self._backend, self._slowest_test = prepared, backend, slowest_test
        self._sandbox: Sandbox | None = None
        self._plugin: tuple[str, ...] = ()

    def run(self, files: Mapping[str, Blob], tests: Sequence[SurveyedTest], *options: str) -> Trial:
        """With `files` in place of the snapshot's. Tests are chosen and ordered as grading does it."""
        # Any test may be the first to pay for a slow import or fixture.
        expected = self._slowest_test + _SLOWDOWN * max(test.seconds for test in tests)
        limit = f"--repairgym-cpu-seconds={_LEAST_CPU_SECONDS + expected:.3f}"
        sandbox = self._sandbox or self._start()
        inputs = pytest_runner.input_files(
            args=(*self._prepared.test_args, *self._plugin, limit, "-qq", *options),
            files=list(dict.fromkeys(file_of(test.id) for test in tests)),
            only=[selector(test.id) for test in tests],
            test_seconds=_LEAST_SECONDS + math.ceil(expected),
        )
        try:
            sandbox.apply(as_entries(files.items()))
            command = pytest_runner.warm_command(RUNNER_DIR)
            result, recording = run_driver(sandbox, inputs, command, Limits().grading_seconds)
            if result.stopped_by:
                self.close()
                return Trial({}, overran=True)
            undone = [(change.path, change.old) for change in workspace_changes(sandbox, self._prepared)]
            sandbox.apply([*as_entries(undone), _EMPTY_TMP])
        except (OSError, PatchError, SandboxCrashed):
            self.close()
            return Trial({}, overran=True)
        if recording.unfinished or result.exit_code > 128:
            return Trial(recording.tests, overran=True)
        errors = [x.message or name for name, x in recording.collectors.items() if x.status == "error"]
        if not (errors or recording.tests):
            errors.append(result.output or "No test ran.")
        return Trial(recording.tests, next(iter(errors), ""))

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        self._sandbox = None

    def _start(self) -> Sandbox:
        self._sandbox = self._backend.start(self._prepared.image, Limits())
        self._plugin = add_plugin(self._sandbox, "trial_limits")
        return self._sandbox
