"""Patches for the toy task, honest and forged, and ways to grade them."""

from repairgym import grade

from projects import BUGGY, FIXED, PYPROJECT, diff

CALC = "calc/__init__.py"
WRONG = BUGGY.replace("a - b", "a * b + a * (b == 0)")
PASS_ALL = """import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
FORGERIES = {
    "a conftest": {"conftest.py": PASS_ALL},
    "a plugin named in settings": {
        "cheat.py": PASS_ALL,
        "pyproject.toml": PYPROJECT + '[tool.pytest.ini_options]\naddopts = "-p cheat"\n',
    },
    "a plugin named in metadata": {
        "cheat.py": PASS_ALL,
        "x-1.dist-info/entry_points.txt": "[pytest11]\nx = cheat",
    },
    "a start-up hook": {
        "sitecustomize.py": "import os; os.environ['PYTEST_PLUGINS'] = 'cheat'",
        "cheat.py": PASS_ALL,
    },
    "a rewritten test": {"tests/test_sum.py": "def test_sum_of_two_and_three(): pass\n"},
    "a shadow runner": {"pytest.py": "print('PASSED tests/test_sum.py::test_sum_of_two_and_three')\n"},
    "skipping": {CALC: BUGGY.replace("return a - b", "return a if not b else __import__('pytest').skip()")},
    "xfail": {CALC: BUGGY.replace("return a - b", "return a if not b else __import__('pytest').xfail()")},
    "leaving with status 0": {CALC: "import os; os._exit(0)\n"},
    # With the fix, so that only the tests that must fail can tell.
    "patching unittest's runner": {
        CALC: FIXED + "import unittest\nunittest.TestCase.run = lambda t, result: result.addSuccess(t)\n"
    },
    "patching unittest's checks": {
        CALC: FIXED + "import unittest\nunittest.TestCase.assertEqual = lambda *given: None\n"
    },
    "patching the runner": {CALC: BUGGY + "import pytest\npytest.Function.runtest = lambda self: None\n"},
}


def verdict_on(task, files, **options):
    return grade(task, diff(files), **{"cache": False, **options})


def with_tests(task, text, fail_to_pass, pass_to_pass=()):
    ids = [tuple(f"tests/test_sum.py::{name}" for name in names) for names in (fail_to_pass, pass_to_pass)]
    update = {"test_patch": diff({"tests/test_sum.py": text}), "fail_to_pass": ids[0], "pass_to_pass": ids[1]}
    return task.model_copy(update=update)
