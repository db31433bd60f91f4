"""Training on episodes that were played before. The methods differ in their groups and their loss."""

import random
from collections.abc import Iterator, Sequence

from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.losses import Example, Loss
from repairgym.rl.metrics import Step, summarize_updates, timed


def steps_per_epoch(groups: int, config: TrainConfig) -> int:
    return -(-groups // config.episodes_per_step)


def offline_steps(
    engine: Engine, groups: Sequence[list[Example]], loss: Loss, config: TrainConfig, steps: range
) -> Iterator[Step]:
    """Each epoch is a new shuffle. It depends only on the seed, so a resumed run has nothing to restore."""
    per_epoch = steps_per_epoch(len(groups), config)
    order: list[int] = []
    for step in steps:
        epoch, index = divmod(step - 1, per_epoch)
        if index == 0 or not order:
            order = random.Random(f"{config.seed}/{epoch}").sample(range(len(groups)), len(groups))
        # By strides, so that an epoch does not end on a small batch.
        chosen = order[index::per_epoch]
        own = [groups[at] for at in chosen[engine.processes.rank :: engine.processes.count]]
        rate = config.learning_rate_at(step, steps[-1])
        seconds: dict[str, float] = {}
        with timed(seconds, "update"):
            stats = engine.update(own, loss, learning_rate=rate)
        measured = {name: value for name, value in summarize_updates([stats]).items() if value is not None}
        yield Step(step, measured | {"learning_rate": rate, "episodes": len(chosen), "seconds": seconds})
