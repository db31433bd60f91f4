import json

import pytest
import torch
from agents.architectures import model_of
from agents.tiny_model import converse, sampled_ids, tiny_policy, tiny_tokenizer
from rl.engine.batches import make_engine
from rl.players import logged, stranger, weights

import repairgym
from repairgym import InputError, Trajectory
from repairgym.agents.chat import Transcriber
from repairgym.agents.config import EpisodeConfig
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine import loading
from repairgym.rl.engine.parameters import saved_names
from repairgym.rl.offline.dataset import read_samples
from repairgym.rl.offline.methods import Learner, prepare
from repairgym.trajectory import TokenSequence

CHAT = [
    {"role": "system", "content": "Fix it."},
    {"role": "user", "content": "issue"},
    {"role": "assistant", "content": "ab <|end|> naïve"},
    {"role": "user", "content": "output"},
    {"role": "assistant", "content": "done"},
    {"role": "user", "content": "never read"},
]


def episode(**fields):
    return Trajectory(**{"instance_id": "a", "policy": "p", "outcome": "resolved", "reward": 1} | fields)


def sequences_of(episodes, max_length=1000, **settings):
    config = TrainConfig(method="sft", **settings)
    groups, _ = prepare(read_samples(episodes, config), [Learner(make_engine(), max_length)], config)
    return [example.sequences for [example] in groups]


def test_sft_imitates_the_resolved_episodes_of_a_run_or_of_its_export(
    train, toy_task, demonstration, tmp_path
):
    settings = {
        "method": "sft",
        "epochs": 30,
        "learning_rate": 0.02,
        "held_out_every": 100,
        "max_new_tokens": 2,
    }
    result = train(demonstration, held_out=stranger(toy_task), **settings)
    start, *rows = logged(tmp_path / "out")
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert (rows[0]["episodes"], rows[0]["trained_tokens"]) == (1, 4)
    assert rows[-1]["loss"] < rows[0]["loss"] / 3
    assert (start["held_out"]["resolve_rate"], rows[-1]["held_out"]["resolve_rate"]) == (0, 1)

    def interrupt(row):
        if row.step == 7:
            raise KeyboardInterrupt

    export = tmp_path / "messages.jsonl"
    repairgym.export(demonstration, format="messages", out=export)
    with pytest.raises(KeyboardInterrupt):
        train(export, "parts", on_result=interrupt, save_every=5, **settings)
    taken = []
    resumed = train(export, "parts", on_result=taken.append, **settings)
    assert taken[0].step == 6
    assert torch.equal(weights(resumed.model), weights(result.model))
    with pytest.raises(InputError, match="`episodes` was"):
        train(export, "parts", resolved_only=False, **settings)


def test_each_epoch_trains_on_every_episode_once(train):
    episodes = [episode(messages=[CHAT[1], {"role": "assistant", "content": "? " * 2**n}]) for n in range(5)]
    rows = train(episodes, method="sft", epochs=2, episodes_per_step=2).metrics
    assert [row.episodes for row in rows] == [2, 2, 1] * 2
    first, second = ([row.trained_tokens for row in part] for part in (rows[:3], rows[3:]))
    assert sum(first) == sum(second) == 31 + 5
    assert first != second


def test_text_is_laid_out_as_the_sampler_would_and_only_replies_are_trained():
    tokenizer = tiny_tokenizer()
    [[sequence]] = sequences_of([episode(messages=CHAT)])
    assert tokenizer.decode(sequence.ids) == tokenizer.apply_chat_template(CHAT[:-1], tokenize=False).rstrip()
    assert tokenizer.decode(sampled_ids(sequence)) == "ab <|end|> naïve<|end|>done<|end|>"
    assert sampled_ids(sequence).count(tokenizer.eos_token_id) == 2


def test_sampled_ids_are_trained_as_they_are_unless_another_tokenizer_made_them():
    tokenizer = tiny_tokenizer()
    messages = [CHAT[1], {"role": "assistant", "content": "ab"}]
    [merged] = Transcriber(tokenizer, EpisodeConfig()).encode(messages)
    ids = [*merged.ids[:-2], *tokenizer.convert_tokens_to_ids(["a", "b"]), tokenizer.eos_token_id]
    split = TokenSequence(ids=ids, loss_mask=[*merged.loss_mask, 1], logprobs=[0.0] * len(ids))
    assert sequences_of([episode(messages=messages, tokens=[split])]) == [[split]]
    assert sequences_of([episode(tokens=[split])]) == [[split]]

    foreign = split.model_copy(update={"ids": [token + 1 for token in ids]})
    assert sequences_of([episode(messages=messages, tokens=[foreign])]) == [[merged]]
    with pytest.raises(InputError, match="another tokenizer"):
        sequences_of([episode(tokens=[foreign])])


@pytest.mark.parametrize("rewrite", [False, True])
def test_the_transcriber_agrees_with_the_sampler(rewrite):
    played = converse(tiny_policy(rewrite_history=rewrite))
    transcriber = Transcriber(tiny_tokenizer(), EpisodeConfig(rewrite_history=rewrite))
    assert transcriber.agrees(episode(messages=played.messages, tokens=played.tokens))


def test_episodes_that_do_not_fit_are_left_out(caplog):
    assert len(sequences_of([episode(messages=CHAT), episode(messages=CHAT[:3])], max_length=70)) == 1
    assert "Left out 1 episodes" in caplog.text
    with pytest.raises(InputError, match="every episode is longer"):
        sequences_of([episode(messages=CHAT)], max_length=10)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"outcome": "unresolved"}, "resolved_only = false"),
        ({"log_only": True}, "trust_logs"),
        ({"messages": CHAT[2:]}, "first message is a reply"),
        ({"messages": [{**CHAT[1], "content": [{"text": "x"}]}, CHAT[2]]}, "is not text"),
        ({"messages": CHAT[:2]}, "without a reply"),
    ],
)
def test_unusable_episodes_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        sequences_of([episode(**{"messages": CHAT} | fields)])


def test_a_task_file_is_not_mistaken_for_episodes(train, toy_task, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps(toy_task.model_dump()))
    with pytest.raises(InputError, match="neither `messages` nor `input_ids`"):
        train(tmp_path / "tasks.jsonl", method="sft")


def test_a_run_that_began_with_adapters_on_experts_resumes_with_them(train, tmp_path, monkeypatch):
    model_of("qwen3_moe").save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    settings = {"method": "sft", "model": tmp_path / "base", "lora_rank": 2, "epochs": 2}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(loading, "_targets", lambda *_: "all-linear")
        train([episode(messages=CHAT)], steps=1, **settings)
    names = saved_names(tmp_path / "out/checkpoint")
    assert any(".experts." in name for name in names)
    assert [row.step for row in train([episode(messages=CHAT)], steps=2, **settings).metrics] == [1, 2]
    assert saved_names(tmp_path / "out/checkpoint") == names
