"""Test logs of published sets, read under the names and by the rules of each set's authors."""

import json
import random
import re
import time

import pytest
from set_rows import CLASSIC, ROWS

from repairgym import load_tasks
from repairgym.datasets.formats import END, START
from repairgym.harness.testing import logs
from repairgym.harness.testing.results import TestRun


def _case(status):
    return f'<testcase classname="a.B" name="@" time="0.1">{status}</testcase>'


def _dart(result, skipped=False):
    start = {"type": "testStart", "test": {"id": 0, "name": "@"}}
    done = {"type": "testDone", "testID": 0, "result": result, "skipped": skipped, "hidden": False}
    return f"{json.dumps(start)}\n{json.dumps(done)}".replace(": 0", ": %")


JUNIT = (
    '<?xml version="1.0"?>\n<testsuites><testsuite>',
    ('<testcase name="@" classname="a.B"/>', _case('<failure message="a &gt; b"/>'), _case("<skipped/>")),
    "</testsuite></testsuites>",
)
SCALATEST = (
    "[info] SumSpec",
    (
        "[info] - @ (% milliseconds)",
        "[info] - @ *** FAILED *** (% milliseconds)",
        "[info] - @ !!! IGNORED !!!",
    ),
    "",
)
ALCOTEST = ("", tuple(f"  [{word}]          sums          7   @" for word in ("OK", "FAIL", "SKIP")), "")
# For each format: the published name, the log's start, a pass, a failure and a skip, and the log's end.
# `@` stands for a test's title and `%` for a number.
SAMPLES = {
    "surefire_classes": ("@", "", tuple(f"Running @\nTests run: 2, Failures: {x}, Errors: 0, Skipped: 0, Time elapsed: 0.% sec" for x in "01"), ""),
    "junit_space": ("a.B @", *JUNIT),
    "surefire_and_junit": ("a.B @", *JUNIT),
    "junit_colons": ("a.B::@", *JUNIT),
    "junit_brackets": ("@ (a.B)", '<?xml version="1.0"?>\n<testsuite>', JUNIT[1], "</testsuite>"),
    "maven_modules": ("@", "", tuple(f"[INFO] @ ...... {x} [ %.1 s]" for x in ("SUCCESS", "FAILURE", "SKIPPED")), ""),
    "gradle": ("B > @", "> Task :test", ("B > @ PASSED", "B > @ FAILED", "B > @ SKIPPED"), ""),
    "mocha": ("@", "  sums", ("    ✔ @ (%ms)", "    %) @", "    - @"), "  3 passing (9ms)"),
    "check_marks": ("@", "", ("  ✔ @ (% ms)", "  ✖ @", "  ○ @"), ""),
    "nested_tap": ("a.js :: @", "ok 1 - a.js # time=1ms {", ("  ok % - @", "  not ok % - @", "  ok % - @ # SKIP"), "}"),
    "ctest": ("@", "", tuple(f" %/99 Test #%: @ .......{x}    0.% sec" for x in ("   Passed", "***Failed", "***Skipped")), ""),
    "test_name_passed": ("@", "", ("Test @ passed", "Test @ failed", "Test @ skipped"), ""),
    "name_dots_status": ("@", "", ("[%/99] @... OK", "[%/99] @... FAILED", "@ ... skipped"), ""),
    "pytest_last_part": ("@", "", tuple(f"t.py::T::@ {x} [ 5%]" for x in ("PASSED", "FAILED", "SKIPPED")), ""),
    "pytest_workers": ("t.py::@", "", tuple(f"[gw%] [ 5] {x} t.py::@ in 0.%s" for x in ("PASSED", "FAILED", "SKIPPED")), ""),
    "exunit": (
        "@",
        "SumTest [test/sum_test.exs]",
        ("  * test @ [L#%]\r  * test @ (0.%ms) [L#%]", "  * test @ (0.%ms) [L#%]\n\n  %) test @ (SumTest)", "  * test @ (skipped) [L#%]"),
        "",
    ),
    "minitest_verbose": ("B#@", "", tuple(f"B#@ = 0.% s = {x}" for x in ".FS"), ""),
    "minitest_spec": ("SumTest::test_@", "SumTest", tuple(f"  test_@      {x} (0.%s)" for x in ("PASS", "FAIL", "SKIP")), ""),
    "pest": ("@", "", ("  ✓ @     0.%s", "  ⨯ @     0.%s", "  - @"), ""),
    "dotnet": ("B.@", "", ("  Passed B.@ [% ms]", "  Failed B.@ [< 1 ms]", "  Skipped B.@"), ""),
    "xctest": ("B.@", "", tuple(f"Test Case 'B.@' {x} (0.% seconds)" for x in ("passed", "failed", "skipped")), ""),
    "dart_events": ("@", "", (_dart("success"), _dart("failure"), _dart("success", True)), ""),
    "dart_expanded": ("/a/b.dart: @", "", ("00:01 +%: /a/b.dart: @", "00:01 +%: /a/b.dart: @\n00:01 +% -1: /a/b.dart: @ [E]"), ""),
    "scalatest": ("@", *SCALATEST),
    "scalatest_suites": ("SumSpec: @", SCALATEST[0], (SCALATEST[1][0], "[info] - @ *** FAILED ***"), ""),
    "munit": ("@", "", ("  + @ 0.%s", "  x @ %ms"), ""),
    "tasty": ("@", "Sums", ("  @:   OK (0.%s)", "  @: FAIL", "  @: SKIP"), ""),
    "hspec": ("@", "Sums", ("  @ [✔]", "  @ [✘]"), ""),
    "alcotest": ("sums 7 @", *ALCOTEST),
    "alcotest_suites": ("@", "", tuple(f"  [{x}]     @      %   adds." for x in ("OK", "FAIL", "SKIP")), ""),
    "status_then_name": ("@", "", ("PASSED @   0.%s", "FAILED @", "SKIPPED @"), ""),
    "testthat": ("@", "", ("✔ |      % | @ [0.%s]", "✖ | 1    % | @"), ""),
    "r_cmd_check": ("@", "", ("* checking @ ... OK", "* checking @ ... ERROR"), ""),
    "plenary": ("@", "", ("\x1b[32mSuccess\x1b[0m\t||\t@\t", "\x1b[31mFail\x1b[0m\t||\t@\t"), ""),
    "leiningen": ("@", "", ("lein test @", "lein test @\n\nlein test :only @/adds\n\nFAIL in (adds)"), "Ran 9 tests containing 9 assertions."),
    "julia": ("@", "Test Summary: | Pass  Fail  Total  Time", ("  @ |    3            3  0.%s", "  @ |          3      3  0.%s"), ""),
}  # fmt: skip


def generated(name, seed):
    """Gives a log in the format, and each test's status."""
    naming, start, forms, end = SAMPLES[name]
    chance, lines, expected = random.Random(seed), [start], {}
    for number in range(1, 9):
        words = chance.sample(["adds", "two", "naïve", "x_y", "a.b", "ok"], chance.randint(1, 3))
        title = ("-" if name in ("leiningen", "surefire_classes") else " ").join([*words, f"n{number}x"])
        kind = chance.randrange(len(forms))
        lines += [forms[kind].replace("%", str(number)).replace("@", title), *["noise"] * chance.randrange(2)]
        expected[naming.replace("@", title)] = ("passed", "failed", "skipped")[kind]
    return "\n".join([*lines, end, ""]), expected


def console(text, status=0):
    return f"+ : '{START}'\n+ set -e +uo pipefail\n{text}\n+ test_status={status}\n+ : '{END}'\n>>>>> Test Exit Code: {status}\n"


def statuses(row, text, status=0):
    """Reads the log with the parser that finds the most listed tests in it, as grading does."""
    [task] = load_tasks([row])
    runs = (logs.read_log(TestRun(console=console(text, status)), task, x) for x in logs.parser_names(task))
    best = max(runs, key=lambda run: sum(run.result_of(name).passed for name in task.fail_to_pass))
    return [best.result_of(name).status for name in task.fail_to_pass]


def rebench(parser, *names):
    config = {"test_cmd": "true", "log_parser": parser}
    return ROWS["swe-rebench-v2"] | {"install_config": config, "FAIL_TO_PASS": names, "PASS_TO_PASS": []}


def multi(repository, *names):
    org, repo = repository.split("/")
    lists = {"f2p_tests": {name: {} for name in names}, "s2p_tests": None, "n2p_tests": None}
    return ROWS["multi-swe-bench"] | lists | {"org": org, "repo": repo}


@pytest.mark.parametrize("name", SAMPLES)
def test_generated_logs_give_each_tests_status(name):
    for seed in range(20):
        log, expected = generated(name, seed)
        found = logs.read(log.replace("\n", "\r\n") if seed % 2 else log, name)
        assert {test: found[test].status for test in expected} == expected


def test_no_format_takes_a_failure_in_any_log_for_a_pass():
    for name in SAMPLES:
        log, expected = generated(name, 0)
        for other in logs.FORMATS:
            passed = {test for test, result in logs.read(log, other).items() if result.passed}
            assert {expected[test] for test in passed & expected.keys()} <= {"passed"}, (name, other)


def test_mangled_logs_are_read_quickly_and_without_errors():
    chance = random.Random(0)
    pieces = [x for name in SAMPLES for x in re.split(r"(\W)", generated(name, 0)[0])]
    lines = ["".join(chance.choices(pieces, k=20)) for _ in range(300)]
    lines += [line.replace("@", x * 300) for *_, forms, _ in SAMPLES.values() for line in forms[:1] for x in (" 1 ", "::")]  # fmt: skip
    started = time.process_time()
    for name in logs.FORMATS:
        found = logs.read("\n".join(lines), name)
        assert {result.status for result in found.values()} <= {"passed", "failed", "skipped"}
    assert time.process_time() - started < 10


def test_the_exit_status_counts_only_for_sets_that_heed_it():
    log = "--- PASS: TestA (0.00s)\nFAIL\tother [build failed]"
    swe_bench = CLASSIC | {"eval_script": "x", "log_parser": "parse_log_gotest", "FAIL_TO_PASS": ["TestA"]}
    assert (statuses(swe_bench, log), statuses(swe_bench, log, 1)) == (["passed"], ["missing"])
    assert statuses(rebench("parse_log_gotest", "TestA"), log, 1) == ["passed"]
    assert statuses(multi("acme/calc", "TestA") | {"image": "a"}, log, 1) == ["passed"]


@pytest.mark.parametrize(
    ("parser", "name", "log"),
    [
        ("parse_log_phpunit", "Sum > Adds [0.9 ms]", "Sum (Tests\\Sum)\n ✔ Adds [1.34 ms]"),
        ("parse_java_mvn", "---NO TEST NAME FOUND YET---", "+ mvn test -Dtest=A\n[INFO] BUILD SUCCESS"),
        ("parse_log_gradle_custom", "A > adds", "A > adds PASSED (0.2s)"),
        ("parse_log_js_4", "adds", "  ✔ adds (12ms)"),
        ("parse_log_dart_v3", "/calc/test/a.dart: adds", "00:01 +1: /testbed/test/a.dart: adds"),
    ],
)
def test_swe_rebench_names_are_compared_as_published(parser, name, log):
    assert statuses(rebench(parser, name), log) == ["passed"]


def test_multi_swe_bench_logs_are_read_by_its_own_parser():
    pytest.importorskip("multi_swe_bench")

    def test(title):
        return {
            "title": title,
            "fullTitle": f"A {title}",
            "file": "/testbed/a.js",
            "currentRetry": 0,
            "err": {},
        }

    stats = dict.fromkeys(("suites", "tests", "passes", "pending", "failures", "duration"), 1)
    report = {"stats": stats | {"start": "", "end": ""}, "tests": [], "pending": []}
    log = json.dumps(report | {"failures": [test("hides")], "passes": [test("shows")]}, indent=2)
    row = multi("mui/material-ui", "/home/material-ui/a.js:A shows", "/home/material-ui/a.js:A hides")
    assert statuses(row, log, 1) == ["passed", "failed"]


def test_a_swe_bench_pro_name_passes_if_any_of_its_entries_does():
    entries = [("a", "FAILED"), ("a", "PASSED"), ("a", "FAILED"), ("b", "ERROR")]
    report = json.dumps({"tests": [{"name": name, "status": x} for name, x in entries]}, indent=2)
    found = logs.read(f'{{"tests": [{{"name": "b", "status": "PASSED"}}]}}\n{report}+ x', "swe_bench_pro")
    assert {name: result.status for name, result in found.items()} == {"a": "passed", "b": "error"}
