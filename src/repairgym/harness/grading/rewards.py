"""From a verdict to a number."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real

from repairgym.errors import InputError
from repairgym.harness.grading.closeness.embedding import DEFAULT_MODEL, encoder_of
from repairgym.harness.grading.closeness.files import Measure, closeness
from repairgym.harness.grading.closeness.subtrees import subtree_match
from repairgym.patches.changes import FileChange
from repairgym.task import Task
from repairgym.verdict import Verdict

Reward = Mapping[str, float] | Callable[[Verdict], float]
"""A weight for each of a verdict's `reward_terms`, or a function of the verdict."""

# Similarity alone ranks a near miss above a different, correct fix, so it only breaks ties.
DEFAULT_WEIGHTS = {"resolved": 0.9, "source_similarity": 0.1}
TEST_TERMS = ("resolved", "functional", "security")
_TERMS = (*TEST_TERMS, "similarity", "source_similarity", "syntax", "embedding")


def check_reward(reward: Reward | None) -> None:
    """Also loads any model that it needs, so that no episode is played for nothing."""
    if reward is None or callable(reward):
        return
    if not (
        isinstance(reward, Mapping)
        and reward
        and all(_is_term(name) and _is_number(weight) for name, weight in reward.items())
    ):
        raise InputError(
            f"reward is {reward!r}. Give weights such as {DEFAULT_WEIGHTS}, or a function of the Verdict. "
            f"The terms are {', '.join(_TERMS)} and embedding:MODEL."
        )
    _measures(reward)


def reward_of(task: Task, reward: Reward | None) -> Reward | None:
    """The reward that applies to `task`, where the user asked for `reward`."""
    if not task.similarity_only or callable(reward):
        return reward
    if tested := next((name for name in TEST_TERMS if reward and reward.get(name)), None):
        raise InputError(
            f"{task.instance_id}: the reward weighs `{tested}`, but this task is similarity-only and has "
            'no tests. Leave the reward out, or give {"similarity": 1}.'
        )
    return reward or {"similarity": 1.0}


def scored(
    verdict: Verdict,
    task: Task,
    reward: Reward | None,
    changes: Sequence[FileChange] = (),
    reference: Sequence[FileChange] = (),
) -> Verdict:
    """`verdict` with its reward. Whatever the outcome, one task's verdicts have the same terms."""
    reward = reward_of(task, reward)
    if task.security_tests:
        verdict = replace(verdict, functional=bool(verdict.functional), security=bool(verdict.security))
    if verdict.outcome in ("empty_patch", "patch_failed"):
        changes = ()
    terms = {name: closeness(changes, reference, measure) for name, measure in _measures(reward).items()}
    verdict = replace(verdict, closeness=terms)
    return replace(verdict, reward=_reward_for(verdict, reward))


def _reward_for(verdict: Verdict, reward: Reward | None) -> float:
    if callable(reward):
        value = reward(verdict)
        if not _is_number(value):
            raise InputError(f"The reward function returned {value!r}. Return a finite number.")
        return min(float(value), 0.0) if verdict.tampering else float(value)
    if verdict.cosmetic or verdict.tampering:
        return 0.0
    # A task without security tests has one part, so that a mixed set keeps one scale.
    terms = dict.fromkeys(TEST_TERMS, float(verdict.resolved)) | verdict.reward_terms
    weights = {name: weight for name, weight in (reward or DEFAULT_WEIGHTS).items() if weight}
    if verdict.outcome == "timeout":  # Beside tests, likeness only breaks ties, and a hang wins none.
        weights = {name: weight for name, weight in weights.items() if name in TEST_TERMS} or weights
    return math.fsum(weight * terms[name] for name, weight in weights.items())


def _measures(reward: Reward | None) -> dict[str, Measure]:
    """For the terms that are computed only when weighted."""
    measures: dict[str, Measure] = {}
    for name, weight in reward.items() if isinstance(reward, Mapping) else ():
        kind, _, model = name.partition(":")
        if weight and kind == "syntax":
            measures[name] = subtree_match
        elif weight and kind == "embedding":
            measures[name] = encoder_of(model or DEFAULT_MODEL).match
    return measures


def _is_term(name: object) -> bool:
    return name in _TERMS or (isinstance(name, str) and name.startswith("embedding:") and name[-1] != ":")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
