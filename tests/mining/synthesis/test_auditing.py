"""`synth` audits in its own warm sandbox, and must find what `audit` finds in the finished task."""

import pytest
from shop import FILES, make_shop

import repairgym
from repairgym.harness.evaluation.audit.findings import audit_task
from repairgym.harness.prepare import prepare
from repairgym.harness.testing.session import TestSession

FEES = """def fee(weight, is_urgent):
    price = weight * 3
    if is_urgent:
        price += 10
    if weight > 500:
        price -= 1
    return price


def version():
    return 2 + 2
"""
TESTS = """import pytest

from calc import fee, version


def test_plain():
    assert fee(7, False) == 21
    assert fee(19, False) == 57
    assert fee(40, False) == 120


def test_urgent():
    assert fee(0, True) == 10
    assert fee(0, "yes") == 10
    assert fee(0, [33]) == 10


def test_version():
    assert version() == 4


@pytest.mark.parametrize("number", range(9))
def test_filler(number):
    assert number < 9
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fees")
    files = {"pyproject.toml": FILES["pyproject.toml"], "calc/__init__.py": FEES, "tests/test_fees.py": TESTS}
    funnel = repairgym.synth(make_shop(folder, files), out=folder / "tasks.jsonl", kinds="operator")
    return funnel, repairgym.load_tasks(folder / "tasks.jsonl")


def test_a_bug_that_its_statement_gives_away_makes_no_task(made):
    funnel, tasks = made
    assert sum(funnel.fell["statement"].values()) == 1
    assert [task.hardcodable for task in tasks] == [False] * len(tasks)
    assert not any("2 + 2" in task.patch for task in tasks)


def test_the_columns_are_those_of_a_separate_audit(made):
    [task] = [task for task in made[1] if "+    price = weight * 3" in task.patch]
    session = TestSession(prepare(task), "native", repairgym.Limits(), cache=True)
    found = audit_task(session, mutants=8, repeats=1)
    # Only a test outside FAIL_TO_PASS catches some wrong fixes, and no test has a heavy parcel.
    assert task.fail_to_pass == ("tests/test_fees.py::test_plain",)
    assert 0 < task.mutants_caught < 1
    assert (task.mutants_caught, task.audit_flags) == (found.mutants_caught, found.flags)
