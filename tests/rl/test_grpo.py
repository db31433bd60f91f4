import itertools

import pytest
from agents.tiny_model import CHATML, sampled_ids, tiny_model, tiny_tokenizer

from repairgym import RepairGymError, Trajectory, load_run
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.grpo import group_examples, has_signal
from repairgym.rl.losses import Example
from repairgym.trajectory import TokenSequence


def episode(reward, outcome="unresolved", length=1, **fields):
    tokens = TokenSequence(
        ids=[1] * (1 + length), loss_mask=[0] + [1] * length, logprobs=[0.0] * (1 + length)
    )
    return Trajectory(instance_id="a", policy="p", outcome=outcome, reward=reward, tokens=[tokens], **fields)


def advantages(group, **settings):
    return [example.weight for example in group_examples(group, TrainConfig(**settings))]


def is_trained_on(group, **settings):
    config = TrainConfig(**settings)
    return has_signal(group, group_examples(group, config), config)


def test_each_preset_has_its_advantage():
    group = [episode(1, "resolved"), *[episode(0)] * 3]
    assert advantages(group) == advantages(group, preset="deepswe") == pytest.approx([1, *[-1 / 3] * 3])
    for preset in ("grpo", "swe-rl", "intellect-2"):
        assert advantages(group, preset=preset) == pytest.approx([1.5, -0.5, -0.5, -0.5])


def test_a_truncated_episode_has_no_loss_but_counts_in_the_baseline():
    resolved, cut = episode(1, "resolved"), episode(0, truncated=True)
    assert group_examples([resolved, cut], TrainConfig()) == [Example(resolved.tokens, 1), Example([], -1)]
    assert group_examples([resolved, cut], TrainConfig(mask_truncated=False))[1] == Example(cut.tokens, -1)


def test_a_length_penalty_favours_the_shorter_of_equal_episodes():
    group = [episode(0, length=4), episode(0, length=8)]
    assert not is_trained_on(group)
    assert is_trained_on(group, length_penalty=0.01)
    assert advantages(group, length_penalty=0.01) == pytest.approx([0.04, -0.04])


MIXED = {"advantage": "standardized"}


@pytest.mark.parametrize(
    ("group", "settings", "expected"),
    [
        ([], {}, False),
        ([episode(1)], {}, False),
        ([episode(0.3), episode(0.1 + 0.2)], {}, False),
        ([episode(0.01), episode(0.09)], {}, False),
        ([episode(-1, "patch_failed"), episode(0.09)], {}, True),
        ([episode(0.95, "resolved"), episode(1, "resolved")], {}, True),
        ([episode(0.1, "untested"), episode(0.9, "untested")], {}, True),
        ([episode(0.01), episode(0.09)], {"reward": {"similarity": 1}}, True),
        ([episode(0.01), episode(0.09)], MIXED, False),
        ([episode(0.95, "resolved"), episode(1, "resolved")], MIXED, False),
        ([episode(0.95, "resolved"), episode(0.09)], MIXED, True),
        ([episode(-1, "patch_failed"), episode(0.09)], MIXED, True),
        ([episode(0.1, "untested"), episode(0.9, "untested")], MIXED, True),
        ([episode(0.1), episode(0.9)], {"preset": "swe-rl"}, True),
        ([episode(0.1), episode(0.9)], MIXED | {"reward": len}, True),
        ([episode(1, "resolved"), episode(0, truncated=True)], {}, True),
        ([episode(1, "resolved", truncated=True), episode(0, truncated=True)], {}, False),
    ],
)
def test_which_groups_are_trained_on(group, settings, expected):
    assert is_trained_on(group, **settings) is expected


@pytest.mark.parametrize("rewrite_history", [False, True])
def test_what_was_sampled_is_trained_whatever_the_model_s_habits(train, tmp_path, rewrite_history):
    """Its template rewrites earlier replies, its end token pads, and it would rather sample greedily."""
    forgetful = CHATML.replace("{{ m.content }}", "{{ m.content + ' (sic)' * (m.role == 'assistant') }}")
    tokenizer, model = tiny_tokenizer(forgetful), tiny_model()
    model.generation_config.update(do_sample=True, top_k=1, top_p=0.1, temperature=0.1)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    rewards = itertools.count()
    settings = {"max_new_tokens": 6, "temperature": 0.7, "group_size": 2, "reward": lambda _: next(rewards)}
    (row,) = train(model=tmp_path / "model", steps=1, rewrite_history=rewrite_history, **settings).metrics

    first, second = episodes = load_run(tmp_path / "out/rollouts/step-000001")
    assert [len(each.tokens) for each in episodes] == [1 + rewrite_history] * 2
    replies = [sampled_ids(sequence) for each in episodes for sequence in each.tokens]
    assert first.messages[2] != second.messages[2]
    assert any(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in replies)
    assert row.trained_tokens == row.sampled_tokens == sum(map(len, replies))
    assert row.logprob_gap < 1e-4


def test_a_steps_episodes_are_saved_although_its_update_fails(train, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RepairGymError("no update")

    monkeypatch.setattr(Engine, "update", fail)
    with pytest.raises(RepairGymError, match="no update"):
        train(steps=1)
    assert len(load_run(tmp_path / "out/rollouts/step-000001")) > 1
