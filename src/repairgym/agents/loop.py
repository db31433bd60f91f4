"""The agent loop: one policy plays one task."""

import asyncio
import inspect
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import gymnasium as gym

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import ContextFull, Episode, Policy, Reply
from repairgym.envs.actions import ActionError, parse_action
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.task import Task
from repairgym.trajectory import Trajectory


async def play_episode(task: Task, sample: int, policy: Policy, config: EpisodeConfig) -> Trajectory:
    """Play to the end and return the graded episode. A failure raises, and the env is closed either way."""
    seed = int(content_key(config.seed, task.instance_id, sample)[:8], 16)
    version = policy.version
    env = make_env(task, config)
    game: Any = env.unwrapped
    async with _EpisodeThread(on_exit=env.close) as thread:
        options = {"instance_id": task.instance_id}
        observation, info = await thread.run("reset", env.reset, seed=seed, options=options)
        episode = Episode(task.instance_id, sample, seed, tools=list(game.tool_schemas))
        episode.messages.append({"role": "system", "content": game.system_prompt})
        episode.messages.append({"role": "user", "content": observation})

        terminated, idle_replies, out_of_budget = False, 0, False
        while not (terminated or out_of_budget):
            try:
                reply = _as_reply(await thread.run("policy", policy.act, episode), policy)
            except ContextFull:
                _, reward, _, _, info = await thread.run("env", game.finish, "context_full")
                out_of_budget = True
                break
            episode.add_reply(reply)
            observation, reward, terminated, out_of_budget, info = await thread.run(
                "env", env.step, reply.text
            )
            episode.messages.append({"role": "user", "content": observation})

            idle_replies = idle_replies + 1 if episode.tools and not _has_call(reply.text) else 0
            if idle_replies == config.max_idle_replies and not (terminated or out_of_budget):
                _, reward, _, _, info = await thread.run("env", game.finish, "idle")
                terminated = True

    return Trajectory(
        instance_id=task.instance_id,
        sample=sample,
        policy=policy.name,
        policy_version=version,
        is_reference=policy.is_reference,
        outcome=info["outcome"],
        reward=reward,
        reward_terms=info["reward_terms"],
        similarity=info["similarity"],
        log_only=info.get("log_only", False),
        patch=info["patch"],
        stop_reason=info["stop_reason"],
        truncated=out_of_budget or reply.cut_off,
        timings=thread.seconds,
        messages=episode.messages,
        tools=episode.tools,
        tokens=episode.tokens,
    )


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


def _as_reply(answer: object, policy: Policy) -> Reply:
    if isinstance(answer, str):
        return Reply(answer)
    if isinstance(answer, Reply):
        return answer
    raise InputError(
        f"{policy.name} returned {type(answer).__name__}. Return the action as a str or a Reply."
    )


def _has_call(action: str) -> bool:
    try:
        return bool(parse_action(action))
    except ActionError:
        return False


class _EpisodeThread:
    """Runs an episode's blocking calls in order, so that no episode waits for another, and times them."""

    def __init__(self, on_exit: Callable[[], object]) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._on_exit = on_exit
        self._thread = ThreadPoolExecutor(1, "repairgym-episode")

    async def run(self, phase: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = await asyncio.wrap_future(self._thread.submit(function, *args, **kwargs))
        if inspect.isawaitable(result):
            result = await result
        self.seconds[phase] += time.perf_counter() - started
        return result

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # Queued behind any call that a cancelled episode left running, and never cancelled itself.
        exited = self._thread.submit(self._on_exit)
        self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(exited))
