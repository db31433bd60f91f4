"""Turns a verdict into a reward."""

import math
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real

from repairgym.errors import InputError
from repairgym.harness.grading.similarity_metrics import (
    DEFAULT_MODEL,
    Measure,
    closeness,
    encoder_of,
    subtree_match,
)
from repairgym.languages.interface import Language
from repairgym.languages.python.parsing import parse_python
from repairgym.languages.syntax import only_comments_differ
from repairgym.patches.changes import FileChange
from repairgym.task import Task
from repairgym.verdict import Verdict

_DOCUMENT = re.compile(
    r"(?i)(docs?|news|changes|changelog(\.d)?|\.changeset)/.*|.*\.(md|rst|adoc)"
    r"|(.*/)?(change(s|log)|news|history|authors|contributors|readme|release.notes|notes|todo)(\.txt)?"
)

Reward = Mapping[str, float] | Callable[[Verdict], float]
"""A weight for each of a verdict's `reward_terms`, or a function of the verdict."""

# Similarity alone ranks a near miss above a different, correct fix, so it only breaks ties.
DEFAULT_WEIGHTS = {"resolved": 0.9, "source_similarity": 0.1}
TEST_TERMS = ("resolved", "functional", "security", "script")
_TERMS = (*TEST_TERMS, "similarity", "source_similarity", "syntax", "embedding")


def is_document(path: str) -> bool:
    return bool(_DOCUMENT.fullmatch(path))


def is_cosmetic(change: FileChange) -> bool:
    """Tell whether a change touches only comments or blank lines."""
    old, new = change.old, change.new
    return bool(
        old and new and old.mode == new.mode and only_comments_differ(change.path, old.data, new.data)
    )


def source_changes(
    changes: Sequence[FileChange], reference: Sequence[FileChange], language: Language
) -> tuple[list[FileChange], list[FileChange]]:
    """Give the changes to source of a patch and of the reference, which the default reward compares.

    A fix thus loses nothing for a test, a changelog line or a scratch script that comes with it. A reference
    that changes no source counts whole.
    """

    def is_source(change: FileChange) -> bool:
        return not (is_document(change.path) or language.is_test(change.path) or is_cosmetic(change))

    theirs = list(filter(is_source, reference))
    wanted = {change.path for change in theirs or reference}
    ours = [x for x in changes if is_source(x) or (x.path in wanted and not (theirs and is_cosmetic(x)))]
    return without_scratch_files(ours, wanted), theirs or list(reference)


def without_scratch_files(changes: list[FileChange], wanted: set[str]) -> list[FileChange]:
    """Leave out new files, unless they are `wanted` or the patch's other files import or name them."""
    kept = [x for x in changes if x.old or x.path in wanted]
    words = {
        word for x in kept if x.new for word in _words(x.new.data) - _words(x.old.data if x.old else b"")
    }
    stems = {
        x.path: posixpath.splitext(posixpath.basename(x.path))[0].encode(errors="replace") for x in changes
    }
    return [x for x in changes if x.old or x.path in wanted or stems[x.path] in words]


def _words(data: bytes) -> set[bytes]:
    return set(re.findall(rb"\w+", data))


def breaks_syntax(change: FileChange) -> bool:
    """Tell whether a change leaves a Python file unreadable. For other languages their compilers tell."""
    if not (change.new and change.path.endswith(".py")):
        return False
    return (
        parse_python(change.new.data) is None
        and parse_python(change.old.data if change.old else b"") is not None
    )


def check_reward(reward: Reward | None) -> None:
    """Check a reward's form, and load any model that it needs, so that no episode is played for nothing."""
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
    """Give the reward that applies to `task`, where the user asked for `reward`."""
    if task.harbor:
        return reward or {"script": 1.0}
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
    """Give `verdict` with its reward. Whatever the outcome, one task's verdicts have the same terms."""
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
    if verdict.outcome == "timeout":  # If the reward has a test term, a timeout earns no similarity reward.
        weights = {name: weight for name, weight in weights.items() if name in TEST_TERMS} or weights
    return math.fsum(weight * terms[name] for name, weight in weights.items())


def _measures(reward: Reward | None) -> dict[str, Measure]:
    """Give the measures of those terms that are computed only when weighted."""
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
