"""Trying bugs with any runner but pytest: in a warm sandbox, whose build tool compiles only what changed."""

import math
import time
from collections.abc import Mapping, Sequence

from repairgym.errors import PatchError
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import Files, Suite, run_to_the_end, set_up
from repairgym.mining.synthesis.suite import SurveyedTest, whole_suite
from repairgym.mining.synthesis.trials import Trial, Trials
from repairgym.patches.changes import Blob
from repairgym.sandbox.protocol import Limits, SandboxCrashed

_LEAST_SECONDS, _SLOWDOWN = 10, 3


class Rebuilds(Trials):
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
        seconds = _LEAST_SECONDS + math.ceil(_SLOWDOWN * self._slowest)
        # One hang uses up the run's time, so that no other test is waited for.
        run, limits = TestRun(aliases={}), Limits(test_timeout=seconds, grading_timeout=seconds)
        sandbox = self._ready(files)
        try:
            if not suite.set_up or set_up(sandbox, suite.set_up, limits, run):
                runner = self._prepared.runner.with_files(files)
                run_to_the_end(sandbox, suite, limits, time.monotonic() + seconds, run, runner)
            if not (run.timed_out or run.crashed):
                self._tidy(sandbox)
                return run
        except (OSError, PatchError, SandboxCrashed):
            run.timed_out = True
        self.close()
        return run
