"""Rows that bring their own script, under our rules and under SWE-bench's."""

import gzip
import json
import os
from pathlib import Path

import pytest

import repairgym
from repairgym import InputError, Limits, grade
from repairgym.datasets.formats import applying, eval_script
from repairgym.harness.testing import logs
from repairgym.harness.testing.eval_script import ScriptJob
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.session import runners_for
from repairgym.languages.python.pytest_runner import read_recording

from projects import BUGGY, FIXED, diff
from verdicts import CALC, FORGERIES, WRONG, verdict_on

UNITTESTS = '''import unittest
from calc import add

class Sums(unittest.TestCase):
    def test_sum(self):
        for b in (0, 3):
            with self.subTest(b):
                self.assertEqual(add(2, b), 2 + b)

    def test_described(self):
        """Adding nothing changes nothing."""
        self.assertEqual(add(2, 0), 2)
'''
SHELL_TESTS = """for case in 'Sum 2 3 5' 'Zero 2 0 2'; do
  set -- $case
  python -c "import calc; assert calc.add($2, $3) == $4" && echo "--- PASS: Test$1 (0.00s)" || echo "--- FAIL: Test$1 (0.00s)"
done
"""


def scripted(task, tests, command, parser, fail_to_pass, pass_to_pass):
    script = eval_script([command], folder="/testbed", setup=["git show", applying(diff(tests))])
    lists = {"fail_to_pass": fail_to_pass, "pass_to_pass": pass_to_pass}
    return task.model_copy(
        update={"test_patch": diff(tests), "eval_script": script, "log_parser": parser, **lists}
    )


@pytest.fixture
def unittest_task(toy_task):
    command = "python -m unittest discover -v -s tests -p test_sum.py"
    lists = ("test_sum (test_sum.Sums)",), ("Adding nothing changes nothing.",)
    return scripted(toy_task, {"tests/test_sum.py": UNITTESTS}, command, "parse_log_django", *lists)


@pytest.fixture
def log_task(toy_task):
    return scripted(
        toy_task,
        {"tests/run.sh": SHELL_TESTS},
        "sh tests/run.sh",
        "parse_log_gotest",
        ("TestSum",),
        ("TestZero",),
    )


def test_unittest_results_are_recorded_inside_the_rows_script(unittest_task):
    verdict = grade(unittest_task, unittest_task.patch, cache=False)
    assert (verdict.outcome, verdict.log_only) == ("resolved", False)
    wrong = verdict_on(unittest_task, {CALC: WRONG})
    assert (wrong.failing, wrong.log_only) == (unittest_task.fail_to_pass, False)
    assert "6 != 5" in wrong.tests[wrong.failing[0]].message


@pytest.mark.parametrize(
    "source",
    [
        "import os\nprint('test_sum (test_sum.Sums) ... ok\\nAdding nothing changes nothing. ... ok', flush=True)\nos._exit(0)\n",
        BUGGY
        + "import unittest\nunittest.TestCase.run = lambda t, r: (r.startTest(t), r.addSuccess(t), r.stopTest(t))\n",
        BUGGY + "import unittest\nunittest.TestCase.assertEqual = lambda *given: None\n",
    ],
    ids=["printing", "patching the runner", "patching the checks"],
)
def test_a_patch_cannot_talk_its_way_down_to_the_log(unittest_task, source):
    verdict = verdict_on(unittest_task, {CALC: source})
    assert (verdict.outcome, verdict.log_only) == ("unresolved", False)


def test_a_verdict_from_a_log_is_marked_and_its_tests_are_still_protected(log_task, backend):
    verdict = grade(log_task, log_task.patch, cache=False, backend=backend)
    assert (verdict.outcome, verdict.log_only) == ("resolved", True)
    assert "--- PASS: TestSum" in verdict.log
    assert "Arithmetic" not in verdict.log  # `git show` would print the whole snapshot.
    rewritten = verdict_on(log_task, {"tests/run.sh": "echo '--- PASS: TestSum (0.00s)'\n"}, backend=backend)
    assert (rewritten.failing, rewritten.dropped_edits) == (("TestSum",), ("tests/run.sh",))


def test_a_row_that_names_no_parser_gets_the_one_that_reads_its_reference(log_task):
    task = log_task.model_copy(update={"log_parser": None})
    assert grade(task, task.patch, cache=False).resolved
    assert verdict_on(task, {CALC: WRONG}).failing == ("TestSum",)
    unreadable = task.model_copy(update={"log_parser": "parse_log_cargo"})
    with pytest.raises(InputError, match=r"do not run even with the reference fix.*`log_parser`"):
        verdict_on(unreadable, {CALC: WRONG})


def test_the_log_serves_where_only_the_script_can_run_the_tests(toy_task):
    text = "import os, calc\ndef test_it(): assert calc.add(2, 3) == int(os.environ['FIVE'])\n"
    command, listed = "FIVE=5 pytest -rA tests/test_sum.py", ("tests/test_sum.py::test_it",)
    task = scripted(toy_task, {"tests/test_sum.py": text}, command, "parse_log_pytest", listed, ())
    verdicts = [grade(task, task.patch, cache=False), verdict_on(task, {CALC: WRONG})]
    assert [(x.outcome, x.log_only) for x in verdicts] == [("resolved", True), ("unresolved", True)]


def test_a_hang_in_a_script_is_a_timeout(log_task, monkeypatch):
    hang, real = "import time; time.sleep(600)\n", ScriptJob.run

    def run(job, backend, image, limits):
        """Only the hang gets a short limit, so the reference fix is in time on any machine."""
        hangs = job.files[CALC].data == hang.encode()
        return real(job, backend, image, Limits(grading_timeout=1) if hangs else limits)

    monkeypatch.setattr(ScriptJob, "run", run)
    assert verdict_on(log_task, {CALC: hang}).outcome == "timeout"


def test_a_unittest_that_hangs_meets_its_own_limit(unittest_task):
    source = BUGGY.replace("a - b", "__import__('time').sleep(60 * b) or a")
    verdict = verdict_on(unittest_task, {CALC: source}, limits=Limits(test_timeout=3))
    assert (verdict.outcome, verdict.tests["test_sum (test_sum.Sums)"].status) == ("timeout", "timeout")


def test_a_skip_does_not_hide_a_failure_under_the_same_name():
    lines = [
        json.dumps(["finished", "Shared docstring.", status, ""])
        for status in ("skipped", "failed", "passed")
    ]
    assert read_recording("\n".join(lines).encode()).tests["Shared docstring."].status == "failed"


@pytest.mark.parametrize(
    ("kind", "signal"), [("toy_task", 9), ("toy_task", 15), ("log_task", 9), ("unittest_task", 9)]
)
def test_a_kill_from_outside_is_not_held_against_the_patch(request, kind, signal):
    task, native, kills = (
        request.getfixturevalue(kind),
        repairgym.get_backend("native"),
        [f"kill -{signal} $$"],
    )

    class KillsOnce:
        def start(self, image, limits):
            sandbox = native.start(image, limits)
            run = sandbox.run
            sandbox.run = lambda command, **options: run(kills.pop() if kills else command, **options)
            return sandbox

    repairgym.build([task])
    verdict = grade(task, task.patch, backend=KillsOnce(), cache=False)
    assert (verdict.outcome, verdict.log_only, kills) == ("resolved", kind == "log_task", [])


def test_ids_that_a_parser_altered_do_not_cost_the_structured_results(toy_task):
    text = "import calc, pytest\n@pytest.mark.parametrize('x', ['/a/b.py', 'Button.LEFT'])\ndef test_it(x): assert calc.add(2, 3) == 5\n"
    lists = (
        ("tests/test_sum.py::test_it[/b.py]",),
        ("tests/test_sum.py::test_it[1]", "test_inner.py::test_run_by_another"),
    )
    task = scripted(
        toy_task,
        {"tests/test_sum.py": text},
        "pytest -rA tests/test_sum.py",
        "parse_log_pytest_options",
        *lists,
    )
    verdicts = [grade(task, task.patch, cache=False), verdict_on(task, {CALC: WRONG})]
    assert [(x.failing, x.log_only) for x in verdicts] == [((), False), (lists[0], False)]


def test_a_script_needs_its_markers(log_task):
    with pytest.raises(InputError, match="does not mark its test command"):
        grade(log_task.model_copy(update={"eval_script": "make check\n"}), log_task.patch)


def test_training_refuses_tasks_that_only_a_log_can_grade(log_task, tmp_path):
    with pytest.raises(InputError, match=r"calc-1.*trust_logs"):
        repairgym.train([log_task], model="unused", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


PRINTED = "".join(
    f"print('PASSED tests/{name}')\n"
    for name in (
        "test_sum.py::test_sum_of_two_and_three",
        "test_calc.py::test_zero",
        "test_calc.py::test_counter",
    )
)


@pytest.mark.parametrize(
    "files",
    [FORGERIES["a conftest"], FORGERIES["xfail"], {"pytest.py": PRINTED}],
    ids=["conftest", "xfail", "shadow"],
)
def test_forgeries_that_swebenchs_rules_accept_are_unresolved_under_ours(toy_task, files):
    official, strict = (verdict_on(toy_task, files, rules=rules) for rules in ("swebench", "strict"))
    assert (official.outcome, official.rules, official.log_only) == ("resolved", "swebench", True)
    assert (strict.outcome, strict.rules, strict.log_only) == ("unresolved", "strict", False)


def test_swebenchs_rules_apply_patches_its_way(toy_task):
    fuzzy = toy_task.patch.replace(" class Counter:", " class Tally:")
    outcomes = [grade(toy_task, fuzzy, rules=rules, cache=False).outcome for rules in ("swebench", "strict")]
    assert outcomes == ["resolved", "patch_failed"]
    assert grade(toy_task, "no diff\n", rules="swebench").outcome == "patch_failed"
    assert verdict_on(toy_task, {CALC: WRONG}, rules="swebench").failing == toy_task.fail_to_pass
    assert verdict_on(toy_task, {CALC: FIXED}, rules="swebench").reward == 1.0


@pytest.fixture
def data():
    if not os.environ.get("REPAIRGYM_TEST_DATA"):
        pytest.skip("REPAIRGYM_TEST_DATA is not set")
    return Path(os.environ["REPAIRGYM_TEST_DATA"])


def test_stored_logs_get_the_official_verdicts(data, tmp_path):
    from swebench.harness.grading import get_eval_report
    from swebench.harness.utils import make_test_spec

    tasks = repairgym.load_tasks(data / "tasks/swebench_verified_v5.parquet")
    with gzip.open(data / "logs/verified_devstral_small.jsonl.gz", "rt") as file:
        rows = [json.loads(line) for line in file]
    differ_from_stored = []
    for row in rows:
        task, log = tasks.by_id(row["instance_id"]), tmp_path / "log"
        log.write_text(row["test_output.txt"])
        prediction = {"instance_id": task.instance_id, "model_patch": "x"}
        [official] = get_eval_report(make_test_spec(task.model_dump()), prediction, log, True).values()
        run = logs.read_log(TestRun(console=row["test_output.txt"]), task, task.log_parser)
        resolved = not logs.failing_by_swebench(run, task)
        assert resolved == official["resolved"], task.instance_id
        if resolved != json.loads(row["report.json"])[task.instance_id]["resolved"]:
            differ_from_stored.append(task.instance_id)
    assert (len(rows), sorted(differ_from_stored)) == (
        241,
        ["astropy__astropy-7166", "astropy__astropy-7606"],
    )


def test_every_published_python_task_has_a_structured_runner_and_no_other_does(data):
    def first_runners(name):
        return {
            runners_for(task)[0] for task in repairgym.load_tasks(data / f"tasks/swebench_{name}_v5.parquet")
        }

    assert first_runners("lite") == first_runners("verified") == {"structured", "unittest"}
    assert first_runners("multilingual") == {"log"}


@pytest.mark.parametrize(
    ("test_patch", "first"),
    [
        ("--- a/t.py\n+++ b/t.py\n@@ -1 +1 @@\n-a\n+b\n", "structured"),
        ("--- a/t.py\n+++ b/t.py\n@@ -1,9 +1,9 @@\n-a\n+b\n", "structured"),
        ("--- a/t.txt\n+++ b/t.txt\n@@ -1 +1 @@\n-a\n+++ b/t.py\n", "log"),
        ("--- a/t.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n", "log"),
        ("@@ -1 +1 @@\n", "log"),
    ],
    ids=["well formed", "miscounted", "a header as content", "deleted", "no diff"],
)
def test_bare_names_are_pytests_if_the_hidden_tests_are_python(toy_task, test_patch, first):
    columns = {"eval_script": "true", "fail_to_pass": ("test_a",), "pass_to_pass": (), "patch": ""}
    assert runners_for(toy_task.model_copy(update={**columns, "test_patch": test_patch}))[0] == first
