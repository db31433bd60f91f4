"""Runs a stored episode's actions again, to see whether they give what was recorded."""

import asyncio
import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.loop import VerbatimReply, make_env, play_episode
from repairgym.agents.policy import ContextFull, Episode, Policy, Reply
from repairgym.datasets.runs import Run, load_run
from repairgym.datasets.tasks import load_tasks
from repairgym.envs.tools.files import OMISSION
from repairgym.errors import InputError, RepairGymError
from repairgym.runs.driver import run_jobs
from repairgym.task import Task
from repairgym.trajectory import Exchange, Trajectory

_NAMES_CODE = {"reward": "python:", "toolset": "python:", "env": ":"}
"""Settings that may name code, with the text that marks it. `gym.make` imports the MODULE of MODULE:ID."""


@dataclass(frozen=True)
class Replay:
    """How an episode that was played again compares with its trajectory."""

    instance_id: str
    sample: int
    patch_matches: bool = False
    reward_matches: bool = False
    """Both the reward and the outcome are the same."""
    first_difference: int | None = None
    """The first turn, from 1, with another observation; 0 for the prompt. Clocks and paths vary."""
    outcome: str = "error"
    reward: float | None = None
    error: str | None = None
    """Why there is nothing to compare."""

    @property
    def matches(self) -> bool:
        return self.patch_matches and self.reward_matches


def replay(
    run: Run | str | os.PathLike[str],
    *,
    ids: Iterable[str] | None = None,
    sample: int | None = None,
    workers: int | None = None,
    on_result: Callable[[Replay], object] | None = None,
    **settings: Any,
) -> list[Replay]:
    """Replay a run's graded episodes in fresh sandboxes, past the cache, with the run's settings.

    `ids` and `sample` choose some. Keywords override settings, and must give any that was a function.
    """
    run = run if isinstance(run, Run) else load_run(run)
    config = _config_of(run, settings)
    tasks = load_tasks(run.tasks, ids=ids)
    make_env(tasks[0], config).close()
    names = set(tasks.ids)
    chosen = {
        index: (each.instance_id, each.sample)
        for index, each in enumerate(run)
        if each.instance_id in names and sample in (None, each.sample) and each.reward is not None
    }
    if not chosen:
        raise InputError("The run has no graded episode of that kind. Check --ids and --sample.")

    def again(index: int) -> Replay:
        stored = run[index]
        return _compare(stored, play_again(stored, tasks.by_id(stored.instance_id), config))

    found = {}
    with closing(run_jobs(again, list(chosen), workers)) as finished:
        for index, result in finished:
            found[index] = (
                Replay(*chosen[index], error=str(result)) if isinstance(result, RepairGymError) else result
            )
            if on_result:
                on_result(found[index])
    return [found[index] for index in chosen]


def play_again(stored: Trajectory, task: Task, config: EpisodeConfig) -> Trajectory:
    """Play a stored episode's actions again, and raise if that fails. No event loop may be running."""
    # The recording ends where a budget did, however long the tools take now.
    changes = {"cache": False, "max_episode_tokens": None, "episode_timeout": None}
    return asyncio.run(
        play_episode(task, stored.sample, _Recording(stored), config.model_copy(update=changes))
    )


def _compare(stored: Trajectory, fresh: Trajectory) -> Replay:
    assert fresh.reward is not None
    same_reward = stored.reward is not None and math.isclose(fresh.reward, stored.reward, abs_tol=1e-9)
    return Replay(
        stored.instance_id,
        stored.sample,
        patch_matches=fresh.patch == stored.patch,
        reward_matches=same_reward and fresh.outcome == stored.outcome,
        first_difference=_first_difference(stored, fresh),
        outcome=fresh.outcome,
        reward=fresh.reward,
    )


class _Recording(Policy):
    def __init__(self, stored: Trajectory) -> None:
        self._exchanges = list(stored.exchanges())
        # The answer to a malformed call shows the form that the model was asked for.
        self.native_calls = stored.native_calls

    async def act(self, episode: Episode) -> Reply:
        if episode.turn == len(self._exchanges):
            raise ContextFull
        exchange = self._exchanges[episode.turn]
        calls = exchange.reply.get("tool_calls") or ()
        return VerbatimReply(exchange.action, cut_off=exchange.turn.cut_off, tool_calls=calls)


def _first_difference(stored: Trajectory, fresh: Trajectory) -> int | None:
    # The system prompt is left out: it depends on how the model calls tools.
    if stored.messages[1:2] != fresh.messages[1:2]:
        return 0
    before, after = list(stored.exchanges()), list(fresh.exchanges())
    for number, (old, new) in enumerate(zip(before, after, strict=False), 1):
        if not _same_answers(old, new):
            return number
    return None if len(before) == len(after) else len(after) + 1


def _same_answers(stored: Exchange, fresh: Exchange) -> bool:
    """Compare two turns' observations. The stored ones may have been cut to the room in a model's context."""
    for old, new in zip_longest(stored.observations, fresh.observations, fillvalue={"content": ""}):
        head, *rest = OMISSION.split(old["content"])
        if not (
            new["content"].startswith(head) and new["content"].endswith(rest[-1])
            if rest
            else new["content"] == head
        ):
            return False
    return True


def _config_of(run: Run, overrides: Mapping[str, Any]) -> EpisodeConfig:
    stored = {key: value for key, value in run.config.items() if key in EpisodeConfig.model_fields}
    if stored.get("harness"):
        raise InputError(
            "A harness played this run, so its actions cannot be run again. To grade its patches anew, "
            "export them with --format predictions and run `repairgym eval`."
        )
    stored.pop("backend", None)  # The run may come from a machine with other backends.
    for key, mark in _NAMES_CODE.items():
        # A file is never trusted to say which code to import.
        if mark in str(stored.get(key)) and overrides.get(key) is None:
            raise InputError(
                f"The run's `{key}` was {stored[key]}. Give it again: repairgym.replay(run, {key}=...)."
            )
    return EpisodeConfig.load(stored, **overrides)
