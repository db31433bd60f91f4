"""From a verdict to a number."""

import math
from collections.abc import Callable, Mapping
from numbers import Real

from repairgym.errors import InputError
from repairgym.task import Task
from repairgym.verdict import Verdict

Reward = Mapping[str, float] | Callable[[Verdict], float]
"""A weight for each of a verdict's `reward_terms`, or a function of the verdict."""

# Similarity alone ranks a near miss above a different, correct fix, so it only breaks ties.
DEFAULT_WEIGHTS = {"resolved": 0.9, "similarity": 0.1}


def check_reward(reward: Reward | None) -> None:
    if reward is None or callable(reward):
        return
    if not (
        isinstance(reward, Mapping)
        and reward
        and all(name in DEFAULT_WEIGHTS and _is_number(weight) for name, weight in reward.items())
    ):
        raise InputError(
            f"reward is {reward!r}. Give weights such as {DEFAULT_WEIGHTS}, or a function of the Verdict."
        )


def reward_of(task: Task, reward: Reward | None) -> Reward | None:
    """The reward that applies to `task`, where the user asked for `reward`."""
    if not task.similarity_only or callable(reward):
        return reward
    if reward and reward.get("resolved"):
        raise InputError(
            f"{task.instance_id}: the reward weighs `resolved`, but this task is similarity-only and has "
            'no tests. Leave the reward out, or give {"similarity": 1}.'
        )
    return reward or {"similarity": 1.0}


def reward_for(verdict: Verdict, reward: Reward | None) -> float:
    if callable(reward):
        value = reward(verdict)
        if not _is_number(value):
            raise InputError(f"The reward function returned {value!r}. Return a finite number.")
        return float(value)
    if verdict.cosmetic:
        return 0.0
    terms = verdict.reward_terms
    return math.fsum(weight * terms[name] for name, weight in (reward or DEFAULT_WEIGHTS).items())


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
