"""Tests outside a task's lists, on tasks that `mine` or `synth` made."""

import pytest

from repairgym import grade
from repairgym.harness.grading import regressions
from repairgym.languages.python.parsing import changed_functions

from projects import BUGGY, FIXED, TOY_FILES, commit, diff
from verdicts import CALC

UNITS = """import functools


def hour():
    return 3600


def day():
    return 86400


@functools.lru_cache
def week():
    return 7
"""
TESTS = """import os
from calc import add, units

def test_hour(): assert units.hour() == 3600
def test_day(): assert units.day() == 86400
def test_fills_the_cache(): units.week()
def test_week(): assert units.week() == 7
def test_never(): assert not units.hour()
def test_only_with_the_fix(): assert add(1, 1) == 2
def test_prepares(): os.environ["PREPARED"] = "1"
def test_leans_on_another(): assert os.environ["PREPARED"] and units.hour()
"""
FILES = TOY_FILES | {"calc/units.py": UNITS, "tests/test_units.py": TESTS}


@pytest.fixture(scope="module")
def mined(toy_task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("units")
    columns = {"source": str(folder), "base_commit": commit(folder, FILES)}
    return toy_task.model_copy(update={**columns, "statement_origin": "failing-tests"})


def graded(task, files, **options):
    return grade(task, diff({CALC: FIXED} | files, FILES), cache=False, **options)


def others_in(verdict):
    return {name.rpartition("::test_")[2] for name in verdict.tests if "test_units" in name}


def with_units(old, new):
    return {"calc/units.py": UNITS.replace(old, new)}


def test_breaking_an_unlisted_test_fails_only_a_task_of_ours(mined):
    verdict = graded(mined, with_units("86400", "0"))
    assert (verdict.outcome, verdict.failing) == ("unresolved", ("tests/test_units.py::test_day",))
    assert "outside the task's lists" in verdict.reason
    assert graded(mined.model_copy(update={"statement_origin": None}), with_units("86400", "0")).resolved


@pytest.mark.parametrize(
    ("files", "run"),
    [
        (with_units("86400", "24 * 3600"), {"day"}),
        (with_units("3600", "60 * 60"), {"hour"}),
        (with_units("def day", "# A day.\ndef day") | {"try.py": "", "CHANGELOG.md": "Fixed.\n"}, set()),
    ],
)
def test_only_the_tests_that_a_change_can_reach_are_run(mined, files, run):
    verdict = graded(mined, files)
    # This one does not pass backwards, so its coverage is not known.
    assert (verdict.outcome, others_in(verdict) - {"leans_on_another"}) == ("resolved", run)


@pytest.mark.parametrize(
    ("files", "broken"),
    [
        (with_units("return 7", "return 8"), "week"),
        (with_units("@functools", "day = hour\n@functools"), "day"),
    ],
    ids=["a cached function", "outside any function"],
)
def test_a_change_that_coverage_cannot_follow_runs_every_test(mined, files, broken):
    assert graded(mined, files).failing == (f"tests/test_units.py::test_{broken}",)


def test_a_test_that_failed_before_is_not_broken(mined):
    narrow = {CALC: BUGGY.replace("a - b", "a + b if a != 1 else a - b")}
    assert graded(mined, narrow).resolved
    assert graded(mined, narrow, full_suite=True).failing == ("tests/test_units.py::test_only_with_the_fix",)


def test_all_bugs_in_one_snapshot_share_its_coverage(mined, monkeypatch):
    record, images = regressions.record_coverage, []

    def counted(prepared, *arguments, **options):
        images.append(prepared.image.id)
        return record(prepared, *arguments, **options)

    monkeypatch.setattr(regressions, "record_coverage", counted)
    for number in ("1", "2"):
        buggy = FILES | with_units("86400", number)
        columns = {
            "bug_patch": diff(with_units("86400", number), FILES),
            "test_patch": "",
            "pass_to_pass": (),
        }
        columns |= {"patch": diff({"calc/units.py": UNITS}, buggy)}
        task = mined.model_copy(update=columns | {"fail_to_pass": ("tests/test_units.py::test_day",)})
        verdict = grade(task, diff(with_units("3600", "0"), buggy), cache=False)
        assert "tests/test_units.py::test_hour" in verdict.failing
    assert len(images) == 2


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        (
            "def f():\n    a()\n    b()\ndef g():\n    c()\n",
            "def f():\n    a()\ndef g():\n    c()\n",
            [range(2, 4)],
        ),
        (
            "class A:\n    def f(s):\n        'Why.'\n        a()\n",
            "class A:\n def f(s): 'Why.'; b()\n",
            [range(4, 5)],
        ),
        ("def f():\n    a()\n", "# Why.\ndef f(): a()\n", []),
        ("def f(x=1):\n    a()\n", "def f(x=2):\n    a()\n", None),
        ("def f():\n    '>>> 1'\n    a()\n", "def f():\n    '>>> 2'\n    a()\n", None),
        ("def f():\n    ...\n", "def f():\n    ...\n    a()\n", None),
        ("def f():\n    a()\n__name__ == '__main__'\n", "def f():\n    b()\n__name__ == '__main__'\n", None),
        ("def f():\n    a()\n", "def f(:\n", None),
    ],
)
def test_changed_functions(old, new, lines):
    assert changed_functions(old.encode(), new.encode()) == lines
