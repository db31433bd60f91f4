"""Runs the agent loop, in which one policy plays one task, and records the trajectory."""

import asyncio
import inspect
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym

from repairgym.actions import ActionError, is_unsafe_if_cut_off, parse_action
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import (
    ContextFull,
    Episode,
    Policy,
    Reply,
    as_reply,
    token_counts,
)
from repairgym.conversation import CUT_OFF, calls_as_action, is_too_deep, tool_messages
from repairgym.envs.base import TaskEnv
from repairgym.envs.toolset import ActionResult, fit_together
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.harness.grading.grader import RULES_VERSION
from repairgym.harness.problem import problem_of
from repairgym.runs.threads import EpisodeThread
from repairgym.task import Task
from repairgym.thoughts import PROMPT_END_TOKENS, split_thoughts
from repairgym.trajectory import Ending, TestOutcome, Trajectory, Turn
from repairgym.verdict import Verdict

# It stands in for the thought, whose own text could hold any tag.
_MOVED_THOUGHT = "<reasoning>The server sent this apart.</reasoning>\n"
_FEWEST_CHARS = 200
_TESTS_KEPT = 20
_MESSAGE_CHARS = 2000

_GymStep = tuple[str, SupportsFloat, bool, bool, dict[str, Any]]


class PolicyOutput(NamedTuple):
    """A policy's reply, the action that the env is given for it, and the seconds that it took."""

    reply: Reply
    action: str
    seconds: float
    tokenizer: Any = None
    """It counts the tokens of the answer, where the reply has a `room`."""


class VerbatimReply(Reply):
    """A reply whose text is given to the env as it is, because a program wrote it or a run stored it."""


def may_start_in_thought(reply: Reply, policy: Policy) -> bool:
    """Tell whether a reply's text may begin inside a thought that the chat template opened.

    The end of the prompt shows that, but a chat server does not reveal its prompt.
    """
    if reply.reasoning:
        return reply.reasoning.strip() == reply.text.strip()
    if (tokenizer := policy.tokenizer) is None or not reply.prompt_ids:
        return True
    return bool(split_thoughts(tokenizer.decode(reply.prompt_ids[-PROMPT_END_TOKENS:])).unclosed)


def action_of(reply: Reply, policy: Policy, *, has_tools: bool) -> str:
    """Work out what the env is given, from what only the policy knows about a reply."""
    text = reply.text
    if isinstance(reply, VerbatimReply):
        return text
    if reply.tool_calls:
        # A server may close the JSON of a call that was cut off, or take calls out of a thought.
        return "" if reply.cut_off else split_thoughts(text).unclosed or calls_as_action(reply.tool_calls)
    if not has_tools:
        is_moved = reply.reasoning.strip() and not may_start_in_thought(reply, policy)
        return _MOVED_THOUGHT + text if is_moved else text
    if reply.cut_off and is_unsafe_if_cut_off(text, may_start_in_thought=may_start_in_thought(reply, policy)):
        return ""
    return text


@dataclass
class TrajectoryBuilder:
    """Collects the messages and turns of an episode under way. A search has one for each branch."""

    episode: Episode
    config: EpisodeConfig
    turns: list[Turn] = field(default_factory=list)
    waited: float = 0.0
    unanswered_seconds: float = 0.0

    @property
    def seconds(self) -> dict[str, float]:
        return {
            "policy": sum(turn.policy_seconds for turn in self.turns) + self.unanswered_seconds,
            "env": sum((turn.env_seconds for turn in self.turns), 0.0),
        }

    def spent_budget(self) -> str | None:
        """Return the stop reason if a budget is spent. The env itself counts the steps."""
        config = self.config
        if self.episode.tokens_left == 0:
            return "max_episode_tokens"
        most = config.episode_timeout
        if most and sum(self.seconds.values()) - self.waited >= most:
            return "episode_timeout"
        acted = [bool(turn.calls) for turn in self.turns[-config.max_idle_replies :]]
        return "idle" if self.episode.tools and acted == [False] * config.max_idle_replies else None

    async def ask(self, policy: Policy, thread: EpisodeThread) -> PolicyOutput | None:
        """Ask the policy for its next reply, or return None if its context is full."""
        act, episode, started = policy.act, self.episode, time.perf_counter()
        try:
            answer = act(episode) if inspect.iscoroutinefunction(act) else await thread.run(act, episode)
            reply = as_reply(await answer if inspect.isawaitable(answer) else answer, policy)
        except ContextFull:
            self.unanswered_seconds = time.perf_counter() - started
            return None
        seconds = time.perf_counter() - started
        return PolicyOutput(
            reply, action_of(reply, policy, has_tools=bool(episode.tools)), seconds, policy.tokenizer
        )

    def record(self, output: PolicyOutput, result: ActionResult, env_seconds: float) -> Turn:
        """Add a reply and the env's answer to the episode, and return their turn."""
        episode, reply, action, observation = self.episode, output.reply, output.action, result.observation
        episode.add_reply(reply)
        calls = _calls_in(action) if episode.tools else []
        if reply.cut_off and episode.tools and not calls:
            observation = f"{CUT_OFF} {observation}"
        if reply.tool_calls:
            answers = tool_messages(episode.messages[-1], observation, result.call_replies)
        else:
            answers = [{"role": "user", "content": observation}]
        texts = [answer["content"] for answer in answers]
        fitted = _fitted(texts, self.config.max_observation_chars, reply.room, output.tokenizer)
        episode.messages += [answer | {"content": text} for answer, text in zip(answers, fitted, strict=True)]

        prompt_tokens, sampled_tokens = token_counts(reply)
        turn = Turn(
            action=None if action == reply.text else action,
            calls=calls,
            prompt_tokens=prompt_tokens,
            sampled_tokens=sampled_tokens,
            cut_off=reply.cut_off,
            policy_seconds=output.seconds,
            env_seconds=env_seconds,
            questions=list(reply.questions),
        )
        self.turns.append(turn)
        self.waited += reply.waited_seconds
        if episode.tokens_left is not None:
            episode.tokens_left = max(0, episode.tokens_left - sampled_tokens)
        return turn


def _fitted(texts: list[str], most_chars: int | None, room: int | None, tokenizer: Any) -> list[str]:
    """Cut the middle out of the answers to one reply, until they fit in characters and in tokens."""
    chars = min(total := sum(map(len, texts)), most_chars or total)
    while True:
        fitted = fit_together(texts, chars) if chars < total else texts
        if room is None or tokenizer is None or chars <= _FEWEST_CHARS * len(texts):
            return fitted
        tokens = sum(len(tokenizer.encode(x, add_special_tokens=False, verbose=False)) for x in fitted)
        if tokens <= room:
            return fitted
        chars = max(chars * room * 19 // (tokens * 20), _FEWEST_CHARS * len(texts))


async def play_episode(
    task: Task,
    sample: int,
    policy: Policy,
    config: EpisodeConfig,
    on_turn: Callable[[Turn], object] | None = None,
) -> Trajectory:
    """Play an episode to its end and return it graded. A failure raises, and the env is closed either way."""
    version, wrapped = policy.version, make_env(task, config)
    async with EpisodeThread(on_exit=wrapped.close) as thread:
        env, started = unwrap(wrapped), time.perf_counter()
        builder = await start_episode(wrapped, task, sample, policy, config, thread)
        reset_seconds = time.perf_counter() - started
        # The sandbox starts while the policy thinks. A plain policy shares the thread, and so would be
        # charged for the wait.
        sandbox_start = thread.start(_seconds_taken, env.start_sandbox)
        if not inspect.iscoroutinefunction(policy.act):
            await asyncio.wrap_future(sandbox_start)
        step: _GymStep
        while True:
            stop_reason = builder.spent_budget()
            output = None if stop_reason else await builder.ask(policy, thread)
            if not builder.turns:
                reset_seconds += await asyncio.wrap_future(sandbox_start)
            if output is None:
                step = await thread.run(env.finish, stop_reason or "context_full")
                break
            started = time.perf_counter()
            step = await thread.run(wrapped.step, output.action)
            tool_seconds = time.perf_counter() - started - env.grading_seconds
            observation, _, terminated, truncated, info = step
            result: ActionResult = info["action_result"]
            # A Gymnasium wrapper may have changed the observation.
            turn = builder.record(output, result._replace(observation=observation), tool_seconds)
            if on_turn:
                on_turn(turn)
            if terminated or truncated:
                break
    seconds = {"reset": reset_seconds, "grading": env.grading_seconds}
    return trajectory_of(builder, task, policy, version, env, step, seconds)


async def start_episode(
    wrapped: gym.Env[str, Any],
    task: Task,
    sample: int,
    policy: Policy,
    config: EpisodeConfig,
    thread: EpisodeThread,
) -> TrajectoryBuilder:
    """Reset the env and build the first prompt. No sandbox starts yet."""
    env = unwrap(wrapped)
    env.driven_by_loop = True
    seed = int(content_key(config.seed, task.instance_id, sample)[:8], 16)
    episode = Episode(task.instance_id, sample, seed, tokens_left=config.max_episode_tokens)
    episode.tools = list(env.tool_schemas)
    if policy.native_calls:
        env.use_native_calls()
    observation, _ = await thread.run(wrapped.reset, seed=seed, options={"instance_id": task.instance_id})
    episode.messages.append({"role": "system", "content": env.system_prompt})
    episode.messages.append({"role": "user", "content": observation})
    if policy.needs_problem:
        episode.problem = await thread.run(problem_of, task, config.backend or "auto", config.limits)
    return TrajectoryBuilder(episode, config)


def make_env(task: Task, config: EpisodeConfig) -> gym.Env[str, Any]:
    try:
        return gym.make(config.env, tasks=[task], **config.env_arguments())
    except gym.error.Error as error:
        raise InputError(
            f"`env` is {config.env!r}: {error} Give repairgym/Repair-v0 or repairgym/Patch-v0."
        ) from None
    except TypeError as error:
        cause = str(error).partition(" was raised from")[0]
        raise InputError(f"{config.env} does not take these settings: {cause}. Remove that one.") from error


def unwrap(wrapped: gym.Env[str, Any]) -> TaskEnv:
    """Return the `TaskEnv` inside any Gymnasium wrappers."""
    if not isinstance(env := wrapped.unwrapped, TaskEnv):
        raise InputError(
            f"{type(env).__name__} is not a repair env. Give repairgym/Repair-v0 or repairgym/Patch-v0."
        )
    return env


def ending_of(last_step: _GymStep, turns: Sequence[Turn], env: TaskEnv) -> Ending:
    _, reward, _, is_cut_short, info = last_step
    return Ending(
        outcome=info["outcome"],
        reward=float(reward),
        reward_terms=info["reward_terms"],
        similarity=info["similarity"],
        log_only=info["log_only"],
        tampering=info["tampering"],
        reason=env.verdict.reason if env.verdict else "",
        stop_reason=info["stop_reason"],
        truncated=(is_cut_short and info["stop_reason"] != "idle") or any(x.cut_off for x in turns[-1:]),
    )


def trajectory_of(
    builder: TrajectoryBuilder,
    task: Task,
    policy: Policy,
    version: int,
    env: TaskEnv,
    last_step: _GymStep,
    seconds: dict[str, float],
) -> Trajectory:
    episode = builder.episode
    return Trajectory(
        instance_id=task.instance_id,
        repo=task.project,
        sample=episode.sample,
        policy=policy.name,
        policy_version=version,
        is_reference=policy.is_reference,
        **dict(ending_of(last_step, builder.turns, env)),
        patch=last_step[-1]["patch"],
        script_only=bool(env.verdict and env.verdict.script_only),
        **(summary_of_tests(env.verdict, env.task) if env.verdict else {}),
        rules_version=RULES_VERSION,
        timings={"reset": seconds["reset"], **builder.seconds, **seconds},
        messages=episode.messages,
        turns=builder.turns,
        tools=episode.tools,
        native_calls=policy.native_calls and bool(episode.tools),
        tokens=episode.tokens,
    )


def _calls_in(action: str) -> list[dict[str, Any]]:
    with suppress(ActionError):
        return [
            {"name": x.name, "arguments": {} if is_too_deep(x.arguments) else x.arguments}
            for x in parse_action(action)
        ]
    return []


def summary_of_tests(verdict: Verdict, task: Task) -> dict[str, Any]:
    """Build the `tests` and `test_counts` fields of a trajectory."""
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


def _seconds_taken(work: Callable[[], None]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
