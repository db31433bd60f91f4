"""R2E-Gym's expected results are those of each task's `run_tests.sh`."""

import pytest

from repairgym import grade
from repairgym.languages.python.unittest_runner import runner_of_script
from repairgym.languages.runner import Request
from repairgym.patches.changes import Blob
from repairgym.task import Recipe

from projects import FIXED, diff
from verdicts import CALC, FORGERIES, WRONG, verdict_on

RUNNER = """import unittest
class Runner(unittest.TextTestRunner):
    def run(self, test): test(unittest.TestResult())
Runner().run(unittest.TestLoader().discover(".", pattern="test_?.py"))
"""
CASES = """import unittest
from calc import add
class Sums(unittest.TestCase):
    def test_sum(self): self.assertEqual(add(2, 3), 5)
    def test_raises(self): raise KeyError
    def test_twin(self): self.fail()
    def test_parts(self):
        with self.subTest(): self.fail()
class Early(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise KeyError
    def test_never(self): pass
"""
TWIN = "import unittest\nclass Sums(unittest.TestCase):\n    def test_twin(self): pass\n"


def r2e_task(toy_task, script, files, expected):
    files = {"run_tests.sh": script, **{f"r2e_tests/{name}": text for name, text in files.items()}}
    update = {"test_patch": diff(files), "expected_results": tuple(expected.items()), "pass_to_pass": ()}
    return toy_task.model_copy(update={**update, "fail_to_pass": (next(iter(expected)),)})


@pytest.fixture
def unittest_task(toy_task):
    files = {"runner.py": RUNNER, "test_1.py": CASES, "test_2.py": TWIN, "test_3.py": "import absent\n"}
    expected = {"Sums.test_sum": "PASSED", "Sums.test_raises": "ERROR", "Sums.test_twin": "PASSED"}
    expected |= {"_ErrorHolder": "ERROR", "_FailedTest.r2e_tests.test_3": "ERROR"}
    script = ".venv/bin/python -W ignore r2e_tests/runner.py"
    return r2e_task(toy_task, script, files | {"__init__.py": "# Tests.\n"}, expected)


def test_a_unittest_runner_gives_its_own_statuses(unittest_task):
    assert grade(unittest_task, unittest_task.patch, cache=False).resolved
    assert verdict_on(unittest_task, {CALC: WRONG}).failing == ("Sums.test_sum",)
    assert not verdict_on(unittest_task, FORGERIES["patching unittest's checks"]).resolved


def test_pytest_gets_the_scripts_variables_and_interpreter_options(toy_task):
    text = "import calc, os, sys\ndef test_it():\n"
    text += "    assert (os.environ['QT'], sys.warnoptions, calc.add(2, 3)) == ('a b', ['ignore'], 5)\n"
    files = {"test_1.py": text, "test_2.py": "from test_1 import test_it as test_again\n"}
    script = "QT='a b' .venv/bin/python -W ignore -m pytest -rA r2e_tests"
    task = r2e_task(toy_task, script, files, {"test_it": "PASSED", "test_again": "PASSED"})
    assert verdict_on(task, {CALC: FIXED, "run_tests.sh": "true"}).resolved


def test_a_wrapper_for_a_display_is_kept():
    script = b"QT_QPA_PLATFORM=minimal xvfb-run --auto-servernum .venv/bin/python -W ignore -m pytest -rA r2e_tests"
    command = runner_of_script(Recipe(), {"run_tests.sh": Blob(script)}).invocation(Request("/run")).command
    start = "exec env QT_QPA_PLATFORM=minimal xvfb-run --auto-servernum python -W ignore"
    assert command == f"{start} /run/pytest_driver.py"
