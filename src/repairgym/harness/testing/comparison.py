"""The strict rules: which of a run's results count against a patch."""

from collections import Counter
from itertools import count

from repairgym.harness.testing.results import TestRun
from repairgym.languages.python import test_names
from repairgym.task import Task
from repairgym.verdict import NOT_RUN

_AS_R2E_GYM = {"passed": "PASSED", "error": "ERROR", "failed": "FAILED"}
"""In the order of pytest's summary."""


def listed_tests(task: Task) -> tuple[str, ...]:
    if task.expected_results:
        return tuple(name for name, _ in task.expected_results if name)
    return task.fail_to_pass + task.pass_to_pass


def lacks_lists(task: Task) -> bool:
    """Whether a list has yet to be found by running the tests."""
    lacks_list = not task.fail_to_pass or "pass_to_pass" not in task.model_fields_set
    return lacks_list and not task.expected_results


def failing_tests(task: Task, run: TestRun, reference: TestRun | None) -> list[str]:
    """With the `reference` fix's run, some results that it gets too are excused."""
    if task.expected_results:
        return _unexpected(task, run)

    def fails(name: str) -> bool:
        if reference and lost_test(name, run, reference):
            return True
        return not (run.result_of(name).passed or (reference and _is_excused(task, name, run, reference)))

    return list(filter(fails, listed_tests(task)))


def stands_for_others(name: str, run: TestRun) -> bool:
    """A published name may mean a class, a file, subtests, or several tests of one title or one beginning."""
    if any(test_names.skipped_subtest(test, 1) in run.tests for test in run.matches(name)):
        return True
    if name in run.tests:
        return False
    if run.aliases is not None:
        return True
    # In Python, a namesake can only go missing with its file.
    return bool(run.matches(name)) and (test_names.is_cut(name) or bool(run.collectors))


def lost_test(name: str, run: TestRun, reference: TestRun) -> str | None:
    """A test behind such a name that passes only with the reference fix, though others may pass without.

    Titles can vary, so a missing test is excused if one of a new title passes in its file instead.
    """
    if not stands_for_others(name, run):
        return None
    for test in run.matches(name):
        # A patch may not skip more of a test's subtests than the reference fix does.
        parts = (test_names.skipped_subtest(test, number) for number in count(1))
        if (part := next(x for x in parts if x not in reference.tests)) in run.tests:
            return part
    new = (test for test in run.matches(name) if test not in reference.tests and run.tests[test].passed)
    stand_ins = Counter(map(test_names.file_of, new))
    for test in reference.matches(name):
        if reference.tests[test].passed and not run.result_of(test).passed:
            if test in run.tests or not stand_ins[test_names.file_of(test)]:
                return test
            stand_ins[test_names.file_of(test)] -= 1
    return None


def _is_excused(task: Task, name: str, run: TestRun, reference: TestRun) -> bool:
    status = run.result_of(name).status
    if status != reference.result_of(name).status:
        return False
    if status != "missing":
        return status in NOT_RUN
    if run.read_from_log:
        return task.eval_type == "fail_only"
    return is_no_test(task, name, reference) or has_altered_parameters(task, name, reference)


def is_no_test(task: Task, name: str, reference: TestRun) -> bool:
    """Lists that were read from a log hold stray text, and tests that other tests wrote and ran."""
    return name in reference.stray_text and name not in task.fail_to_pass


def has_altered_parameters(task: Task, name: str, reference: TestRun) -> bool:
    """Whether the test's function ran, and a log parser may have changed the parameters in its id."""
    function, bracket, _ = name.partition("[")
    if not (task.eval_script and bracket and reference.aliases is None) or name in task.fail_to_pass:
        return False
    return any(test.startswith(f"{function}[") for test in reference.tests)


def _r2e_gym_status(name: str, run: TestRun) -> str | None:
    """Its parser passes over other statuses, and keeps the last line for each name."""
    statuses = [run.tests[test].status for test in run.matches(name)]
    in_log = statuses if run.last_counts else [status for status in _AS_R2E_GYM if status in statuses]
    return next((_AS_R2E_GYM[status] for status in reversed(in_log) if status in _AS_R2E_GYM), None)


def _unexpected(task: Task, run: TestRun) -> list[str]:
    expected = {name: status for name, status in task.expected_results if name}
    differing = [x for x, status in expected.items() if _r2e_gym_status(x, run) != status]
    accounted_for = {match for name in expected for match in run.matches(name)}
    extra = [
        name
        for name, result in run.tests.items()
        if result.status in _AS_R2E_GYM and name not in accounted_for and test_names.is_node_id(name)
    ]
    return differing + extra
