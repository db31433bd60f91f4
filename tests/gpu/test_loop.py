"""`train` from end to end. The task is similarity-only, so no sandbox is needed."""

import pytest
import torch
from rl.players import ANSWERS, save_player, weights

import repairgym
from repairgym.rl.vllm_server import find_vllm

from projects import BUGGY, FIXED, diff

TASK = {
    "instance_id": "calc-1",
    "repo": "example/calc",
    "problem_statement": "add subtracts.",
    "patch": diff({"calc/__init__.py": FIXED}),
    "context_files": [{"path": "calc/__init__.py", "text": BUGGY}],
}
SETTINGS = {
    "preset": "swe-rl",
    "sampler": "transformers",
    "system_prompt": "Fix it.",
    "group_size": 16,
    "max_new_tokens": 1,
    "batch_size": 1,
    "learning_rate": 1e-4,
}


@pytest.fixture
def model(tmp_path):
    return save_player(tmp_path / "model", ANSWERS, width=128)


@pytest.mark.parametrize(("dtype", "lora_rank"), [("float32", 0), ("bfloat16", 0), ("bfloat16", 8)])
def test_a_run_samples_updates_and_resumes(model, tmp_path, device, dtype, lora_rank):
    def train(out, steps):
        settings = SETTINGS | {"dtype": dtype, "lora_rank": lora_rank}
        return repairgym.train([TASK], model=model, out=tmp_path / out, steps=steps, **settings)

    whole = train("whole", 3)
    train("parts", 1)
    resumed = train("parts", 3)
    assert whole.metrics[0].updated
    assert [row.errors for row in whole.metrics] == [0] * 3
    assert [row.reward for row in resumed.metrics] == [row.reward for row in whole.metrics]
    start = weights(model).to(getattr(torch, dtype)).float()
    moved = (weights(whole.model) - start).norm()
    # A GPU adds up gradients in no fixed order.
    assert (weights(resumed.model) - weights(whole.model)).norm() <= (device != "cpu") * moved / 10 < moved


def test_a_second_copy_samples_while_the_first_trains(model, tmp_path):
    settings = SETTINGS | {"max_staleness": 1, "spot_check": 1, "lora_rank": 8}
    rows = repairgym.train([TASK], model=model, out=tmp_path / "out", steps=3, **settings).metrics
    assert [(row.rejected, row.spot_checked) for row in rows] == [({}, row.episodes) for row in rows]
    assert rows[0].updated


def test_vllm_gets_each_version_and_loads_the_result(model, tmp_path, start_vllm):
    settings = SETTINGS | {"lora_rank": 8, "dtype": "bfloat16", "learning_rate": 1e-3, "temperature": 0.8}
    settings["sampler"] = None
    url = start_vllm(model, length=512)
    result = repairgym.train([TASK], model=model, out=tmp_path / "out", steps=3, base_url=url, **settings)
    assert [row.errors for row in result.metrics] == [0] * 3
    assert sum(row.updated for row in result.metrics) >= 2

    merged = str(result.model)
    played = {"env": "repairgym/Patch-v0", "system_prompt": "Fix it.", "max_new_tokens": 1}
    [episode] = repairgym.rollout([TASK], f"vllm:{merged}", base_url=start_vllm(merged, length=512), **played)
    assert episode.sampled_tokens == 1


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_the_runs_own_vllm_shares_the_gpu(model, tmp_path, device, lora_rank):
    if not find_vllm():
        pytest.skip("needs vLLM")
    settings = SETTINGS | {"lora_rank": lora_rank, "dtype": "bfloat16", "learning_rate": 1e-3}
    settings |= {"sampler": "vllm" if device == "cpu" else None, "vllm_options": {"enforce_eager": True}}
    result = repairgym.train([TASK], model=model, out=tmp_path / "out", steps=3, **settings)
    assert [row.errors for row in result.metrics] == [0] * 3
    assert sum(row.updated for row in result.metrics) >= 2
    assert ("POST /wake_up" in (tmp_path / "out/vllm.log").read_text()) == (device != "cpu")
