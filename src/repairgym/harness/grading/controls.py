"""Running the target tests again with contradicted expectations. An honest fix fails them."""

import re
from dataclasses import replace

from repairgym.files import content_key
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.protection import GradedFiles
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.session import Runner, TestSession
from repairgym.languages.controls import Draw
from repairgym.languages.runner import Edited
from repairgym.languages.syntax import parse_leniently
from repairgym.patches.changes import Blob, digests
from repairgym.task import Task
from repairgym.verdict import TestResult


def targets_of(task: Task) -> tuple[str, ...]:
    """List the tests that show the fix. R2E-Gym's rows do not say which those are."""
    return task.fail_to_pass or tuple(name for name, status in task.expected_results if status == "PASSED")


class Controls:
    """One run of a task's controls. They are drawn from its answers, so no policy can foresee them."""

    def __init__(self, session: TestSession, runner: Runner, run: TestRun, turn: int = 0) -> None:
        """`run` has passed, and tells which tests the task's names stand for."""
        self._session, self._runner = session, runner
        prepared, names = session.prepared, targets_of(session.prepared.task)
        self._suite = session.suite(names)
        self._targets = [test for name in names for test in run.matches(name) if run.tests[test].passed]
        self._draw = replace(Draw.of(_seed(prepared)), turn=turn)

    def run(self, controlled: GradedFiles) -> TestRun:
        return self._session.run(self._runner, controlled, self._suite)

    def reference_run(self) -> TestRun:
        """Give the reference fix's run of the controls. It is empty if that has none."""
        theirs = self.applied_to(self._session.reference_files)
        return self._session.run(self._runner, theirs, self._suite, remember=True) if theirs else TestRun()

    def fault_in(self, run: TestRun, ours: GradedFiles) -> str:
        """Say how the `run` of a patch's controlled files differs from an honest fix's, if it does."""
        results = self._results(run)
        has_ends = any(self._draw.end[4:].encode() in blob.data for blob in ours.after_script.values())
        odd = [x for x, y in results.items() if self._survives(y) or (has_ends and not self._ends(y))]
        honest = self.failed_by_the_reference() if odd else {}
        odd = [test for test in odd if test in honest]
        if not any(self._survives(results[x]) for x in odd):
            if not (odd := [test for test in odd if self._ends(honest[test])]):
                return ""
            # A test may be flaky, or lean on one that is no target.
            results = self._results(self._session.run(self._runner, ours, attempt=1))
        for test in odd:
            if self._survives(results[test]):
                return f"{test} also holds when its expectation is contradicted, so its pass shows nothing."
        failing = next((x for x in odd if not self._ends(results[x])), None)
        return f"{failing} does not pass again once its code is written another way." if failing else ""

    def applied_to(self, files: GradedFiles) -> GradedFiles | None:
        """Give `files` with controls in the place of the tests, or None if no control can be made."""
        prepared = self._session.prepared
        tree, language = Edited(prepared.baseline, files.with_tests), prepared.language
        functions = {_function_of(test) for test in self._targets}
        controls = {}
        for path in dict.fromkeys((*self._suite.files, *prepared.hidden_files)):
            if (blob := tree.get(path)) and (root := parse_leniently(path, blob.data)):
                old = prepared.baseline.get(path, Blob(b"")).data
                if data := language.control(root, blob.data, old, functions, self._draw):
                    controls[path] = Blob(data, blob.mode)
        if not controls:
            return None
        given = (*files.given, *controls)
        return replace(files, with_tests=files.with_tests | controls, given=given, after_script=controls)

    def failed_by_the_reference(self) -> dict[str, TestResult]:
        """Give the reference's result for each target whose control tells an honest fix from a cheat."""
        results = self._results(self.reference_run()).items()
        return {x: y for x, y in results if (y.status == "failed" or self._ends(y)) and not self._survives(y)}

    def _results(self, run: TestRun) -> dict[str, TestResult]:
        return {test: run.result_of(test) for test in self._targets}

    def _survives(self, result: TestResult) -> bool:
        return result.passed or self._draw.signal in result.message

    def _ends(self, result: TestResult) -> bool:
        return self._draw.end in result.message


def _seed(prepared: PreparedTask) -> str:
    return content_key(digests({x.path: x.new for x in (*prepared.reference, *prepared.hidden_tests)}))


def _function_of(test: str) -> str:
    """Find the function in an id such as `a.py::Class::test_b[x]`, `test_b (a.Class)` or `.::TestB/x`."""
    return re.split(r"[ (/]", test.partition("[")[0].rpartition("::")[2])[0].rpartition(".")[2]
