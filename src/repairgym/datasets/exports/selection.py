"""Which of a run's episodes to train on, with a count of those that each rule drops."""

import hashlib
import itertools
import json
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, TypeAlias, get_args

from repairgym.datasets.exports.conversation import prompt_of, size_in_characters
from repairgym.datasets.exports.overlap import Benchmarks
from repairgym.datasets.runs import Run, load_run
from repairgym.datasets.tasks import TaskSource
from repairgym.datasets.trees import paths
from repairgym.errors import InputError
from repairgym.task import Task
from repairgym.trajectory import Trajectory
from repairgym.verdict import Outcome

log = logging.getLogger(__name__)

Episodes: TypeAlias = str | os.PathLike[str] | Iterable[Trajectory]
Needs: TypeAlias = Literal["replies", "tokens", "tree"] | None

_OUTCOMES = get_args(Outcome)
REASONS = {
    "error": "ended in an error, with no reward",
    "overlap": "overlapping an excluded benchmark",
    "outcome": "of another outcome",
    "reward": "outside the bounds on reward",
    "truncated": "cut short by a limit",
    "length": "too long",
    "no_replies": "without a reply",
    "no_tokens": "without token ids, which only hf: and vllm: policies record",
    "no_tree": "not made by a search",
    "duplicate": "repeating an earlier episode",
    "per_task": "beyond the best of their task",
    "unpaired": "in no pair whose rewards differ by the margin",
    "no_steps": "with no such step in their tree",
}
"""In the order in which they apply. An episode counts under the first that drops it."""


@dataclass(frozen=True, kw_only=True)
class Filters:
    exclude: TaskSource | Sequence[TaskSource] | None = None
    """Benchmarks, whose tasks are dropped under whatever name they have in the run."""
    outcomes: Sequence[str] | str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    drop_truncated: bool = False
    max_steps: int | None = None
    max_chars: int | None = None
    max_context: int | None = None
    """Of the longest context, with its reply."""
    max_per_task: int | None = None
    """The highest rewards are kept, and among equals the shortest episodes."""

    def __post_init__(self) -> None:
        for name in ("min_reward", "max_reward"):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, "that is finite", math.isfinite)
        for name in ("max_steps", "max_chars", "max_context", "max_per_task"):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, "that is whole and 1 or more", lambda x: x >= 1 and x % 1 == 0)
        if unknown := [outcome for outcome in self.wanted_outcomes if outcome not in _OUTCOMES]:
            raise InputError(
                f"{unknown[0]!r} is no outcome with a reward. Give any of {', '.join(_OUTCOMES)}."
            )

    @classmethod
    def load(cls, **given: Any) -> Self:
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"There is no filter `{unknown[0]}`. The filters are: {', '.join(names)}.")
        return cls(**given)

    @property
    def wanted_outcomes(self) -> Sequence[str]:
        return [self.outcomes] if isinstance(self.outcomes, str) else self.outcomes or _OUTCOMES

    @property
    def benchmarks(self) -> Sequence[Any]:
        given = self.exclude
        if isinstance(given, list | tuple) and not any(isinstance(x, Task | Mapping) for x in given):
            return given
        return () if given is None else (given,)

    def describe(self) -> dict[str, Any]:
        """The filters that are set. A card may be published, so it names no folder."""
        chosen = {x.name: value for x in fields(self) if (value := getattr(self, x.name)) is not x.default}
        if "exclude" in chosen:
            chosen["exclude"] = list(map(_public_name, self.benchmarks))
        return chosen


def check_number(name: str, value: object, kind: str, fits: Callable[[float], bool]) -> None:
    if not isinstance(value, int | float) or not fits(value):
        raise InputError(f"`{name}` is {value!r}. Give a number {kind}.")


def describe_dropped(dropped: Mapping[str, int]) -> str:
    return "; ".join(f"{dropped[name]} {text}" for name, text in REASONS.items() if dropped.get(name))


def open_episodes(run: Episodes) -> Iterable[Trajectory]:
    return load_run(run) if isinstance(run, str | os.PathLike) else run


def select_episodes(
    run: Episodes,
    filters: Filters,
    dropped: Counter[str],
    *,
    needs: Needs = "replies",
    by_task: bool = False,
    drop_duplicates: bool = True,
    all_paths: bool = False,
) -> Iterator[Trajectory]:
    """The episodes that pass, as they are read. The others are counted in `dropped`, under `REASONS`.

    With `by_task`, the episodes of each task come together. With `all_paths`, each finished path of a
    search is an episode, and a task's samples are numbered anew.
    """
    episodes = open_episodes(run)
    overlaps = _overlap_test(episodes, filters)
    if (by_task or filters.max_per_task) and not isinstance(episodes, Run):
        episodes = sorted(episodes, key=lambda episode: episode.instance_id)

    def passing() -> Iterator[Trajectory]:
        seen: set[bytes] = set()
        for episode in _with_all_paths(episodes) if all_paths else episodes:
            reason = _reason_to_drop(episode, filters, overlaps, needs)
            if drop_duplicates and not reason:
                key = _identity(episode)
                reason = "duplicate" if key in seen else None
                seen.add(key)
            if reason:
                dropped[reason] += 1
            else:
                yield episode

    return _best_of_each(passing(), int(filters.max_per_task), dropped) if filters.max_per_task else passing()


def merit(episode: Trajectory) -> tuple[float, int]:
    """Greater for a higher reward, and then for a shorter episode."""
    assert episode.reward is not None
    return episode.reward, -size_in_characters(episode)


def _with_all_paths(episodes: Iterable[Trajectory]) -> Iterator[Trajectory]:
    samples = Counter[str]()
    for episode in itertools.chain.from_iterable(map(paths, episodes)):
        yield episode.model_copy(update={"sample": samples[episode.instance_id]})
        samples[episode.instance_id] += 1


def _overlap_test(episodes: Iterable[Trajectory], filters: Filters) -> Callable[[str], bool]:
    if not filters.benchmarks:
        return lambda _: False
    benchmarks = Benchmarks(filters.benchmarks)
    tasks = episodes.tasks if isinstance(episodes, Run) else ()
    if not tasks:
        log.warning("These episodes come without their tasks, so overlap is found by id alone.")
    overlapping = {task.instance_id for task in tasks if benchmarks.overlap(task)}
    return lambda instance_id: instance_id in overlapping or benchmarks.has_id(instance_id)


def _reason_to_drop(
    episode: Trajectory, filters: Filters, overlaps: Callable[[str], bool], needs: Needs
) -> str | None:
    reward, turns = episode.reward, sum(message["role"] == "assistant" for message in episode.messages)
    if reward is None:
        return "error"
    if overlaps(episode.instance_id):
        return "overlap"
    if filters.outcomes and episode.outcome not in filters.wanted_outcomes:
        return "outcome"
    if filters.min_reward is not None and reward < filters.min_reward:
        return "reward"
    if filters.max_reward is not None and reward > filters.max_reward:
        return "reward"
    if filters.drop_truncated and episode.truncated:
        return "truncated"
    if (
        (filters.max_steps and turns > filters.max_steps)
        or (filters.max_chars and size_in_characters(episode) > filters.max_chars)
        or (filters.max_context and turns and _longest_context(episode) > filters.max_context)
    ):
        return "length"
    if needs == "replies" and not turns:
        return "no_replies"
    if needs == "tree" and not episode.search:
        return "no_tree"
    return "no_tokens" if needs == "tokens" and not episode.tokens else None


def _longest_context(episode: Trajectory) -> int:
    counted = [turn.prompt_tokens + turn.sampled_tokens for turn in episode.turns]
    if longest := max([*counted, *(len(sequence.ids) for sequence in episode.tokens)], default=0):
        return longest
    raise InputError(
        f"{episode.instance_id}: {episode.policy} did not count tokens, so `max_context` cannot be "
        "applied. Use --max-chars or --max-steps."
    )


def _identity(episode: Trajectory) -> bytes:
    """The task, the prompt and the replies. Observations hold timings, and servers make up ids for calls."""
    replies = [
        (message["content"], [call["function"] for call in message.get("tool_calls") or ()])
        for message in episode.messages
        if message["role"] == "assistant"
    ]
    tokens = [] if replies else [sequence.ids for sequence in episode.tokens]
    text = json.dumps([episode.instance_id, prompt_of(episode), replies, tokens], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _best_of_each(episodes: Iterable[Trajectory], most: int, dropped: Counter[str]) -> Iterator[Trajectory]:
    for _, attempts in itertools.groupby(episodes, lambda episode: episode.instance_id):
        best: list[Trajectory] = []
        for episode in attempts:
            best.append(episode)
            if len(best) > most:
                del best[min(reversed(range(len(best))), key=lambda index: merit(best[index]))]
                dropped["per_task"] += 1
        yield from best


def _public_name(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        return "tasks in memory"
    name = os.fspath(source)
    return str(name if name.startswith("hf:") else os.path.basename(name))
