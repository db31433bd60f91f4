"""Finds the tests outside a task's lists that a patch breaks.

The reference fix passes them all. So only a test that can reach a difference between the patch and the
reference has to run, and under pytest coverage tells which those are.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial

from pydantic import BaseModel

from repairgym.errors import BuildError, InputError
from repairgym.harness.grading.rewards import is_document, without_scratch_files
from repairgym.harness.prepare import prepare
from repairgym.harness.protection import GradedFiles
from repairgym.harness.testing.coverage import Coverage, TestSet, coverage_of, members, record_coverage
from repairgym.harness.testing.results import TestRun, listed_tests
from repairgym.harness.testing.session import Runner, TestSession
from repairgym.languages.runner import Edited
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import SYMLINK, FileChange
from repairgym.task import Task

log = logging.getLogger(__name__)

_CONFIRMATIONS = 2
_UNCHANGED = GradedFiles({}, {}, ())


class _Passing(BaseModel):
    tests: tuple[str, ...]
    """The tests that pass with the reference fix in a run of the whole suite."""


class _Reach(Coverage):
    unmeasured: TestSet = 0
    """The set of tests that did not pass while coverage was recorded. They may depend on any line."""


@dataclass(frozen=True)
class Regressions:
    session: TestSession
    runner: Runner

    def broken_by(self, files: GradedFiles, passed: TestRun, *, only_old: bool) -> tuple[TestRun, list[str]]:
        """Run the other tests that `files` can reach, and give that run with the tests that they break.

        `passed` is their run of the listed tests. With `only_old`, a test counts only if the snapshot has it
        and passes it too.
        """
        session, task = self.session, self.session.prepared.task
        if not session.prepared.reference:
            raise InputError(
                f"{task.instance_id}: the full suite is defined by `patch`, which is empty. Give it."
            )
        listed = {match for name in listed_tests(task) for match in passed.matches(name)}
        names = tuple(x for x in self._reached_by(self._differences(files)) if x not in listed)
        if not names:
            return TestRun(), []
        # The suite may have taken nearly all of its time with the reference fix.
        limits = replace(session.limits, grading_timeout=2 * session.limits.grading_timeout)
        patient, suite = replace(session, limits=limits), replace(session.suite(names), listed=())
        run = patient.run(self.runner, files, suite) if self.runner == "structured" else passed
        broken = [name for name in names if not run.result_of(name).passed]
        if broken and only_old:
            broken = _passing(patient.run(self.runner, _UNCHANGED, suite, remember=True), broken)
        # A test may be flaky, or depend on one that was left out.
        for attempt in range(1, 1 + _CONFIRMATIONS):
            if broken := broken and _passing(patient.reference(self.runner, suite, attempt), broken):
                passing = _passing(patient.run(self.runner, files, suite, attempt), broken)
                broken = [name for name in broken if name not in passing]
        kept = {*broken, *_passing(run, names)}
        return replace(run, tests={name: run.result_of(name) for name in names if name in kept}), broken

    def _differences(self, files: GradedFiles) -> list[FileChange]:
        """List the changes from the reference fix's files to the patch's, without scratch files."""
        baseline, theirs = self.session.prepared.baseline, self.session.reference_files.with_tests
        old, new = Edited(baseline, theirs), Edited(baseline, files.with_tests)
        changes = [FileChange(x, old.get(x), new.get(x)) for x in {**theirs, **files.with_tests}]
        changes = [x for x in changes if x.old != x.new]
        # A new file may be found without being named, as a plugin is, or any file of a Go package.
        needs_no_build = self.session.prepared.language.needs_no_build
        found = {x.path for x in changes if "/" in x.path or not needs_no_build(x.path)}
        return without_scratch_files(changes, found)

    def _reached_by(self, changes: Sequence[FileChange]) -> Sequence[str]:
        if not changes:
            return ()
        tests, places = self._stable_tests, []
        for change in changes:
            if is_document(change.path) and not any(x.startswith(f"{change.path}::") for x in tests):
                continue
            old, new, language = change.old, change.new, self.session.prepared.language
            if not (old and new and old.mode == new.mode != SYMLINK):
                return tests
            if (found := language.changed_functions(change.path, old.data, new.data)) is None:
                return tests
            places += [(change.path, lines) for lines in found]
        if not (places and tests):
            return ()
        reach = self._reach
        reached = reach.unmeasured
        for path, lines in places:
            if path not in reach.lines:  # The tests may run a copy of it.
                return tests
            for line in lines:
                reached |= reach.covering(path, line)
        return members(reached, tests)

    @cached_property
    def _fixed(self) -> TestSession:
        """Give a session whose reference files are the fixed project. All bugs in one snapshot share it."""
        session, prepared = self.session, self.session.prepared
        task = prepared.task
        if not task.bug_patch or task.published_image:
            return session
        snapshot = task.model_dump(include={"repo", "source", "base_commit", "recipe"})
        shared = prepare(Task(instance_id=task.project, problem_statement="", **snapshot), session.backend)
        fixed = Edited(prepared.baseline, session.reference_files.with_tests)
        bug = apply_patch(task.bug_patch, shared.baseline).changes
        paths = {*session.reference_files.with_tests, *(change.path for change in bug)}
        is_restored = all(fixed.get(path) == shared.baseline.get(path) for path in paths)
        return replace(session, prepared=shared) if is_restored else session

    @cached_property
    def _stable_tests(self) -> tuple[str, ...]:
        session, prepared = self._fixed, self._fixed.prepared
        whole = replace(session.suite(()), files=(), watch=None)

        def survey() -> tuple[_Passing, bool]:
            run = session.run(self.runner, session.reference_files, whole)
            if not run.tests and (files := prepared.runner.defining_tests(prepared.files_with_tests)):
                run = session.run(self.runner, session.reference_files, replace(whole, files=tuple(files)))
            if run.cut_short:
                log.warning(
                    "%s: only the tests that end within `grading_timeout` are checked for regressions.",
                    self.session.prepared.task.instance_id,
                )
            is_lasting = not (run.cut_short or run.killed or run.paused)
            return _Passing(tests=tuple(_passing(run, list(run.tests)))), is_lasting

        return session.once(("passing", self.runner, asdict(whole)), _Passing, survey).tests

    @cached_property
    def _reach(self) -> _Reach:
        """Without coverage no file has any lines, so every test runs."""
        session, tests, prepared = self._fixed, self._stable_tests, self._fixed.prepared
        runner, files = session.own_runner(), session.reference_files.with_tests
        if self.runner != "structured" or not runner.runs_pytest_directly:
            return _Reach(lines={}, on_import={})

        def measure() -> tuple[_Reach, bool]:
            sources = list(filter(prepared.language.is_source, Edited(prepared.baseline, files)))
            record = partial(record_coverage, prepared, sources, session.backend, session.limits)
            with suppress(BuildError):
                runs = [record(backwards=x, files=files, runner=runner) for x in (False, True)]
                stable = {x for x in tests if all(x in y.tests and y.run.result_of(x).passed for y in runs)}
                unmeasured = sum(1 << at for at, test in enumerate(tests) if test not in stable)
                return _Reach(**dict(coverage_of(tests, stable, *runs)), unmeasured=unmeasured), True
            return _Reach(lines={}, on_import={}), False

        return session.once(("coverage", tests, prepared.test_args, prepared.rebuild), _Reach, measure)


def _passing(run: TestRun, names: Sequence[str]) -> list[str]:
    return [name for name in names if run.result_of(name).passed]
