"""A cold start that teaches only the format, then GRPO, and what it has to beat."""

import random
from collections import Counter, defaultdict
from contextlib import contextmanager
from unittest import mock

import repairgym
from benchmarks.learning.family import EPISODE
from benchmarks.learning.model import save_model
from repairgym.rl.collection import LiveCollector

SFT = {
    "method": "sft",
    "resolved_only": False,
    "steps": 240,
    "episodes_per_step": 16,
    "learning_rate": 3e-3,
    "warmup_steps": 5,
    "schedule": "linear",
}
GRPO = {
    "preset": "grpo",
    "steps": 32,
    "tasks_per_step": 12,
    "group_size": 8,
    "resample_rounds": 0,
    # An episode costs far more than a pass over it.
    "updates_per_step": 8,
    "learning_rate": 5e-4,
    "warmup_steps": 3,
    "schedule": "linear",
    "held_out_every": 8,
}


def cold_start(demonstrations, out, seed, judges=False, **changes):
    """Train a new model to imitate `demonstrations`, and return its folder."""
    untrained = save_model(out / "untrained", demonstrations, seed, judges)
    return repairgym.train(demonstrations, model=untrained, out=out / "sft", seed=seed, **SFT | changes).model


def reinforce(family, model, out, seed, **changes):
    """Run GRPO, by default on the hidden tests alone, and return each step's metrics."""
    settings = EPISODE | GRPO | {"held_out": family.held_out, "seed": seed} | changes
    return repairgym.train(family.training, model=model, out=out, **settings).metrics


@contextmanager
def shuffled_rewards():
    """Meanwhile the episodes of each group trade rewards at random. Verdicts and evaluation stay true."""
    verify = LiveCollector.verify

    def verify_and_shuffle(collector, played, oldest):
        verify(collector, played, oldest)
        played.episodes = shuffle_within_groups(played.episodes, random.Random(played.config.seed))

    with mock.patch.object(LiveCollector, "verify", verify_and_shuffle):
        yield


def shuffle_within_groups(episodes, generator):
    rewards = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            rewards[episode.instance_id].append(episode.reward)
    for group in rewards.values():
        generator.shuffle(group)
    return [
        x if x.reward is None else x.model_copy(update={"reward": rewards[x.instance_id].pop()})
        for x in episodes
    ]


def blind_resolve_rates(family, every_edit):
    """What choosing an operator without reading can reach at best, from the verdicts on every choice.

    `fixed` always puts in the same operator. `by_fault` has one for each faulty operator, as a fixed list
    of edits could. Both are chosen with hindsight, and no random mixture of such policies does better.
    """
    if failed := [episode for episode in every_edit if episode.error]:
        raise repairgym.RepairGymError(f"Not every edit has a verdict. Run again. {failed[0].error}")
    resolved = defaultdict(Counter)
    for episode in every_edit:
        resolved[family.programs[episode.instance_id].wrong][episode.sample] += episode.resolved
    tasks = len({episode.instance_id for episode in every_edit})
    return {
        "fixed": max(sum(resolved.values(), Counter()).values()) / tasks,
        "by_fault": sum(max(counts.values()) for counts in resolved.values()) / tasks,
    }


def distinct_patches(episodes):
    """Collect the distinct patches. Each needs one run of the hidden tests, since verdicts are cached."""
    return {(episode.instance_id, episode.patch) for episode in episodes if episode.patch}


def episodes_of(training_folder):
    """Load the episodes of training and of held-out evaluation."""
    return [x for folder in sorted(training_folder.glob("*/step-*")) for x in repairgym.load_run(folder)]
