"""Audits a new task in the sandbox that has just tried its bug.

`audit_task` would build the task's image, start sandboxes for it and survey its tests. Here the snapshot is
the task with its fix and all its tests, and the survey says which of them can notice a wrong fix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

from repairgym.harness.evaluation.audit.findings import Audit, Repair, with_variants
from repairgym.harness.evaluation.audit.hidden_tests import Result
from repairgym.harness.testing.trials import BugRunner, SurveyedTest
from repairgym.mining.statements import Evidence
from repairgym.mining.synthesis.survey import SuiteCoverage
from repairgym.patches.changes import Blob, FileChange, Tree
from repairgym.task import Task

_MUTANTS, _REBUILT_MUTANTS = 8, 4


def audited(
    task: Task, evidence: Evidence, snapshot: Tree, bug: Tree, runner: BugRunner, survey: SuiteCoverage
) -> Task:
    """Fill in a task's `mutants_caught` and `audit_flags`. `bug` has the files that its bug changes."""
    # Unlike the task's own fix, this one keeps any tests that lie inside its files.
    fix = [FileChange(path, blob, snapshot[path]) for path, blob in bug.items()]
    repair = Repair(task.problem_statement, evidence.language, evidence.files, fix, evidence.tests)
    judge = _WarmJudge(snapshot, bug, task.fail_to_pass, runner, survey)
    found = Audit(instance_id=task.instance_id, hardcodable=task.hardcodable)
    mutants = _MUTANTS if evidence.has_pytest_ids else _REBUILT_MUTANTS
    return with_variants(found, repair, judge, mutants).applied_to(task)


@dataclass(frozen=True)
class _WarmJudge:
    """Grades a patch to the bug's files: by FAIL_TO_PASS, and then by the tests that run what it changes."""

    snapshot: Tree
    bug: Tree
    fail_to_pass: Sequence[str]
    runner: BugRunner
    survey: SuiteCoverage

    def __call__(self, changes: Sequence[FileChange], *, with_regressions: bool = True) -> Result:
        patched = {**self.bug, **{change.path: change.new for change in changes if change.new}}
        files = {path: blob for path, blob in patched.items() if blob != self.snapshot[path]}
        covering, can_swap = 0, self.survey.can_swap
        for path, blob in files.items():
            for line in self.survey.statements_in(path, _changed_lines(self.snapshot[path], blob)):
                covering |= self.survey.covering(path, line)
                can_swap &= line not in self.survey.on_import.get(path, ())
        targets = [test for test in self.survey.tests if test.id in self.fail_to_pass]
        near = self.survey.members(covering) if with_regressions else []
        others = [test for test in near if test.stable and test.id not in self.fail_to_pass]
        # Without a fork, a run is mostly its start, so one run of all is cheaper than two.
        for tests in (targets, others) if can_swap else ([*targets, *others],):
            if tests and (result := self._run(files, tests, can_swap)) != "passes":
                return result
        return "passes"

    def _run(self, files: dict[str, Blob], tests: Sequence[SurveyedTest], swap: bool) -> Result:
        trial = self.runner.run(files, tests, swap=swap, stop_at=1)
        if trial.is_lost:  # If a fresh sandbox fails too, the wrong fix is to blame.
            trial = self.runner.run(files, tests, swap=False, stop_at=1)
        if trial.compile_error or trial.import_error:
            return "broken"
        # That the targets pass in a fork without the bug was seen when the bug was tried.
        if not set(trial.failed) <= set(self.fail_to_pass) and not self.runner.is_due_to_bug(trial):
            return self._run(files, tests, swap=False)
        return "fails" if trial.aborted or len(trial.passed) < len(tests) else "passes"


def _changed_lines(old: Blob, new: Blob) -> range:
    """Give the numbers of the lines of `old` from the first that differs in `new` to the last."""
    before, after = old.data.splitlines(keepends=True), new.data.splitlines(keepends=True)
    head = _equal_at_start(before, after)
    tail = _equal_at_start(before[head:][::-1], after[head:][::-1])
    return range(head + 1, max(len(before) - tail, head + 1) + 1)


def _equal_at_start(one: Sequence[bytes], other: Sequence[bytes]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))
