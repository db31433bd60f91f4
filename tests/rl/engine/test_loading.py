import json
from functools import partial

import pytest
import torch
from agents.architectures import WRAPPERS, wrapped_model
from agents.tiny_model import converse, tiny_policy, tiny_tokenizer
from rl.engine.batches import TEMPERATURE, policy_loss
from safetensors.torch import load_file
from transformers import AutoConfig

import repairgym
from repairgym.agents.models import load_model
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.memory import estimate_memory
from repairgym.rl.engine.scoring import logprobs
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.losses import Example


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(("kind", "text_only"), [*((kind, False) for kind in WRAPPERS), ("qwen3_5", True)])
def test_a_model_that_also_sees_loads_samples_updates_and_exports(kind, text_only, rank, tmp_path):
    wrapped_model(kind).save_pretrained(base := str(tmp_path / "base"))
    tiny_tokenizer().save_pretrained(base)
    (tmp_path / "base/preprocessor_config.json").write_text("{}")
    settings = EngineSettings(
        lora_rank=rank, learning_rate=1e-2, gradient_checkpointing=True, text_only=text_only
    )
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
    # A server that holds the starting model must find the same architecture and the same names.
    kinds = [AutoConfig.from_pretrained(tmp_path / name).architectures for name in ("base", "model")]
    assert (kinds[0] == kinds[1]) == (tmp_path / "model/preprocessor_config.json").exists() == (not text_only)
    if rank:
        engine.export_adapter(tmp_path / "adapter")
        names = load_file(tmp_path / "adapter/adapter_model.safetensors")
        assert {"language_model." in name for name in names} == {not text_only}
    for name in ("model", "adapter")[: 1 + bool(rank)]:
        saved, _ = load_model(str(tmp_path / name), "float32")
        torch.testing.assert_close(logprobs(saved.cpu(), group[0].sequences), after, atol=1e-3, rtol=0)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_that_an_earlier_release_began_on_the_language_model_alone_resumes(
    demonstration, tmp_path, rank
):
    wrapped_model("qwen3_5").save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    train = partial(
        repairgym.train, demonstration, method="sft", model=base, out=tmp_path / "out", lora_rank=rank
    )
    train(steps=1, text_only=True)
    manifest = json.loads((tmp_path / "out/run.json").read_text())
    del manifest["config"]["text_only"]
    (tmp_path / "out/run.json").write_text(json.dumps(manifest))

    result = train(steps=2)
    assert [row.updated for row in result.metrics] == [True, True]
    assert AutoConfig.from_pretrained(result.model).architectures == ["Qwen3_5ForCausalLM"]
