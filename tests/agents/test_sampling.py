"""Batches and caches must not change what is sampled. The oracle is one plain forward pass."""

import asyncio
import math
import random
import threading
import weakref

import peft
import pytest
import torch
from agents.architectures import model_of
from agents.tiny_model import converse, sampled_ids, save_tiny_model, tiny_model, tiny_policy

from repairgym.agents import attention, hf, kv_cache
from repairgym.agents.hf import sample
from repairgym.agents.models import load_model
from repairgym.agents.policy import Episode
from repairgym.errors import PolicyError

LONG_SYSTEM_PROMPT = "Fix it. " * 40


def opened(seed, text="first"):
    messages = [{"role": "system", "content": LONG_SYSTEM_PROMPT}, {"role": "user", "content": text}]
    return Episode("task", seed=seed, messages=messages)


def play_together(policy, count=6, jitter=0, started=None):
    """Episodes whose prompts and replies differ in length, so that rows join and leave all the time."""

    async def play(seed):
        lengths, pauses = random.Random(seed), random.Random(seed * jitter)
        episode = opened(seed, "x" * (seed % 3 * 20))
        for _ in range(3):
            await asyncio.sleep(pauses.random() * 0.01 * bool(jitter))
            episode.tokens_left = lengths.randint(1, 8)
            episode.add_reply(await policy.act(episode))
            episode.messages.append({"role": "user", "content": "y" * lengths.randint(0, 60)})
        return episode.tokens[0]

    async def main():
        episodes = asyncio.gather(*map(play, range(count)))
        for _ in range(3):  # Each episode has then asked for its first reply.
            await asyncio.sleep(0)
        if started:
            started.set()
        return await episodes

    return asyncio.run(main())


def assert_sampled_from(model, sequence, temperature=1.0):
    ids, mask = torch.tensor(sequence.ids), torch.tensor(sequence.loss_mask[1:]).bool()
    with torch.no_grad():
        logprobs = torch.log_softmax(model(input_ids=ids[None]).logits[0, :-1] / temperature, dim=-1)
    expected = logprobs.gather(1, ids[1:, None])[mask, 0]
    torch.testing.assert_close(torch.tensor(sequence.logprobs[1:])[mask], expected, atol=1e-4, rtol=0)


def watch(model):
    """The shape of each input that the model reads."""
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


@pytest.mark.parametrize("kind", [*sorted(attention.MODEL_TYPES), "mamba", "phimoe"])
def test_batched_log_probabilities_are_the_models_own(kind, monkeypatch):
    monkeypatch.setattr(kv_cache, "_GROWTH", 3)
    monkeypatch.setattr(attention, "_WINDOW_BLOCK", 100)
    model, all_asked = model_of(kind), threading.Event()
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: all_asked.wait(120) and None)
    shapes = watch(model)
    sequences = play_together(tiny_policy(model, temperature=0.7, batch_size=3), 4, started=all_asked)
    assert max(rows for rows, _ in shapes) == (3 if kind in attention.MODEL_TYPES else 1)
    for sequence in sequences:
        assert_sampled_from(model, sequence, 0.7)


def test_a_model_that_cannot_be_batched_says_so(caplog):
    hf._warn_unbatched.cache_clear()
    tiny_policy(model_of("qwen2_moe", use_sliding_window=True))
    assert "qwen2_moe model cannot be batched" in caplog.text


def test_a_short_row_attends_to_its_own_tokens_only(monkeypatch):
    forward, keys, attend = kv_cache.Forward(tiny_model()), [], attention.attend
    caches = [kv_cache.KVCache(), kv_cache.KVCache()]
    with torch.no_grad():
        for cache, length in zip(caches, (900, 9), strict=True):
            forward.read([5] * length, cache)
        monkeypatch.setattr(
            attention, "attend", lambda *given: keys.append(given[1].shape[2]) or attend(*given)
        )
        forward.logits([6, 7], caches)
    assert keys == [901, 10] * 2
    assert caches[0].size == 4 * caches[1].size


def test_an_episode_samples_the_same_tokens_in_any_company():
    alone, together = (play_together(tiny_policy(batch_size=size)) for size in (1, 8))
    assert [each.ids for each in alone] == [each.ids for each in together]
    assert sampled_ids(alone[0]) != sampled_ids(alone[3])


def test_a_batch_of_one_gives_the_same_bits_whatever_the_timing():
    policy = tiny_policy(batch_size=1)
    cold, warm = play_together(policy, jitter=1), play_together(policy, jitter=2)
    assert cold == warm == play_together(tiny_policy(batch_size=1), jitter=3)


def test_a_short_reply_does_not_wait_for_a_long_one_and_a_cancelled_one_stops():
    model = tiny_model()
    model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor(0), -math.inf)
    )
    shapes, policy = watch(model), tiny_policy(model, max_new_tokens=7000)

    async def main():
        long, short = asyncio.ensure_future(policy.act(opened(0))), opened(1)
        await asyncio.sleep(0)
        short.tokens_left = 2
        assert len((await policy.act(short)).token_ids) == 2
        assert long.cancel()
        await policy.aclose()

    asyncio.run(main())
    assert len(shapes) < 7000


@pytest.mark.parametrize(("kind", "in_common"), [("llama", 256), ("qwen3_5_text", 0)])
def test_episodes_share_what_their_first_prompts_have_in_common(kind, in_common):
    model = model_of(kind)
    shapes, policy = watch(model), tiny_policy(model, max_new_tokens=1)

    def tokens_read(episode):
        shapes.clear()
        reply = asyncio.run(policy.act(episode))
        return sum(columns for _, columns in shapes) - len(reply.prompt_ids), len(reply.prompt_ids)

    skipped, length = tokens_read(opened(0))
    assert (skipped, tokens_read(opened(1))[0]) == (0, 1 - length)
    assert tokens_read(opened(2, "other"))[0] == -in_common


def test_no_cache_outlives_a_change_of_weights():
    model = tiny_model()
    policy, episode = tiny_policy(model), opened(0)
    episode.add_reply(asyncio.run(policy.act(episode)))
    episode.messages.append({"role": "user", "content": "second"})
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.neg_()
    policy.version += 1
    for each in (episode, opened(1)):
        fresh = Episode("task")
        fresh.add_reply(asyncio.run(policy.act(each)))
        assert_sampled_from(model, fresh.tokens[0])
    policy.model = tiny_model()
    assert_sampled_from(policy.model, converse(policy).tokens[0])


def test_caches_stay_within_their_bound_and_end_with_their_episodes():
    policy, episodes = tiny_policy(kv_cache_mb=1), [opened(seed, str(seed)) for seed in range(9)]
    for _ in range(2):
        for episode in episodes:
            episode.add_reply(asyncio.run(policy.act(episode)))
            episode.messages.append({"role": "user", "content": "more"})
            caches = [each.state["kv_cache"].cache for each in episodes if each.state]
            held = sum(tensor.nbytes for cache in filter(None, caches) for tensor in cache.buffers)
            assert 0 < held <= 1 << 20
    assert None in caches
    assert_sampled_from(policy.model, episodes[0].tokens[0])

    last = weakref.ref(caches[-1])
    converse(policy, ["so that the sampler's thread has moved on"])
    del episodes, episode, caches
    assert last() is None


def test_running_out_of_memory_is_retryable_and_shrinks_the_batch():
    model, all_asked = tiny_model(), threading.Event()

    def hold_two_rows(_, inputs):
        all_asked.wait(120)
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(hold_two_rows)
    policy = tiny_policy(model)

    async def ask_four():
        replies = asyncio.gather(*(policy.act(opened(seed)) for seed in range(4)), return_exceptions=True)
        await asyncio.sleep(0)
        all_asked.set()
        return [isinstance(reply, PolicyError) for reply in await replies]

    assert (asyncio.run(ask_four()), asyncio.run(ask_four())) == ([True] * 4, [False] * 4)


@pytest.mark.parametrize("failure", [IndexError, torch.OutOfMemoryError])
def test_a_prompt_that_cannot_be_read_costs_no_other_episode(failure):
    model, all_asked, rows = tiny_model(), threading.Event(), []
    policy = tiny_policy(model)
    [unreadable] = policy.tokenizer.encode("~", add_special_tokens=False)

    def read(_, inputs):
        all_asked.wait(120)
        rows.append(len(inputs[0]))
        if unreadable in inputs[0]:
            raise failure

    model.get_input_embeddings().register_forward_pre_hook(read)
    # Memory is shared, so only a prompt that exhausts it alone leaves the others out of it.
    texts = ["a", "~", "b"] if failure is IndexError else ["~", "a", "b"]

    async def ask():
        replies = asyncio.gather(*(policy.act(opened(0, text)) for text in texts), return_exceptions=True)
        await asyncio.sleep(0)
        all_asked.set()
        return [isinstance(reply, Exception) for reply in await replies]

    assert (asyncio.run(ask()), max(rows)) == ([text == "~" for text in texts], 2)


@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_weights_are_an_error(temperature):
    model = tiny_model()
    model.lm_head.weight.data.fill_(math.nan)
    with pytest.raises(PolicyError, match="NaN"):
        converse(tiny_policy(model, temperature=temperature))


def test_each_token_gets_its_exact_share_of_the_draws():
    logits = torch.tensor([0.0, 0.1, 0.0, 0.2, 0.7, 0.0]).log() * 2
    tokens, logprobs = sample(logits.expand(1000, -1), 2.0, [(n + 0.5) / 1000 for n in range(1000)])
    assert [tokens.count(token) for token in range(6)] == [0, 100, 0, 200, 700, 0]
    assert logprobs[-1] == pytest.approx(math.log(0.7))
    assert sample(logits.expand(2, -1), 2.0, [0.0, 1 - 2**-53])[0] == [1, 4]


def test_an_adapter_is_sampled_from_live_and_from_its_folder(tmp_path):
    base, _ = load_model(save_tiny_model(tmp_path / "base"), None)
    adapted = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    ).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    for policy in (tiny_policy(adapted), tiny_policy(*load_model(str(tmp_path / "adapter"), None))):
        for sequence in play_together(policy, count=2):
            assert_sampled_from(adapted, sequence)
    with pytest.raises(AssertionError):
        assert_sampled_from(tiny_model(), sequence)
