import itertools
import json

import pytest
import torch
from agents.tiny_model import save_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from repairgym.datasets.runs import load_run
from repairgym.datasets.tasks import load_tasks
from repairgym.errors import InputError, RepairGymError
from repairgym.rl.training import train

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"group_size": 2, "max_steps": 2, "max_new_tokens": 4, "mask_truncated": False, "workers": 1}


def alternating_reward():
    """No model this small repairs anything, so the rewards are made to differ."""
    rewards = itertools.cycle([1.0, 0.0])
    return lambda verdict: next(rewards)


def weights(model):
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return torch.nn.utils.parameters_to_vector(loaded.parameters()).detach()


def logged(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(tmp_path / "tiny")


@pytest.fixture
def train_tiny(toy_task, model):
    def run(out, **settings):
        defaults = SMALL | {"toolset": "bash", "learning_rate": 1e-3, "reward": alternating_reward()}
        return train(toy_task, out=out, **{"model": model} | defaults | settings)

    return run


def test_smollm2_rolls_out_on_a_starter_task_and_takes_a_step(tmp_path):
    task = load_tasks("starter", limit=1)
    result = train(task, model=SMOLLM, out=tmp_path, steps=1, reward=alternating_reward(), **SMALL)

    episodes = load_run(tmp_path / "rollouts/step-000001")
    assert [(each.policy, each.reward) for each in episodes] == [(f"hf:{SMOLLM}", 1.0), (f"hf:{SMOLLM}", 0.0)]
    tokenizer = AutoTokenizer.from_pretrained(result.model)
    for episode in episodes:
        (sequence,) = episode.tokens
        read = tokenizer.decode(sequence.ids)
        assert all(message["content"] in read for message in episode.messages[:-1])

    (row,) = logged(tmp_path)
    assert (row["updated"], row["flat_groups"], row["errors"]) == (True, 0, 0)
    assert row["trained_tokens"] == row["sampled_tokens"] > 0
    assert row["grad_norm"] > 0
    assert row["logprob_gap"] < 1e-3
    assert not torch.equal(weights(result.model), weights(SMOLLM))


def test_an_interrupted_run_ends_with_the_same_weights(train_tiny, model, tmp_path):
    def interrupt(metrics):
        if metrics.step == 3:
            raise KeyboardInterrupt

    whole = train_tiny(tmp_path / "whole", steps=4)
    out = tmp_path / "parts"
    with pytest.raises(KeyboardInterrupt):
        train_tiny(out, steps=4, save_every=2, on_step=interrupt)
    # As if a save had been killed between its two renames.
    (out / "model").rename(out / ".model.old")
    (out / ".model.new").mkdir()
    taken = []
    resumed = train_tiny(out, steps=4, on_step=taken.append)

    assert [metrics.step for metrics in taken] == [3, 4]
    assert [row["step"] for row in logged(out)] == [1, 2, 3, 4]
    assert [row["loss"] for row in logged(out)] == [metrics.loss for metrics in whole.metrics]
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert not torch.equal(weights(resumed.model), weights(model))
    assert load_run(out / "rollouts/step-000004")[0].policy_version == 3
    assert not list(out.glob(".model*"))

    assert train_tiny(out, steps=4, on_step=pytest.fail) == resumed
    with pytest.raises(InputError, match=r"`learning_rate` was 0\.001 and is now 0\.1"):
        train_tiny(out, steps=5, learning_rate=0.1)


def test_flat_groups_change_nothing_and_are_reported(train_tiny, model, tmp_path, caplog):
    out = tmp_path / "out"
    result = train_tiny(out, steps=1, reward=None)
    assert logged(out)[0].items() >= {"loss": 0, "updated": False, "groups": 1, "flat_groups": 1}.items()
    assert torch.equal(weights(result.model), weights(model))
    assert "The weights are unchanged" in caplog.text
    with pytest.raises(RepairGymError, match=r"Stopped after step 3.*2 of 2 groups had equal rewards"):
        train_tiny(out, steps=10, reward=None, patience=2)


def test_a_step_of_errors_stops_with_the_cause_and_the_settings_can_be_corrected(train_tiny, tmp_path):
    with pytest.raises(RepairGymError, match=r"Every episode of step 1 failed.*Raise `max_context`"):
        train_tiny(tmp_path / "out", steps=1, max_context=10)
    assert train_tiny(tmp_path / "out", steps=1).metrics[0].updated


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "ppo"}, "should be 'grpo'"),
        ({"learning_rat": 1}, "Did you mean `learning_rate`"),
        ({"model": "./no/such/folder"}, "cannot be loaded"),
        ({"temperature": 0}, "greater than 0"),
        ({"group_size": 1}, "greater than or equal to 2"),
    ],
)
def test_bad_settings_are_refused_before_any_work(train_tiny, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train_tiny(tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_a_model_folder_that_training_did_not_make_is_left_alone(train_tiny, tmp_path):
    (tmp_path / "out/model").mkdir(parents=True)
    with pytest.raises(InputError, match="Give another --out"):
        train_tiny(tmp_path / "out", steps=1)
