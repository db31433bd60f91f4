"""What a user's verifier can do with a `Problem`."""

import secrets

import pytest

from repairgym import InputError, SandboxError, get_backend
from repairgym.harness.prepare import prepare
from repairgym.harness.problem import problem_of
from repairgym.harness.protection import files_to_grade

from projects import FIXED, HIDDEN_TESTS, diff
from verdicts import CALC


def test_a_script_sees_the_source_but_no_hook(toy_task):
    patch = diff({CALC: FIXED, "sitecustomize.py": "print('hooked')\n"})
    script = "import calc, os\nprint(calc.add(2, 3), os.path.exists('sitecustomize.py'))\nexit(3)"
    result = problem_of(toy_task).run_script(patch, script)
    assert (result.output, result.exit_code) == ("5 False\n", 3)


def test_source_changes_are_the_edits_that_grading_keeps(toy_task):
    dropped = {"conftest.py": "", "tests/new.py": "", "calc/testdata/sum.txt": "5\n", "tox.ini": "[pytest]\n"}
    patch, problem = diff({CALC: FIXED, "setup.cfg": "[metadata]\n", **dropped}), problem_of(toy_task)
    assert {change.path for change in problem.source_changes(patch)} == {CALC, "setup.cfg"}
    assert set(files_to_grade(prepare(toy_task), problem.changes(patch)).dropped) == dropped.keys()


def test_timeouts_end_a_script_and_a_run_of_tests(toy_task):
    problem, hang = problem_of(toy_task), "import time; time.sleep(99)\n"
    assert problem.run_script("", hang, timeout=0.2).stopped_by == "time"
    assert problem.run_tests(diff({CALC: hang}), timeout=0.2).cut_short


def test_own_tests_run_once_and_again_only_after_a_lost_sandbox(toy_task, toy_image):
    starts = []

    class LosesItsFirst:
        def start(self, *given, **options):
            starts.append(given)
            if len(starts) == 1:
                raise SandboxError("It was lost.")
            return get_backend("native").start(*given, **options)

    problem = problem_of(toy_task, LosesItsFirst())
    files = {"test_own.py": f"{HIDDEN_TESTS}# {secrets.token_hex()}\n"}
    runs = [problem.run_tests(toy_task.patch, ["test_own.py"], extra_files=files) for _ in range(2)]
    assert [run.tests["test_own.py::test_sum_of_two_and_three"].status for run in runs] == ["passed"] * 2
    assert len(starts) == 2


@pytest.mark.parametrize(
    "option", [{"timeout": 0}, {"test_timeout": "5"}, {"paths": "tests"}, {"only": "test_zero"}], ids=str
)
def test_a_bad_argument_is_named(toy_task, option):
    with pytest.raises(InputError, match=f"^{next(iter(option))} is "):
        problem_of(toy_task).run_tests(**option)
