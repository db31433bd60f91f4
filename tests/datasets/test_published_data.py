"""The readers on real files from SWE-bench and its users."""

import json
import os
from pathlib import Path

import pytest

from repairgym.datasets.predictions import load_predictions
from repairgym.datasets.tasks import load_tasks, write_tasks
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import Blob

DATA = os.environ.get("REPAIRGYM_TEST_DATA", "")
pytestmark = pytest.mark.skipif(not DATA, reason="REPAIRGYM_TEST_DATA is not set")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("swebench_verified_v5.parquet", 500),
        ("swebench_lite_v5.parquet", 300),
        ("swebench_multilingual_v5.parquet", 300),
        ("swe_gym.jsonl", 5),
        ("swe_smith.json", 1),
        ("swe_rebench_v2.json", 1),
        ("r2e_gym.jsonl", 4),
        ("multi_swe_bench_gson.jsonl", 5),
    ],
)
def test_tasks(name, count, tmp_path):
    tasks = load_tasks(Path(DATA, "tasks", name))
    assert len(tasks) == count
    assert all(task.patch and (task.fail_to_pass or task.pass_to_pass) for task in tasks)
    write_tasks(tasks, tmp_path / "tasks.jsonl")
    assert load_tasks(tmp_path / "tasks.jsonl") == tasks


def test_an_r2e_gym_fix_turns_the_old_files_into_the_new_and_fixes_the_tests_that_failed():
    for task in load_tasks(Path(DATA, "tasks/r2e_gym.jsonl")):
        diffs = {x["header"]["file"]["path"]: x for x in json.loads(task.parsed_commit_content)["file_diffs"]}
        old = {
            path: Blob(x["old_file_content"].encode()) for path, x in diffs.items() if x["old_file_content"]
        }
        new = {change.path: change.new.data.decode() for change in apply_patch(task.patch, old).changes}
        assert new == {path: x["new_file_content"] for path, x in diffs.items() if "test" not in path}
        log = json.loads(task.execution_result_content)["old_commit_res_stdout"]
        assert f"{len(task.fail_to_pass)} failed" in log
        assert f"{len(task.pass_to_pass)} passed" in log


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("lite_aider/all_preds.jsonl", 300),
        ("lite_moatless_claude35/all_preds.jsonl", 291),
        ("lite_sweagent_gpt4/all_preds.jsonl", 299),
        ("lite_minisweagent_deepseek/preds.json", 100),
    ],
)
def test_predictions(name, count):
    assert len(load_predictions(Path(DATA, "predictions", name))) == count
