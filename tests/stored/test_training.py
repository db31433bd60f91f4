"""Training folders of earlier releases go on from their checkpoints."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from stored import write
from stored.reading import assert_holds, assert_refused_untouched, page_index, rows

import repairgym
from repairgym.inference.verifiers.specs import load_verifier
from repairgym.rl.checkpoints import TrainingFolder


@pytest.fixture
def restored(monkeypatch, tmp_path):
    """Where the state that was restored from a checkpoint has been saved again, before any step."""
    restore = TrainingFolder.restore

    def restore_and_save(folder, engine, value_model=None):
        restore(folder, engine, value_model)
        engine.save(tmp_path / "restored")
        if value_model:
            value_model.save(tmp_path / "restored/value")

    monkeypatch.setattr(TrainingFolder, "restore", restore_and_save)
    return tmp_path / "restored"


def assert_went_on_from(checkpoint, restored, later, files):
    names = [file.relative_to(checkpoint) for file in checkpoint.rglob("*.safetensors")]
    assert len(names) == files
    for name in names:
        torch.testing.assert_close(load_file(restored / name), load_file(checkpoint / name), rtol=0, atol=0)
        with safe_open(later / name, "pt") as file:
            assert file.metadata()["steps"] == "2"


def test_grpo_takes_one_more_step(original, sample, restored, moved_task):
    stored, taken = rows("grpo/metrics.jsonl"), []
    assert_holds(write.train_grpo(on_result=pytest.fail).metrics, stored)
    assert page_index("grpo")["steps"] == [1]
    episodes = rows("grpo/rollouts/step-000001/episodes.jsonl")
    assert_holds(list(repairgym.load_run("grpo/rollouts/step-000001")), episodes)

    result = write.train_grpo(2, moved_task, on_result=taken.append)
    assert [(row.step, row.updated) for row in taken] == [(2, True)]
    assert_holds(result.metrics[:1], stored)
    assert_went_on_from(original / "grpo/checkpoint", restored, sample / "grpo/checkpoint", files=3)


def test_a_staged_run_takes_one_more_step_with_its_value_model(original, sample, restored):
    stored, taken = rows("stages/metrics.jsonl"), []
    result = write.train_stages(2, on_result=taken.append)
    assert [(row.stage, row.step) for row in taken] == [("oreo", 2)]
    assert_holds(result.metrics[:-1], stored)
    checkpoint = "stages/oreo/checkpoint"
    assert_went_on_from(original / checkpoint, restored, sample / checkpoint, files=6)


def test_the_models_load_and_give_the_same_numbers():
    assert write.model_outputs() == pytest.approx(rows("outputs.txt"), abs=1e-4)


@pytest.mark.parametrize(
    ("pattern", "job"),
    [
        ("grpo/run.json", write.train_grpo),
        ("grpo/checkpoint/progress.json", write.train_grpo),
        ("grpo/checkpoint/*.safetensors", write.train_grpo),
        ("stages/oreo/value/repairgym-value.*", lambda: load_verifier("value:stages/oreo/value")),
    ],
)
def test_a_later_release_s_file_is_refused_and_left_alone(sample, pattern, job):
    (sample / "grpo/model/repairgym-step.txt").unlink()  # So the checkpoint is needed, to export the model.
    assert_refused_untouched(pattern, job)
