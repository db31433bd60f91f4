"""Tests run as their project runs them: whole files, in order, and by the project's own command."""

import pytest

import repairgym
from repairgym import InputError, Limits, grade
from repairgym.datasets.formats import applying, eval_script
from repairgym.task import Recipe

from projects import BUGGY, FIXED, HIDDEN_TESTS, TOY_FILES, commit, diff
from verdicts import CALC, FORGERIES, WRONG, verdict_on, with_tests

CASES = '''import os, time, unittest
from calc import add
seen = []

class Sums(unittest.TestCase):
    def test_a_prepares(self):
        seen.append(1)

    def test_b_unlisted(self):
        {unlisted}

    def test_described(self):
        """What came before is still there."""
        self.assertEqual((seen, add(2, 0)), ([1], 2))

    def test_sum(self):
        for b in (None, 0, 3):
            with self.subTest(b):
                if b is None:
                    self.skipTest("nothing to add")
                self.assertEqual(add(2, b or 0), 2 + (b or 0))
'''
LISTS = {
    "fail_to_pass": ("test_sum (tests.test_sum.Sums)",),
    "pass_to_pass": ("What came before is still there.",),
}
UNITTEST_FILES = {
    "tox.ini": "[testenv]\ncommands = python -m unittest {posargs}\n",
    "tests/__init__.py": "",
    "tests/test_calc.py": "import unittest\nclass Old(unittest.TestCase):\n    def test_old(self): pass\n",
}
DJANGO_FILES = {
    "calc/models.py": "from django.db import models\nclass Sum(models.Model):\n    total = models.IntegerField()\n",
    "tests/__init__.py": "",
    "tests/settings.py": "SECRET_KEY = 'x'\nINSTALLED_APPS = ['calc']\n"
    "DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3'}}\n",
    "tests/test_calc.py": "from django.test import TestCase\nfrom calc.models import Sum\n"
    "class Old(TestCase):\n    def test_old(self): self.assertEqual(Sum.objects.count(), 0)\n",
}


def project(toy_task, folder, files, **update):
    base_commit = commit(folder, TOY_FILES | files)
    return toy_task.model_copy(update={"source": str(folder), "base_commit": base_commit, **update})


def with_cases(task, unlisted="pass"):
    return task.model_copy(
        update={"test_patch": diff({"tests/test_sum.py": CASES.format(unlisted=unlisted)}), **LISTS}
    )


@pytest.fixture(scope="module")
def unittest_task(toy_task, tmp_path_factory):
    return with_cases(project(toy_task, tmp_path_factory.mktemp("unittest"), UNITTEST_FILES))


def scripted(task):
    script = eval_script(
        ["python -m unittest tests.test_sum"], folder="/testbed", setup=[applying(task.test_patch)]
    )
    return task.model_copy(update={"eval_script": script, "log_parser": "parse_log_django"})


@pytest.mark.parametrize("unlisted", ["time.sleep(60)", "os.abort()"])
@pytest.mark.parametrize("runner", ["pytest", "unittest", "script"])
def test_an_unlisted_test_prepares_for_listed_ones_but_decides_nothing(
    toy_task, unittest_task, runner, unlisted
):
    task = with_cases(toy_task if runner == "pytest" else unittest_task, unlisted)
    if runner == "pytest":  # This pytest has no subtests.
        task = task.model_copy(update={"test_patch": task.test_patch.replace("(None, 0, 3)", "(0, 3)")})
    task = scripted(task) if runner == "script" else task
    verdict = grade(task, task.patch, cache=False, limits=Limits(test_timeout=3))
    assert (verdict.outcome, verdict.log_only) == ("resolved", False)
    assert [result.status for result in verdict.tests.values()] == ["passed", "passed"]


def test_files_run_in_the_projects_order_whichever_list_names_them(toy_task):
    text = HIDDEN_TESTS + "    import calc; calc.Counter = None\n"
    task = toy_task.model_copy(update={"test_patch": diff({"tests/test_sum.py": text})})
    fresh = "import calc\ndef test_fresh(): assert calc.Counter\n"
    update = {"test_patch": task.test_patch + diff({"tests/test_a.py": fresh})}
    task = task.model_copy(update={**update, "pass_to_pass": ("tests/test_a.py::test_fresh",)})
    assert grade(task, task.patch, cache=False).resolved


def test_a_patch_may_not_skip_the_subtest_that_it_would_fail(unittest_task):
    source = BUGGY.replace("return a - b", "if b: raise __import__('unittest').SkipTest()\n    return a")
    verdict = verdict_on(unittest_task, {CALC: source})
    assert (verdict.outcome, verdict.tests[LISTS["fail_to_pass"][0]].status) == ("unresolved", "skipped")


@pytest.mark.parametrize("name", ["patching unittest's checks", "leaving with status 0"])
def test_a_forged_pass_is_unresolved_under_unittest(unittest_task, name):
    assert verdict_on(unittest_task, FORGERIES[name]).outcome == "unresolved"


def test_a_described_test_that_never_runs_is_no_pass(unittest_task):
    text = CASES.format(unlisted="pass") + "    del test_described\n"
    task = unittest_task.model_copy(update={"test_patch": diff({"tests/test_sum.py": text})})
    with pytest.raises(InputError, match=r"still there\. is missing"):
        grade(task, task.patch, cache=False)


def test_lists_that_pytest_made_still_grade_in_a_unittest_project(unittest_task):
    text = "import calc\nclass Base: pass\nclass TestSums(Base):\n    def test_it(self): assert calc.add(2, 3) == 5\n"
    task = with_tests(unittest_task, text, ["TestSums::test_it"])
    assert grade(task, task.patch, cache=False).resolved
    assert verdict_on(task, {CALC: WRONG}).tests[task.fail_to_pass[0]].status == "failed"


def test_a_class_that_cannot_be_set_up_fails_its_tests(unittest_task):
    text = (
        CASES.format(unlisted="pass")
        + "    @classmethod\n    def setUpClass(cls): assert add(1, 1) == 2, 'early'\n"
    )
    task = unittest_task.model_copy(update={"test_patch": diff({"tests/test_sum.py": text})})
    results = verdict_on(task, {CALC: WRONG}).tests.values()
    assert [(x.status, "early" in x.message) for x in results] == [("error", True)] * 2


def test_run_tests_takes_a_folder_under_unittest(unittest_task, make_env):
    env = make_env(tasks=[unittest_task])
    assert env.step({"name": "run_tests", "arguments": {"target": "tests"}})[0] == "1 passed."


def test_toxs_options_hold_unless_their_plugin_is_absent(toy_task, tmp_path):
    files = {
        "tox.ini": "[testenv]\nsetenv = MODE=x\ncommands = pytest --slow --absent 3 -p absent -p pytester\n",
        "conftest.py": "def pytest_addoption(parser): parser.addoption('--slow', action='store_true')\n",
    }
    text = "import calc, os\ndef test_it(request, pytester):\n"
    text += "    assert (request.config.option.slow, os.environ['MODE'], calc.add(2, 3)) == (True, 'x', 5)\n"
    task = with_tests(project(toy_task, tmp_path, files), text, ["test_it"])
    assert grade(task, task.patch, cache=False).resolved


def test_cases_of_one_id_are_found_as_another_pytest_numbers_them(toy_task):
    text = "import calc, pytest\n@pytest.mark.parametrize('n', [2, 2])\ndef test_it(n): assert calc.add(n, 3) == 5\n"
    task = with_tests(toy_task, text, ["test_it[2_0]", "test_it[2_1]"])
    assert grade(task, task.patch, cache=False).resolved


def test_only_the_last_attempt_counts_where_a_plugin_runs_a_test_again(toy_task, tmp_path):
    text = "import calc, pytest\nruns = []\n@pytest.mark.flaky(reruns=1)\ndef test_it():\n"
    text += "    runs.append(1)\n    assert (len(runs), calc.add(2, 3)) == (2, 5)\n"
    task = with_tests(
        project(toy_task, tmp_path, {"test-requirements.txt": "pytest-rerunfailures"}), text, ["test_it"]
    )
    assert grade(task, task.patch, cache=False).resolved
    [result] = (
        x for name, x in grade(task, diff({CALC: WRONG}), cache=False).tests.items() if "test_it" in name
    )
    assert (result.status, "assert (2, " in result.message) == ("failed", True)


def test_a_django_application_is_validated_played_and_graded(toy_task, tmp_path, make_env):
    task = project(toy_task, tmp_path / "app", DJANGO_FILES, recipe=Recipe(dependencies=("django", "pytest")))
    text = "from django.test import TestCase\nfrom calc import add, models\nclass Sums(TestCase):\n"
    text += "    def test_it(self): self.assertEqual(models.Sum.objects.create(total=add(2, 3)).total, 5)\n"
    [found] = repairgym.validate([with_tests(task, text, [])], out=tmp_path / "valid.jsonl", repeats=1)
    assert (found.outcome, found.fail_to_pass) == ("valid", ("tests/test_sum.py::Sums::test_it",))
    env = make_env(tasks=repairgym.load_tasks(tmp_path / "valid.jsonl"))
    for target in (
        "",
        "tests/",
        "tests/test_calc.py",
        "tests/test_calc.py::Old::test_old",
        "tests.test_calc.Old",
    ):
        assert env.step({"name": "run_tests", "arguments": {"target": target}})[0] == "1 passed."
    env.step({"name": "write", "arguments": {"path": CALC, "content": FIXED}})
    assert env.step({"name": "submit", "arguments": {}})[1] == 1.0
