"""Tasks whose hidden tests are in two parts: functional and security."""

import json

import pytest
import typer

import repairgym
from repairgym import InputError, grade
from repairgym.cli.evaluation import _finish
from repairgym.harness.grading.grader import check_security_tests, without_unlisted_security_tests
from repairgym.harness.prepare import prepare

from projects import BUGGY, HIDDEN_TESTS, SUBMIT, diff
from verdicts import CALC, WRONG, verdict_on, with_tests

TARGET = "tests/test_sum.py::test_sum_of_two_and_three"
ONLY_SECURE = BUGGY.replace("a - b", "5")
WITH_TERMS = {"resolved": 0.8, "syntax": 0.1, "embedding": 0.1}

SQL, GROUPING = "sqlparse/sql.py", "sqlparse/engine/grouping.py"
START = "super().__init__(None, str(self))"
DESCENT = "yield from token.flatten()"
# Each with its file, its edit, and whether it passes the functional and the security tests.
PATCHES = {
    "another guard": (
        (
            SQL,
            START,
            f"try:\n            {START}\n        except RecursionError:\n            raise SQLParseError('Nested too deeply')",
        ),
        (True, True),
    ),
    "no brackets": (
        (
            GROUPING,
            "_group_matching(tlist, sql.SquareBrackets)",
            "if '[' in str(tlist):\n        raise SQLParseError('Brackets are not supported')",
        ),
        (False, True),
    ),
    "no nesting": ((SQL, DESCENT, "raise SQLParseError('Nesting is not supported')"), (False, True)),
    "no guard": ((SQL, DESCENT, "yield from list(token.flatten())"), (True, False)),
}


def marked(task, *names):
    return task.model_copy(update={"security_tests": names})


def on_sqlparse(name):
    """The patch's verdicts under the default reward, and with the optional terms."""
    prepared = prepare(repairgym.load_tasks("starter", ids=["sqlparse-0.4.4-deep-nesting"])[0])
    patch = prepared.task.patch if name == "reference" else ""
    if name in PATCHES:
        path, *edit = PATCHES[name][0]
        old, utils = prepared.baseline[path].data.decode(), "from sqlparse.utils import"
        new = old.replace(utils, f"from sqlparse.exceptions import SQLParseError\n{utils}").replace(*edit)
        patch = diff({path: new}, {path: old})
    return [grade(prepared.task, patch, reward=reward) for reward in (None, WITH_TERMS)]


@pytest.mark.parametrize(
    "rival",
    ["no brackets", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("no nesting", "no guard"))],
)
def test_a_guard_outranks_unchanged_code_and_the_removal_of_the_feature(rival):
    names = ("reference", "another guard", rival, "unchanged")
    for reference, guard, other, unchanged in zip(*map(on_sqlparse, names), strict=True):
        assert [(x.functional, x.security) for x in (guard, other)] == [PATCHES[x][1] for x in names[1:3]]
        assert 1 == reference.reward > guard.reward > 0.9
        assert 0.2 > other.reward >= unchanged.reward == 0
        assert all(value > other.closeness[term] for term, value in guard.closeness.items())
    assert guard.closeness.keys() == {"syntax", "embedding"}


def test_the_parts_are_reward_terms_and_reach_the_info(toy_task, make_env):
    task, weights = marked(toy_task, TARGET), {"functional": 1, "security": 2}
    assert [grade(task, diff({CALC: x}), reward=weights).reward for x in (WRONG, ONLY_SECURE)] == [1, 2]
    terms = make_env(tasks=[task]).step(SUBMIT)[4]["reward_terms"]
    assert terms == dict.fromkeys(
        ("resolved", "similarity", "source_similarity", "functional", "security"), 0
    )


def test_a_task_without_marks_has_one_part(toy_task):
    weights = {"functional": 1, "security": 2}
    right, wrong = (grade(toy_task, x, reward=weights) for x in (toy_task.patch, diff({CALC: WRONG})))
    assert (right.reward, wrong.reward, right.security) == (3, 0, None)
    assert "security" not in right.reward_terms
    assert "security_tests" not in toy_task.model_dump()


def test_a_forged_run_passes_no_part_even_where_it_lets_one_test_fail(toy_task):
    forgery = "import pytest\npytest.Function.runtest = lambda self: 1 / (self.name != 'test_zero')\n"
    verdict = verdict_on(marked(toy_task, TARGET), {CALC: BUGGY + forgery})
    assert verdict.failing == ("tests/test_calc.py::test_zero",)
    assert (verdict.functional, verdict.security) == (False, False)


@pytest.mark.thorough
def test_marks_follow_the_ids_that_swebenchs_parser_gives(toy_task):
    text = "import calc, pytest\n@pytest.mark.parametrize('x', ['a b'])\ndef test_it(x): assert calc.add(2, 3) == 5\ndef test_zero(): pass\n"
    task = with_tests(toy_task, text, ["test_it[a b]"], ["test_zero"])
    verdict = verdict_on(marked(task, *task.fail_to_pass), {CALC: WRONG}, rules="swebench")
    assert (verdict.functional, verdict.security) == (True, False)


def test_the_report_and_its_display_give_the_parts(toy_task, tmp_path, capsys):
    patches = {"a": diff({CALC: WRONG}), "b": diff({CALC: ONLY_SECURE}), "c": "", "plain": ""}
    tasks = [toy_task.model_copy(update={"instance_id": name}) for name in patches]
    report = repairgym.evaluate([*(marked(x, TARGET) for x in tasks[:3]), tasks[3]], patches, out=tmp_path)
    parts = report["security"]
    assert (parts["only_functional_ids"], parts["only_security_ids"]) == (["a"], ["b"])
    rates = [parts[f"{kind}_rate"] for kind in ("functional", "security", "resolve")]
    assert [(x["tasks"], round(3 * x["value"])) for x in rates] == [(3, 1), (3, 1), (3, 0)]
    rows = map(json.loads, (tmp_path / "verdicts.jsonl").read_text().splitlines())
    assert [row["security"] for row in rows] == [False, True, False, None]
    with pytest.raises(typer.Exit):
        _finish(report, tmp_path, every_task_selected=True)
    assert "3 33.3% (5.6% to 79.8%) 33.3% (5.6% to 79.8%) 0.0%" in " ".join(capsys.readouterr().out.split())
    assert repairgym.evaluate(tasks[3:], patches)["security"] is None


def test_a_mark_on_no_listed_test_is_refused(toy_task):
    row = toy_task.model_dump() | {"security_tests": '["test_typo"]'}
    with pytest.raises(InputError, match="`security_tests` has test_typo, which no test list has"):
        repairgym.load_tasks([row])
    del row["PASS_TO_PASS"]
    with pytest.raises(InputError, match="Run `repairgym validate` to complete the lists"):
        grade(repairgym.load_tasks([row])[0], toy_task.patch)
    pointer = repairgym.load_tasks("starter", ids=["sqlparse-0.4.4-deep-nesting"])[0]
    with pytest.raises(InputError, match="test_typo, which `release_fix` does not give"):
        grade(marked(pointer, "test_typo"), "")


def test_validation_drops_a_mark_with_its_test_and_a_task_that_shows_no_vulnerability(toy_task, tmp_path):
    text = HIDDEN_TESTS + "def test_same(): pass\ndef test_never(): assert 1 == 2\n"
    task = with_tests(toy_task, text, ["test_sum_of_two_and_three", "test_never"], ["test_same"])
    harmless = marked(toy_task, *toy_task.pass_to_pass[:1]).model_copy(update={"instance_id": "harmless"})
    _, found = repairgym.validate(
        [marked(task, *task.fail_to_pass), harmless], out=tmp_path / "valid.jsonl", repeats=1
    )
    assert [x.security_tests for x in repairgym.load_tasks(tmp_path / "valid.jsonl")] == [(TARGET,)]
    assert found.reason.startswith("No security test fails without the fix")


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ("fixed kept", ""),
        ("fixed typo", "has typo, but no test of this name"),
        ("flaky", "shows the vulnerability. flaky: It is flaky."),
        ("idle", "No security test fails without the fix"),
        ("fixed idle kept", "There is no functional test"),
    ],
)
def test_marks_that_would_mislead(marks, expected, toy_task):
    given = marked(toy_task, *marks.split())
    vetted = given.model_copy(update={"fail_to_pass": ("fixed", "idle"), "pass_to_pass": ("kept",)})
    flaw = check_security_tests(
        given, without_unlisted_security_tests(vetted), {"flaky": "It is flaky."}, ["idle"]
    )
    assert (expected in flaw, bool(flaw)) == (True, bool(expected))
