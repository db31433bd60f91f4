"""Trying bugs with any runner but pytest: in a warm sandbox, whose build tool compiles only what changed."""

import math
import time
from collections.abc import Mapping, Sequence

from repairgym.errors import PatchError, SandboxError
from repairgym.harness.hidden_tests import Files, Suite, run_to_the_end, set_up
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.test_run import TestRun
from repairgym.images.snapshot import as_entries
from repairgym.mining.synthesis.suite import SurveyedTest, whole_suite
from repairgym.mining.synthesis.trials import Trial, tidy
from repairgym.patches.changes import Blob
from repairgym.sandbox.protocol import Backend, Limits, Sandbox, SandboxCrashed

_LEAST_SECONDS, _SLOWDOWN = 10, 3


class Rebuilds:
    """It does for `screen` and `confirm` what `Trials` does, through the code that grading uses."""

    def __init__(self, prepared: PreparedTask, backend: Backend, suite: Sequence[SurveyedTest]) -> None:
        self._prepared, self._backend, self._suite = prepared, backend, suite
        self._seconds = _LEAST_SECONDS + math.ceil(_SLOWDOWN * max(test.seconds for test in suite))
        self._sandbox: Sandbox | None = None

    def run(
        self,
        files: Mapping[str, Blob],
        tests: Sequence[SurveyedTest],
        *,
        swap: bool = False,
        tracebacks: Sequence[str] = (),
        stop_at: int = 0,
    ) -> Trial:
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

    def is_the_bugs_doing(self, trial: Trial) -> bool:
        return True

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        self._sandbox = None

    def _run(self, files: Files, suite: Suite) -> TestRun:
        # One hang uses up the run's time, so that no other test is waited for.
        run, limits = TestRun(aliases={}), Limits(test_timeout=self._seconds, grading_timeout=self._seconds)
        sandbox = self._ready(files)
        try:
            if not suite.set_up or set_up(sandbox, suite.set_up, limits, run):
                runner = self._prepared.runner.with_files(files)
                run_to_the_end(sandbox, suite, limits, time.monotonic() + self._seconds, run, runner)
            if not (run.timed_out or run.crashed):
                tidy(sandbox, self._prepared)
                return run
        except (OSError, PatchError, SandboxCrashed):
            run.timed_out = True
        self.close()
        return run

    def _ready(self, files: Files) -> Sandbox:
        """None of the new code has run yet, so a failure here is no verdict on it."""
        is_new = self._sandbox is None
        try:
            self._sandbox = self._sandbox or self._backend.start(self._prepared.image, Limits())
            self._sandbox.apply(as_entries(files.items()))
        except (OSError, SandboxCrashed) as error:
            self.close()
            if is_new:
                raise SandboxError(f"A sandbox failed before any bug ran in it: {error}") from error
            return self._ready(files)
        return self._sandbox
