"""Resuming by content, and shards."""

import json
import shutil
import threading

import pytest

from repairgym import InputError, Limits, SandboxError, SetupError, evaluate, get_backend, view
from repairgym.datasets.predictions import Prediction
from repairgym.harness.evaluation.evaluate import merge_reports

from projects import FIXED, TOY_FILES, commit, diff, eventually, shell

RIGHT = diff({"calc/__init__.py": FIXED})
JUNK = {f"calc-{n}": f"junk {n}" for n in range(8)}
"""These reach the grader, and need no sandbox."""


class Failing:
    def __init__(self, error):
        self.error = error

    def start(self, image, limits, *, network=False):
        raise self.error


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and "repairgym-state" not in path.parts]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def test_a_finished_folder_needs_no_store_no_source_and_no_backend(tasks, tmp_path, monkeypatch):
    first = evaluate(tasks[:1], "gold", out=tmp_path / "out")
    (tmp_path / "file").touch()
    monkeypatch.setenv("REPAIRGYM_HOME", str(tmp_path / "file/home"))
    moved = tasks[0].model_copy(update={"source": str(tmp_path / "gone")})
    assert evaluate([moved], "gold", out=tmp_path / "out") == first
    assert first["resolved_ids"] == ["calc-0"]


def test_only_what_changed_is_graded_again(tasks, graded, tmp_path):
    def regraded(tasks=tasks[:2], predictions=JUNK, **options):
        graded.clear()
        evaluate(tasks, predictions, out=tmp_path, **options)
        return sorted(graded)

    both = ["calc-0", "calc-1"]
    assert regraded() == both
    assert regraded(backend="docker", workers=1) == []
    assert regraded(predictions=JUNK | {"calc-1": "other"}) == ["calc-1"]
    assert regraded([tasks[0].model_copy(update={"pass_to_pass": ()}), tasks[1]]) == ["calc-0"]
    assert regraded(limits=Limits(test_timeout=5)) == both
    assert regraded(full_suite=True) == both
    assert regraded(rules="swebench", limits=Limits()) == both
    assert regraded() == []
    (tmp_path / "None/calc-0/verdict.json").write_text('{"key": ')
    assert regraded() == ["calc-0"]


def test_a_branch_that_has_moved_is_another_task(tasks, tmp_path):
    task = tasks[0].model_copy(update={"source": str(tmp_path / "repo"), "base_commit": "main"})

    def done_before():
        seen = []
        evaluate([task], {"calc-0": ""}, out=tmp_path / "out", on_progress=seen.append)
        return seen[0].done

    commit(tmp_path / "repo", TOY_FILES)
    assert [done_before(), done_before()] == [0, 1]
    commit(tmp_path / "repo", {"README.md": "Moved.\n"})
    assert done_before() == 0


def test_stale_results_leave_the_folder_before_any_grading(tasks, tmp_path):
    evaluate(tasks[:3], {"calc-0": RIGHT, "calc-1": ["junk", "more"], "calc-2": "junk"}, out=tmp_path / "out")
    predictions = {"calc-0": "junk", "calc-1": "junk"}

    def look(now):
        if now.done < now.total:
            report = json.loads((tmp_path / "out/report.json").read_text())
            assert (report["partial"], report["pending_ids"], report["resolved_ids"]) == (
                True,
                ["calc-0"],
                [],
            )
            assert [path.name for path in (tmp_path / "out/None").iterdir()] == ["calc-1"]

    evaluate(tasks[:2], predictions, out=tmp_path / "out", on_progress=look, overwrite=True)
    evaluate(tasks[:2], predictions, out=tmp_path / "fresh")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "fresh")


@pytest.mark.parametrize("error", [SandboxError("It was lost."), SetupError("It is for another processor.")])
def test_a_failure_of_ours_is_an_error_and_is_tried_again(tasks, graded, tmp_path, error):
    predictions = {"calc-0": RIGHT, "calc-1": "junk"}
    report = evaluate(tasks[:2], predictions, out=tmp_path, backend=Failing(error))
    assert (report["error_ids"], report["unresolved_ids"]) == (["calc-0"], ["calc-1"])
    assert report["errors"][0]["reason"] == str(error)
    graded.clear()
    report = evaluate(tasks[:2], predictions, out=tmp_path)
    assert (report["resolved_ids"], report["errors"], graded) == (["calc-0"], [], ["calc-0"])
    assert not (tmp_path / "None/calc-0/run_instance.log").exists()


def test_an_interruption_in_python_ends_only_its_own_sandboxes(tasks, tmp_path, native_sandbox):
    started = []

    class Watched:
        def start(self, *given, **options):
            started.append(get_backend("native").start(*given, **options))
            return started[-1]

    def interrupt(_):
        eventually(lambda: started)
        raise KeyboardInterrupt

    predictions = {"calc-0": diff({"calc/__init__.py": "import time; time.sleep(999)\n"}), "calc-1": ""}
    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        evaluate(tasks, predictions, out=tmp_path, backend=Watched(), workers=2, on_result=interrupt)
    eventually(lambda: not any(thread.daemon for thread in set(threading.enumerate()) - threads))
    with pytest.raises(SandboxError, match="closed"):
        started[0].run("true", timeout=10)
    assert shell(native_sandbox, "echo alive") == "alive\n"
    assert merge_reports([tmp_path], out=tmp_path)["outcomes"] == {"empty_patch": 1, "pending": 1}


@pytest.mark.parametrize("own_predictions", [False, True])
def test_shards_give_the_unsharded_files_whether_they_share_a_folder_or_are_merged(
    tasks, tmp_path, graded, own_predictions
):
    tasks[2] = tasks[2].model_copy(update={"fail_to_pass": ()})
    predictions = {"calc-0": ["junk", ""], "calc-1": None, "calc-2": "junk", "calc-4": "junk", "other": ""}
    whole = evaluate(tasks, predictions, out=tmp_path / "whole")
    for index in range(3):
        names = {"other", *(task.instance_id for task in tasks[index::3])}
        given = {name: predictions[name] for name in predictions if name in names or not own_predictions}
        part = evaluate(tasks, given, out=tmp_path / str(index), shard=(index, 3))
        assert (part["partial"], part["total_instances"]) == (True, len(tasks[index::3]))
        assert evaluate(tasks, given, out=tmp_path / "shared", shard=(index, 3))["partial"] == (index < 2)
    graded.clear()
    assert (
        merge_reports([tmp_path / "0", tmp_path / "1"], out=tmp_path / "merged")["other_shard_instances"] == 2
    )
    assert merge_reports([tmp_path / "2", tmp_path / "merged"], out=tmp_path / "merged") == whole
    assert files_in(tmp_path / "merged") == files_in(tmp_path / "shared") == files_in(tmp_path / "whole")
    assert (evaluate(tasks, predictions, out=tmp_path / "merged"), graded) == (whole, [])


def by(model, names=("calc-0", "calc-1")):
    return {name: Prediction(name, model, f"junk by {model}") for name in names}


def test_models_and_selections_that_share_a_run_id_keep_their_folders(tasks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(2):
        for model in "AB":
            assert evaluate(tasks[:2], by(model), run_id="r", shard=(index, 2))["partial"] == (index == 0)
    folder = tmp_path / "logs/run_evaluation/r"
    before = set(files_in(tmp_path).values())
    assert evaluate(tasks[:1], by("A"), run_id="r")["total_instances"] == 1
    assert len(list(folder.glob("[AB]/calc-[01]/patch.diff"))) == 4
    assert before <= {path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_without_a_run_id_a_folder_refuses_to_drop_a_model_or_a_task(tasks, tmp_path):
    evaluate(tasks[:2], by("A"), out=tmp_path)
    for fewer, predictions in ((tasks[:2], by("B")), (tasks[:1], by("A"))):
        with pytest.raises(InputError, match=r"not given now, as for calc-. by A.*--overwrite"):
            evaluate(fewer, predictions, out=tmp_path)
    evaluate(tasks[:2], by("report.html"), out=tmp_path, overwrite=True)
    assert not (tmp_path / "A").exists()
    assert view(tmp_path).is_file()


def test_a_shard_drops_what_it_knows_to_be_stale_in_another(tasks, tmp_path):
    evaluate(tasks[:4], JUNK, out=tmp_path)
    report = evaluate(tasks[:4], JUNK | {"calc-1": "new"}, out=tmp_path, shard=(0, 2))
    assert (report["partial"], report["submitted_ids"]) == (True, ["calc-0", "calc-2", "calc-3"])
    assert evaluate(tasks[:4], JUNK, out=tmp_path, shard=(0, 2), full_suite=True)["total_instances"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rules": "swebench"}, "`rules` is strict in .* and swebench in"),
        ({"limits": Limits(memory_mb=999)}, "`limits` is"),
        ({"predictions": JUNK | {"calc-0": "other"}}, "calc-0: the predictions differ"),
        ({"row": {"test_patch": ""}}, "calc-0: the task's row differs"),
    ],
)
def test_shards_of_different_runs_are_not_merged(tasks, tmp_path, change, message):
    evaluate(tasks[:2], JUNK, out=tmp_path / "a", shard=(0, 2))
    options = {"predictions": JUNK, **change}
    tasks[0] = tasks[0].model_copy(update=options.pop("row", {}))
    evaluate(tasks[:2], out=tmp_path / "b", shard=(1, 2), **options)
    with pytest.raises(InputError, match=message):
        merge_reports([tmp_path / "a", tmp_path / "b"], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_in_a_merge_a_verdict_beats_an_error_and_two_verdicts_must_agree(tasks, tmp_path):
    good, lost, flaky = (tmp_path / name for name in ("good", "lost", "flaky"))
    report = evaluate(tasks[:1], "gold", out=good)
    evaluate(tasks[:1], "gold", out=lost, backend=Failing(SandboxError("It was lost.")))
    assert merge_reports([lost, good], out=tmp_path / "a") == report
    assert merge_reports([good, lost], out=tmp_path / "b") == report
    shutil.copytree(good, flaky)
    for file in flaky.rglob("verdict.json"):
        file.write_text(file.read_text().replace('"resolved"', '"unresolved"'))
    with pytest.raises(InputError, match=r"calc-0: the same patch is resolved in .* and unresolved in"):
        merge_reports([good, flaky], out=tmp_path / "c")
    with pytest.raises(InputError, match="no evaluation here"):
        merge_reports([good, tmp_path], out=tmp_path / "c")
    (flaky / "repairgym-state/plan.json").write_text('{"repairgym_format": 2}')
    with pytest.raises(InputError, match="Upgrade repairgym"):
        merge_reports([flaky], out=tmp_path / "c")
