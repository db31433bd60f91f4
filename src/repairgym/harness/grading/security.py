"""Tasks that mark some hidden tests as security tests: the two parts of a verdict, and sound marks."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from repairgym.harness.testing.comparison import listed_tests
from repairgym.harness.testing.results import TestRun
from repairgym.task import Task
from repairgym.verdict import Verdict


def with_parts(verdict: Verdict, task: Task, run: TestRun) -> Verdict:
    """Both parts pass exactly when the task is resolved."""
    if not task.security_tests:
        return verdict
    if not verdict.resolved and not (run.is_trusted and verdict.failing):
        return replace(verdict, functional=False, security=False)
    failing, marked = set(verdict.failing), set(task.security_tests)
    return replace(verdict, functional=failing <= marked, security=failing.isdisjoint(marked))


def without_stray_marks(task: Task) -> Task:
    """A test that leaves the lists takes its mark along."""
    if not (stray := set(task.stray_marks)):
        return task
    return task.model_copy(update={"security_tests": tuple(x for x in task.security_tests if x not in stray)})


def flaw_in_marks(given: Task, vetted: Task, dropped: Mapping[str, str], idle: Collection[str]) -> str:
    """Why the parts would mislead, if they would. The `idle` tests of FAIL_TO_PASS pass without the fix."""
    if not given.security_tests:
        return ""
    marked = set(vetted.security_tests)
    lost = [name for name in given.security_tests if name not in marked]
    if unknown := [name for name in lost if name not in dropped]:
        return f"`security_tests` has {unknown[0]}, but no test of this name passes with the reference fix."
    # Under R2E-Gym's rule the lists need not say which tests the fix turns.
    if not given.expected_results and marked.isdisjoint(set(vetted.fail_to_pass).difference(idle)):
        cause = f" {lost[0]}: {dropped[lost[0]]}" if lost else ""
        return f"No security test fails without the fix, so none shows the vulnerability.{cause}"
    if marked.issuperset(listed_tests(vetted)):
        return "There is no functional test, so a patch that removes the feature would resolve the task."
    return ""
