import copy
from functools import partial

import pytest
from agents.tiny_model import dictate
from rl.players import ACTIONS, NEAR_MISS, SETTINGS

import repairgym
from repairgym import Trajectory, load_run, load_tasks
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import HFPolicy
from repairgym.datasets.tasks import TaskList
from repairgym.rl import collection
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.loading import load_model
from repairgym.rl.engine.scoring import logprobs
from repairgym.rl.verification import Round, SpotCheck

from projects import FIX

FIX_ID, NEAR_MISS_ID = (3 + ACTIONS.index(action) for action in (FIX, NEAR_MISS))


def spot_check(model, tokenizer, task, config, episodes, share=1.0):
    played = Round(list(episodes), load_tasks(task), config, "p", 0)
    SpotCheck(played, model, tokenizer, 1e-3).run(share)
    return played


@pytest.fixture(scope="module")
def honest(player, toy_task):
    """A checker, and an episode that made the wrong edit."""
    config = TrainConfig(**SETTINGS, temperature=0.8)
    model, tokenizer = load_model(player, config, "cpu")
    settings = config.for_episodes()
    run = repairgym.rollout(
        toy_task, HFPolicy(model, tokenizer, settings, name="p"), samples=12, config=settings
    )
    episode = next(x for x in run if x.outcome == "unresolved" and x.messages[2]["content"] == NEAR_MISS)
    return partial(spot_check, model, tokenizer, toy_task, settings), episode


def altered(episode, change):
    fields = copy.deepcopy(episode.model_dump())
    sequence = fields["tokens"][0]
    change(fields, sequence, sequence["loss_mask"].index(1))
    return Trajectory(**fields)


def put(where, key, value):
    where[key] = value


def swap_the_action(fields, sequence, at):
    sequence["ids"][at], fields["messages"][2]["content"] = FIX_ID, FIX


def swap_the_prompt(fields, sequence, _):
    """The words are unknown to the tokenizer, so the ids stay the same."""
    fields["messages"][1]["content"] = fields["messages"][1]["content"].replace("add(2,", "sub(2,")


ALTERATIONS = {
    "a sampled token": (lambda _, x, at: put(x["ids"], at, FIX_ID), "tokens"),
    "a prompt token": (lambda _, x, at: put(x["ids"], 2, FIX_ID), "tokens"),
    "a token beyond the vocabulary": (lambda _, x, at: put(x["ids"], at, 10**12), "tokens"),
    "the loss mask": (lambda _, x, at: put(x["loss_mask"], at - 1, 1), "tokens"),
    "no tokens": (lambda x, *_: put(x, "tokens", []), "tokens"),
    "the reply's text": (lambda x, *_: put(x["messages"][2], "content", FIX), "tokens"),
    "a hidden action": (lambda x, *_: put(x["turns"][0], "action", FIX), "tokens"),
    "the token count": (lambda x, *_: put(x["turns"][0], "sampled_tokens", 99), "tokens"),
    "a message without content": (lambda x, *_: x["messages"][1].pop("content"), "tokens"),
    "token and text alike": (swap_the_action, "logprobs"),
    "a log-probability": (lambda _, x, at: put(x["logprobs"], at, x["logprobs"][at] - 0.05), "logprobs"),
    "a log-probability that is NaN": (lambda _, x, at: put(x["logprobs"], at, float("nan")), "logprobs"),
    "the issue": (swap_the_prompt, "prompt"),
    "the system prompt": (lambda x, *_: put(x["messages"][0], "content", "Break it."), "prompt"),
    "a cut": (lambda x, *_: put(x["turns"][0], "cut_off", False), "tokens"),
    "truncated": (lambda x, *_: put(x, "truncated", not x["truncated"]), "ending"),
    "the reason to stop": (lambda x, *_: put(x, "stop_reason", "episode_timeout"), "ending"),
    "a reward term": (lambda x, *_: put(x["reward_terms"], "resolved", 1.0), "reward"),
    "log_only": (lambda x, *_: put(x, "log_only", True), "reward"),
    "the patch": (lambda x, *_: put(x, "patch", x["patch"].replace("*", "+")), "patch"),
    "the reward": (lambda x, *_: put(x, "reward", 1.0), "reward"),
    "the outcome": (lambda x, *_: put(x, "outcome", "resolved"), "reward"),
}


def test_an_honest_episode_passes(honest):
    check, episode = honest
    played = check([episode])
    assert (played.episodes, played.spot_checked, played.rejected) == ([episode], 1, {})


@pytest.mark.parametrize(("change", "reason"), ALTERATIONS.values(), ids=ALTERATIONS)
def test_an_altered_episode_is_rejected(honest, change, reason):
    check, episode = honest
    played = check([altered(episode, change)])
    [result] = played.episodes
    assert (result.outcome, result.reward) == ("error", None)
    assert result.error.startswith(f"Rejected ({reason}): ")
    assert played.rejected == {reason: 1}


class Hinted(HFPolicy):
    async def act(self, episode):
        if not episode.turn:
            episode.messages.append({"role": "user", "content": FIX})
        return await super().act(episode)


@pytest.fixture(scope="module")
def check_of(player, toy_task):
    """Plays with true tokens and log-probabilities under one set of settings, and checks under another."""
    model, tokenizer = load_model(player, TrainConfig(), "cpu")

    def check(played, given, policy=HFPolicy):
        played, given = (TrainConfig(**SETTINGS | x).for_episodes() for x in (played, given))
        dictate(model, [NEAR_MISS_ID, 2, 2][: played.max_steps])
        [episode] = repairgym.rollout(toy_task, policy(model, tokenizer, played, name="p"), config=played)
        model.lm_head._forward_hooks.clear()
        [sequence] = episode.tokens
        scores = iter(logprobs(model, [sequence])[0].tolist())
        sequence.logprobs[:] = [next(scores) if is_sampled else 0.0 for is_sampled in sequence.loss_mask]
        return episode, spot_check(model, tokenizer, toy_task, given, [episode]).rejected

    return check


def test_a_hint_after_the_issue_is_another_prompt(check_of):
    assert check_of({}, {}, Hinted)[1] == {"prompt": 1}


def test_replies_after_the_end_are_rejected(check_of):
    episode, rejections = check_of({"max_steps": 2}, {"max_steps": 1})
    assert (len(episode.turns), rejections) == (2, {"ending": 1})


def test_only_a_limit_that_was_reached_may_cut_an_episode_short(check_of):
    # At the second reply it is both idle and out of tokens.
    budget = {"max_steps": 3, "max_idle_replies": 1, "max_episode_tokens": 2}
    episode, rejections = check_of(budget, budget)
    assert (episode.stop_reason, rejections) == ("max_episode_tokens", {})
    assert check_of(budget, budget | {"max_episode_tokens": 3})[1] == {"ending": 1}

    context = {"max_context": episode.turns[0].prompt_tokens + 2}
    episode, rejections = check_of(context, context)
    assert (episode.stop_reason, rejections) == ("context_full", {})
    assert check_of(context, {})[1] == {"ending": 1}


def test_one_failure_has_every_episode_checked(honest):
    check, episode = honest
    forged = altered(episode, ALTERATIONS["a log-probability"][0])
    assert check([episode] * 4, 0.01).spot_checked == 1
    played = check([forged] * 4, 0.01)
    assert (played.spot_checked, played.rejected) == (4, {"logprobs": 4})


@pytest.mark.parametrize(
    ("fields", "reasons"),
    [
        ({}, {}),
        ({"policy_version": 2}, {"stale": 1}),
        ({"policy_version": 4}, {"checksum": 1}),
        ({"policy_version": 6}, {"checksum": 1}),
        ({"policy": "m@other"}, {"checksum": 1}),
        ({"log_only": True}, {"log_only": 1}),
    ],
)
def test_episodes_of_other_weights_are_rejected(fields, reasons):
    known = {"instance_id": "a", "policy": "m@sum", "policy_version": 5, "outcome": "resolved", "reward": 1}
    played = Round([Trajectory(**known | fields)], TaskList(), EpisodeConfig(), "m@sum", version=5)
    played.screen(oldest=3, trust_logs=False)
    assert played.rejected == reasons
    assert (played.episodes[0].reward is None) == bool(reasons)


def test_rejected_episodes_are_counted_and_not_trained_on(train, monkeypatch, tmp_path):
    play, update, trained = collection._play_one, Engine.update, []

    async def cheat(*arguments):
        episode = await play(*arguments)
        return episode.model_copy(update={0: {"policy_version": -2}, 1: {"reward": 7}}.get(episode.sample))

    def watch(engine, groups, *arguments, **options):
        trained.extend(example for group in groups for example in group)
        return update(engine, groups, *arguments, **options)

    monkeypatch.setattr(collection, "_play_one", cheat)
    monkeypatch.setattr(Engine, "update", watch)
    # By similarity, the group is trained on even if none of its episodes is resolved.
    settings = {"group_size": 8, "resample_rounds": 0, "reward": {"similarity": 1}}
    (row,) = train(steps=1, max_staleness=1, spot_check=1, **settings).metrics
    assert (row.rejected, row.errors, row.spot_checked) == ({"stale": 1, "reward": 1}, 2, 7)
    believed = list(load_run(tmp_path / "out/rollouts/step-000001"))[2:]
    assert [example.sequences for example in trained] == [episode.tokens for episode in believed]
    assert row.reward == pytest.approx(sum(episode.reward for episode in believed) / 6)
