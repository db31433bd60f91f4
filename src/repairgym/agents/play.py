"""The turns of an episode and its record, for the agent loop and for a search alike."""

import inspect
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from repairgym.agents import native_calls
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import ContextFull, Episode, Policy, Reply, as_reply
from repairgym.agents.threads import EpisodeThread
from repairgym.envs.actions import ActionError, parse_action
from repairgym.envs.base import StepResult
from repairgym.harness.grading.grader import RULES_VERSION
from repairgym.task import Task
from repairgym.trajectory import Ending, TestOutcome, Trajectory, Turn
from repairgym.verdict import Verdict

_CUT_OFF = "Your reply was cut off at the token limit, so keep it shorter."
_TESTS_KEPT = 20
_MESSAGE_CHARS = 2000


class Asked(NamedTuple):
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
class Play:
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

    async def ask(self, policy: Policy, thread: EpisodeThread) -> Asked:
        act, episode, started = policy.act, self.episode, time.perf_counter()
        try:
            answer = act(episode) if inspect.iscoroutinefunction(act) else await thread.run(act, episode)
            reply = as_reply(await answer if inspect.isawaitable(answer) else answer, policy)
        except ContextFull:
            self.unanswered_seconds = time.perf_counter() - started
            return Asked(None, self.unanswered_seconds)
        return Asked(reply, time.perf_counter() - started)

    def record(self, asked: Asked, observation: str, call_replies: Sequence[str], env_seconds: float) -> Turn:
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
    play: Play,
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
