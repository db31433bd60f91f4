import pytest
import torch
from agents.tiny_model import (
    CHATML,
    converse,
    dictate,
    sampled_ids,
    tiny_model,
    tiny_policy,
    tiny_tokenizer,
)

from repairgym.agents.chat import ChatEncoder
from repairgym.agents.models import load_model
from repairgym.agents.policy import ContextFull
from repairgym.errors import InputError

END = 0
FORGETS_THOUGHTS = CHATML.replace("m.content", "m.content.split('</think>')[-1]")


def spelled(tokenizer, text):
    """One token for each character, whatever the tokenizer would merge."""
    return [tokenizer.encode(character)[0] for character in text]


def test_a_split_that_the_tokenizer_would_not_make_is_kept():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    reply = [*spelled(tokenizer, "ab"), END]
    assert len(tokenizer.encode("ab")) == 1
    dictate(model, reply * 2)
    episode = converse(tiny_policy(model), ["first", "second"])
    (sequence,) = episode.tokens
    assert sampled_ids(sequence) == reply * 2
    assert episode.messages[-1] == {"role": "assistant", "content": "ab"}
    assert tokenizer.decode(sequence.ids) + "\n" == tokenizer.apply_chat_template(
        episode.messages, tokenize=False
    )


@pytest.mark.parametrize("rewrite_history", [False, True])
def test_a_template_rewrites_earlier_turns_only_if_asked(rewrite_history):
    model, tokenizer = tiny_model(), tiny_tokenizer(FORGETS_THOUGHTS)
    reply = [*spelled(tokenizer, "hm</think>ok"), END]
    dictate(model, reply * 3)
    episode = converse(tiny_policy(model, tokenizer, max_new_tokens=20, rewrite_history=rewrite_history))
    assert [sampled_ids(each) for each in episode.tokens] == ([reply] * 3 if rewrite_history else [reply * 3])
    assert tokenizer.decode(episode.tokens[-1].ids).count("hm</think>") == (1 if rewrite_history else 3)


def test_a_reply_that_was_cut_off_is_closed_by_an_untrained_token():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    dictate(model, spelled(tokenizer, "xyxy"))
    (sequence,) = converse(tiny_policy(model, max_new_tokens=2), ["first", "second"]).tokens
    assert "xy<|end|>\n<|start|>user\nsecond" in tokenizer.decode(sequence.ids)
    assert sampled_ids(sequence) == spelled(tokenizer, "xyxy")


def test_each_token_is_read_once():
    model, read = tiny_model(), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: read.extend(inputs[0][0].tolist())
    )
    (sequence,) = converse(tiny_policy(model)).tokens
    assert read == sequence.ids[:-1]


def test_sampling_follows_the_seed():
    policy = tiny_policy()
    assert (
        converse(policy, seed=1).tokens == converse(policy, seed=1).tokens != converse(policy, seed=2).tokens
    )


def test_temperature_zero_is_greedy():
    policy = tiny_policy(temperature=0)
    assert converse(policy, seed=1).tokens == converse(policy, seed=2).tokens


def test_the_models_own_top_k_and_top_p_are_ignored():
    model = tiny_model()
    model.generation_config.update(do_sample=True, top_k=1, top_p=0.01, temperature=0.01)
    assert converse(tiny_policy(model)).tokens == converse(tiny_policy()).tokens
    (sequence,) = converse(tiny_policy(model)).tokens
    with torch.no_grad():
        logits = model(torch.tensor([sequence.ids])).logits[0]
    ranks = [int((logits[at - 1] > logits[at - 1, token]).sum()) for at, token in enumerate(sequence.ids)]
    # 50 is the top-k that transformers applies by default.
    assert max(rank for rank, is_sampled in zip(ranks, sequence.loss_mask, strict=True) if is_sampled) > 50


def test_a_full_context_ends_the_episode_but_an_oversized_task_is_an_error():
    assert len(converse(tiny_policy(max_context=45), ["first"]).tokens[0].ids) == 45
    with pytest.raises(ContextFull):
        converse(tiny_policy(max_context=45))
    with pytest.raises(InputError, match="Raise `max_context`"):
        converse(tiny_policy(max_context=10))


def test_special_tokens_in_an_observation_are_only_text():
    tokenizer = tiny_tokenizer()
    ids = ChatEncoder(tokenizer).encode([{"role": "user", "content": "eos = '<|end|>' \udc80"}])
    assert ids.count(END) == 1
    assert "eos = '<|end|>' ?" in tokenizer.decode(ids)


def test_a_template_without_a_system_role_gets_the_prompt_in_the_first_turn():
    tokenizer = tiny_tokenizer(
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML
    )
    (sequence,) = converse(tiny_policy(tokenizer=tokenizer)).tokens
    assert tokenizer.decode(sequence.ids).startswith("<|start|>user\nFix it.\n\nfirst")


def test_unusable_models_are_explained(tmp_path):
    with pytest.raises(InputError, match="has no chat template"):
        tiny_policy(tokenizer=tiny_tokenizer(None))
    for name in (tmp_path, tmp_path / "missing"):
        with pytest.raises(InputError, match="cannot be loaded"):
            load_model(str(name), None)
