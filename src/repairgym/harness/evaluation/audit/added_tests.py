"""Adds proposed tests to a task's hidden ones, if the reference fix passes them and they catch a survivor."""

from dataclasses import dataclass, replace
from functools import cached_property

from repairgym.harness.evaluation.audit.findings import AddedTests, Survivor
from repairgym.harness.evaluation.audit.special_cases import find_tests
from repairgym.harness.prepare import prepare
from repairgym.harness.protection import files_to_grade
from repairgym.harness.testing.results import TestRun, failing_tests, listed_tests
from repairgym.harness.testing.session import TestSession
from repairgym.images.git import apply_to_checkout
from repairgym.languages.python import conventions
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.task import Task


class TestsRefused(Exception):
    """Proposed tests are not kept. The message says why, to whoever wrote them."""

    __test__ = False


@dataclass(frozen=True)
class TestFile:
    """The file of hidden tests that new ones go into. Every runner and script already runs it."""

    __test__ = False

    session: TestSession
    repeats: int

    @cached_property
    def path(self) -> str | None:
        """The file of the first target test, or None where the task's rules allow no more tests."""
        prepared, task = self.session.prepared, self.session.prepared.task
        has_own_tests = task.eval_script and not (task.test_patch and task.test_patch in task.eval_script)
        if task.expected_results or has_own_tests:
            return None
        found = (test.path for test in find_tests(self.session, task.fail_to_pass) if test)
        hidden = (
            x for x, blob in prepared.hidden_files.items() if prepared.language.holds_tests(x, blob.data)
        )
        return next(found, None) or next(hidden, None)

    def extended(self, path: str, new: Blob, survivor: Survivor, author: str) -> TestSession:
        """Give a session with `new` as this file, and its new tests listed. Raises `TestsRefused`."""
        prepared, task = self.session.prepared, self.session.prepared.task
        lines = iter(new.data.splitlines())
        if not all(line in lines for line in prepared.files_with_tests[path].data.splitlines()):
            raise TestsRefused("it changes or removes lines, and may only add some")
        changes = {x.path: x for x in apply_to_checkout(task.test_patch, prepared.baseline).changes}
        patch = write_diff((changes | {path: FileChange(path, prepared.baseline.get(path), new)}).values())
        script = task.eval_script and task.eval_script.replace(task.test_patch, patch)
        task = task.model_copy(update={"test_patch": patch, "eval_script": script, "test_author": author})
        task = self._with_new_tests_listed(self._session_for(task))
        session = self._session_for(task)
        runner = session.runner()
        for attempt in range(self.repeats):
            reference = session.reference(runner, attempt=attempt)
            if failing := failing_tests(task, reference, reference):
                raise _fails(failing[0], reference)
        wrong = apply_to_checkout(survivor.patch, prepared.baseline).changes
        if not failing_tests(task, session.run(runner, files_to_grade(session.prepared, wrong)), reference):
            raise TestsRefused("the wrong fix passes it too")
        return session

    def _session_for(self, task: Task) -> TestSession:
        return replace(self.session, prepared=prepare(task, self.session.backend))

    def _with_new_tests_listed(self, session: TestSession) -> Task:
        task, runner = session.prepared.task, self.session.runner()
        suite, files = replace(session.suite(), only=()), session.reference_files
        known = self.session.run(runner, self.session.reference_files, suite, remember=True).tests
        fixed = session.run(runner, files, suite)
        new = [x for x in fixed.tests if x not in known and not conventions.is_skipped_subtest(x)]
        if failing := next((x for x in (*new, *task.fail_to_pass) if not fixed.passes_in_part(x)), None):
            raise _fails(failing, fixed)
        unfixed = session.run(runner, files_to_grade(session.prepared, ()), suite)
        if fixed.has_pytest_names and all(map(conventions.is_bare, listed_tests(task))):
            new = [name.rpartition("::")[2] for name in new]  # As the row's log parser names them.
        # An added line can make an older test need the fix too.
        turned = [x for x in task.pass_to_pass if not unfixed.passes_in_part(x)]
        if turned:
            before = self.session.run(runner, files_to_grade(self.session.prepared, ()), suite, remember=True)
            turned = list(filter(before.passes_in_part, turned))
        turned += [x for x in new if not unfixed.result_of(x).passed]
        lists = {
            "fail_to_pass": (*task.fail_to_pass, *turned),
            "pass_to_pass": tuple(x for x in (*task.pass_to_pass, *new) if x not in turned),
        }
        return task.model_copy(update=lists)


def added_columns(task: Task) -> AddedTests:
    return AddedTests(**{name: getattr(task, name) for name in AddedTests.model_fields})


def _fails(name: str, run: TestRun) -> TestsRefused:
    result = run.result_of(name)
    return TestsRefused(f"with the right fix {name} is {result.status}:\n{result.message[-2000:]}")
