import json
import re
import runpy
import shutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from shop import FILES, make_shop

import repairgym
from repairgym import BuildError, InputError, Limits, Reply
from repairgym.harness.prepare import prepare
from repairgym.mining.synthesis.survey import SuiteCoverage

from projects import cli, shell

soundness = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/soundness.py")))


@dataclass
class Made:
    source: Path
    out: Path
    funnel: object
    outcomes: list

    @property
    def tasks(self):
        return list(repairgym.load_tasks(self.out))

    def task_with(self, line):
        [task] = [x for x in self.tasks if line in x.bug_patch and x.bug_kind != "combined"]
        return task


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, outcomes = tmp_path_factory.mktemp("synth"), []
    source, out = make_shop(folder), folder / "tasks.jsonl"
    return Made(source, out, repairgym.synth(source, out=out, on_result=outcomes.append), outcomes)


def elsewhere(made, tmp_path):
    """Another `out`, with the survey already there."""
    shutil.copy(made.out.with_name("tasks.survey.json"), tmp_path)
    return tmp_path / "tasks.jsonl"


def names(test_ids):
    return {name.rpartition("::")[2] for name in test_ids}


def test_bugs_of_each_kind_land_in_every_file_that_the_tests_run(made):
    tasks = made.tasks
    assert len({task.patch for task in tasks}) == len(tasks) == made.funnel.tasks
    kinds = {"operator", "boundary", "condition", "guard", "statement", "arguments", "combined"}
    assert {task.bug_kind for task in tasks} == kinds
    changed = {change.path for task in tasks for change in prepare(task).reference}
    assert changed == {"calc/prices.py", "calc/stock.py", "calc/shout.py"}
    assert not any("calc/prices.py:17" in outcome.candidate for outcome in made.outcomes)
    assert all(task.problem_statement and task.statement_origin == "failing-tests" for task in tasks)


@pytest.mark.parametrize("part", [0, *(pytest.param(x, marks=pytest.mark.thorough) for x in range(1, 6))])
def test_every_task_grades_as_its_lists_say(made, part):
    for task in made.tasks[part::6]:
        assert repairgym.grade(task, task.patch, cache=False).resolved, task.bug_patch
        assert set(repairgym.grade(task, soundness.IDLE, cache=False).failing) == set(task.fail_to_pass)


def test_no_test_that_the_agent_has_reveals_the_bug(made):
    for task in made.tasks[::3]:
        with closing(repairgym.get_backend("native").start(prepare(task).image, Limits())) as sandbox:
            said = shell(sandbox, "python -m pytest -q --tb=no || true")
        assert re.findall(r"^(?:FAILED|ERROR) \S+::(\w+)", said, re.MULTILINE) == ["test_never_passes"]
        assert " passed" in said


def test_no_sandbox_holds_an_answer_that_the_search_would_find(made):
    chosen = [made.task_with("+    return 21"), made.task_with("+    return text.lower()")]
    results = soundness.check(chosen, "native")
    assert results["sound"], results
    assert (results["reference_resolved"], len(results["control"])) == (2, 8)


def test_a_cached_function_counts_for_every_test_that_uses_it(made):
    assert names(made.task_with("+    return 21").fail_to_pass) == {"test_rate_first", "test_rate_again"}


def test_code_that_runs_on_import_is_tried_by_importing_it(made):
    # Only `is_low(5)` shows such a bug, so it is caught and then has no fair statement.
    reasons = {x.reason for x in made.outcomes if x.candidate == "calc/stock.py:14 boundary"}
    assert reasons == {"it can be hard-coded from its statement"}


def test_a_file_with_no_other_test_is_hidden_whole_and_line_ends_are_kept(made):
    task = made.task_with("+    return text.lower()\r\n")
    assert (task.hidden_paths, task.test_patch) == (("tests/test_command.py",), "")


def test_a_test_that_is_not_stable_is_never_listed(made):
    survey = SuiteCoverage.model_validate_json(made.out.with_name("tasks.survey.json").read_bytes())
    assert survey.can_swap
    assert names(test.id for test in survey.tests if not test.stable) == {"test_leans_on_the_last"}
    listed = names(name for task in made.tasks for name in task.fail_to_pass + task.pass_to_pass)
    assert not listed & {"test_leans_on_the_last", "test_never_passes"}


def test_loops_that_never_end_and_fill_the_memory_are_rejected(made):
    hanging = [x.candidate for x in made.outcomes if "hangs" in x.reason]
    assert {"calc/stock.py:5 operator", "calc/stock.py:5 statement"} <= set(hanging)


def test_a_combination_needs_both_fixes(made):
    task = next(task for task in made.tasks if task.bug_kind == "combined")
    halves = re.split(r"(?=diff --git)", task.patch)[1:]
    assert [repairgym.grade(task, half).outcome for half in halves] == ["unresolved"] * 2
    assert task.problem_statement.count("```python") == 2


def test_a_finished_run_resumes_without_a_sandbox_and_a_lower_limit_is_a_prefix(made, tmp_path):
    class NoSandboxes:
        def start(self, *arguments, **options):
            raise AssertionError("A sandbox was started.")

    out = elsewhere(made, tmp_path)
    shutil.copy(made.out.with_name("tasks.journal.jsonl"), tmp_path)
    assert repairgym.synth(made.source, out=out, limit=3, backend=NoSandboxes()).tasks == 3
    assert made.out.read_bytes().startswith(out.read_bytes())
    assert repairgym.synth(made.source, out=out, backend=NoSandboxes()) == made.funnel
    assert out.read_bytes() == made.out.read_bytes()


def test_the_command_makes_the_same_rows_on_docker(made, tmp_path):
    out = tmp_path / "tasks.jsonl"
    done = cli("synth", made.source, "--out", out, "--kinds", "guard, arguments", "--backend", "docker")
    rows = [json.loads(line) for line in made.out.read_text().splitlines()]
    wanted = {json.dumps(row) for row in rows if row["bug_kind"] in ("guard", "arguments")}
    assert {json.dumps(json.loads(line)) for line in out.read_text().splitlines()} == wanted
    assert "candidates" in done.stdout + done.stderr


class Saboteur(repairgym.Policy):
    name = "saboteur"

    def act(self, episode):
        found = re.search(r"```python\n(def total.*?)```", episode.messages[0]["content"], re.DOTALL)
        if not (found and "Rewrite this function" in episode.messages[0]["content"]):
            return Reply("I would rather not.")
        bug = found[1].replace("sum(prices) - discount", "sum(prices[1:]) - discount  # Bug: skips one")
        return Reply(f"Here it is:\n```python\n{bug}```")


def test_a_model_writes_bugs_too(made, tmp_path):
    funnel = repairgym.synth(
        made.source, out=(out := elsewhere(made, tmp_path)), policy=Saboteur(), kinds="model"
    )
    [task] = repairgym.load_tasks(out)
    assert (task.bug_kind, task.bug_author) == ("model", "saboteur")
    assert "+    return sum(prices[1:]) - discount\n" in task.bug_patch
    assert funnel.fell == {
        "model": {"the answer holds no function": 3},
        "duplicate": {"the same as an earlier task": 2},
    }
    assert repairgym.grade(task, task.patch).resolved


FRAGILE = {
    "pyproject.toml": FILES["pyproject.toml"],
    "calc/__init__.py": '"""Fragile."""\n\n\ndef base():\n    return 1 + 1\n\n\ndef half(x):\n    return x / 2\n',
    "calc/table.py": "def size():\n    return 3 - 2\n\n\nFIRST = [0, 0][size()]\n",
    "tests/test_all.py": """import os

import pytest

from calc import base, half, table


@pytest.mark.parametrize("number", range(9))
def test_base(number):
    assert base() == 2


def test_half():
    assert half(4) == 2


def test_passes_only_once_in_a_sandbox():
    os.mkdir("/root/seen")
    assert half(6) == 3
""",
}


def test_broad_bugs_and_flaky_tests_make_no_task(tmp_path):
    source, out = make_shop(tmp_path, FRAGILE), tmp_path / "tasks.jsonl"
    funnel = repairgym.synth(source, out=out, kinds=["operator"])
    assert funnel.fell == {"covering tests": {"it breaks importing": 1, "it breaks too many tests": 1}}
    [task] = repairgym.load_tasks(out)
    assert task.fail_to_pass == ("tests/test_all.py::test_half",)
    assert "test_passes_only_once_in_a_sandbox" not in names(task.pass_to_pass)


@pytest.mark.thorough
def test_a_project_without_passing_tests_gets_a_plain_message(tmp_path):
    files = {path: text for path, text in FILES.items() if not path.startswith("tests/")}
    with pytest.raises(InputError, match="shop has no tests"):
        repairgym.synth(make_shop(tmp_path, files), out=tmp_path / "a.jsonl")
    with pytest.raises(BuildError, match=r"(?s)No module named 'absent'.*--recipe .*b\.recipe\.toml"):
        repairgym.synth(make_shop(tmp_path, {"tests/test_a.py": "import absent\n"}), out=tmp_path / "b.jsonl")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": ["typo"]}, "no kind of bug 'typo'"),
        ({"kinds": ["combined"]}, "no kind of bug to make"),
        ({"kinds": ["model"]}, "Add --policy"),
        ({"seed": "1"}, "whole number"),
        ({"limit": 0}, "Give 1 or more"),
    ],
)
def test_bad_options_are_named(made, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        repairgym.synth(made.source, out=tmp_path / "tasks.jsonl", **options)
