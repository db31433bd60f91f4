"""One step of TRL's own GRPOTrainer and one of the engine, from the same weights on the same batch."""

import importlib
import os
from unittest import mock

import huggingface_hub
import pytest
import torch
from accelerate.state import AcceleratorState
from agents.tiny_model import save_tiny_model
from rl.engine.batches import (
    TEMPERATURE,
    assert_same_gradients,
    gradients_at_step,
    make_engine,
    policy_loss,
    random_groups,
    sequences_of,
    shake,
    update_with_gradients,
)
from transformers import AutoModelForCausalLM

from repairgym.rl.losses import Example

PRESETS = {
    "deepswe": ({}, {"loss_type": "dr_grpo", "epsilon_high": 0.28, "delta": 4}),
    "grpo": (
        {"normalization": "episode", "clip_high": 0.2, "kl_coef": 0.04},
        {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False, "delta": 4},
    ),
    "intellect-2": (
        {"normalization": "token", "clip_high": 0.2, "max_ratio": 4},
        {"loss_type": "dapo", "delta": 4},
    ),
    "gspo": (
        {"objective": "gspo", "normalization": "episode", "clip_low": 0.1, "clip_high": 0.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.1, "delta": 4},
    ),
    "cispo": ({"objective": "cispo", "normalization": "token"}, {"loss_type": "cispo", "epsilon_high": 4}),
}


@pytest.fixture
def trl_trainer(monkeypatch, pytestconfig):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    with mock.patch.dict(os.environ):
        yield importlib.import_module("benchmarks.training_sides").FixedBatchTrainer
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("preset", PRESETS)
def test_loss_gradients_and_step_match_trl(preset, trl_trainer, tmp_path):
    settings, arguments = PRESETS[preset]
    folder = save_tiny_model(tmp_path / "model")
    ours, theirs = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    engine = make_engine(ours, micro_batch_tokens=50, **settings)
    # Away from the reference, and so far from the old policy and the sampler that every bound acts.
    shake(ours)
    shake(theirs)
    groups = random_groups(ours, noise=1.0)
    earlier = random_groups(ours, noise=1.5)
    trainer = trl_trainer(
        theirs,
        [example for group in groups for example in group],
        tmp_path,
        masked=[0],
        old=sequences_of(earlier),
        steps=1,
        micro_batch=8,
        device="cpu",
        bf16=False,
        temperature=TEMPERATURE,
        max_completion_length=40,
        learning_rate=1e-3,
        max_grad_norm=1e9,
        **arguments,
    )
    with gradients_at_step() as recorded:
        trainer.train()
    order = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
    expected, logged = dict(zip(order, recorded, strict=True)), trainer.state.log_history[0]

    groups[0][0] = Example([])
    old = {
        (number, at, 0): torch.tensor(x.logprobs)[torch.tensor(x.loss_mask).bool()]
        for number, group in enumerate(earlier)
        for at, x in enumerate(sequences_of([group]))
    }
    stats, gradients = update_with_gradients(engine, groups, policy_loss(**settings), old=old)
    assert_same_gradients(gradients, [expected[weight] for weight in theirs.parameters()])
    for name in ("loss", "grad_norm", "entropy", *(["kl"] if "kl_coef" in settings else [])):
        assert getattr(stats, name) == pytest.approx(logged[name], rel=1e-4), name
    assert 0 < stats.clip_share < 1
    assert 0 < stats.capped_share < 1
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)
