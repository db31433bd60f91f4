"""Shared prompts, chunked logits, checkpointing and micro-batches change nothing but the cost."""

import pytest
import torch
from agents.architectures import STRETCHING, model_of
from agents.tiny_model import tiny_model, tiny_tokenizer
from rl.engine.batches import (
    TEMPERATURE,
    assert_same_gradients,
    make_engine,
    plain_gradients,
    plain_logprobs,
    policy_loss,
    random_groups,
    sequences_of,
    shake,
    update_with_gradients,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from repairgym.agents import attention
from repairgym.errors import InputError
from repairgym.rl.engine import scoring
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.scoring import logprobs
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.losses import Example, SupervisedLoss
from repairgym.trajectory import TokenSequence

RECURRENT = ["granitemoehybrid", "lfm2", "nemotron_h", "olmo_hybrid"]
RECURRENT += ["qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(scoring, "chunk_size", lambda _: 1500)


def compare(engine, groups):
    loss, expected = plain_gradients(engine.sampling_model(), groups)
    stats, gradients = update_with_gradients(engine, groups, policy_loss())
    assert stats.loss == pytest.approx(loss, rel=1e-4, abs=1e-6)
    assert_same_gradients(gradients, expected)
    return stats


def length_read(groups):
    """Up to the last trained token of each sequence."""
    return sum(len(x.ids) - 1 - x.loss_mask[::-1].index(1) for x in sequences_of(groups))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("kind", sorted(attention.MODEL_TYPES.difference(RECURRENT)))
def test_shared_prompts_match_the_plain_computation(kind, monkeypatch):
    monkeypatch.setattr(attention, "_WINDOW_BLOCK", 7)
    model = model_of(kind)
    groups = random_groups(model)
    stats = compare(make_engine(model, gradient_checkpointing=True), groups)
    assert stats.computed_tokens < 0.7 * length_read(groups)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("kind", [*RECURRENT, "mamba", "phimoe"])
def test_recurrent_and_unknown_models_share_nothing_and_match(kind):
    model = model_of(kind)
    groups = random_groups(model, size=2)
    stats = compare(make_engine(model, gradient_checkpointing=True), groups)
    assert stats.computed_tokens >= length_read(groups)


def test_a_long_sequence_does_not_stretch_the_positions_of_a_short_one():
    model = model_of("llama", **STRETCHING)
    short, long = (
        TokenSequence(ids=list(range(size)), loss_mask=[0] + [1] * (size - 1), logprobs=[0.0] * size)
        for size in (10, 60)
    )
    expected = plain_logprobs(model, short, 1.0)
    torch.testing.assert_close(logprobs(model, [long, short])[1], expected)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("targets", [(), ("v_proj", "lm_head")])
def test_lora_matches_the_plain_computation(checkpointing, targets):
    engine = make_engine(lora_rank=2, lora_targets=targets, gradient_checkpointing=checkpointing)
    shake(engine.sampling_model())
    compare(engine, random_groups(engine.sampling_model()))


@pytest.mark.parametrize("budget", [1, 30, 70, 10_000])
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_the_split_into_micro_batches_changes_nothing(kind, budget):
    model = model_of(kind)
    groups = random_groups(model, seed=budget, count=3)
    first = groups[0][0].sequences[0]
    beginning = TokenSequence(**{name: values[:-5] for name, values in first})
    groups[0] += [Example([first], 0.5), Example([beginning, first], -0.3), Example([]), Example([first], 0)]
    compare(make_engine(model, micro_batch_tokens=budget), groups)


@pytest.mark.parametrize(("budget", "passes"), [(10, 2), (120, 2), (300, 1)])
def test_each_prompt_is_computed_once_even_if_it_exceeds_the_budget(budget, passes):
    def example(task, reply):
        ids = [task] * 100 + [reply] * 3
        return Example([TokenSequence(ids=ids, loss_mask=[0] * 100 + [1] * 3, logprobs=[0.0] * 103)])

    model, sizes = tiny_model(), []
    engine = make_engine(model, micro_batch_tokens=budget)
    model.model.norm.register_forward_hook(lambda _module, _inputs, output: sizes.append(output.shape[1]))
    engine.update([[example(task, reply) for reply in range(8)] for task in (10, 11)], SupervisedLoss())
    assert sizes == [2 * (100 + 8 * 2) // passes] * passes


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("qwen3_moe", ("all-linear",)), ("gpt2", ()), ("gemma", ("lm_head", "q_proj"))],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters_on_experts_and_on_tied_layers_train_and_merge(kind, targets, tmp_path):
    model = model_of(kind)
    engine = make_engine(model, lora_rank=2, lora_targets=targets, gradient_checkpointing=True)
    shake(engine.sampling_model())
    groups = random_groups(engine.sampling_model(), count=1)
    compare(engine, groups)
    engine.export(tmp_path)
    merged, sequences = AutoModelForCausalLM.from_pretrained(tmp_path), sequences_of(groups)
    torch.testing.assert_close(logprobs(merged, sequences), engine.logprobs(sequences), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss", "qwen3_5_moe_text", "qwen3_moe"])
def test_no_router_or_expert_has_an_adapter_by_default_or_gains_one_on_loading(kind, tmp_path):
    model_of(kind, num_hidden_layers=6, layer_types=None).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    first = Engine.load(str(tmp_path / "base"), settings := EngineSettings(lora_rank=2), "cpu")
    shake(first.sampling_model())
    first.export_adapter(tmp_path / "adapter")
    second = Engine.load(str(tmp_path / "adapter"), settings, "cpu")
    torch.testing.assert_close(second.weights(), first.weights(), rtol=0, atol=0)
    parts = {part for name in first.weights() for part in name.split(".")}
    assert "o_proj" in parts
    assert parts.isdisjoint({"experts", "gate", "router", "shared_expert_gate", "lm_head"})


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss"])
def test_windows_and_sinks_hold_no_mask_or_scores_of_a_whole_sequence(kind):
    engine, length = make_engine(model_of(kind)), 5000
    mask = [0] * (length - 1) + [1]
    sequence = TokenSequence(ids=[7] * length, loss_mask=mask, logprobs=[0.0] * length)
    with LargestTensor() as largest:
        assert engine.update([[Example([sequence])]], SupervisedLoss()).grad_norm > 0
    assert largest.size < length**2 / 10


def test_the_squash_is_measured():
    assert scoring.measure_transform(tiny_model()) == (1.0, None)
    assert scoring.measure_transform(model_of("cohere", logit_scale=0.25)) == (0.25, None)
    assert scoring.measure_transform(model_of("gemma2")) == pytest.approx((1.0, 2.0))


def test_a_model_that_does_something_else_to_its_logits_is_respected():
    def bend(_module, _inputs, output):
        output.logits = output.logits.relu()

    model = tiny_model()
    model.register_forward_hook(bend)
    assert scoring.measure_transform(model) is None
    compare(make_engine(model), random_groups(model))


@pytest.mark.usefixtures("small_chunks")
def test_logprobs_come_back_in_order_and_entropy_is_of_trained_positions():
    model = tiny_model()
    sequences = sequences_of(random_groups(model))
    sequences.insert(2, TokenSequence(ids=[5, 6], loss_mask=[0, 0], logprobs=[0.0, 0.0]))
    engine = make_engine(model, micro_batch_tokens=40)
    expected = [plain_logprobs(model, sequence) for sequence in sequences]
    torch.testing.assert_close(engine.logprobs(sequences, TEMPERATURE), expected)
    torch.testing.assert_close(logprobs(model, sequences, TEMPERATURE), expected)

    logits = model(torch.tensor([sequences[0].ids])).logits[0, :-1] / TEMPERATURE
    trained = torch.tensor(sequences[0].loss_mask[1:]).bool()
    entropy = torch.distributions.Categorical(logits=logits[trained]).entropy().mean().item()
    assert engine.update([[Example(sequences[:1])]], policy_loss()).entropy == pytest.approx(
        entropy, rel=1e-4
    )


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_a_long_sequence_with_a_large_vocabulary_never_holds_its_logits():
    trained = 200  # Their logits are over seven chunks.
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    engine = make_engine(model_of("qwen3", vocab_size=150_000, **sizes))
    mask = [0] * (20_000 - trained) + [1] * trained
    sequence = TokenSequence(ids=list(range(0, 140_000, 7)), loss_mask=mask, logprobs=[0.0] * 20_000)
    with LargestTensor() as largest:
        stats = engine.update([[Example([sequence])]], SupervisedLoss())
    assert (stats.trained_tokens, stats.computed_tokens) == (trained, 19_999)
    assert stats.grad_norm > 0
    assert largest.size <= 2**22


@pytest.mark.parametrize("token", [259, -1])
def test_a_token_outside_the_vocabulary_is_refused(token):
    sequence = TokenSequence(ids=[1, token], loss_mask=[0, 1], logprobs=[0.0, 0.0])
    with pytest.raises(InputError, match=f"token id {token} is not among the model's 259"):
        make_engine().logprobs([sequence])


def test_keys_are_repeated_for_a_kernel_that_cannot_group_them(monkeypatch):
    """As on CUDA in float32. torch's check says no to any tensor that is not on a GPU."""
    query, key = (torch.zeros(1, heads, 4, 8, device="meta") for heads in (4, 2))
    assert not attention._takes_grouped_keys(query, key, key, None)
    monkeypatch.setattr(attention, "_takes_grouped_keys", lambda *_: False)
    model = model_of("llama")
    compare(make_engine(model), random_groups(model))
