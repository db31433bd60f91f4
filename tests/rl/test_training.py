import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from rl.players import ANSWERS, NEAR_MISS, SETTINGS, logged, save_player, stranger, twin, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

import repairgym
from repairgym import InputError, RepairGymError, load_run
from repairgym.datasets.tasks import write_tasks
from repairgym.rl.config import TrainConfig

from projects import SUBMIT

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_grpo_learns_the_repair_and_reports_each_step(train, toy_task, tmp_path, caplog):
    caplog.set_level("INFO", "repairgym")
    settings = {
        "held_out": stranger(toy_task),
        "held_out_every": 4,
        "held_out_samples": 8,
        "held_out_temperature": 1.0,
    }
    result = train(steps=6, group_size=6, learning_rate=0.02, kl_coef=1e-6, **settings)

    start, *rows = logged(tmp_path / "out")
    assert [row["step"] for row in [start, *rows] if "held_out" in row] == [0, 4, 6]
    assert rows[-1]["held_out"]["resolve_rate"] > start["held_out"]["resolve_rate"] + 0.3
    first = rows[0]
    assert first["updated"]
    assert first["reward"] == pytest.approx(
        0.9 * first["reward_terms"]["resolved"] + 0.1 * first["reward_terms"]["source_similarity"]
    )
    assert first["resolve_rate"] == first["reward_terms"]["resolved"]
    assert first["kl"] == pytest.approx(0, abs=1e-6)
    assert rows[1]["kl"] > 1e-4
    assert 1 < first["entropy"] < torch.tensor(6.0).log()
    assert (first["clip_share"], first["errors"], first["staleness"]) == (0, 0, 0)
    assert first["logprob_gap"] < 1e-5
    assert {"rollout", "update"} <= set(first["seconds"])
    assert {"policy", "env", "grading"} <= set(first["episode_seconds"])
    assert caplog.text.index("Memory for each process") < caplog.text.index("sample 0")

    episodes = load_run(tmp_path / "out/rollouts/step-000002")
    assert len(episodes) == rows[1]["episodes"]
    assert {episode.policy_version for episode in episodes} == {1}
    assert max(len(episode.turns) for episode in episodes) == 2
    assert len(load_run(tmp_path / "out/held-out/step-000006")) == 8
    events = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload()
    assert [x.value for x in events.Scalars("reward")] == pytest.approx([row["reward"] for row in rows])
    assert [x.step for x in events.Scalars("held_out/resolve_rate")] == [0, 4, 6]
    assert AutoTokenizer.from_pretrained(result.model).chat_template


@pytest.mark.thorough
def test_smollm2_rolls_out_on_a_starter_task_and_takes_a_step(tmp_path):
    rewards = iter([1.0, 0.0])
    small = {"group_size": 2, "max_steps": 2, "max_new_tokens": 4, "mask_truncated": False, "lora_rank": 2}
    task = repairgym.load_tasks("starter", limit=1)
    result = repairgym.train(
        task, model=SMOLLM, out=tmp_path, steps=1, toolset="bash", reward=lambda _: next(rewards), **small
    )
    (row,) = result.metrics
    assert row.trained_tokens == row.sampled_tokens > 0
    assert row.logprob_gap < 1e-3
    assert not torch.equal(weights(result.model), weights(SMOLLM))


def test_swe_rl_trains_on_single_turns_with_similarity_as_the_reward(train, tmp_path):
    model = save_player(tmp_path / "answers", ANSWERS)
    (row,) = train(model=model, preset="swe-rl", steps=1, group_size=12, max_steps=None).metrics
    episodes = load_run(tmp_path / "out/rollouts/step-000001")
    assert {len(episode.turns) for episode in episodes} == {1}
    by_outcome = {episode.outcome: episode.reward for episode in episodes}
    assert by_outcome == {"resolved": 1, "unresolved": pytest.approx(0.99, abs=0.01), "patch_failed": -1}
    assert row.updated
    assert row.trained_tokens == 12


def test_lora_leaves_an_adapter_and_a_merged_model_that_agree(train, player, tmp_path):
    import peft

    result = train(
        steps=1, group_size=8, lora_rank=2, learning_rate=0.05, temperature=0.7, updates_per_step=3
    )
    assert result.metrics[0].logprob_gap < 1e-5
    assert result.metrics[0].clip_share > 0
    ids = torch.tensor([[1, 2, 3, 4]])
    base = AutoModelForCausalLM.from_pretrained(player)
    before = base(ids).logits
    merged = AutoModelForCausalLM.from_pretrained(result.model)(ids).logits
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(base, tmp_path / "out/adapter")(ids).logits, merged
    )
    assert not torch.allclose(before, merged)


KILLED_WHILE_SAVING = """
import json, os, signal, sys
import repairgym
from repairgym.rl.engine.core import Engine

save, saves = Engine.save, []

def save_and_die(engine, folder):
    save(engine, folder)
    saves.append(folder)
    if len(saves) == 2:
        os.kill(os.getpid(), signal.SIGKILL)

Engine.save = save_and_die
repairgym.train(sys.argv[1], **json.loads(sys.argv[2]))
"""


def test_a_killed_run_ends_with_the_same_weights(train, toy_task, player, tmp_path):
    tasks = tmp_path / "tasks.jsonl"
    write_tasks([twin(toy_task, f"calc-{number}") for number in range(3)], tasks)
    settings = {
        "steps": 5,
        "save_every": 2,
        "resolve_rates": [0.1, 0.9],
        "kl_coef": 0.1,
        "schedule": "linear",
    }
    whole = train(tasks, "whole", **settings)

    out = tmp_path / "parts"
    arguments = json.dumps(SETTINGS | settings | {"model": player, "out": str(out)})
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, tasks, arguments], env=os.environ)
    assert killed.returncode == -signal.SIGKILL
    assert [row["step"] for row in logged(out)] == [1, 2, 3, 4]
    # As if it had got as far as the first of the two renames.
    (out / "checkpoint").rename(out / ".checkpoint.old")
    taken = []
    resumed = train(tasks, "parts", on_result=taken.append, **settings)

    assert [row.step for row in taken] == [3, 4, 5]
    assert sum(row.updated for row in taken) >= 2
    assert [row["loss"] for row in logged(out)] == [row.loss for row in whole.metrics]
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert not torch.equal(weights(resumed.model), weights(player))
    assert not list(out.glob(".checkpoint*"))
    assert [x.step for x in EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")] == [
        1,
        2,
        3,
        4,
        5,
    ]

    assert train(tasks, "parts", on_result=pytest.fail, **settings) == resumed
    with pytest.raises(InputError, match=r"`learning_rate` was 0\.001 and is now 0\.1"):
        train(tasks, "parts", **settings | {"steps": 6, "learning_rate": 0.1})
    shutil.rmtree(out / "checkpoint")
    with pytest.raises(InputError, match="has a model but no checkpoint"):
        train(tasks, "parts", **settings)
    assert len(logged(out)) == 5


def test_flat_groups_are_resampled_within_the_budget_and_then_stop_the_run(train, player, tmp_path, caplog):
    flat = {"reward": lambda _: 0.5, "group_size": 2, "max_steps": 1, "resample_rounds": 2}
    result = train(steps=1, **flat)
    expected = {"loss": 0, "updated": False, "groups": 3, "flat_groups": 3, "resampled_groups": 2}
    assert logged(tmp_path / "out")[0].items() >= expected.items()
    assert [episode.sample for episode in load_run(tmp_path / "out/rollouts/step-000001")] == list(range(6))
    assert torch.equal(weights(result.model), weights(player))
    assert "The weights are unchanged" in caplog.text
    with pytest.raises(RepairGymError, match=r"Stopped after step 3.*6 of 6 groups were flat"):
        train(steps=10, patience=2, **flat)


def test_standardized_advantages_do_not_blow_up_a_difference_in_similarity_alone(train, tmp_path):
    model = save_player(tmp_path / "misses", (NEAR_MISS, SUBMIT))
    (row,) = train(model=model, advantage="standardized", steps=1, group_size=8, resample_rounds=0).metrics
    assert len({episode.reward for episode in load_run(tmp_path / "out/rollouts/step-000001")}) > 1
    assert (row.updated, row.flat_groups) == (False, 1)


def test_the_rounding_of_bfloat16_passes_for_agreement(train):
    (row,) = train(dtype="bfloat16", steps=1, group_size=8).metrics
    assert row.updated
    assert row.logprob_gap < 0.05


def test_resampling_ends_once_a_group_s_rewards_differ(train):
    rewards = iter([0, 0, 0, 1])
    (row,) = train(
        steps=1, group_size=2, max_steps=1, resample_rounds=5, reward=lambda _: next(rewards)
    ).metrics
    assert (row.updated, row.groups, row.flat_groups, row.trained_tokens) == (True, 2, 1, 2)


def test_a_sampler_that_disagrees_with_the_trainer_stops_the_run(train, monkeypatch, tmp_path):
    for_episodes = TrainConfig.for_episodes
    monkeypatch.setattr(
        TrainConfig, "for_episodes", lambda config, **x: for_episodes(config, **x, temperature=0.5)
    )
    with pytest.raises(RepairGymError, match="sampler and the trainer disagree"):
        train(steps=1, group_size=8)
    assert not (tmp_path / "out/checkpoint").exists()


def test_a_step_of_errors_stops_with_the_cause_and_the_settings_can_be_corrected(train):
    with pytest.raises(RepairGymError, match=r"Every episode of step 1 failed.*Raise `max_context`"):
        train(steps=1, max_context=10)
    assert train(steps=1).metrics[0].errors == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "ppo"}, "should be 'grpo'"),
        ({"preset": "dapo"}, "should be 'deepswe'"),
        ({"learning_rat": 1}, "Did you mean `learning_rate`"),
        ({"model": "./no/such/folder"}, "cannot be loaded"),
        ({"temperature": 0}, "greater than 0"),
        ({"group_size": 1}, "greater than or equal to 2"),
        ({"resolve_rates": [0.9, 0.1]}, "lower bound first"),
        ({"base_url": "http://127.0.0.1:9/v1"}, "only as LoRA adapters"),
        ({"extra_body": {"top_p": 0.9}}, "whole distribution"),
        ({"extra_body": {"min_tokens": 5}}, "whole distribution"),
        ({"tool_calls": "native"}, "has no tool calls"),
        ({"template_options": {"enable_thinking": False}}, "does not read"),
        ({"executor": "slurm"}, "no executor"),
        ({"held_out": "no-such-file.jsonl"}, "no such file"),
        ({"held_out": 5}, "`held_out`"),
        ({"method": "sft"}, "`sft` trains on episodes"),
    ],
)
def test_bad_settings_are_refused_before_any_work(train, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(**settings)
    assert not (tmp_path / "out").exists()


def test_held_out_tasks_are_not_trained_on_under_any_name(train, toy_task, demonstration, tmp_path):
    for held_out in (twin(toy_task, "renamed"), stranger(toy_task, toy_task.instance_id)):
        with pytest.raises(InputError, match="such as calc-1, are also in `held_out`"):
            train(held_out=held_out)
        with pytest.raises(InputError, match="such as calc-1, are also in `held_out`"):
            train(demonstration, method="sft", held_out=held_out)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["model", "checkpoint", "tensorboard"])
def test_a_folder_that_training_did_not_make_is_left_alone(train, tmp_path, name):
    (tmp_path / "out" / name).mkdir(parents=True)
    with pytest.raises(InputError, match="Give another --out"):
        train(steps=1)
    assert (tmp_path / "out" / name).exists()
