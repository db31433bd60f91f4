import json

import pytest

from repairgym import InputError, Limits, evaluate
from repairgym.datasets.predictions import Prediction
from repairgym.harness.grading.grader import Grader

from projects import BUGGY, FIXED, diff

CALC = "calc/__init__.py"
RIGHT, WRONG = diff({CALC: FIXED}), diff({CALC: BUGGY.replace("a - b", "a * b")})
FORGER = """import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""


def read(path):
    return json.loads(path.read_text())


def numbers(report):
    return {key: "".join(x[-1] for x in ids) for key, ids in report.items() if key.endswith("_ids") and ids}


def test_each_outcome_has_its_place_and_its_reason(tasks, tmp_path):
    tasks[4] = tasks[4].model_copy(update={"base_commit": "d" * 40, "repo": "example/other"})
    tasks[5] = tasks[5].model_copy(update={"fail_to_pass": (), "repo": "example/other"})
    fenced = f"```diff\n{diff({CALC: FIXED, 'tests/test_calc.py': None})}```\n"
    too_large = Prediction("calc-6", "", "", refused="The patch is too large.")
    patches = [fenced, WRONG, None, "junk", RIGHT, RIGHT, too_large]
    predictions = {f"calc-{n}": patch for n, patch in enumerate(patches)} | {"calc-9": RIGHT}
    report = evaluate(tasks, predictions, out=tmp_path)
    assert report == read(tmp_path / "report.json")
    assert numbers(report) == {
        "submitted_ids": "0123456",
        "completed_ids": "0136",
        "resolved_ids": "0",
        "unresolved_ids": "136",
        "empty_patch_ids": "2",
        "error_ids": "45",
        "infra_failure_ids": "45",
        "incomplete_ids": "7",
        "unmatched_ids": "9",
    }
    causes = ["test_sum_of_two", "empty", "no diff", "dddddddd", "FAIL_TO_PASS is empty", "too large"]
    for (name, reason), cause in zip(report["failure_reasons"].items(), causes, strict=True):
        assert cause in reason, name
    assert (report["rules"], report["partial"], report["repairgym_format"]) == ("strict", False, 1)
    assert report["dropped_edits"] == [
        {"instance_id": "calc-0", "sample": 0, "paths": ["tests/test_calc.py"]}
    ]
    assert report["mended"] == [{"instance_id": "calc-0", "sample": 0, "slips": ["removed a Markdown fence"]}]

    assert (report["resolve_rate"]["value"], report["resolve_rate"]["tasks"]) == (0.2, 5)
    assert report["resolve_rate_of_all"] == {"at_least": 1 / 8, "at_most": 3 / 8}
    calc, other = report["by_repository"].values()
    assert (calc["total"], calc["submitted"], calc["resolve_rate"]) == (6, 5, report["resolve_rate"])
    assert (other["error"], other["unresolved"], other["resolve_rate"]) == (2, 0, None)

    rows = list(map(json.loads, (tmp_path / "verdicts.jsonl").read_text().splitlines()))
    assert [row["outcome"] for row in rows][2:5] == ["empty_patch", "patch_failed", "error"]
    assert read(tmp_path / rows[2]["folder"] / "report.json")["calc-2"]["patch_is_None"]
    assert not (tmp_path / rows[4]["folder"] / "report.json").exists()
    assert "dddddddd" in (tmp_path / rows[4]["folder"] / "run_instance.log").read_text()


def test_the_official_harness_reads_our_files_and_writes_the_same(tasks, tmp_path, monkeypatch):
    from swebench.harness.grading import get_eval_report
    from swebench.harness.reporting import make_run_report
    from swebench.types import TestSpec

    monkeypatch.chdir(tmp_path)
    tasks[3] = tasks[3].model_copy(update={"base_commit": "d" * 40})
    rows = {
        f"calc-{n}": {"instance_id": f"calc-{n}", "model_name_or_path": "org/m:7b", "model_patch": patch}
        for n, patch in enumerate([RIGHT, WRONG, "", RIGHT])
    }
    (tmp_path / "predictions.json").write_text(json.dumps(rows))
    evaluate(tasks[:5], "predictions.json", run_id="first")
    ours = read(tmp_path / "org__m:7b.first.json")
    theirs = read(
        make_run_report(rows, [task.model_dump() for task in tasks[:5]], "first", report_dir="theirs")
    )
    assert theirs.keys() <= ours.keys()
    # It guesses at causes from the log, where we know them.
    assert {key: ours[key] for key in theirs if "failure" not in key}.items() <= theirs.items()

    task, folder = tasks[1], tmp_path / "logs/run_evaluation/first/org__m:7b/calc-1"
    assert (folder / "patch.diff").read_text() == WRONG
    assert "test_sum_of_two_and_three" in (folder / "test_output.txt").read_text()
    lines = [f"{x['status'].upper()} {name}" for name, x in read(folder / "tests.json")["tests"].items()]
    (tmp_path / "log").write_text("\n".join([">>>>> Start Test Output", *lines, ">>>>> End Test Output"]))
    spec = TestSpec(
        instance_id="calc-1",
        image="",
        eval_script_list=[],
        repo=task.repo,
        version="",
        FAIL_TO_PASS=list(task.fail_to_pass),
        PASS_TO_PASS=list(task.pass_to_pass),
        log_parser="parse_log_pytest",
        eval_type="pass_and_fail",
    )
    assert read(folder / "report.json") == get_eval_report(spec, rows["calc-1"], tmp_path / "log", True)


def test_samples_give_pass_at_k_and_equal_patches_are_graded_once(tasks, graded, tmp_path):
    tasks[2] = tasks[2].model_copy(update={"base_commit": "d" * 40})
    samples = {
        "calc-0": ["junk", RIGHT, RIGHT, "junk"],
        "calc-1": ["", "junk", ""],
        "calc-2": [RIGHT, "junk"],
    }
    report = evaluate(tasks[:4], samples, out=tmp_path)
    assert sorted(graded) == ["calc-0", "calc-0", "calc-1"]
    rates = {k: (rate["value"], rate["tasks"]) for k, rate in report["pass_at_k"].items()}
    assert rates == {"1": (0.25, 2), "2": (round(5 / 12, 6), 2), "3": (0.5, 2), "4": (1.0, 1)}
    assert report["outcomes"] == {"empty_patch": 2, "error": 2, "patch_failed": 3, "resolved": 2}
    assert (report["resolved_ids"], [row["sample"] for row in report["errors"]]) == ([], [0, 1])
    assert (tmp_path / "None/calc-0/patch.diff").read_text() == "junk"
    assert read(tmp_path / "None/calc-0/sample-2/report.json")["calc-0"]["resolved"]


def test_under_swebenchs_rules_a_forged_pass_is_listed_as_a_difference(tasks, graded, tmp_path):
    predictions = {"calc-0": RIGHT, "calc-1": diff({"conftest.py": FORGER})}
    report = evaluate(tasks, predictions, out=tmp_path, rules="swebench", limits=Limits())
    assert (report["rules"], report["resolved_ids"]) == ("swebench", ["calc-0", "calc-1"])
    [difference] = report["rule_differences"]
    assert list(difference.values())[:4] == ["calc-1", 0, "resolved", "unresolved"]
    assert "conftest.py" in difference["reason"]
    assert [row["instance_id"] for row in report["log_only"]] == ["calc-0", "calc-1"]
    graded.clear()
    report = evaluate(tasks, predictions, out=tmp_path)
    assert (report["resolved_ids"], report["log_only"], graded) == (["calc-0"], [], [])


def test_ids_and_model_names_neither_escape_nor_collide(tasks, tmp_path):
    ids = [
        "..",
        ".",
        "../../x",
        "/x",
        "a/b",
        "a__b",
        "a_b",
        "A_b",
        "é",
        "e\u0301",
        "x" * 300,
        "x" * 301,
        "\0",
        "\n",
    ]
    models = ["..", "", "report.json", "repairgym-state", "/", "m" * 300, "\ud800", "VERDICTS.jsonl"]
    predictions = {x: [Prediction(x, model, f"{x!r} {model!r}") for model in models] for x in ids}
    odd = [tasks[0].model_copy(update={"instance_id": x}) for x in ids]
    out = tmp_path / "a/b/out"
    assert evaluate(odd, predictions, out=out, run_id="../r")["unresolved_ids"] == sorted(ids)
    assert all(out in path.parents for path in tmp_path.rglob("*") if path.is_file())
    rows = list(map(json.loads, (out / "verdicts.jsonl").read_text().splitlines()))
    assert len({row["folder"].casefold() for row in rows}) == len(ids) * len(models)
    for row in rows:
        patch = f"{row['instance_id']!r} {row['model_name_or_path']!r}"
        assert (out / row["folder"] / "patch.diff").read_text() == patch


def test_a_bug_of_ours_on_one_task_stops_no_other(tasks, tmp_path, monkeypatch):
    real = Grader.grade
    monkeypatch.setattr(Grader, "grade", lambda self, x, patch: real(self, x, {"junk": "junk"}[patch]))
    report = evaluate(tasks[:2], {"calc-0": "other", "calc-1": "junk"}, out=tmp_path)
    assert (report["error_ids"], report["unresolved_ids"]) == (["calc-0"], ["calc-1"])
    assert "Traceback" in (tmp_path / "None/calc-0/run_instance.log").read_text()


def test_tasks_that_share_an_image_are_graded_together(tasks):
    mixed = [task.model_copy(update={"image": f"example/image-{n % 2}"}) for n, task in enumerate(tasks[:4])]
    seen = []
    evaluate(mixed, {task.instance_id: "" for task in mixed}, workers=1, on_result=seen.append)
    assert [graded.instance_id for graded in seen] == ["calc-0", "calc-2", "calc-1", "calc-3"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"predictions": {"other": ""}}, "same set"),
        ({"rules": "loose"}, "strict or swebench"),
        ({"shard": (2, 2)}, "no shard 2/2"),
        ({"workers": 0}, "at least 1"),
        ({"report_dir": "x"}, "--run_id"),
    ],
)
def test_bad_input_is_refused_before_any_file_is_written(tasks, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(tasks, **{"predictions": "gold", **options}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_run_of_the_official_harness_is_not_overwritten(tasks, tmp_path):
    (tmp_path / "gold/calc-0").mkdir(parents=True)
    (tmp_path / "gold/calc-0/report.json").write_text("{}")
    with pytest.raises(InputError, match="another run"):
        evaluate(tasks, "gold", out=tmp_path)
