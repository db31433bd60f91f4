import pytest
import torch
from agents.architectures import WRAPPERS, wrapped_model
from agents.tiny_model import converse, tiny_policy, tiny_tokenizer
from rl.engine.batches import TEMPERATURE, policy_loss

from repairgym.agents.models import load_model
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.memory import estimate_memory
from repairgym.rl.engine.scoring import logprobs
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.losses import Example


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_model_that_also_sees_loads_samples_updates_and_exports(kind, rank, tmp_path):
    wrapped_model(kind).save_pretrained(base := str(tmp_path / "base"))
    tiny_tokenizer().save_pretrained(base)
    settings = EngineSettings(lora_rank=rank, learning_rate=1e-2, gradient_checkpointing=True)
    assert estimate_memory(base, settings, max_length=100, sampled_sequences=2).total > 0
    engine = Engine.load(base, settings, "cpu")
    assert not rank or not any("vis" in name or "projector" in name for name in engine.weights())
    policy = tiny_policy(engine.sampling_model(), temperature=TEMPERATURE)
    assert policy._sampler._forward.batches
    group = [Example(converse(policy, seed=seed).tokens, (-1.0) ** seed) for seed in range(2)]
    before = engine.logprobs(group[0].sequences)
    assert engine.update([group], policy_loss(), fresh=True).updated
    after = engine.logprobs(group[0].sequences)
    assert after[0].sum() > before[0].sum()
    engine.export(tmp_path / "model")
    if rank:
        engine.export_adapter(tmp_path / "adapter")
    for name in ("model", "adapter")[: 1 + bool(rank)]:
        saved, _ = load_model(str(tmp_path / name), "float32")
        torch.testing.assert_close(logprobs(saved.cpu(), group[0].sequences), after, atol=1e-3, rtol=0)
