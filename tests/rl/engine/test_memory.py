import random
from itertools import accumulate

import pytest
import torch
from agents.architectures import config_of
from rl.engine.batches import make_engine
from torch.profiler import profile
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config

from benchmarks.full_size import full_size
from repairgym.errors import InputError
from repairgym.rl.engine.memory import estimate_memory
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.losses import Example, SupervisedLoss
from repairgym.trajectory import TokenSequence


def peak_of_tensors(work):
    with profile(profile_memory=True) as recorded:
        work()
    events = [x for x in recorded.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda x: x.start_ns())))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"gradient_checkpointing": True}, marks=pytest.mark.thorough),
        pytest.param({"lora_rank": 4}, marks=pytest.mark.thorough),
        {"dtype": "bfloat16"},
        pytest.param(
            {"dtype": "bfloat16", "lora_rank": 4, "gradient_checkpointing": True}, marks=pytest.mark.thorough
        ),
    ],
    ids=str,
)
def test_the_estimate_is_near_the_measured_peak(settings, tmp_path):
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=500, hidden_size=64, intermediate_size=192, **sizes)
    config.save_pretrained(tmp_path)
    settings = {"micro_batch_tokens": 256, **settings}
    rng = random.Random(0)
    ids = [[rng.randrange(500) for _ in range(129)] for _ in range(4)]
    group = [Example([TokenSequence(ids=x, loss_mask=[0] + [1] * 128, logprobs=[0.0] * 129)]) for x in ids]

    def train():
        model = AutoModelForCausalLM.from_config(config, dtype=settings.get("dtype", torch.float32))
        engine = make_engine(model, **settings)
        for _ in range(2):
            engine.update([group], SupervisedLoss())

    estimate = estimate_memory(str(tmp_path), EngineSettings(**settings), max_length=128, device_type="cpu")
    assert 0.9 < estimate.total / peak_of_tensors(train) < 1.3


def test_a_large_model_is_estimated_without_its_weights(tmp_path):
    sizes = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
    Qwen3Config(hidden_size=4096, intermediate_size=12288, **sizes).save_pretrained(tmp_path)

    def estimate(processes=1, sampled=0, **settings):
        options = {"processes": processes, "sampled_sequences": sampled, "device_type": "cuda"}
        return estimate_memory(str(tmp_path), EngineSettings(**settings), max_length=32768, **options)

    full, lora, sharded = estimate(), estimate(lora_rank=32, sampled=8), estimate(8, parallelism="fsdp")
    assert full.parts["weights"] == pytest.approx(2 * 8.19e9, rel=0.01)
    assert full.parts["optimizer"] == 6 * full.parts["weights"]
    assert sharded.parts["optimizer"] == full.parts["optimizer"] // 12
    assert lora.parts["sampler's cache"] == 8 * 32768 * 36 * 2 * 1024 * 2
    assert max(lora.total, sharded.total) < 80e9 < full.total
    assert "weights 16.4 GB" in str(full)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot be loaded"):
        estimate_memory(str(tmp_path), EngineSettings(), max_length=10)


def test_only_attention_layers_have_a_cache_that_grows(tmp_path):
    def cache(kind, length):
        config_of(kind).save_pretrained(tmp_path)
        options = {"max_length": length, "sampled_sequences": 1, "kept_cache": 7, "device_type": "cpu"}
        return estimate_memory(str(tmp_path), EngineSettings(), **options).parts["sampler's cache"]

    head, state = 2 * 2 * 8 * 4, 4 * 8 * 8 * 4
    assert cache("qwen3_5_text", 100) == 100 * head + state + 7
    assert cache("gemma4_text", 100) == 100 * 2 * (head + 2 * head) + 7


def test_the_full_size_benchmark_runs_offline_at_a_small_size():
    figures = full_size("small", length=256, rows=2, tokens=8, steps=1)
    assert figures["sampling"]["logprob_gap"] < 0.05
    assert figures["sampling"]["one_long_among_short"]["rows"] > 1
    assert figures["update"]["share_of_peak_flops"] > 0
