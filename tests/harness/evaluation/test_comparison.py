import itertools
import json
import math
import random
from fractions import Fraction

import pytest
from typer.testing import CliRunner

import repairgym
from repairgym import InputError, compare
from repairgym.cli.main import app
from repairgym.datasets.runs import append_episode, resume_rollout
from repairgym.datasets.tasks import write_tasks
from repairgym.harness.evaluation.comparison import SMALLEST_P, paired_difference, sign_flip_test
from repairgym.rollouts import fingerprint_tasks
from repairgym.trajectory import Turn

from projects import FIX, SUBMIT, cli
from recorded import branched_episode, episode, searched_episode, task


@pytest.fixture
def write(tmp_path):
    """Takes each task's samples: 1 is resolved, 0 is not, e is an error, and a dot is still to come."""

    def write(name, outcomes, rows=(), extra=(), settings=None, **fields):
        rows = {x: task(x) for x in outcomes} | {x.instance_id: x for x in rows}
        config = {"policy": name, "samples": max(map(len, outcomes.values()), default=1), **(settings or {})}
        tasks, folder = list(rows.values()), tmp_path / name
        folder.mkdir(parents=True)
        resume_rollout(folder, config | {"tasks": fingerprint_tasks(tasks)}, tasks, may_change=())
        for instance_id, marks in outcomes.items():
            for sample, mark in enumerate(marks.rstrip(".")):
                reward = None if mark == "e" else float(mark)
                append_episode(folder, episode(instance_id, sample, reward, **fields))
        for each in extra:
            append_episode(folder, each)
        return folder

    return write


def left_out(report):
    return {reason: ids for reason, ids in report["left_out"].items() if ids}


# The statistics.


@pytest.mark.parametrize(("won", "lost"), [(0, 0), (1, 0), (5, 0), (6, 0), (7, 7), (15, 40), (480, 560)])
def test_one_sample_a_task_gets_mcnemars_exact_test(won, lost):
    tail = Fraction(sum(math.comb(won + lost, k) for k in range(min(won, lost) + 1)), 2 ** (won + lost))
    found = sign_flip_test(map(Fraction, [1] * won + [-1] * lost + [0] * 9))
    assert found == pytest.approx(min(1, 2 * tail), rel=1e-3)


@pytest.mark.parametrize("denominators", [(4,), (3, 7, 8), (10**9 + 7, 10**9 + 9)])
def test_the_p_value_is_the_share_of_all_sign_flips_that_are_as_extreme(denominators):
    rng = random.Random(0)
    for _ in range(10):
        values = [Fraction(rng.randint(-x // 2, x), x) for x in rng.choices(denominators, k=8)]
        sums = [abs(sum(flipped)) for flipped in itertools.product(*((x, -x) for x in values))]
        expected = sum(x >= abs(sum(values)) for x in sums) / len(sums)
        assert sign_flip_test(values) == pytest.approx(expected, rel=1e-3)


def test_many_tasks_neither_overflow_nor_give_a_p_value_of_zero():
    assert sign_flip_test([Fraction(1)] * 5000) == SMALLEST_P
    values = [Fraction(n % 7 + 1, 8 + n % 29) * (-1) ** (n % 2 and n > 100) for n in range(5000)]
    z = float(sum(values)) / math.sqrt(sum(float(x) ** 2 for x in values))
    assert sign_flip_test(values) == pytest.approx(math.erfc(abs(z) / math.sqrt(2)), abs=0.01)


@pytest.mark.parametrize(("tasks", "samples"), [(15, (1, 1)), (60, (1, 1)), (30, (4, 4)), (40, (1, 8))])
def test_the_interval_covers_the_true_difference_and_the_test_keeps_its_level(tasks, samples):
    def draw(chances):
        def share(chance, count):
            return Fraction(sum(rng.random() < chance for _ in range(count)), count)

        drawn = rng.choices(chances, k=tasks)
        return paired_difference([share(b, samples[1]) - share(a, samples[0]) for a, b in drawn])

    rng, better, equal = random.Random(0), [(0, 0), (0.1, 0.6), (0.9, 0.8)], [(0, 0), (0.2, 0.7), (0.9, 0.4)]
    found = [draw(better) for _ in range(400)]
    assert sum(x["low"] <= 0.4 / 3 <= x["high"] for x in found) >= 0.92 * 400
    assert sum(draw(equal)["p_value"] < 0.05 for _ in range(400)) <= 0.07 * 400


# Which tasks and samples count.


def test_tasks_are_won_and_lost_by_their_share_of_resolved_samples(write):
    a = write("a", {"won": "10", "lost": "11", "both": "11", "neither": "00", "tied": "01"})
    b = write("b", {"won": "1110", "lost": "0001", "both": "1111", "neither": "0000", "tied": "1100"})
    report = compare(a, b)
    assert (report["won_ids"], report["lost_ids"], set(report["results"].values())) == (
        ["won"],
        ["lost"],
        {1},
    )
    assert [report[x]["resolve_rate"]["value"] for x in "ab"] == [0.6, 0.5]
    assert (report["difference"]["value"], report["difference"]["tasks"], report["better"]) == (-0.1, 5, None)
    assert report["tasks"]["won"]["b"] == {"resolved": 3, "samples": 4, "reward": 0.75}
    assert report["settings"] == {"policy": {"a": "a", "b": "b"}, "samples": {"a": 2, "b": 4}}
    assert report["notes"] == []
    assert compare(repairgym.load_run(b), a)["difference"]["low"] == -report["difference"]["high"]


def test_tasks_are_grouped_by_repository_where_they_have_one(write):
    rows = [task("x"), task("y"), task("alone", repo="alone")]
    report = compare(*(write(x, dict.fromkeys(("x", "y", "alone"), x), rows) for x in "01"))
    assert {name: group["won"] for name, group in report["by_repository"].items()} == {"example/calc": 2}


def test_more_samples_of_one_task_are_no_more_evidence(write):
    assert compare(write("a", {"x": "0" * 30}), write("b", {"x": "1" * 30}))["difference"]["p_value"] == 1
    many = [write(x, dict.fromkeys("uvwxyz", x)) for x in "01"]
    assert (compare(*many)["better"], compare(*many[::-1])["better"]) == ("b", "a")


def test_what_has_no_verdict_is_left_out_and_bounds_the_difference(write):
    a = write("a", {"fine": "1e", "lost": "ee", "late": "00", "mine": "11"})
    b = write("b", {"fine": "1.", "lost": "11", "late": "..", "yours": "00"})
    report = compare(a, b)
    assert left_out(report) == {
        "only_a": ["mine"],
        "only_b": ["yours"],
        "error": ["lost"],
        "pending": ["late"],
    }
    assert (report["difference"]["value"], report["a"]["resolve_rate"]["value"]) == (0, 1)
    assert report["difference_of_all"] == {"at_least": -0.166667, "at_most": 0.833333, "tasks": 3}
    notes = " ".join(report["notes"])
    assert "B is unfinished: 3 of 6" in notes
    assert "Errors, which are no verdicts and enter no rate: 3 in A." in notes
    assert left_out(compare(a, b, ids=["fine", "mine"], tasks=[task("fine"), task("late")])) == {}


def test_another_task_under_the_same_id_is_not_compared_unless_asked(write):
    outcomes = dict.fromkeys(("reworded", "rebuilt", "audited", "moved"), "1")
    rows = [task(x, base_commit="abc") for x in ("reworded", "rebuilt", "audited")]
    updates = ({"problem_statement": "With a hint."}, {"image": "example/calc:1"}, {"hardcodable": True})
    changed = [row.model_copy(update=update) for row, update in zip(rows, updates, strict=True)]
    a, b = write("a", outcomes, rows), write("b", outcomes, [*changed, task("moved", source="/elsewhere")])
    assert compare(b, a)["tasks"]["audited"]["flags"] == ["hardcodable"]
    assert left_out(compare(a, b)) == {"changed": ["moved", "reworded"]}
    with pytest.raises(InputError, match=r"reworded differs in `problem_statement`.*--allow-changed"):
        compare(a, b, ids="reworded")
    report = compare(a, b, allow_changed=True)
    assert (len(report["tasks"]), report["notes"]) == (
        4,
        ["Tasks that are compared although their rows differ: 2."],
    )


def test_a_run_is_compared_with_an_evaluation(tasks, tmp_path):
    def policy(played):
        return FIX if played.turn == 0 and played.instance_id == "calc-0" else SUBMIT

    run = repairgym.rollout(tasks[:4], policy, out=tmp_path / "run", backend="native")
    graded = [*tasks[:3], tasks[3].model_copy(update={"problem_statement": "Another."})]
    patches = {"calc-0": "", "calc-1": tasks[1].patch, "calc-3": ""}
    repairgym.evaluate(graded, patches, out=tmp_path / "eval", backend="native", full_suite=True)
    report = compare(run, tmp_path / "eval")
    assert (report["won_ids"], report["lost_ids"]) == (["calc-1"], ["calc-0"])
    assert left_out(report) == {"changed": ["calc-3"], "no_prediction": ["calc-2"]}
    assert report["difference_of_all"] == {"at_least": 0, "at_most": 0, "tasks": 3}
    assert (report["reward_difference"], report["b"]["cost"]) == (None, {})
    assert "`full_suite` is False in A and True in B" in report["notes"][-1]
    assert compare(run, tmp_path / "eval/report.json") == report
    (copy := tmp_path / "sent.json").write_bytes((tmp_path / "eval/report.json").read_bytes())
    assert compare(run, copy, ids=["calc-0", "calc-1", "calc-2"])["difference"] == report["difference"]


@pytest.mark.parametrize(
    ("published", "expected"),
    [
        ({"resolved": ["x"], "no_logs": ["z"]}, {"error": ["z"]}),
        ({"resolved": ["x"], "generated": ["x"], "no_generation": ["y"]}, {"no_prediction": ["z"]}),
        ({"resolved_ids": ["x"], "unresolved_ids": [], "error_ids": ["y", "z"]}, {}),
        ({"resolved_ids": ["x"], "unresolved_ids": ["y", "z"], "infra_failure_ids": ["z"]}, {"error": ["z"]}),
    ],
)
def test_published_reports_are_read(published, expected, write, tmp_path):
    (file := tmp_path / "results.json").write_text(json.dumps(published, indent=2))
    report = compare(file, write("b", {"x": "0", "y": "1", "z": "0"}), tasks=list(map(task, "xyz")))
    assert (report["lost_ids"], report["won_ids"], left_out(report)) == (["x"], ["y"], expected)
    assert "`rules` is swebench in A and strict in B" in " ".join(report["notes"])


def test_rewards_are_compared_where_one_definition_gave_them(write):
    untested = task("x", context_files=[{"path": "a.py", "text": ""}], patch="+a\n")
    a, b, c = (
        write(name, {}, [untested], [episode("x", 0, reward, outcome=outcome)], settings)
        for name, reward, outcome, settings in [
            ("a", -1.0, "patch_failed", {}),
            ("b", 0.5, "untested", {}),
            ("c", 0.5, "untested", {"reward": {"similarity": 2}}),
        ]
    )
    report = compare(a, b)
    assert (report["difference"], report["tasks"]["x"]["result"]) == (None, "untested")
    assert (report["reward_difference"]["value"], report["reward_difference"]["high"]) == (1.5, 1.5)
    assert compare(a, c)["reward_difference"] is None
    assert "+1.500" in cli("compare", a, b).stdout


def test_rewards_of_0_and_1_get_the_p_value_of_the_resolve_rate(write):
    a = write("a", {"w": "100", "x": "110", "y": "110", "z": "110"})
    b = write("b", {"w": "111", "x": "100", "y": "000", "z": "100"})
    report = compare(a, b)
    assert report["reward_difference"] == report["difference"]


def test_a_runs_file_of_episodes_stands_for_its_folder(write):
    a, b = write("a", {"x": "0"}), write("b", {"x": "1"})
    assert compare(a / "episodes.jsonl", b) == compare(a, b)
    assert repairgym.view(b, against=a / "episodes.jsonl").name == "against-a.html"


def test_the_hint_says_when_the_page_swaps_the_sides(write, tmp_path):
    (file := tmp_path / "results.json").write_text('{"resolved": [], "generated": ["x"]}')
    shown = CliRunner().invoke(app, ["compare", str(write("a", {"x": "1"})), str(file)])
    assert "on which A and B change places" in shown.output


def test_cost_covers_all_conversations_and_the_whole_search_on_the_compared_tasks(write):
    counted = {"turns": [Turn(prompt_tokens=100, sampled_tokens=10)], "timings": {"policy": 2, "env": 1}}
    a = write("a", {"a": "10", "b": "0e", "mine": "11"}, **counted)
    whole = [searched_episode(prompt_tokens=50), branched_episode(instance_id="b")]
    report = compare(a, write("b", {"a": ".", "b": "."}, extra=whole))
    assert {x: tuple(y.values()) for x, y in report["a"]["cost"].items()} == {
        "replies": (1, 4),
        "prompt_tokens": (100, 400),
        "sampled_tokens": (10, 40),
        "seconds": (3, 12),
    }
    assert {x: y["per_episode"] for x, y in report["b"]["cost"].items()} == {
        "replies": 10,
        "prompt_tokens": 25,
    }


def test_the_command_prints_tables_or_json_and_groups_by_a_later_audit(write, tmp_path):
    a, b = write("old/run", {"x": "0", "y": "1", "z": "0"}), write("new/run", {"x": "1", "y": "1", "z": "0"})
    audited = [task("x", audit_flags=["weak_tests"]), task("y", mutants_caught=1)]
    write_tasks(audited, audit := tmp_path / "my audit.jsonl")
    report = json.loads(cli("compare", a, b, "--audit", audit, "--json").stdout)
    assert report == compare(a, b, audit=audit)
    assert {x: y["won"] for x, y in report["by_audit_flag"].items()} == {
        "no_flags": 0,
        "not_audited": 0,
        "weak_tests": 1,
    }
    assert (report["a"]["name"], str(tmp_path) in json.dumps(report)) == ("old/run", False)
    shown = cli("compare", a, b, "--audit", audit)
    assert "+33.3 (-32.6 to +72.6) points, p = 1" in shown.stdout
    assert "B won: x." in shown.stderr
    assert "do not show that either resolves more" in shown.stdout
    assert f"repairgym view {b} --against {a} --audit '{audit}'" in shown.stderr


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (None, {}, "no run, evaluation or report here"),
        ('{"instance_id": "x", "model_patch": ""}', {}, "Grade predictions with `repairgym eval`"),
        ("", {}, "this is no report"),
        ('{"resolved": ["x"]}', {}, "Give its task set as --tasks"),
        ('{"resolved": [1], "generated": []}', {}, "Give a list of strings"),
        (
            '{"resolved": [], "generated": ["y"]}',
            {},
            "No task has a verdict on both.*1 only in A; 1 only in B",
        ),
        ('{"resolved": [], "generated": ["x"]}', {"ids": ["w"]}, "Neither side has the task 'w'"),
        ('{"resolved": [], "generated": ["x"]}', {"audit": [task("x")]}, "no audit of these tasks"),
    ],
)
def test_bad_input_is_refused(text, options, message, write, tmp_path):
    if text is not None:
        (tmp_path / "given.json").write_text(text)
    with pytest.raises(InputError, match=message):
        compare(write("a", {"x": "1"}), tmp_path / "given.json", **options)
