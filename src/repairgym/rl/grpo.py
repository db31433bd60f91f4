"""Implements GRPO: sample groups, compare each episode with its group, and follow the clipped gradient."""

import random
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from repairgym.datasets.tasks import TaskList
from repairgym.harness.grading.rewards import DEFAULT_WEIGHTS, TEST_TERMS
from repairgym.rl.collection import RolloutCollector
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine, OldPolicy
from repairgym.rl.losses import Example, PolicyLoss, group_advantages, is_flat
from repairgym.rl.metrics import StepResult, summarize, summarize_updates, timed
from repairgym.trajectory import Trajectory

Group = Sequence[Trajectory]
"""One task's graded episodes."""
RETRY_EPOCHS = 4
"""A task that was set aside is played again this many epochs later, since the model has changed by then."""


@dataclass
class Batch:
    """The episodes that were played for one step, or for some of its groups."""

    episodes: list[Trajectory] = field(default_factory=list)
    groups: list[list[Example]] = field(default_factory=list)
    """The groups that are trained on, with each episode's advantage."""
    counts: Counter[str] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)
    version: int | None = None
    """The oldest weights that played one of `groups`, or may still. It is None while no worker has begun."""

    def add(self, other: "Batch") -> None:
        # A task may come twice, and a run folder tells its episodes apart by number.
        used = {x.instance_id: x.sample + 1 for x in self.episodes}
        self.episodes += [
            x.model_copy(update={"sample": used.get(x.instance_id, 0) + x.sample}) for x in other.episodes
        ]
        self.groups += other.groups
        self.counts.update(other.counts)
        self.rejected += other.rejected
        self.version = min((x for x in (self.version, other.version) if x is not None), default=None)


def grpo_steps(
    engine: Engine,
    collector: RolloutCollector,
    tasks: TaskList,
    config: TrainConfig,
    steps: range,
    state: Any,
    max_context: int,
    keep: Callable[[int, Sequence[Trajectory]], object],
) -> Iterator[StepResult]:
    """Take these steps of GRPO. Step n trains version n − 1 of the weights into version n.

    `keep` gets each step's episodes before its update, so that they outlast one that fails.
    """
    curriculum = Curriculum({x.instance_id: x.resolve_rate for x in tasks}, config.seed, config.resolve_rates)
    if state:
        curriculum.restore(state)
    loss = PolicyLoss(config, temperature=config.temperature, max_length=max_context)
    stream = GroupStream(collector, tasks, curriculum, config)

    for step in steps:
        seconds: dict[str, float] = {}
        with timed(seconds, "sync"):
            collector.publish(step - 1)
        with timed(seconds, "rollout"):
            # Groups are started no further ahead than they may be stale, so none is played in vain.
            for ahead in range(step + stream.steps_ahead, min(step + config.max_staleness + 1, steps.stop)):
                stream.start(ahead)
            batch, state = stream.take(step)
        keep(step, batch.episodes)

        groups = batch.groups[engine.processes.rank :: engine.processes.count]
        assert batch.version is not None
        staleness = step - 1 - batch.version
        rate = config.learning_rate_at(step, steps[-1])
        old: OldPolicy = {}
        with timed(seconds, "update"):
            passes = [
                engine.update(groups, loss, learning_rate=rate, fresh=staleness == number == 0, old=old)
                for number in range(config.updates_per_step)
            ]

        measured = summarize_updates(passes) | summarize(batch.episodes) | batch.counts
        measured |= {"learning_rate": rate, "staleness": staleness, "seconds": seconds}
        measured["rejected"] = dict(batch.rejected)
        yield StepResult(step, measured, batch.episodes, state)


class Curriculum:
    """Epochs of shuffled tasks, less those whose resolve rate lies outside `wanted`."""

    def __init__(
        self, rates: Mapping[str, float | None], seed: int, wanted: Sequence[float] | None = None
    ) -> None:
        """`rates` has every task, with None where its resolve rate is not known yet."""
        self._rates = dict(rates)
        self._seed = seed
        self._low, self._high = wanted or (0.0, 1.0)
        self._last_epoch: dict[str, int] = {}
        self._epoch, self._position = 0, 0
        self._order = self._shuffled()

    def draw(self, count: int) -> list[str]:
        """Draw the next `count` distinct tasks, or all if there are fewer."""
        drawn: dict[str, None] = {}
        while len(drawn) < min(count, len(self._order)):
            if self._position == len(self._order):
                self._epoch, self._position = self._epoch + 1, 0
                self._order = self._shuffled()
            name = self._order[self._position]
            self._position += 1
            is_due = self._epoch - self._last_epoch.get(name, 0) >= RETRY_EPOCHS
            if name not in drawn and (is_due or self._is_wanted(name)):
                drawn[name] = None
                self._last_epoch[name] = self._epoch
        return list(drawn)

    def record(self, name: str, resolved: Collection[bool]) -> None:
        """Update a task's resolve rate. The newest group counts as much as all before it."""
        if resolved:
            rate, earlier = sum(resolved) / len(resolved), self._rates[name]
            self._rates[name] = rate if earlier is None else (earlier + rate) / 2

    @property
    def set_aside(self) -> int:
        return sum(not self._is_wanted(name) for name in self._rates)

    def state(self) -> dict[str, Any]:
        """Copy the state, as JSON values."""
        return {
            "epoch": self._epoch,
            "position": self._position,
            "rates": dict(self._rates),
            "last_epoch": dict(self._last_epoch),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._epoch, self._position = state["epoch"], state["position"]
        # Tasks that this run leaves out are not brought back.
        self._rates = {name: rate for name, rate in state["rates"].items() if name in self._rates}
        self._last_epoch, self._order = dict(state["last_epoch"]), self._shuffled()
        self._position = min(self._position, len(self._order))

    def _is_wanted(self, name: str) -> bool:
        rate = self._rates[name]
        return rate is None or self._low <= rate <= self._high

    def _shuffled(self) -> list[str]:
        return random.Random(f"{self._seed}/{self._epoch}").sample(sorted(self._rates), len(self._rates))


class GroupStream:
    """Starts each step's groups, and gives a step the first that end.

    Where the collector streams, each group is a job of its own. A flat one is then replaced at once, and a
    slow one joins a later step if `max_staleness` allows it. Otherwise a step's groups are one job.
    """

    def __init__(
        self, collector: RolloutCollector, tasks: TaskList, curriculum: Curriculum, config: TrainConfig
    ) -> None:
        self._collector, self._tasks, self._curriculum, self._config = collector, tasks, curriculum, config
        self._groups_a_step = min(config.tasks_per_step, len(tasks))
        self._jobs_a_step = self._groups_a_step if collector.streams else 1
        self._jobs: dict[Future[None], Batch] = {}
        self._lock = threading.Lock()
        """Guards the curriculum."""
        self.steps_ahead = 0
        """How many steps' groups were started and not yet taken."""

    def start(self, step: int) -> None:
        with self._lock:
            names = self._curriculum.draw(self._groups_a_step)
        for number in range(self._jobs_a_step):
            batch = Batch()
            job = partial(self._collect, batch, names[number :: self._jobs_a_step], step, number)
            self._jobs[self._collector.submit(job)] = batch
        self.steps_ahead += 1

    def take(self, step: int) -> tuple[Batch, dict[str, Any]]:
        """Wait for a step's groups. Return them with the curriculum's state, which may be further on."""
        self.steps_ahead -= 1
        return self._collector.receive(partial(self._take, step))

    def _take(self, step: int) -> tuple[Batch, dict[str, Any]]:
        while not (chosen := self._choose(step)):
            wait([job for job in self._jobs if not job.done()], 0.05, FIRST_COMPLETED)
        batch = Batch()
        for job in chosen:
            job.result()
            batch.add(self._jobs.pop(job))
        batch.counts["flat_groups"] = batch.counts["groups"] - len(batch.groups)
        with self._lock:
            batch.counts["tasks_set_aside"] = self._curriculum.set_aside
            return batch, self._curriculum.state()

    def _choose(self, step: int) -> list[Future[None]]:
        """Choose the oldest jobs that have ended, unless another would then be too stale at its turn."""
        ended = [job for job in self._jobs if job.done()]
        failed = [job for job in ended if job.exception()]
        versions = {job: step - 1 if x.version is None else x.version for job, x in self._jobs.items()}
        chosen = sorted((x for x in ended if x not in failed), key=versions.__getitem__)[: self._jobs_a_step]
        rest = sorted(version for job, version in versions.items() if job not in chosen)
        can_wait = all(
            step + at // self._jobs_a_step - version <= self._config.max_staleness
            for at, version in enumerate(rest)
        )
        return chosen if len(chosen) == self._jobs_a_step and can_wait else failed

    def _collect(self, batch: Batch, names: list[str], step: int, number: int) -> None:
        """Play a group for each of these tasks, and further tasks in place of the groups that are flat."""
        config, collector, wanted = self._config, self._collector, len(names)

        def note_start(version: int) -> None:
            batch.version = version if batch.version is None else batch.version

        for attempt in range(rounds := 1 + config.resample_rounds):
            if attempt:
                with self._lock:
                    names = self._curriculum.draw(wanted - len(batch.groups))
            if not names:
                break
            if not batch.groups:
                batch.version = None
            seed = hash((config.seed, step, number * rounds + attempt))
            played = collector.play(self._tasks.only(names), config.group_size, note_start, seed=seed)
            collector.verify(played, oldest=step - 1 - config.max_staleness)
            counts = Counter(groups=len(names), resampled_groups=len(names) if attempt else 0)
            counts.update(spot_checked=played.spot_checked)
            batch.add(Batch(played.episodes, [], counts, played.rejected))
            for name in names:
                group = [x for x in played.episodes if x.instance_id == name and x.reward is not None]
                with self._lock:
                    self._curriculum.record(name, [episode.resolved for episode in group])
                examples = group_examples(group, config)
                if has_signal(group, examples, config):
                    batch.groups.append(examples)


def group_examples(group: Group, config: TrainConfig) -> list[Example]:
    """Compute each episode's advantage within its group, and mask the truncated episodes."""
    rewards = _penalized(group, [episode.reward for episode in group], config)
    advantages = group_advantages(rewards, config.advantage).tolist()
    return [
        Example([] if config.mask_truncated and episode.truncated else episode.tokens, advantage)
        for episode, advantage in zip(group, advantages, strict=True)
    ]


def has_signal(group: Group, examples: Sequence[Example], config: TrainConfig) -> bool:
    """Decide whether a group is trained on. One that is flat, or in which all episodes fail, is not."""
    if not any(example.sequences and example.weight for example in examples):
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


def _penalized(group: Group, rewards: Sequence[float | None], config: TrainConfig) -> torch.Tensor:
    lengths = torch.tensor([episode.sampled_tokens for episode in group], dtype=torch.float64)
    return torch.tensor(rewards, dtype=torch.float64) - config.length_penalty * lengths
