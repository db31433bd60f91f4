"""Tells as cheaply as it can whether a task's hidden tests would let a variant of the reference fix pass.

Our own variants do not cheat, so they may share a sandbox, and no pass has to be challenged. Under pytest
each is tried in a fork of a process that has collected the tests, first with those that have caught others.
Otherwise each gets a fresh sandbox, as in grading.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Literal

from repairgym.errors import BuildError
from repairgym.harness.grading.regressions import Regressions
from repairgym.harness.protection import GradedFiles, files_to_grade
from repairgym.harness.testing.results import TestRun, failing_tests, listed_tests
from repairgym.harness.testing.running import Suite
from repairgym.harness.testing.session import TestSession
from repairgym.harness.testing.trials import ForkServerRunner, SurveyedTest, Trial
from repairgym.languages.python.pytest_runner import Pytest
from repairgym.patches.changes import Blob, FileChange
from repairgym.sandbox.backends import get_backend
from repairgym.verdict import severity

Result = Literal["passes", "fails", "broken"]
"""`broken` code does not compile or load, so it says nothing of the tests."""

_LEAST_SECONDS, _SLOWDOWN = 10, 4
_SLOW_SECONDS = 2
"""Below this, a run is mostly the runner's start, and choosing among the tests would save nothing."""


class HiddenTests:
    """Runs a task's listed tests with the reference fix `repeats` times, and then with any variant of it."""

    def __init__(self, session: TestSession, repeats: int) -> None:
        self.session, self.runner = session, session.runner()
        self.reference = session.reference(self.runner)
        task, runs = session.prepared.task, [self.reference]
        self._forks: _Forks | None = None
        self.flaky: list[str] = []
        is_clean = not failing_tests(task, self.reference, self.reference)
        if repeats > 1 and not (is_clean and self._start_forks(repeats - 1)):
            runs += [session.reference(self.runner, attempt=attempt) for attempt in range(1, repeats)]
        self._may_fork = repeats == 1
        failing = [set(failing_tests(task, run, run)) for run in runs]
        self.failing = sorted(set.intersection(*failing))
        """The tests that count against the reference fix in every run."""
        self.flaky = sorted(set.union(*failing).difference(self.failing))

    @cached_property
    def targets(self) -> tuple[str, ...]:
        """The listed tests that the fix should turn to passing, and that do pass with it."""
        task = self.session.prepared.task
        names = task.fail_to_pass
        if task.expected_results and not names:  # Such a row does not say which they are.
            unfixed = self._run(files_to_grade(self.session.prepared, ()), decisive=())
            names = tuple(failing_tests(task, unfixed, None))
        return tuple(x for x in names if self.reference.passes_in_part(x) and x not in self.flaky)

    def result_of(self, changes: Sequence[FileChange], *, with_regressions: bool = True) -> Result:
        """Give what grading would say of a patch, leaving out the tests that are failing or flaky anyway."""
        prepared = self.session.prepared
        files = files_to_grade(prepared, changes)
        if self._may_fork:
            self._may_fork = False
            self._start_forks(1)
        result = self._forks and self._forks.result_of(files)
        if not result:
            result = "fails" if self._fails_a_target(files) else self._judged(self._run(files, self._passing))
        if result == "passes" and with_regressions and prepared.task.counts_regressions:
            _, broken = self._regressions.broken_by(files, self.reference, only_old=True)
            return "fails" if broken else result
        return result

    def close(self) -> None:
        if self._forks:
            self._forks.close()

    @cached_property
    def _regressions(self) -> Regressions:
        return Regressions(self.session, self.runner)

    @property
    def _passing(self) -> tuple[str, ...]:
        """The reported tests behind the listed names that pass with the fix, in the order of their run."""
        return self._tests_behind(
            [x for x in listed_tests(self.session.prepared.task) if x not in self.flaky]
        )

    def _tests_behind(self, names: Sequence[str]) -> tuple[str, ...]:
        matches = {test for name in names for test in self.reference.matches(name)}
        return tuple(test for test, x in self.reference.tests.items() if test in matches and x.passed)

    @cached_property
    def _impatient(self) -> TestSession:
        """A session that waits little for code that hangs. Its limits are round, since they key the cache."""
        limits = self.session.limits
        seconds = 2 ** math.ceil(math.log2(_LEAST_SECONDS + _SLOWDOWN * self.reference.seconds))
        shorter = {x: min(getattr(limits, x), seconds) for x in ("test_timeout", "grading_timeout")}
        return replace(self.session, limits=replace(limits, **shorter))

    def _run(self, files: GradedFiles, decisive: tuple[str, ...]) -> TestRun:
        return self._impatient.run(self.runner, files, decisive=decisive)

    def _judged(self, run: TestRun) -> Result:
        failing = failing_tests(self.session.prepared.task, run, self.reference)
        if run.ran and set(failing) <= {*self.failing, *self.flaky}:
            return "passes"
        has_run = run.timed_out or any(x.status != "error" or not run.collectors for x in run.tests.values())
        return "fails" if has_run and not run.compile_error else "broken"

    @cached_property
    def _targets_alone(self) -> Suite | None:
        """A suite of the target tests, if it passes with the fix in under half the time of all."""
        session = self.session
        if self._forks or self.reference.seconds < _SLOW_SECONDS or self.runner == "log" or not self.targets:
            return None
        if not session.prepared.runner.has_pytest_ids:
            return None
        suite = replace(session.suite(self.targets), listed=(), watch=None)
        run = session.run("structured", session.reference_files, suite)
        is_quick = run.seconds < self.reference.seconds / 2
        return suite if is_quick and run.is_flawless and all(map(run.passes_in_part, self.targets)) else None

    def _fails_a_target(self, files: GradedFiles) -> bool:
        if not self._targets_alone:
            return False
        run = self._impatient.run("structured", files, self._targets_alone)
        return any(severity(result) == 2 for result in run.tests.values())

    def _start_forks(self, repeats: int) -> bool:
        """Use forks from now on, if the tests pass in them `repeats` times with the reference fix."""
        session, runner = self.session, self.session.own_runner()
        if self.runner != "structured" or not runner.runs_pytest_directly or session.suite().set_up:
            return False
        if not (tests := self._passing):
            return False
        # Forks run without the project's own options, under which more may fail.
        is_exact = isinstance(runner, Pytest) and not (runner.options or runner.command.env)
        self._forks = forks = _Forks(session, tests, self.reference.seconds, is_exact)
        try:
            with suppress(BuildError):
                if all(forks.calibrate() for _ in range(repeats)):
                    forks.try_first(self._tests_behind(session.prepared.task.fail_to_pass))
                    return True
        except BaseException:
            forks.close()
            raise
        forks.close()
        self._forks = None
        return False


class _Forks:
    """Runs tests in forks of one warm pytest. Any choice of them is first seen to pass with the fix."""

    def __init__(self, session: TestSession, tests: Sequence[str], seconds: float, is_exact: bool) -> None:
        self._all, self._seconds, self._is_exact = tests, seconds, is_exact
        self._first: Sequence[str] = ()
        self._first_seconds = seconds
        self._prepared, self._base = session.prepared, session.reference_files.with_tests
        suite = _surveyed(tests, 0)
        self._runner = ForkServerRunner(session.prepared, get_backend(session.backend), suite, self._base)
        self._runner.checks_swaps = True

    def calibrate(self) -> bool:
        """Tell whether all the tests pass with the fix. Their time sets the limit for later runs."""
        if seconds := self._time_to_pass(self._all):
            self._seconds = seconds
        return bool(seconds)

    def try_first(self, tests: Sequence[str]) -> None:
        """Add to the tests that run before the others, unless they then fail even with the fix."""
        wanted = list(dict.fromkeys([*self._first, *tests]))
        if len(self._first) < len(wanted) < len(self._all) and (seconds := self._time_to_pass(wanted)):
            self._first, self._first_seconds = wanted, seconds

    def result_of(self, files: GradedFiles) -> Result | None:
        """Give None if only a fresh sandbox can tell."""
        baseline, edited = self._prepared.baseline, dict[str, Blob]()
        for path in {**self._base, **files.with_tests}:
            fixed, blob = (x.get(path, baseline.get(path)) for x in (self._base, files.with_tests))
            if blob != fixed:
                if not (blob and fixed and path.endswith(".py")):
                    return None
                edited[path] = blob
        for tests, seconds in ((self._first, self._first_seconds), (self._all, self._seconds)):
            trial = self._trial(edited, tests, seconds) if tests else Trial()
            if trial.is_lost:
                return None
            if trial.import_error:
                return "broken"
            if trial.aborted or trial.passed != set(tests):
                self.try_first(trial.failed)
                return "fails"
        return "passes" if self._is_exact else None

    def close(self) -> None:
        self._runner.close()

    def _trial(self, files: dict[str, Blob], tests: Sequence[str], seconds: float) -> Trial:
        # The runner allows each test several times what it is told, and they took `seconds` together.
        return self._runner.run(files, _surveyed(tests, seconds / 2), swap=True, stop_at=1)

    def _time_to_pass(self, tests: Sequence[str]) -> float | None:
        start = time.monotonic()
        trial = self._trial({}, tests, self._seconds)
        return time.monotonic() - start if trial.passed == set(tests) and not trial.aborted else None


def _surveyed(tests: Sequence[str], seconds: float) -> list[SurveyedTest]:
    return [SurveyedTest(id=test, seconds=seconds, definitions=()) for test in tests]
