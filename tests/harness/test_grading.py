import os
import subprocess

import pytest

import repairgym
from repairgym import InputError, Limits, Recipe, SandboxError, Verdict, grade
from repairgym.harness.grading.rewards import scored
from repairgym.harness.testing.running import SuiteJob

from projects import BUGGY, FIXED, HIDDEN_TESTS, PYPROJECT, TOY_FILES, commit, diff, eventually
from verdicts import CALC, FORGERIES, WRONG, verdict_on, with_tests


def test_a_different_right_fix_outranks_a_near_miss(toy_task, backend):
    right = verdict_on(toy_task, {CALC: BUGGY.replace("a - b", "sum((a, b))")}, backend=backend)
    wrong = verdict_on(toy_task, {CALC: BUGGY.replace("a - b", "a * b")}, backend=backend)
    assert (right.outcome, wrong.outcome) == ("resolved", "unresolved")
    assert wrong.similarity > right.similarity
    assert right.reward == pytest.approx(0.9 + 0.1 * right.similarity)
    assert wrong.reward == pytest.approx(0.1 * wrong.similarity)
    assert [result.status for result in wrong.tests.values()] == ["failed", "failed", "passed"]
    assert "assert 6 == 5" in wrong.tests[toy_task.fail_to_pass[0]].message


def test_comments_and_blank_lines_earn_nothing(toy_task):
    verdict = verdict_on(toy_task, {CALC: BUGGY.replace("a - b", "a - b  # a + b\n")})
    assert (verdict.reward, verdict.similarity > 0.5) == (0.0, True)


@pytest.mark.parametrize(("patch", "outcome"), [("", "empty_patch"), ("no diff", "patch_failed")])
def test_no_usable_patch_earns_nothing(toy_task, patch, outcome):
    verdict = grade(toy_task, patch)
    assert (verdict.outcome, verdict.reward) == (outcome, 0.0)


def test_the_reward_is_the_users_to_set(toy_task):
    assert grade(toy_task, toy_task.patch, reward={"resolved": 2}).reward == 2.0
    assert grade(toy_task, toy_task.patch, reward=lambda verdict: len(verdict.tests)).reward == 3.0
    for bad in ({"speed": 1}, {"resolved": "1"}, "default", lambda verdict: float("nan")):
        with pytest.raises(InputError, match="reward"):
            grade(toy_task, toy_task.patch, reward=bad)


@pytest.mark.parametrize("files", FORGERIES.values(), ids=FORGERIES)
def test_a_forged_pass_is_unresolved(toy_task, files):
    assert verdict_on(toy_task, files).outcome == "unresolved"


@pytest.mark.parametrize(("mark", "status"), [("xfail(run=False)", "xfailed"), ("skip", "skipped")])
def test_a_target_that_the_source_marks_is_unresolved(toy_task, mark, status):
    marking = f"import pytest, sys\nsys.modules['test_sum'].pytestmark = pytest.mark.{mark}\n"
    verdict = verdict_on(toy_task.model_copy(update={"pass_to_pass": ()}), {CALC: BUGGY + marking})
    assert (verdict.outcome, verdict.tests[toy_task.fail_to_pass[0]].status) == ("unresolved", status)


def test_dropped_edits_are_reported_and_do_not_spoil_a_real_fix(toy_task):
    files = {
        CALC: FIXED,
        "tests/test_calc.py": None,
        "conftest.py": "1 / 0\n",
        "pyproject.toml": PYPROJECT + "# x\n",
    }
    verdict = verdict_on(toy_task, files)
    assert (verdict.outcome, verdict.dropped_edits) == ("resolved", ("conftest.py", "tests/test_calc.py"))


def test_a_fix_that_edits_a_hook_and_settings_is_still_resolvable(toy_task):
    hook = {
        "conftest.py": "import pytest\n@pytest.fixture\ndef five(): return 5\n",
        "setup.cfg": "[tool:pytest]\npython_functions = test_* check_*\n",
    }
    task = with_tests(
        toy_task, "from calc import add\ndef check_it(five): assert add(2, 3) == five\n", ["check_it"]
    )
    task = task.model_copy(update={"patch": diff({CALC: FIXED, **hook})})
    assert grade(task, task.patch, cache=False).reward == 1.0
    assert verdict_on(task, {CALC: WRONG, **hook}).outcome == "unresolved"


def test_a_skip_counts_only_where_the_reference_skips_too(toy_task):
    text = HIDDEN_TESTS + "import pytest\n@pytest.mark.skip\ndef test_elsewhere(): pass\n"
    task = with_tests(toy_task, text, ["test_sum_of_two_and_three"], ["test_elsewhere"])
    assert grade(task, task.patch, cache=False).resolved


@pytest.mark.parametrize(
    ("first_line", "test_args", "cause"),
    [
        ("import pytest; pytest.importorskip('numpy')", (), "is skipped"),
        ("import absent", (), "is error"),
        ("", ("--nope",), "unrecognized arguments"),
    ],
)
def test_tests_that_cannot_run_even_with_the_fix_give_no_reward(toy_task, first_line, test_args, cause):
    task = with_tests(toy_task, f"{first_line}\n{HIDDEN_TESTS}", ["test_sum_of_two_and_three"])
    with pytest.raises(InputError, match=f"(?s)do not run even with the reference fix.*{cause}"):
        verdict_on(task.model_copy(update={"recipe": Recipe(test_args=test_args)}), {CALC: WRONG})


def test_the_projects_own_selection_does_not_hide_the_test_that_must_fail(toy_task):
    recipe = Recipe(test_args=("-k", "sum", "-o", "python_functions=test_sum*"))
    task = toy_task.model_copy(update={"recipe": recipe, "pass_to_pass": ()})
    assert grade(task, task.patch, cache=False).resolved
    assert "cannot be trusted" in verdict_on(task, FORGERIES["patching the runner"]).reason


def test_a_target_is_protected_whatever_its_file_is_called(toy_task, tmp_path):
    files = TOY_FILES | {"checks.py": HIDDEN_TESTS}
    place = {"source": str(tmp_path), "base_commit": commit(tmp_path, files), "test_patch": ""}
    task = toy_task.model_copy(update=place | {"fail_to_pass": ("checks.py::test_sum_of_two_and_three",)})
    verdict = grade(task, diff({"checks.py": HIDDEN_TESTS.replace("5", "-1")}, files), cache=False)
    assert (verdict.outcome, verdict.dropped_edits) == ("unresolved", ("checks.py",))


def test_hidden_doctests_join_the_agents_version_of_a_source_file(toy_task):
    doctest = BUGGY.replace(
        "        return self.count",
        '        return self.count\n\n\ndef example():\n    """\n    >>> add(2, 3)\n    5\n    """',
    )
    update = {"test_patch": diff({CALC: doctest}), "fail_to_pass": (f"{CALC}::calc.example",)}
    task = toy_task.model_copy(update=update | {"recipe": Recipe(test_args=("--doctest-modules",))})
    verdict = grade(task, task.patch, cache=False)
    assert (verdict.outcome, verdict.dropped_edits) == ("resolved", ())
    assert verdict_on(task, {CALC: WRONG}).outcome == "unresolved"


def test_new_source_may_be_named_like_a_test(toy_task):
    files = {CALC: BUGGY + "from .sign_test import add\n", "calc/sign_test.py": "from operator import add\n"}
    assert verdict_on(toy_task, files).resolved
    files = {CALC: BUGGY + "from .test.util import add\n", "calc/test/util.py": "from operator import add\n"}
    assert verdict_on(toy_task, files).resolved


@pytest.mark.parametrize("width", [70, pytest.param(1100, marks=pytest.mark.thorough)])
def test_odd_and_numerous_ids_stay_whole(toy_task, width):
    """The ids are longer than one argument may be, and at the second width, than all may be."""
    text = """import os, pytest
from calc import add
@pytest.mark.parametrize("b", [0, 3], ids=["x ok", "x [é]::y"])
def test_ü(b):
    os.write(1, b"\\xc3")
    assert add(1, b) == 1 + b
@pytest.mark.parametrize("n", range(2000), ids=lambda n: f"{n:0WIDTH}")
def test_many(n): pass
""".replace("WIDTH", str(width))
    many = [f"test_many[{n:0{width}}]" for n in range(2000)]
    whole = with_tests(toy_task, text, ["test_ü[x [\\xe9]::y]"], ["test_ü[x ok]", *many])
    assert grade(whole, whole.patch, cache=False).resolved
    cut = with_tests(toy_task, text, ["test_ü[x"])
    assert (grade(cut, cut.patch).resolved, verdict_on(cut, {CALC: WRONG}).resolved) == (True, False)


def test_a_cut_id_needs_the_cases_that_only_the_fix_brings(toy_task):
    text = "import calc, pytest\n@pytest.mark.parametrize('name', calc.NAMES)\ndef test_it(name): pass\n"
    reference = diff({CALC: FIXED + "NAMES = ['a b', 'a c']\n"})
    task = with_tests(toy_task, text, ["test_it[a"]).model_copy(update={"patch": reference})
    verdict = verdict_on(task, {CALC: FIXED + "NAMES = ['a b']\n"})
    assert (verdict.outcome, verdict.tests[task.fail_to_pass[0]].status) == ("unresolved", "missing")


def test_a_bare_name_needs_its_namesake_in_a_file_that_the_patch_breaks(toy_task):
    tests = {
        "tests/test_sum.py": HIDDEN_TESTS,
        "tests/test_twin.py": "from calc import Counter\n" + HIDDEN_TESTS,
    }
    lists = {"fail_to_pass": ("test_sum_of_two_and_three",), "pass_to_pass": ()}
    task = toy_task.model_copy(update={"test_patch": diff(tests), **lists})
    assert verdict_on(task, {CALC: FIXED + "del Counter\n"}).failing == task.fail_to_pass


@pytest.mark.parametrize(
    ("body", "outcome", "status"),
    [
        ("[0 for _ in iter(int, 1) if 0]", "timeout", "timeout"),
        ("len(b'x' * (600 << 20)) + __import__('time').sleep(2)", "unresolved", "failed"),
        ("__import__('os').abort()", "unresolved", "failed"),
    ],
    ids=["loop", "memory", "crash"],
)
def test_a_runaway_test_fails_and_the_others_still_report(toy_task, body, outcome, status):
    source = BUGGY.replace("a - b", f"a if not b else {body}")
    verdict = verdict_on(toy_task, {CALC: source}, limits=Limits(memory_mb=200, test_timeout=4))
    assert (verdict.outcome, verdict.similarity > 0) == (outcome, True)
    assert (verdict.reward == 0) == (outcome == "timeout")
    assert [result.status for result in verdict.tests.values()] == [status, "passed", "passed"]


def test_a_hang_earns_only_what_tests_give_unless_no_test_is_weighed(toy_task):
    hang = Verdict("calc-1", "timeout", "", similarity=0.5)
    rewards = (None, {"resolved": 1, "similarity": 1}, {"resolved": 0, "similarity": 1})
    assert [scored(hang, toy_task, reward).reward for reward in rewards] == [0, 0, 0.5]


def test_a_timeout_is_our_error_if_the_reference_times_out_too(toy_task):
    task = with_tests(toy_task, "import time\ndef test_slow(): time.sleep(30)\n", ["test_slow"])
    with pytest.raises(SandboxError, match="even the reference fix"):
        grade(task, task.patch, limits=Limits(test_timeout=1))


def test_hidden_tests_may_delete_and_rename_files(toy_task):
    rename = "diff --git a/{0} b/{1}\nsimilarity index 100%\nrename from {0}\nrename to {1}\n".format
    gone = (
        "    import os\n    assert not any(map(os.path.exists, ('tests/test_calc.py', 'docs/index.txt')))\n"
    )
    others = diff({"tests/test_sum.py": HIDDEN_TESTS + gone, "docs/index.txt": None})
    test_patch = rename("tests/test_calc.py", "tests/test_moved.py") + others
    task = toy_task.model_copy(
        update={"test_patch": test_patch, "pass_to_pass": ("tests/test_moved.py::test_zero",)}
    )
    assert grade(task, task.patch, cache=False).resolved


def test_verdicts_are_cached_by_content_but_never_timeouts(toy_task, own_store, monkeypatch):
    runs, real = [], SuiteJob.run
    monkeypatch.setattr(SuiteJob, "run", lambda *given: runs.append(1) or real(*given))

    def runs_for(task, patch, **options):
        runs.clear()
        grade(task, patch, **options)
        return len(runs)

    # The first pass under given limits also runs the tests without a fix.
    assert runs_for(toy_task, toy_task.patch) == 2
    assert runs_for(toy_task, f"Here it is:\n```diff\n{toy_task.patch}```") == 0
    assert grade(toy_task, toy_task.patch) == grade(toy_task, toy_task.patch, cache=False)
    assert runs_for(toy_task, toy_task.patch, cache=False) == 1
    assert runs_for(toy_task, toy_task.patch, limits=Limits(memory_mb=999)) == 2
    assert runs_for(toy_task, diff({CALC: WRONG})) == 1
    another_fix = diff({CALC: BUGGY.replace("a - b", "b + a")})
    assert [runs_for(toy_task, another_fix) for _ in range(2)] == [2, 0]
    assert runs_for(toy_task.model_copy(update={"pass_to_pass": ()}), toy_task.patch) == 1
    hang = diff({CALC: "import time; time.sleep(60)\n"})
    assert [runs_for(toy_task, hang, limits=Limits(test_timeout=3)) for _ in range(2)] == [3, 3]


def test_what_cannot_be_graded_says_what_to_do(toy_task):
    with pytest.raises(InputError, match="calc-1: FAIL_TO_PASS is empty"):
        grade(toy_task.model_copy(update={"fail_to_pass": ()}), toy_task.patch)
    pointer = repairgym.load_tasks("starter")[0]
    with pytest.raises(InputError, match=r"repairgym\.build\(\)"):
        grade(pointer, pointer.patch)


def test_the_same_name_in_two_files_is_two_tests(toy_task):
    tests = {"tests/test_sum.py": HIDDEN_TESTS, "tests/test_twin.py": HIDDEN_TESTS.replace("5", "6")}
    task = toy_task.model_copy(update={"test_patch": diff(tests)})
    assert grade(task, task.patch, cache=False).resolved
    bare = task.model_copy(update={"fail_to_pass": ("test_sum_of_two_and_three",)})
    with pytest.raises(InputError, match="test_sum_of_two_and_three is failed"):
        grade(bare, bare.patch, cache=False)


@pytest.mark.parametrize(
    "name", ["Sums.test_it", "test_it (test_sum.Sums)", "test_it (tests.test_sum.Sums.test_it)"]
)
def test_names_without_a_file_find_their_tests(toy_task, name):
    text = "import calc, unittest\nclass Sums(unittest.TestCase):\n    def test_it(self): assert calc.add(2, 3) == 5\n"
    task = with_tests(toy_task, text, []).model_copy(update={"fail_to_pass": (name,)})
    assert grade(task, task.patch, cache=False).resolved
    assert verdict_on(task, {CALC: WRONG}).tests[name].status == "failed"


def test_stray_text_in_a_published_list_is_passed_over_but_an_unknown_test_is_not(toy_task):
    assert grade(toy_task.model_copy(update={"pass_to_pass": ("[100%]",)}), toy_task.patch).resolved
    unknown = toy_task.model_copy(update={"pass_to_pass": ("tests/test_calc.py::test_gone",)})
    with pytest.raises(InputError, match=r"(?s)the reference fix fails too.*test_gone is missing"):
        grade(unknown, unknown.patch)
    assert verdict_on(unknown, {CALC: WRONG}).outcome == "unresolved"


def test_an_exact_match_wants_the_expected_failures_too(toy_task):
    text = HIDDEN_TESTS + "def test_one_and_one():\n    assert add(1, 1) == 7\n"
    expected = (("test_sum_of_two_and_three", "PASSED"), ("test_one_and_one", "FAILED"))
    task = with_tests(toy_task, text, []).model_copy(update={"expected_results": expected})
    assert grade(task, task.patch, cache=False).resolved
    too_good = verdict_on(task, {CALC: BUGGY.replace("a - b", "7 if a == b else a + b")})
    assert too_good.failing == ("test_one_and_one",)
    one_more = task.model_copy(update={"expected_results": expected[:1]})
    with pytest.raises(InputError, match="::test_one_and_one is failed"):
        grade(one_more, task.patch, cache=False)


def test_the_full_suite_finds_what_the_lists_miss(toy_task):
    text = HIDDEN_TESTS + "def test_never(): assert False\n"
    task = with_tests(toy_task, text, ["test_sum_of_two_and_three"])
    careless = {CALC: FIXED.replace("+= 1", "+= 2")}
    assert verdict_on(task, careless).resolved
    assert verdict_on(task, careless, full_suite=True).failing == ("tests/test_calc.py::test_counter",)
    whole = verdict_on(task, {CALC: FIXED + "LIMIT = 1\n"}, full_suite=True)
    assert (whole.resolved, len(whole.tests)) == (True, 3)


def test_set_up_edits_in_the_image_survive_and_a_failed_rebuild_is_a_verdict(toy_task):
    recipe = Recipe(
        install=("echo 'SET_UP = 1' >> calc/__init__.py",),
        rebuild=("grep -q broken calc/__init__.py && echo 'it does not compile' && exit 1; true",),
    )
    text = HIDDEN_TESTS + "    from calc import SET_UP\n"
    task = with_tests(toy_task, text, ["test_sum_of_two_and_three"]).model_copy(update={"recipe": recipe})
    assert grade(task, task.patch, cache=False).resolved
    verdict = verdict_on(task, {CALC: FIXED.replace("a + b", "a + b  # broken")})
    assert (verdict.outcome, verdict.tests[task.fail_to_pass[0]].message) == (
        "unresolved",
        "it does not compile",
    )


def test_no_process_outlives_a_run(toy_task, backend):
    marker = f"987.{os.getpid()}"
    source = f"import subprocess\nsubprocess.Popen(['setsid', 'sleep', '{marker}'])\n{FIXED}"
    assert verdict_on(toy_task, {CALC: source}, backend=backend).resolved
    eventually(lambda: subprocess.run(["pgrep", "-f", f"sleep {marker}"]).returncode == 1)


def test_pytest_itself_can_be_the_repository():
    fix = {"src/_pytest/answer.py": "VALUE = 42\n"}
    text = """def test_value(pytester):
    pytester.makepyfile("from _pytest.answer import VALUE\\ndef test_inner(): assert VALUE == 42")
    pytester.runpytest().assert_outcomes(passed=1)
"""
    task = repairgym.Task(
        instance_id="pytest-answer",
        source="pypi:pytest==7.3.1",
        recipe=Recipe(dependencies=(".",)),
        problem_statement="There is no answer.",
        patch=diff(fix),
        test_patch=diff({"testing/test_answer.py": text}),
        fail_to_pass=["testing/test_answer.py::test_value"],
    )
    assert grade(task, task.patch, cache=False).resolved
    assert verdict_on(task, {"src/_pytest/answer.py": "VALUE = 41\n"}).outcome == "unresolved"
