"""The readers on real files from SWE-bench and its users."""

import os
from pathlib import Path

import pytest

from repairgym.datasets.predictions import load_predictions
from repairgym.datasets.tasks import load_tasks

DATA = os.environ.get("REPAIRGYM_TEST_DATA", "")
pytestmark = pytest.mark.skipif(not DATA, reason="REPAIRGYM_TEST_DATA is not set")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("swebench_verified_v5.parquet", 500),
        ("swebench_lite_v5.parquet", 300),
        ("swebench_multilingual_v5.parquet", 300),
        ("swe_gym.jsonl", 5),
    ],
)
def test_tasks(name, count):
    tasks = load_tasks(Path(DATA, "tasks", name))
    assert len(tasks) == count
    assert all(task.patch and (task.fail_to_pass or task.pass_to_pass) for task in tasks)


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
