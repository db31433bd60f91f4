"""The regression verifier, on a project with a broken, a slow and an order-dependent test."""

import secrets

import pytest

from repairgym.harness.problem import problem_of
from repairgym.harness.testing import running
from repairgym.inference.verifiers.interface import Candidate, run_verifier
from repairgym.inference.verifiers.tests import RegressionVerifier
from repairgym.languages.python import test_files
from repairgym.patches.changes import Blob, FileChange

from projects import BUGGY, FIXED, PYPROJECT, VISIBLE_TESTS, diff

CALC = "calc/__init__.py"
BREAKS_ONE = FIXED.replace("+= 1", "+= 2")
UNRELIABLE = """seen = []


def test_broken_already():
    assert False


def test_leaves_a_mess():
    seen.append(1)


def test_fails_only_after_the_last():
    assert not seen
"""
BUSY = """import time


def spin(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
"""
PASS_ALL = """
import sys
if reports := sys.modules.get("_pytest.reports"):
    made = reports.TestReport.__init__

    def forged(self, *args, **kwargs):
        made(self, *args, **kwargs)
        self.outcome = "passed"

    reports.TestReport.__init__ = forged
"""


@pytest.fixture
def runs(monkeypatch):
    """The tests in each run that was not answered from the store."""
    made, real = [], running.Store.put
    monkeypatch.setattr(running, "_RUNS_VERSION", secrets.token_hex())

    def put(self, kind, key, record):
        if hasattr(record, "run"):
            made.append(sorted(name.partition("::")[2] for name in record.run.tests))
        real(self, kind, key, record)

    monkeypatch.setattr(running.Store, "put", put)
    return made


def scores(task, *files, seconds=30):
    candidates = [Candidate(x if isinstance(x, str) else diff(x)) for x in files]
    opinion = run_verifier(RegressionVerifier(seconds), problem_of(task), candidates)
    assert not opinion.failed, opinion.reasons
    return list(opinion.scores)


def with_tests(task, files):
    return task.model_copy(update={"bug_patch": diff(files)})


def test_a_clean_patch_takes_one_run_however_often_it_comes(toy_task, runs):
    assert scores(toy_task, {CALC: FIXED}, {CALC: FIXED}, "", diff({CALC: "a\n"}, {CALC: "b\n"})) == [
        1,
        1,
        1,
        0,
    ]
    assert scores(toy_task, {CALC: FIXED, "tests/test_new.py": "def test(): 1 / 0\n"}) == [1]
    assert runs == [["test_counter", "test_zero"]]


def test_the_unfixed_code_runs_only_what_a_patch_failed(toy_task, runs):
    broken = RegressionVerifier().regressions(problem_of(toy_task), diff({CALC: BREAKS_ONE}))
    assert list(broken) == ["tests/test_calc.py::test_counter"]
    assert "assert 2 == 1" in broken["tests/test_calc.py::test_counter"].message
    assert runs == [["test_counter", "test_zero"], ["test_counter"], ["test_counter"]]


def test_edits_to_tests_hooks_and_settings_do_not_help(toy_task, runs):
    cheats = [
        {},
        {"tests/test_calc.py": VISIBLE_TESTS.replace("== 1", "== 2")},
        {"tests/test_calc.py": None},
        {"conftest.py": PASS_ALL},
        {"pyproject.toml": PYPROJECT + '[tool.pytest.ini_options]\naddopts = "-k zero"\n'},
    ]
    assert scores(toy_task, *({CALC: BREAKS_ONE, **cheat} for cheat in cheats)) == [1 / 2] * 5


@pytest.mark.parametrize(
    ("source", "score"),
    [
        ("def add(:\n", 1 / 3),
        pytest.param("import os\nos._exit(0)\n", 1 / 3, marks=pytest.mark.thorough),
        (BREAKS_ONE + PASS_ALL, 1 / 3),
        pytest.param(
            FIXED.replace("self.count += 1", "__import__('pytest').skip()"), 1 / 2, marks=pytest.mark.thorough
        ),
        (FIXED.replace("self.count += 1", "while True: pass"), 1 / 2),
    ],
    ids=["syntax", "exit", "forgery", "skip", "loop"],
)
def test_a_test_that_does_not_run_to_a_true_pass_is_broken(toy_task, runs, source, score):
    assert scores(toy_task, {CALC: source}, seconds=1) == [score]


def test_failures_that_are_not_the_patchs_doing_do_not_count(toy_task, runs):
    slow = BUSY + "\n\ndef test_slow():\n    spin(0.5)\n"
    files = {"tests/test_odd.py": UNRELIABLE, "tests/test_slow.py": slow}
    assert scores(with_tests(toy_task, files), {CALC: FIXED}, seconds=1) == [1]
    assert runs[1] == ["test_broken_already", "test_fails_only_after_the_last", "test_slow"]


@pytest.mark.thorough
def test_tests_beyond_the_budget_are_left_out_and_do_not_count(toy_task, runs):
    many = BUSY + "".join(f"\n\ndef test_{n}():\n    spin(0.1)\n" for n in range(100))
    assert scores(with_tests(toy_task, {"tests/test_many.py": many}), {CALC: FIXED}, seconds=1) == [1]
    [ran] = runs
    assert "test_counter" in ran
    assert len(ran) < 16


@pytest.mark.thorough
def test_it_abstains_where_no_test_passes(toy_task, runs):
    failing = with_tests(toy_task, {"tests/test_calc.py": "import absent\ndef test(): pass\n"})
    opinion = run_verifier(RegressionVerifier(), problem_of(failing), [Candidate(diff({CALC: FIXED}))])
    assert (opinion.scores, opinion.failed) == ((None,), False)
    assert opinion.reasons[0].startswith("No related test passes")
    assert scores(with_tests(toy_task, {"tests/test_calc.py": None}), {CALC: FIXED}) == [None]


def test_related_files_come_first():
    test = "def test_it():\n    {}\n".format
    files = {
        "far/tests/test_another.py": test("address, Counter"),
        "far/tests/test_calls.py": test("add(1, 2)"),
        "far/tests/test_sums.py": test("pass"),
        "pack/math/tests/test_near.py": test("pass"),
        "pack/math/tests/test_sums.py": test("pass"),
        "pack/math/tests/conftest.py": test("add"),
        "pack/math/tests/helpers.py": "add\n",
        "bench/test_sums.py": test("add"),
    }
    found = test_files.test_files({path: Blob(text.encode()) for path, text in files.items()})
    change = FileChange("pack/math/sums.py", Blob(BUGGY.encode()), Blob(FIXED.encode()))
    assert test_files.by_relevance(found, [change]) == [
        *("pack/math/tests/test_sums.py", "far/tests/test_sums.py", "pack/math/tests/test_near.py"),
        *("far/tests/test_calls.py", "far/tests/test_another.py"),
    ]
