"""`GroupStream`, on a collector whose groups begin and end in an order that a seed decides."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from rl.players import twin

from repairgym import SetupError, Trajectory, load_tasks
from repairgym.rl.config import TrainConfig
from repairgym.rl.grpo import Curriculum, GroupStream
from repairgym.rl.verification import Round
from repairgym.trajectory import TokenSequence

TOKENS = [TokenSequence(ids=[1, 2], loss_mask=[0, 1], logprobs=[0.0, -1.0])]


class Collector:
    """`during(name, seed)` runs while a group is played, and says whether that group is flat."""

    streams = True

    def __init__(self, during):
        self._during, self._jobs, self._lock = during, ThreadPoolExecutor(64), threading.Lock()
        self.submit, self.close = self._jobs.submit, self._jobs.shutdown
        self.version, self.played = 0, []

    def publish(self, version):
        with self._lock:
            self.version = version

    def receive(self, wait):
        return wait()

    def play(self, tasks, samples, on_start, seed):
        with self._lock:
            on_start(version := self.version)
            self.played.append(seed)
        [name] = tasks.ids
        step = 0 if self._during(name, seed) else 1
        known = {"instance_id": name, "policy": str(seed), "policy_version": version, "tokens": TOKENS}
        episodes = [
            Trajectory(**known, sample=x, outcome="unresolved", reward=x * step) for x in range(samples)
        ]
        return Round(episodes, tasks, None, str(seed), version)

    def verify(self, played, oldest):
        played.screen(oldest, trust_logs=False)


def batches(toy_task, collector, steps, **settings):
    config = TrainConfig(group_size=2, reward={"similarity": 1}, **settings)
    tasks = load_tasks([twin(toy_task, f"task-{x}") for x in range(5)])
    stream = GroupStream(collector, tasks, Curriculum(dict.fromkeys(tasks.ids), 0), config)
    with closing(collector):
        for step in range(1, steps + 1):
            collector.publish(step - 1)
            for ahead in range(step + stream.steps_ahead, min(step + config.max_staleness, steps) + 1):
                stream.start(ahead)
            yield stream.take(step)[0]


@pytest.mark.parametrize("seed", range(8))
def test_every_group_is_used_once_and_none_too_late(toy_task, seed):
    def during(_, own):
        rng = random.Random(own)
        threading.Event().wait(rng.choice([0, 0, 0, 0.001, 0.002, 0.02]))
        return rng.random() < 0.4

    collector, limit = Collector(during), seed % 4
    taken = list(batches(toy_task, collector, 12, tasks_per_step=3, max_staleness=limit, seed=seed))

    used = Counter(int(x.policy) for batch in taken for x in batch.episodes)
    assert used == dict.fromkeys(collector.played, 2)
    for newest, batch in enumerate(taken):
        assert not batch.rejected
        assert batch.counts["groups"] - batch.counts["resampled_groups"] == 3
        assert len({(x.instance_id, x.sample) for x in batch.episodes}) == len(batch.episodes)
        trained = [x.policy_version for x in batch.episodes if x.reward]
        assert len(trained) == len(batch.groups)
        assert newest - limit <= batch.version <= min(trained, default=newest)


def test_a_flat_group_is_replaced_while_the_others_are_still_played(toy_task):
    order, replaced = [], threading.Event()

    def during(name, _):
        order.append(name)
        if name == order[0]:
            assert replaced.wait(300)
        elif name != order[1]:
            replaced.set()
        return name == order[1]

    [batch] = batches(toy_task, Collector(during), 1, tasks_per_step=2)
    assert (len(batch.groups), batch.counts["flat_groups"], batch.counts["resampled_groups"]) == (2, 1, 1)


def test_a_failure_does_not_wait_for_the_other_groups(toy_task):
    order, raised = [], threading.Event()

    def during(name, _):
        order.append(name)
        if name != order[0]:
            raise SetupError("The server is gone.")
        assert raised.wait(300)

    collector = Collector(during)
    collector.close = raised.set
    with pytest.raises(SetupError, match="gone"):
        list(batches(toy_task, collector, 1, tasks_per_step=2))
