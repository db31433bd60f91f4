"""Runs the agent loop, in which one policy plays one task, and records the trajectory."""

import asyncio
import inspect
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym

from repairgym.agents import policy as native_calls
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import ContextFull, Episode, Policy, Reply, as_reply
from repairgym.agents.threads import EpisodeThread
from repairgym.envs.actions import ActionError, parse_action
from repairgym.envs.base import StepResult
from repairgym.envs.repair import RepairEnv
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.harness.grading.grader import RULES_VERSION
from repairgym.harness.problem import problem_of
from repairgym.task import Task
from repairgym.trajectory import Ending, TestOutcome, Trajectory, Turn
from repairgym.verdict import Verdict

# The turns of an episode and its record, for the agent loop and for a search alike.


_CUT_OFF = "Your reply was cut off at the token limit, so keep it shorter."
_TESTS_KEPT = 20
_MESSAGE_CHARS = 2000


class PolicyOutput(NamedTuple):
    reply: Reply | None
    """None where the context is full."""
    seconds: float

    @property
    def action(self) -> str:
        assert self.reply
        if not self.reply.tool_calls:
            return self.reply.text
        # A server may close the JSON of a call that was cut off, and half a file must not be written.
        return "" if self.reply.cut_off else native_calls.as_action(self.reply.tool_calls)


@dataclass
class TrajectoryBuilder:
    """The policy's side of an episode under way. A search has one for each branch."""

    episode: Episode
    turns: list[Turn] = field(default_factory=list)
    waited: float = 0.0
    unanswered_seconds: float = 0.0

    @property
    def seconds(self) -> dict[str, float]:
        return {
            "policy": sum(turn.policy_seconds for turn in self.turns) + self.unanswered_seconds,
            "env": sum((turn.env_seconds for turn in self.turns), 0.0),
        }

    def spent_budget(self, config: EpisodeConfig) -> str | None:
        """Why the episode must stop, if it must. The env counts the steps."""
        if self.episode.tokens_left == 0:
            return "max_episode_tokens"
        most = config.episode_timeout
        if most and sum(self.seconds.values()) - self.waited >= most:
            return "episode_timeout"
        acted = [bool(turn.calls) for turn in self.turns[-config.max_idle_replies :]]
        return "idle" if self.episode.tools and acted == [False] * config.max_idle_replies else None

    async def ask(self, policy: Policy, thread: EpisodeThread) -> PolicyOutput:
        act, episode, started = policy.act, self.episode, time.perf_counter()
        try:
            answer = act(episode) if inspect.iscoroutinefunction(act) else await thread.run(act, episode)
            reply = as_reply(await answer if inspect.isawaitable(answer) else answer, policy)
        except ContextFull:
            self.unanswered_seconds = time.perf_counter() - started
            return PolicyOutput(None, self.unanswered_seconds)
        return PolicyOutput(reply, time.perf_counter() - started)

    def record(
        self, asked: PolicyOutput, observation: str, call_replies: Sequence[str], env_seconds: float
    ) -> Turn:
        """Add a reply, and what the env made of it."""
        episode, reply, action = self.episode, asked.reply, asked.action
        assert reply
        episode.add_reply(reply)
        calls = _calls_in(action) if episode.tools else []
        if reply.cut_off and episode.tools and not calls:
            observation = f"{_CUT_OFF} {observation}"
        if reply.tool_calls:
            episode.messages += native_calls.answers(episode.messages[-1], observation, call_replies)
        else:
            episode.messages.append({"role": "user", "content": observation})

        prompt_tokens, sampled_tokens = token_counts(reply)
        turn = Turn(
            action=None if action == reply.text else action,
            calls=calls,
            prompt_tokens=prompt_tokens,
            sampled_tokens=sampled_tokens,
            cut_off=reply.cut_off,
            policy_seconds=asked.seconds,
            env_seconds=env_seconds,
            questions=list(reply.questions),
        )
        self.turns.append(turn)
        self.waited += reply.waited_seconds
        if episode.tokens_left is not None:
            episode.tokens_left = max(0, episode.tokens_left - sampled_tokens)
        return turn


def token_counts(reply: Reply) -> tuple[int, int]:
    """Read, and sampled."""
    return len(reply.prompt_ids) or reply.prompt_tokens, len(reply.token_ids) or reply.sampled_tokens


def ending_of(result: StepResult, turns: Sequence[Turn], game: Any) -> Ending:
    _, reward, _, is_cut_short, info = result
    verdict: Verdict | None = getattr(game, "verdict", None)
    return Ending(
        outcome=info["outcome"],
        reward=reward,
        reward_terms=info["reward_terms"],
        similarity=info["similarity"],
        log_only=info.get("log_only", False),
        tampering=info.get("tampering", ""),
        reason=verdict.reason if verdict else "",
        stop_reason=info["stop_reason"],
        truncated=(is_cut_short and info["stop_reason"] != "idle") or any(x.cut_off for x in turns[-1:]),
    )


def trajectory_of(
    play: TrajectoryBuilder,
    task: Task,
    policy: Policy,
    version: int,
    game: Any,
    result: StepResult,
    seconds: dict[str, float],
) -> Trajectory:
    episode = play.episode
    return Trajectory(
        instance_id=task.instance_id,
        repo=task.project,
        sample=episode.sample,
        policy=policy.name,
        policy_version=version,
        is_reference=policy.is_reference,
        **dict(ending_of(result, play.turns, game)),
        patch=result[4]["patch"],
        **(summary_of_tests(game.verdict, game.task) if getattr(game, "verdict", None) else {}),
        rules_version=RULES_VERSION,
        timings={"reset": seconds["reset"], **play.seconds, **seconds},
        messages=episode.messages,
        turns=play.turns,
        tools=episode.tools,
        native_calls=policy.native_calls and bool(episode.tools),
        tokens=episode.tokens,
    )


def _calls_in(action: str) -> list[dict[str, Any]]:
    with suppress(ActionError):
        return [
            {"name": x.name, "arguments": {} if native_calls.is_too_deep(x.arguments) else x.arguments}
            for x in parse_action(action)
        ]
    return []


def summary_of_tests(verdict: Verdict, task: Task) -> dict[str, Any]:
    """Give the fields of a trajectory that tell of its tests."""
    targets, failing = dict.fromkeys(task.fail_to_pass), set(verdict.failing)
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
    return {"tests": tests, "test_counts": dict(counts)}


# The agent loop: one policy plays one task.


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
        game = EnvDriver(env, thread, reset_seconds=time.perf_counter() - started)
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
) -> TrajectoryBuilder:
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
    return TrajectoryBuilder(episode)


class EnvDriver:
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
