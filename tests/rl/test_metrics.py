import importlib

import pytest

from repairgym.errors import InputError
from repairgym.rl.metrics import METRICS, StepMetrics, read_metrics

ROWS = [StepMetrics(step=1, loss=0.5), StepMetrics(step=2)]


def test_blank_lines_are_passed_over(tmp_path):
    (tmp_path / METRICS).write_text("".join(f"{row.as_line()} \n" for row in ROWS), newline="\r\n")
    assert list(read_metrics(tmp_path)) == ROWS


@pytest.mark.parametrize("line", ["{oops", "[]", '{"step": 2, "loss": "n/a"}'])
def test_a_damaged_row_is_named(tmp_path, line):
    (tmp_path / METRICS).write_text(ROWS[0].as_line() + line)
    with pytest.raises(InputError, match=r"metrics\.jsonl: row 2 is damaged"):
        list(read_metrics(tmp_path))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"metrics\.jsonl: No such file"):
        list(read_metrics(tmp_path))


def test_wandb_gets_each_step_offline_in_one_run_across_a_resume(train, demonstration, tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}
    for name, value in (settings | dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), tmp_path)).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    options = {"method": "sft", "wandb_project": "gym", "extra_body": {"api_key": "a-secret-key"}}
    try:
        losses = [train(demonstration, steps=steps, **options).metrics[-1].loss for steps in (1, 2)]
    finally:
        importlib.import_module("wandb").teardown()
    files = sorted((tmp_path / "out/weights-and-biases").glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    written = b"".join(file.read_bytes() for file in files)
    assert repr(losses[-1]).encode() in written
    assert b"a-secret-key" not in written
