"""The agent loop: one policy plays one task."""

import inspect
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym

from repairgym.agents import native_calls
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import ContextFull, Episode, Policy, Reply, as_reply
from repairgym.agents.threads import EpisodeThread
from repairgym.envs.actions import ActionError, parse_action
from repairgym.envs.base import StepResult
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.task import Task
from repairgym.trajectory import TestOutcome, Trajectory, Turn
from repairgym.verdict import Verdict

_CUT_OFF = "Your reply was cut off at the token limit, so keep it shorter."
_TESTS_KEPT = 20
_MESSAGE_CHARS = 2000


async def play_episode(
    task: Task,
    sample: int,
    policy: Policy,
    config: EpisodeConfig,
    on_turn: Callable[[Turn], object] | None = None,
) -> Trajectory:
    """Play to the end and return the graded episode. A failure raises, and the env is closed either way."""
    seed = int(content_key(config.seed, task.instance_id, sample)[:8], 16)
    version = policy.version
    env = make_env(task, config)
    episode = Episode(task.instance_id, sample, seed, tokens_left=config.max_episode_tokens)
    async with EpisodeThread(on_exit=env.close) as thread:
        play = _Play(env, policy, episode, thread)
        await play.reset()
        while not play.ending:
            if reason := play.spent_budget(config):
                await play.finish(reason)
            elif (turn := await play.take_turn()) and on_turn:
                on_turn(turn)

    _, reward, _, is_cut_short, info = play.ending
    is_cut_short = is_cut_short and info["stop_reason"] != "idle"
    return Trajectory(
        instance_id=task.instance_id,
        repo=task.project,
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
        **_test_results(play.game),
        stop_reason=info["stop_reason"],
        truncated=is_cut_short or any(turn.cut_off for turn in play.turns[-1:]),
        timings=play.seconds,
        messages=episode.messages,
        turns=play.turns,
        tools=episode.tools,
        native_calls=policy.native_calls and bool(episode.tools),
        tokens=episode.tokens,
    )


class _Play:
    """An episode under way."""

    def __init__(
        self, env: gym.Env[str, str], policy: Policy, episode: Episode, thread: EpisodeThread
    ) -> None:
        self._env, self._policy, self._episode, self._thread = env, policy, episode, thread
        self.game: Any = env.unwrapped
        self.turns: list[Turn] = []
        self.seconds = dict.fromkeys(("reset", "policy", "env", "grading"), 0.0)
        self.ending: StepResult | None = None
        self._waited = 0.0

    async def reset(self) -> None:
        episode = self._episode
        episode.tools = list(self.game.tool_schemas)
        if self._policy.native_calls and episode.tools:
            self.game.use_native_calls()
        options = {"instance_id": episode.instance_id}
        started = time.perf_counter()
        observation, _ = await self._thread.run(self._env.reset, seed=episode.seed, options=options)
        self.seconds["reset"] = time.perf_counter() - started
        episode.messages.append({"role": "system", "content": self.game.system_prompt})
        episode.messages.append({"role": "user", "content": observation})

    def spent_budget(self, config: EpisodeConfig) -> str | None:
        """Why the episode must stop, if it must. The env counts the steps."""
        if self._episode.tokens_left == 0:
            return "max_episode_tokens"
        seconds = self.seconds["policy"] + self.seconds["env"] - self._waited
        if config.max_episode_seconds and seconds >= config.max_episode_seconds:
            return "max_episode_seconds"
        acted = [bool(turn.calls) for turn in self.turns[-config.max_idle_replies :]]
        return "idle" if self._episode.tools and acted == [False] * config.max_idle_replies else None

    async def finish(self, reason: str) -> None:
        started = time.perf_counter()
        self.ending = await self._thread.run(self.game.finish, reason)
        self.seconds["grading"] = time.perf_counter() - started

    async def take_turn(self) -> Turn | None:
        episode, started = self._episode, time.perf_counter()
        try:
            reply = await self._ask()
        except ContextFull:
            self.seconds["policy"] += time.perf_counter() - started
            await self.finish("context_full")
            return None
        policy_seconds = time.perf_counter() - started
        episode.add_reply(reply)
        action = _action(reply)
        observation, env_seconds = await self._step(action)
        calls = _calls_in(action) if episode.tools else []
        if reply.cut_off and episode.tools and not calls:
            observation = f"{_CUT_OFF} {observation}"
        if reply.tool_calls:
            replies = getattr(self.game, "call_replies", [])
            episode.messages += native_calls.answers(episode.messages[-1], observation, replies)
        else:
            episode.messages.append({"role": "user", "content": observation})

        turn = Turn(
            action=None if action == reply.text else action,
            calls=calls,
            prompt_tokens=len(reply.prompt_ids) or reply.prompt_tokens,
            sampled_tokens=len(reply.token_ids) or reply.sampled_tokens,
            cut_off=reply.cut_off,
            policy_seconds=policy_seconds,
            env_seconds=env_seconds,
        )
        self.turns.append(turn)
        self.seconds["policy"] += policy_seconds
        self.seconds["env"] += env_seconds
        self._waited += reply.waited_seconds
        if episode.tokens_left is not None:
            episode.tokens_left = max(0, episode.tokens_left - turn.sampled_tokens)
        return turn

    async def _ask(self) -> Reply:
        act, episode = self._policy.act, self._episode
        answer = act(episode) if inspect.iscoroutinefunction(act) else await self._thread.run(act, episode)
        return as_reply(await answer if inspect.isawaitable(answer) else answer, self._policy)

    async def _step(self, action: str) -> tuple[str, float]:
        """The observation, and the seconds that the tools took."""
        started = time.perf_counter()
        result = await self._thread.run(self._env.step, action)
        observation, _, terminated, truncated, _ = result
        seconds = time.perf_counter() - started
        if terminated or truncated:
            self.ending = result
            # An env without tools does nothing but grade.
            self.seconds["grading"] = getattr(self.game, "grading_seconds", seconds)
        return observation, seconds - self.seconds["grading"]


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


def _action(reply: Reply) -> str:
    if not reply.tool_calls:
        return reply.text
    # A server may close the JSON of a call that was cut off, and half a file must not be written.
    return "" if reply.cut_off else native_calls.as_action(reply.tool_calls)


def _calls_in(action: str) -> list[dict[str, Any]]:
    with suppress(ActionError):
        return [
            {"name": x.name, "arguments": {} if native_calls.is_too_deep(x.arguments) else x.arguments}
            for x in parse_action(action)
        ]
    return []


def _test_results(game: Any) -> dict[str, Any]:
    verdict: Verdict | None = getattr(game, "verdict", None)
    if verdict is None:
        return {}
    targets, failing = dict.fromkeys(game.task.fail_to_pass), set(verdict.failing)
    ran = sorted((name for name in targets if name in verdict.tests), key=lambda name: name not in failing)
    broken = [name for name in verdict.failing if name in verdict.tests and name not in targets]
    tests = [
        TestOutcome(
            name=name,
            status=verdict.tests[name].status,
            message=verdict.tests[name].message[:_MESSAGE_CHARS],
            is_target=name in targets,
        )
        for name in ran[:_TESTS_KEPT] + broken[:_TESTS_KEPT]
    ]
    counts = Counter(result.status for result in verdict.tests.values())
    return {"reason": verdict.reason, "tests": tests, "test_counts": dict(counts)}
