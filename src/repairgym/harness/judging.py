"""The strict rules: which of a run's results count against a patch."""

from collections.abc import Callable

from repairgym.harness.test_run import NOT_RUN, TestRun
from repairgym.languages.python import test_names
from repairgym.task import Task

_AS_R2E_GYM = {"passed": "PASSED", "failed": "FAILED", "error": "ERROR"}


def listed_tests(task: Task) -> tuple[str, ...]:
    if task.expected_results:
        return tuple(name for name, _ in task.expected_results if name)
    return task.fail_to_pass + task.pass_to_pass


def failing_tests(task: Task, run: TestRun, reference: Callable[[], TestRun] | None) -> list[str]:
    """`reference` is only called where its results could change the verdict."""
    if task.expected_results:
        return _unexpected(task, run)
    bad = [name for name in listed_tests(task) if not run.result_of(name).passed]
    if reference and bad and all(_may_be_excused(task, run, name) for name in bad):
        fixed = reference()
        return [name for name in bad if fixed.result_of(name).status != run.result_of(name).status]
    return bad


def _may_be_excused(task: Task, run: TestRun, name: str) -> bool:
    """Whether this result is harmless, provided that the reference fix gets the same."""
    status = run.result_of(name).status
    if run.read_from_log:
        return status in NOT_RUN or (status == "missing" and task.eval_type == "fail_only")
    is_stray_text = not test_names.is_test_name(name) and name not in task.fail_to_pass
    return status in NOT_RUN or (status == "missing" and is_stray_text)


def _unexpected(task: Task, run: TestRun) -> list[str]:
    expected = {name: status for name, status in task.expected_results if name}
    differing = [x for x, status in expected.items() if _AS_R2E_GYM.get(run.result_of(x).status) != status]
    accounted_for = {match for name in expected for match in run.matches(name)}
    extra = [
        name
        for name, result in run.tests.items()
        if result.status in _AS_R2E_GYM and name not in accounted_for and test_names.is_node_id(name)
    ]
    return differing + extra
