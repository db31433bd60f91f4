"""What can be checked of the starter tasks without their releases."""

import ast
import itertools
import re

import pytest

from repairgym.datasets.tasks import load_tasks

TASKS = load_tasks("starter")
each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.instance_id)


def test_the_set_spans_several_packages_and_opens_with_sqlparse():
    assert len(TASKS) >= 14
    assert len({task.repo for task in TASKS}) >= 5
    assert all(task.instance_id.startswith("sqlparse-0.4.4-") for task in TASKS[:4])


@each_task
def test_a_task_points_at_two_pinned_releases(task):
    pin = re.compile(r"pypi:([\w-]+)==([\d.]+)#sha256=[0-9a-f]{64}")
    package, old = pin.fullmatch(task.source).groups()
    new_package, new = pin.fullmatch(task.release_fix.source).groups()
    assert package == new_package
    assert old != new
    assert task.instance_id.startswith(f"{package}-{old}-")
    assert task.patch is None
    assert task.release_fix.failing >= 1


@each_task
def test_the_fix_leaves_tests_alone_and_the_changed_tests_are_run(task):
    pointer = task.release_fix
    assert pointer.fix
    assert not any(splice.path.startswith("test") for splice in pointer.fix)
    assert pointer.tests
    assert {splice.path for splice in pointer.tests} <= set(pointer.test_files)


@each_task
def test_ranges_in_one_file_are_ordered_and_apart(task):
    splices = (*task.release_fix.fix, *task.release_fix.tests)
    assert all(0 <= start <= end for splice in splices for start, end in (splice.old, splice.new))
    for earlier, later in itertools.combinations(splices, 2):
        assert earlier.path != later.path or earlier.old[1] < later.old[0]


@each_task
def test_the_statement_has_a_reproducer_and_names_no_test(task):
    [reproducer] = re.findall(r"```python\n(.*?)```", task.problem_statement, re.DOTALL)
    ast.parse(reproducer)
    assert "test_" not in task.problem_statement
