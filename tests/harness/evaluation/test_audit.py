"""`audit`, on real sandboxes."""

import json
from contextlib import closing

import pytest
from typer.testing import CliRunner

import repairgym
from repairgym import InputError, Limits, Task
from repairgym.cli.main import app
from repairgym.datasets.audit_filter import AUDIT_FLAGS
from repairgym.datasets.tasks import write_tasks
from repairgym.harness.evaluation.audit.findings import Audit, Survivor
from repairgym.harness.evaluation.audit.hidden_tests import HiddenTests
from repairgym.harness.evaluation.audit.special_cases import is_hardcodable
from repairgym.harness.prepare import prepare
from repairgym.harness.testing.session import TestSession
from repairgym.patches.apply import apply_patch
from repairgym.sandbox.protocol import SandboxCrashed

from languages.toys import go
from projects import BUGGY, FIXED, HIDDEN_TESTS, diff

CALC, TESTS = "calc/__init__.py", "tests/test_sum.py"
CAPPED = BUGGY.replace("    return a - b", "    if a > 99:\n        a = 99\n    return a + b")
TARGET = f"{TESTS}::test_sum_of_two_and_three"


def variant(task, name, source=FIXED, tests=HIDDEN_TESTS, **columns):
    patches = {"patch": diff({CALC: source}), "test_patch": diff({TESTS: tests})}
    return task.model_copy(update={"instance_id": name, **patches, **columns})


def session_of(task):
    return TestSession(prepare(task, "native"), "native", Limits(), cache=False)


def audit_one(task, folder, **options):
    [found] = repairgym.audit([task], out=folder / "out.jsonl", **{"backend": "native", **options})
    return found, repairgym.load_tasks(folder / "out.jsonl")[0]


def test_survivors_are_wrong_fixes_that_grading_resolves(toy_task, tmp_path):
    task = variant(toy_task, "capped", CAPPED, problem_statement="Adding subtracts. Cap a at 99.")
    found, row = audit_one(task, tmp_path)
    assert (found.caught, len(found.survivors)) == (4, 6)
    assert (row.mutants_caught, row.hardcodable, row.audit_flags) == (0.4, False, ("weak_tests",))
    [survivor] = [x for x in found.survivors if "+    if a >= 99:" in x.difference]
    assert (survivor.path, survivor.line) == (CALC, 5)
    assert repairgym.grade(task, survivor.patch, backend="native").resolved


@pytest.mark.thorough
def test_forks_agree_with_fresh_sandboxes_on_code_that_runs_on_import(toy_task):
    source = FIXED + "\n\ndef start():\n    return 1\n\n\nSTART = start()\n"
    tests = HIDDEN_TESTS + "    import calc\n    assert calc.START == 1\n"
    session = session_of(variant(toy_task, "on-import", source, tests))
    edits = {
        "a + b": {"b + a": "passes", "a * b": "fails", "next(x for x in iter(int, 1) if x)": "fails"},
        "return 1": {"return 2": "fails", "return 3 - 2": "passes", "return missing": "broken"},
        "= start()": {"= 2": "fails"},
    }
    with closing(HiddenTests(session, repeats=1)) as hidden:
        for old, results in edits.items():
            for new, expected in results.items():
                patch = diff({CALC: source.replace(old, new)})
                assert hidden.result_of(apply_patch(patch, session.prepared.baseline).changes) == expected, (
                    new
                )
        assert hidden._forks


def test_a_sandbox_that_fails_under_a_wrong_fix_does_not_catch_it(toy_task, monkeypatch):
    def crash(*_):
        raise SandboxCrashed("It was killed.")

    session = session_of(toy_task)
    with closing(HiddenTests(session, repeats=2)) as hidden:
        monkeypatch.setattr(hidden._forks._runner, "_swapped", crash)
        patch = diff({CALC: FIXED.replace("a + b", "b + a")})
        assert hidden.result_of(apply_patch(patch, session.prepared.baseline).changes) == "passes"


def test_only_a_hidden_case_that_needs_the_fix_prevents_hard_coding(toy_task):
    assert is_hardcodable(session_of(toy_task))
    assert is_hardcodable(session_of(toy_task), "add(4, 4) should give 8") is False
    for case, expected in (("add(7, 0) == 7", True), ("add(7, 1) == 8", False)):
        task = variant(toy_task, "more", tests=f"{HIDDEN_TESTS}    assert {case}\n")
        assert is_hardcodable(session_of(task)) is expected
    assert is_hardcodable(session_of(toy_task.model_copy(update={"fail_to_pass": ("calc/x.py::y",)}))) is None


def test_cutting_a_case_that_other_checks_rely_on_does_not_hide_hard_coding(toy_task):
    pairs = "    pairs = [('', ''), ('', '')]\n    for pair in pairs:\n        assert len(pairs) == 2 + len('unshown') * 0\n"
    assert is_hardcodable(
        session_of(variant(toy_task, "rows", tests=HIDDEN_TESTS + pairs + "    assert pair\n"))
    )
    counted = "    assert 'unshown' and seen\n"
    tests = "seen = []\n" + HIDDEN_TESTS.replace("add(2, 3)", "(seen.append(2) or add(2, 3))") + counted
    assert (
        is_hardcodable(session_of(variant(toy_task, "cut", tests=tests)), "add(2, 3) == 5, append(2)") is None
    )


def test_an_unfair_statement_is_flagged(toy_task, tmp_path):
    source = FIXED + "\n\ndef halve(n):\n    return n // 2 if n else 'there is nothing to halve'\n"
    source += "\n\ndef unused_helper():\n    pass\n"
    tests = HIDDEN_TESTS + "    from calc import halve\n    assert halve(0) == 'there is nothing to halve'\n"
    tests += "\n\ndef unlisted(calc):\n    calc.unused_helper()\n"
    found, _ = audit_one(variant(toy_task, "unfair", source, tests), tmp_path, mutants=0, repeats=1)
    assert (found.unstated_names, found.unstated_behaviour) == (("halve",), ("there is nothing to halve",))
    assert (found.flags, found.mutants_caught) == (("unstated_names", "unstated_behaviour"), None)


def test_flaky_and_skipped_tests_are_flagged_and_catch_nothing(toy_task, tmp_path):
    tests = f"import os, pytest\n{HIDDEN_TESTS}\n\n@pytest.mark.skip('later')\ndef test_later():\n    pass\n"
    tests += (
        "\n\n@pytest.mark.parametrize('n', range(30))\ndef test_coin(n):\n    assert os.urandom(1)[0] % 2\n"
    )
    others = (f"{TESTS}::test_later", *(f"{TESTS}::test_coin[{n}]" for n in range(30)))
    task = variant(toy_task, "flaky", tests=tests, pass_to_pass=others, problem_statement="Use: return a + b")
    found, _ = audit_one(task, tmp_path, mutants=0, repeats=2)
    assert found.flaky_tests
    assert set(found.flaky_tests) <= set(others[1:])
    assert found.skipped_tests == {others[0]: "later"}
    assert found.leaked_lines == ("return a + b",)
    assert {"flaky_tests", "skipped_tests", "leaks_fix"} <= set(found.flags)


def test_bad_tasks_stop_nothing_and_the_command_resumes(toy_task, tmp_path, monkeypatch):
    context = {"context_files": [{"path": CALC, "text": BUGGY}], "patch": toy_task.patch}
    tasks = [
        variant(toy_task, "no-fix", patch="", problem_statement=""),
        variant(toy_task, "no-lists", fail_to_pass=()),
        variant(toy_task, "no-commit", base_commit="1" * 40),
        variant(toy_task, "no-bug", tests=HIDDEN_TESTS.replace("(2, 3)", "(5, 0)")),
        Task(instance_id="no-tests", problem_statement="Add.", **context),
        toy_task,
    ]
    write_tasks(tasks, tmp_path / "tasks.jsonl")
    monkeypatch.chdir(tmp_path)
    command = "audit tasks.jsonl --out out.jsonl --repeats 1 --backend native --workers 1"
    result = CliRunner().invoke(app, command)
    report = {
        x["instance_id"]: x for x in map(json.loads, (tmp_path / "out.audit.jsonl").read_text().splitlines())
    }
    assert result.exit_code == 1, result.output
    assert "[6/6]" in result.output
    assert report["no-bug"]["reason"] == "The tests pass without any fix."
    flags = {x.instance_id: x.audit_flags for x in repairgym.load_tasks("out.jsonl")}
    assert flags == {
        "no-fix": ("empty_statement", "not_audited"),
        "no-lists": ("invalid",),
        "no-commit": ("not_audited",),
        "no-bug": ("invalid",),
        "no-tests": ("not_audited",),
        "calc-1": ("hardcodable",),
    }
    written = (tmp_path / "out.jsonl").read_bytes()
    monkeypatch.setattr("repairgym.agents.auditing.audit_task", None)
    assert CliRunner().invoke(app, command).output.count("calc-1: ") == 1
    assert (tmp_path / "out.jsonl").read_bytes() == written


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mutants": -1}, "mutants is -1"), ({"repeats": 0}, "repeats is 0"), ({"base_url": "x"}, "no policy")],
)
def test_bad_options_are_refused(toy_task, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        repairgym.audit([toy_task], out=tmp_path / "out.jsonl", **options)


def adding(lines, kept="from calc import add"):
    edit = f"<<<<<<< SEARCH\nfrom calc import add\n=======\n{kept}\n{lines}\n>>>>>>> REPLACE"
    return f"<solution>\n```\n### {TESTS}\n{edit}\n```\n</solution>"


class Answers:
    def __init__(self, *answers):
        self.answers, self.heard = list(answers), []

    def __call__(self, episode):
        self.heard.append(episode.messages[-1]["content"])
        return self.answers.pop(0) if self.answers else "<no-test>"


def test_a_models_test_is_kept_only_if_the_fix_passes_it_and_a_survivor_does_not(toy_task, tmp_path):
    source = BUGGY.replace("a - b", "abs(a) + b")
    task = variant(toy_task, "abs", source, problem_statement="Add b to the size of a.")
    policy = Answers(
        *(adding(f"def test_new():\n    assert add({x}") for x in ("1, 1) == 3", "1, 1) == 2", "-4, 1) == 5"))
    )
    _, row = audit_one(task, tmp_path, policy=policy, repeats=1)
    assert "with the right fix tests/test_sum.py::test_new is failed" in policy.heard[1]
    assert "the wrong fix passes it too" in policy.heard[2]
    assert row.mutants_caught == 1
    assert row.test_author.endswith("Answers")
    assert row.fail_to_pass == (TARGET, f"{TESTS}::test_new")
    assert "add(-4, 1)" in row.test_patch
    assert not repairgym.grade(row, diff({CALC: FIXED}), backend="native").resolved
    for other in ({}, {"policy": policy, "mutants": 1}):
        with pytest.raises(InputError, match="--overwrite"):  # The model's tests would be lost.
            audit_one(task, tmp_path, repeats=1, **other)


def test_a_model_may_not_change_the_tests_that_are_there(toy_task, tmp_path):
    task = variant(toy_task, "abs", BUGGY.replace("a - b", "abs(a) + b"))
    policy = Answers(adding("def test_new():\n    assert add(-4, 1) == 5", kept="from calc import *"))
    found, row = audit_one(task, tmp_path, policy=policy, repeats=1)
    assert "may only add" in policy.heard[1]
    assert (row.test_patch, row.test_author, len(found.survivors)) == (task.test_patch, None, 1)


@pytest.mark.thorough
def test_a_compiled_language_is_audited(tmp_path, backend):
    task = go.TOY.task(tmp_path / "repo").model_copy(update={"problem_statement": "Add(2, 3) should be 5."})
    found, row = audit_one(task, tmp_path, backend=backend, repeats=1)
    assert (found.caught, row.hardcodable) == (0, True)
    assert ["a + b - zero.Value" in x.patch for x in found.survivors] == [True]


@pytest.mark.thorough
def test_ray_gives_the_same_findings(ray_cluster, toy_task, tmp_path):
    task = variant(toy_task, "capped", CAPPED)
    local, on_ray = (
        repairgym.audit([task], out=tmp_path / f"{x}.jsonl", repeats=1, executor=x, workers=1)
        for x in ("local", "ray")
    )
    assert local == on_ray
    assert local[0].survivors


def test_a_failed_audit_does_not_clear_a_hardcodable_task(toy_task):
    known = toy_task.model_copy(update={"hardcodable": True})
    assert Audit(instance_id="a").ended("error", "No build.").applied_to(known).hardcodable is True
    assert Audit(instance_id="a", hardcodable=False).applied_to(known).hardcodable is False


def test_every_flag_can_be_filtered_on():
    lists = dict.fromkeys(("unstated_names", "unstated_behaviour", "leaked_lines", "flaky_tests"), ("x",))
    survivor = Survivor(kind="hunk", path="a", line=1, patch="", difference="")
    others = {
        "survivors": [survivor],
        "hardcodable": True,
        "skipped_tests": {"x": ""},
        "empty_statement": True,
    }
    found = Audit(instance_id="a", outcome="invalid", **lists, **others)
    assert (*found.flags, found.ended("error", "").flags[-1]) == AUDIT_FLAGS


def test_tasks_are_chosen_by_their_audit(toy_task, tmp_path):
    columns = {
        "unaudited": {},
        "weak": {"mutants_caught": 0.25, "audit_flags": ("weak_tests",)},
        "shown": {"mutants_caught": 1, "hardcodable": True},
        "unscored": {"hardcodable": False},
        "good": {"mutants_caught": 0.75, "hardcodable": False},
    }
    tasks = repairgym.load_tasks([variant(toy_task, name, **x) for name, x in columns.items()])

    def chosen(**options):
        return " ".join(repairgym.load_tasks(tasks, **options).ids)

    assert chosen(drop_flags="hardcodable") == "weak unscored good"
    assert chosen(drop_flags=["any"]) == "unscored good"
    assert chosen(min_mutants_caught=0.75) == "shown good"
    assert chosen(min_mutants_caught=0.5, limit=1) == "shown"
    assert chosen(drop_flags="any", shard=(1, 2)) == "good"
    for options, message in (
        ({"drop_flags": "weak"}, "no audit flag"),
        ({"min_mutants_caught": 75}, "from 0 to 1"),
        ({"drop_flags": "any", "ids": ["unaudited"]}, "repairgym audit"),
    ):
        with pytest.raises(InputError, match=message):
            chosen(**options)
    write_tasks(tasks, tmp_path / "tasks.jsonl")
    line = f"tasks list {tmp_path}/tasks.jsonl --drop-flags hardcodable,weak_tests --min-mutants-caught 0"
    assert [
        name for name in columns if f" {name} " in CliRunner().invoke(app, line).output.replace("\n", " ")
    ] == ["good"]
