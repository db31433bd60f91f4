from pathlib import Path
from typing import get_args

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from repairgym.rl.config import METHODS, PRESETS, TrainConfig
from repairgym.rl.plan import make_plan, plan_stages

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        (None, ("leave-one-out", 0.2, 0.28, None, 0, True, None)),
        ("deepswe", ("leave-one-out", 0.2, 0.28, None, 0, True, {"resolved": 1})),
        ("grpo", ("standardized", 0.2, 0.2, None, 0.04, False, {"resolved": 1})),
        ("swe-rl", ("standardized", 0.2, 0.2, None, 0.04, False, {"similarity": 1})),
        ("intellect-2", ("standardized", 0.2, 0.2, 4, 0, False, {"resolved": 1})),
    ],
)
def test_presets(preset, expected):
    x = TrainConfig(preset=preset)
    assert (
        x.advantage,
        x.clip_low,
        x.clip_high,
        x.max_ratio,
        x.kl_coef,
        x.mask_truncated,
        x.reward,
    ) == expected
    given = TrainConfig(**PRESETS.get(preset, {}))
    assert given.describe() == x.describe() | {"preset": None}


def test_what_is_given_wins_over_a_preset_and_a_preset_leaves_nothing_behind():
    config = TrainConfig(preset="grpo", kl_coef=0.5)
    assert config.kl_coef == 0.5
    changed = TrainConfig.load(config, preset="deepswe", method="sft", lora_rank=4)
    assert (changed.kl_coef, changed.advantage, changed.steps) == (0.5, "leave-one-out", None)
    assert (config.learning_rate, changed.learning_rate) == pytest.approx((1e-6, 1e-4))


def test_every_method_has_a_row_in_the_table():
    assert set(METHODS) == set(get_args(TrainConfig.model_fields["method"].annotation))


def test_the_learning_rate_warms_up_and_decays():
    config = TrainConfig(learning_rate=4, warmup_steps=2, schedule="linear")
    assert [config.learning_rate_at(step, 6) for step in range(1, 7)] == [2, 4, 4, 3, 2, 1]
    assert [config.learning_rate_at(step, 2) for step in (1, 2)] == [2, 4]
    assert TrainConfig(learning_rate=4).learning_rate_at(6, 6) == 4


@pytest.mark.parametrize("name", ["cpu", "one-gpu", "eight-gpus"])
def test_the_examples_are_valid(name, toy_task):
    assert make_plan(toy_task, "model", TrainConfig.load(EXAMPLES / f"{name}.toml")).config.steps


def test_the_example_chains_its_stages(toy_task, tmp_path):
    stages = plan_stages(toy_task, "first", TrainConfig.load(EXAMPLES / "stages.toml"), tmp_path)
    cold, trained = tmp_path / "cold-start/adapter", tmp_path / "grpo/adapter"
    assert [x.model for x in stages] == [
        "demonstration",
        "first",
        str(cold),
        f"hf:{trained}",
        "Qwen/Qwen3-1.7B",
    ]
    assert (stages[1].data, stages[4].data) == (tmp_path / "demonstrations", tmp_path / "samples")
    assert [stage.config.max_context for stage in stages] == [16384] * 5


def test_the_example_of_rounds_hands_on_its_policy_and_its_value_model(toy_task, tmp_path):
    stages = plan_stages(toy_task, "first", TrainConfig.load(EXAMPLES / "self-improvement.toml"), tmp_path)
    search, policy, ppm = stages[-3:]
    assert (search.model, policy.model) == (f"hf:{tmp_path}/policy-3/adapter", f"{tmp_path}/policy-3/adapter")
    assert search.config.verifier == f"value:{ppm.config.value_model}" == f"value:{tmp_path}/ppm-3/value"
    assert policy.data == ppm.data == tmp_path / "search-4"


def test_the_example_of_fitted_tasks_rates_with_the_latest_adapter(toy_task, tmp_path):
    *_, rating, grpo = plan_stages(toy_task, "first", TrainConfig.load(EXAMPLES / "fitted.toml"), tmp_path)
    assert rating.model == grpo.model == f"{tmp_path}/grpo-3/adapter"
    assert grpo.data == tmp_path / "tasks-4/fitted-tasks.jsonl"


def test_the_example_for_accelerate_is_valid():
    config = load_config_from_file(str(EXAMPLES / "eight-gpus.accelerate.yaml"))
    assert (config.num_processes, config.gpu_ids, config.fsdp_config) == (4, None, {})
    assert min(TrainConfig.load(EXAMPLES / "eight-gpus.toml").vllm_gpus) == config.num_processes
