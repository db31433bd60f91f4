"""The agent loop: one policy plays one task."""

import asyncio
import inspect
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import gymnasium as gym

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.play import Play, trajectory_of
from repairgym.agents.policy import Episode, Policy
from repairgym.agents.threads import EpisodeThread
from repairgym.envs.base import StepResult
from repairgym.envs.repair import RepairEnv
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.harness.problem import problem_of
from repairgym.task import Task
from repairgym.trajectory import Trajectory, Turn


async def play_episode(
    task: Task,
    sample: int,
    policy: Policy,
    config: EpisodeConfig,
    on_turn: Callable[[Turn], object] | None = None,
) -> Trajectory:
    """Play to the end and return the graded episode. A failure raises, and the env is closed either way."""
    version, env = policy.version, make_env(task, config)
    async with EpisodeThread(on_exit=env.close) as thread:
        started = time.perf_counter()
        play = await start_play(env, task, sample, policy, config, thread)
        game = _Game(env, thread, reset_seconds=time.perf_counter() - started)
        if not inspect.iscoroutinefunction(policy.act):
            await game.ready()  # Such a policy shares the thread, and must not be charged for the wait.
        while not game.ending:
            if reason := play.spent_budget(config):
                await game.finish(reason)
            elif not (asked := await play.ask(policy, thread)).reply:
                await game.finish("context_full")
            else:
                turn = play.record(asked, *await game.step(asked.action))
                if on_turn:
                    on_turn(turn)
    return trajectory_of(play, task, policy, version, env.unwrapped, game.ending, game.seconds)


async def start_play(
    env: gym.Env[str, str],
    task: Task,
    sample: int,
    policy: Policy,
    config: EpisodeConfig,
    thread: EpisodeThread,
) -> Play:
    """Resets the env, which starts no sandbox yet."""
    game: Any = env.unwrapped
    seed = int(content_key(config.seed, task.instance_id, sample)[:8], 16)
    episode = Episode(task.instance_id, sample, seed, tokens_left=config.max_episode_tokens)
    episode.tools = list(game.tool_schemas)
    if policy.native_calls and episode.tools:
        game.use_native_calls()
    if isinstance(game, RepairEnv):
        game.defers_sandbox = True
    observation, _ = await thread.run(env.reset, seed=seed, options={"instance_id": task.instance_id})
    episode.messages.append({"role": "system", "content": game.system_prompt})
    episode.messages.append({"role": "user", "content": observation})
    if policy.needs_problem:
        episode.problem = await thread.run(problem_of, task, config.backend or "auto", config.limits)
    return Play(episode)


class _Game:
    """The env's side of a plain episode. Its sandbox starts while the policy thinks."""

    def __init__(self, env: gym.Env[str, str], thread: EpisodeThread, reset_seconds: float) -> None:
        self._env, self._thread = env, thread
        self._game: Any = env.unwrapped
        self.seconds = {"reset": reset_seconds, "grading": 0.0}
        self.ending: StepResult | None = None
        self._opening: Future[None] | None = None
        if isinstance(self._game, RepairEnv):
            self._opening = thread.start(self._open)

    async def ready(self) -> None:
        if opening := self._opening:
            self._opening = None
            await asyncio.wrap_future(opening)

    async def step(self, action: str) -> tuple[str, Sequence[str], float]:
        """The observation, whole and call by call, and the seconds that the tools took."""
        await self.ready()
        started = time.perf_counter()
        result = await self._thread.run(self._env.step, action)
        observation, _, terminated, truncated, _ = result
        seconds = time.perf_counter() - started
        if terminated or truncated:
            self.ending = result
            # An env without tools does nothing but grade.
            self.seconds["grading"] = getattr(self._game, "grading_seconds", seconds)
        return observation, getattr(self._game, "call_replies", []), seconds - self.seconds["grading"]

    async def finish(self, reason: str) -> None:
        await self.ready()
        started = time.perf_counter()
        self.ending = await self._thread.run(self._game.finish, reason)
        self.seconds["grading"] = time.perf_counter() - started

    def _open(self) -> None:
        started = time.perf_counter()
        self._game.start_sandbox()
        self.seconds["reset"] += time.perf_counter() - started


def make_env(task: Task, config: EpisodeConfig) -> gym.Env[str, str]:
    try:
        return gym.make(config.env, tasks=[task], **config.env_arguments())
    except gym.error.Error as error:
        raise InputError(
            f"`env` is {config.env!r}: {error} Give repairgym/Repair-v0 or repairgym/Patch-v0."
        ) from None
    except TypeError as error:
        cause = str(error).partition(" was raised from")[0]
        raise InputError(f"{config.env} does not take these settings: {cause}. Remove that one.") from error
