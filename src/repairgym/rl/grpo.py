"""GRPO: sample groups, compare each episode with its group, follow the clipped gradient."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from repairgym.datasets.tasks import TaskList
from repairgym.harness.grading.rewards import DEFAULT_WEIGHTS, TEST_TERMS
from repairgym.rl.collection import RolloutCollector, count_rejections
from repairgym.rl.config import TrainConfig
from repairgym.rl.curriculum import Curriculum
from repairgym.rl.engine.core import Engine
from repairgym.rl.losses import Example, PolicyLoss, group_advantages, is_flat
from repairgym.rl.metrics import Step, summarize, summarize_updates, timed
from repairgym.trajectory import Trajectory

Group = Sequence[Trajectory]
"""One task's graded episodes."""


@dataclass
class Batch:
    """What was played for one step."""

    episodes: list[Trajectory] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    """The groups that are trained on."""
    counts: Counter[str] = field(default_factory=Counter)
    curriculum: dict[str, Any] = field(default_factory=dict)
    """Its state after this batch. In asynchronous mode the curriculum itself is further on."""


def grpo_steps(
    engine: Engine, sampler: RolloutCollector, tasks: TaskList, config: TrainConfig, steps: range, state: Any
) -> Iterator[Step]:
    """Step n trains version n − 1 of the weights into version n."""
    curriculum = Curriculum({x.instance_id: x.resolve_rate for x in tasks}, config.seed, config.resolve_rates)
    if state:
        curriculum.restore(state)
    loss = PolicyLoss(config, temperature=config.temperature, max_length=sampler.max_context)
    rank, processes = engine.processes.rank, engine.processes.count
    ordered: deque[Callable[[], Batch]] = deque()

    for step in steps:
        seconds: dict[str, float] = {}
        with timed(seconds, "sync"):
            sampler.publish(step - 1)
        # Batches are ordered no further ahead than they may be stale, so none is played in vain.
        for ahead in range(step + len(ordered), min(step + config.max_staleness + 1, steps.stop)):
            ordered.append(sampler.start(partial(collect, ahead, sampler, tasks, curriculum, config)))
        with timed(seconds, "rollout"):
            batch = ordered.popleft()()

        examples = [group_examples(group, config) for group in batch.groups[rank::processes]]
        versions = [episode.policy_version for episode in batch.episodes if episode.reward is not None]
        staleness = step - 1 - min(versions, default=step - 1)
        rate = config.learning_rate_at(step, steps[-1])
        with timed(seconds, "update"):
            passes = [
                engine.update(examples, loss, learning_rate=rate, fresh=staleness == number == 0)
                for number in range(config.updates_per_step)
            ]

        measured = summarize_updates(passes) | summarize(batch.episodes) | batch.counts
        measured |= {"learning_rate": rate, "staleness": staleness, "seconds": seconds}
        measured["rejected"] = count_rejections(batch.episodes)
        yield Step(step, measured, batch.episodes, batch.curriculum)


def collect(
    step: int, sampler: RolloutCollector, tasks: TaskList, curriculum: Curriculum, config: TrainConfig
) -> Batch:
    """Play a group for each of a step's tasks, and further tasks in place of the groups that are flat."""
    batch, wanted = Batch(), min(config.tasks_per_step, len(tasks))
    for attempt in range(1 + config.resample_rounds):
        if not (names := curriculum.draw(wanted - len(batch.groups))):
            break
        episodes, checked = sampler.collect_verified(
            tasks.only(names),
            samples=config.group_size,
            seed=hash((config.seed, step, attempt)),
            oldest=step - 1 - config.max_staleness,
        )
        # A task may come again in a later round, and a run folder tells its episodes apart by number.
        offset = attempt * config.group_size
        batch.episodes += [x.model_copy(update={"sample": offset + x.sample}) for x in episodes]
        batch.counts.update(groups=len(names), resampled_groups=len(names) if attempt else 0)
        batch.counts.update(spot_checked=checked)
        for name in names:
            group = [x for x in episodes if x.instance_id == name and x.reward is not None]
            curriculum.record(name, [episode.resolved for episode in group])
            if has_signal(group, config):
                batch.groups.append(group)
    batch.counts["flat_groups"] = batch.counts["groups"] - len(batch.groups)
    batch.counts["tasks_set_aside"] = curriculum.set_aside
    batch.curriculum = curriculum.state()
    return batch


def has_signal(group: Group, config: TrainConfig) -> bool:
    """Whether the group is trained on. One that is flat, or in which every episode fails, is resampled."""
    if not any(example.sequences and example.weight for example in group_examples(group, config)):
        return False
    weights = config.reward or DEFAULT_WEIGHTS
    if callable(weights) or not weights.get("resolved"):
        return True
    has_pass = any(x.reward_terms.get(name) for x in group for name in TEST_TERMS if weights.get(name))
    # Dividing by the spread would make a slight gain in similarity count as much as a repair.
    if config.advantage != "standardized" and (has_pass or any(x.resolved for x in group)):
        return True
    ranks = [x.reward if x.outcome == "untested" else x.resolved + min(x.reward or 0.0, 0.0) for x in group]
    return not is_flat(_penalized(group, ranks, config))


def group_examples(group: Group, config: TrainConfig) -> list[Example]:
    rewards = _penalized(group, [episode.reward for episode in group], config)
    advantages = group_advantages(rewards, config.advantage).tolist()
    return [
        Example([] if config.mask_truncated and episode.truncated else episode.tokens, advantage)
        for episode, advantage in zip(group, advantages, strict=True)
    ]


def _penalized(group: Group, rewards: Sequence[float | None], config: TrainConfig) -> torch.Tensor:
    lengths = torch.tensor([episode.sampled_tokens for episode in group], dtype=torch.float64)
    return torch.tensor(rewards, dtype=torch.float64) - config.length_penalty * lengths
