"""Multi-SWE-bench's rule, and the Maven logs that its Java rows are judged by."""

import random
from dataclasses import replace

import pytest

from repairgym import InputError, Limits, grade, load_tasks
from repairgym.datasets.formats import eval_script
from repairgym.harness.grading.grader import Grader, _failing_by_multi_swe_bench
from repairgym.harness.prepare import prepare
from repairgym.harness.testing.logs import class_results
from repairgym.harness.testing.results import TestRun
from repairgym.patches.changes import Blob
from repairgym.verdict import TestResult

from projects import BUGGY, FIXED, diff
from verdicts import CALC

ROW = {
    "org": "acme",
    "repo": "calc",
    "number": 1,
    "base": {"sha": "abc"},
    "fix_patch": "x",
    "f2p_tests": {"Sum": {}},
    "p2p_tests": {"Zero": {}},
    "run_result": {"passed_tests": ["Zero", "Uncompiled", "Outdated"], "failed_tests": ["Broken"]},
    "test_patch_result": {"passed_tests": ["Zero", "Gone"], "failed_tests": ["Sum", "Outdated", "Broken"]},
}
MAVEN = """
report() { echo "Running $1"; echo "Tests run: 1, Failures: $2, Errors: 0, Skipped: 0, Time elapsed: 0 sec"; }
grep -q 'a + b' calc/__init__.py; report Sum $?
report Zero 0
! grep -q breaks calc/__init__.py || report Gone 1
"""


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ({"Broken": "failed", "Outdated": "failed", "New": "failed", "Gone": "skipped"}, []),
        ({"Gone": "failed", "Uncompiled": "error"}, ["Gone", "Uncompiled"]),
        ({"Zero": "skipped", "Sum": "missing"}, ["Sum", "Zero"]),
        ({"Zero": "failed"}, ["Zero"]),
    ],
)
def test_listed_tests_pass_and_none_that_passed_before_fails(statuses, expected):
    tests = {name: TestResult(x) for name, x in ({"Sum": "passed", "Zero": "passed"} | statuses).items()}
    assert _failing_by_multi_swe_bench(load_tasks([ROW])[0], TestRun(tests)) == expected


def test_the_images_script_applies_the_patch_and_maven_classes_are_read(toy_task):
    task = toy_task.model_copy(
        update={name: ROW[name] for name in ("run_result", "test_patch_result")}
        | {"fail_to_pass": ("Sum",), "pass_to_pass": ("Zero",)}
        | {"eval_script": eval_script([f"set +e{MAVEN}"], folder="/testbed")}
    )
    script = Blob(f"git apply /home/fix.patch || exit{MAVEN}".encode())
    prepared = replace(prepare(toy_task), task=task, withheld={"/home/fix-run.sh": script})
    grader = Grader("native", None, Limits(), False, "multi-swe-bench")
    assert grader.grade(prepared, task.patch).reward == 1
    for text, failing in ((FIXED + "breaks = 1\n", "Gone"), (BUGGY + "x = 1\n", "Sum")):
        verdict = grader.grade(prepared, diff({CALC: text}))
        assert (verdict.outcome, verdict.failing, verdict.log_only) == ("unresolved", (failing,), True)
    assert grader.grade(prepared, task.patch.replace(" class Counter", " class C")).outcome == "patch_failed"
    unreadable = replace(prepared, task=task.model_copy(update={"pass_to_pass": ("Named otherwise",)}))
    with pytest.raises(InputError, match="the reference fix fails too"):
        grader.grade(unreadable, task.patch)
    with pytest.raises(InputError, match=r"run /home/fix-run\.sh of that set's images"):
        grade(toy_task, task.patch, rules="multi-swe-bench")


@pytest.mark.parametrize("seed", range(20))
def test_maven_logs_of_each_version_give_each_classs_result(seed):
    chance, log, expected = random.Random(seed), [], {}
    prefix, ending = chance.choice(
        [
            ("", "sec{mark}"),
            ("", "sec{mark} - in {name}"),
            ("[\x1b[1;34mINFO\x1b[m] ", "s{mark} -- in {name}"),
        ]
    )
    for number in range(8):
        name, (failures, errors, skipped) = f"a.T{number}$N", (chance.choice([0, 0, 10]) for _ in range(3))
        mark, run = " <<< FAILURE!" * bool(failures or errors), chance.choice([10, 30])
        expected[name] = "failed" if mark else "skipped" if skipped == run else "passed"
        counts = f"Tests run: {run}, Failures: {failures}, Errors: {errors}, Skipped: {skipped}"
        log += [f"{prefix}Running {name}", "Running a test's own words"]
        log += [f"{prefix}{counts}, Time elapsed: 0.5 {ending.format(mark=mark, name=name)}"]
    log += ["Tests run: 99, Failures: 9, Errors: 0, Skipped: 0", "Running a.Unfinished"]
    found = class_results(chance.choice(["\n", "\r\n"]).join(log))
    assert {name: result.status for name, result in found.items()} == expected
