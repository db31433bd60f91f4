import pytest
import torch
from agents.architectures import model_of
from agents.tiny_model import converse, tiny_policy, tiny_tokenizer
from gpu.models import save_small_model
from rl.engine import two_processes
from rl.engine.batches import (
    TEMPERATURE,
    assert_same_gradients,
    plain_gradients,
    policy_loss,
    random_groups,
    update_with_gradients,
)

from repairgym.agents.attention import Variant, attend
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.vllm import VLLMPolicy
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.memory import estimate_memory
from repairgym.rl.engine.scoring import TOLERANCE
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.losses import Example, SupervisedLoss
from repairgym.trajectory import TokenSequence

KINDS = pytest.mark.parametrize(
    "settings",
    [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"dtype": "bfloat16", "lora_rank": 8}],
    ids=["float32", "bfloat16", "lora"],
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_small_model(tmp_path_factory.mktemp("small"))


@pytest.fixture
def load(model, device):
    def load(**settings):
        common = {"learning_rate": 1e-3, "max_grad_norm": 1e9, "gradient_checkpointing": True}
        return Engine.load(model, EngineSettings(**common | settings), device)

    return load


def sampled_group(policy):
    episodes = [converse(policy, ("first", "second"), seed) for seed in range(4)]
    return [Example(episode.tokens, (-1.0) ** at) for at, episode in enumerate(episodes)]


@KINDS
def test_what_is_sampled_is_what_is_trained_on(settings, load, device):
    engine = load(**settings)
    assert engine.sampling_model().device.type == device
    for _ in range(2):
        group = sampled_group(tiny_policy(engine.sampling_model(), engine.tokenizer, temperature=TEMPERATURE))
        before = engine.logprobs(group[0].sequences)[0].sum()
        assert engine.update([group], policy_loss(), fresh=True).updated
        assert engine.logprobs(group[0].sequences)[0].sum() > before


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["gemma2", "gemma4_text", "gpt_oss", "qwen3_5_text", "qwen3_moe"])
def test_windows_sinks_states_and_experts_match_the_models_own_attention(kind, dtype, device):
    model = model_of(kind, initializer_range=0.05).to(device, getattr(torch, dtype))
    engine = Engine(model, tiny_tokenizer(), EngineSettings(dtype=dtype, max_grad_norm=1e9), device)
    groups = [sampled_group(tiny_policy(model, temperature=TEMPERATURE))]
    _, expected = plain_gradients(model, groups)
    stats, gradients = update_with_gradients(engine, groups, policy_loss())
    assert stats.logprob_gap < TOLERANCE[model.dtype]
    assert_same_gradients(gradients, expected, 1e-3 if dtype == "float32" else 0.15)


def test_sampling_a_token_does_not_make_cudnn_plan_for_its_length(device):
    query = torch.randn(1, 32, 1, 128, device=device, dtype=torch.bfloat16)
    key, value = torch.randn(2, 1, 8, 1000, 128, device=device, dtype=torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        result = attend(query, key, value, Variant(0.1))
    kernels = {event.name for event in profile.events() if "_scaled_dot_product_" in event.name}
    assert kernels
    assert all("flash" in name for name in kernels)
    key, value = (states.float().repeat_interleave(4, dim=1) for states in (key, value))
    expected = (query.float() @ key.mT * 0.1).softmax(dim=3) @ value
    torch.testing.assert_close(result.float(), expected, atol=0.01, rtol=0.01)


@KINDS
def test_an_update_matches_the_plain_computation(settings, load):
    engine = load(**settings)
    groups = random_groups(engine.sampling_model(), noise=0)
    _, expected = plain_gradients(engine.sampling_model(), groups)
    _, gradients = update_with_gradients(engine, groups, policy_loss())
    assert_same_gradients(gradients, expected, 1e-3 if settings["dtype"] == "float32" else 0.1)


@KINDS
def test_a_restored_engine_goes_on_as_the_first(settings, load, tmp_path):
    first, second = (load(kl_coef=0.1, **settings) for _ in range(2))
    groups, loss = random_groups(first.sampling_model()), policy_loss(kl_coef=0.1)
    first.update(groups, loss)
    first.save(tmp_path)
    second.restore(tmp_path)
    saved = first.weights()
    torch.testing.assert_close(second.weights(), saved, rtol=0, atol=0)
    steps = []
    for engine in (first, second):
        assert engine.update(groups, loss).kl > 0
        steps.append([weight.float() - saved[name] for name, weight in engine.weights().items()])
    # A GPU adds up gradients in no fixed order.
    assert_same_gradients(*steps, tolerance=0.1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_long_sequence_fits_the_estimate(model, load, device, dtype):
    length = 20_000 if device == "cuda" else 200
    ids = [at % 259 for at in range(length)]
    sequence = TokenSequence(ids=ids, loss_mask=[0] + [1] * (length - 1), logprobs=[0.0] * length)
    # The second shares half of the first, and so attends to a past that lies elsewhere.
    fork = sequence.model_copy(update={"ids": ids[: length // 2] + [7] * (length // 2)})
    settings = {"micro_batch_tokens": length * 3 // 2, "gradient_checkpointing": True, "dtype": dtype}
    estimate = estimate_memory(model, EngineSettings(**settings), max_length=length, device_type=device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    stats = load(**settings).update([[Example([sequence]), Example([fork])]], SupervisedLoss())
    assert stats.computed_tokens == length * 3 // 2 - 2
    assert device != "cuda" or torch.cuda.max_memory_allocated() - before < 1.5 * estimate.total


def test_two_devices_match_one(device, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    cases = two_processes.CASES if device == "cuda" else ["ddp-lora-bfloat16", "fsdp-lora", "fsdp-bfloat16"]
    two_processes.start(device, tmp_path, cases)
    for case in cases:
        two_processes.compare_with_one(case, device, tmp_path)


def test_vllm_samples_from_an_export_and_from_each_adapter(start_vllm, load, device, tmp_path):
    first = load(dtype="bfloat16", lora_rank=8)
    first.update(random_groups(first.sampling_model()), SupervisedLoss())
    first.export(base := tmp_path / "merged")
    engine = Engine.load(str(base), EngineSettings(dtype="bfloat16", lora_rank=8, learning_rate=3e-3), device)
    config = EpisodeConfig(base_url=start_vllm(base), max_new_tokens=8, temperature=TEMPERATURE)
    for version in range(3):
        policy = VLLMPolicy(str(base), config)
        if version:
            engine.export_adapter(tmp_path / f"v{version}")
            policy.load_adapter(f"v{version}", tmp_path / f"v{version}")
            policy.model = f"v{version}"
        group = sampled_group(policy)
        assert engine.update([group], policy_loss(), fresh=True).updated
    # The check above could tell one version from the next.
    assert engine.update([group], policy_loss()).logprob_gap > TOLERANCE[engine.dtype]
