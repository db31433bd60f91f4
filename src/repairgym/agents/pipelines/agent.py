"""A pipeline as a policy: it works out a patch aside, and then makes it with the episode's tools."""

import asyncio
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Collection, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import replace

from repairgym.agents.abandoning import abandonable
from repairgym.agents.asking import Asker
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.pipelines.solving import solve
from repairgym.agents.play import token_counts
from repairgym.agents.policy import Episode, Policy, Reply, as_reply
from repairgym.agents.reference import replay_actions
from repairgym.agents.threads import EpisodeThread
from repairgym.envs.actions import ActionError, parse_action
from repairgym.envs.toolset import MAX_CALLS
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.patches.changes import FileChange
from repairgym.trajectory import Message, Question


class PipelinePolicy(Policy):
    needs_problem = True

    def __init__(self, method: str, model: Policy, config: EpisodeConfig) -> None:
        if model.is_reference or model.needs_problem:
            raise InputError(
                f"{method}: cannot run on {model.name}. Give a model, as in {method}:openai:MODEL."
            )
        if "Patch-v0" in config.env:
            raise InputError(f"{method}: finds the files itself. Remove `env`, to play repairgym/Repair-v0.")
        self.name, self.version = f"{method}:{model.name}", model.version
        self._method, self._model, self._config = method, model, config

    async def act(self, episode: Episode) -> str | Reply:
        if episode.turn:
            return str(episode.state["actions"][episode.turn])
        if not (problem := episode.problem):
            raise InputError(f"{self.name} only plays episodes. Give {self._model.name} here.")
        config = self._config
        model = _Recorded(self._model, episode, config)
        # A failed episode is played again whole, and a budget is spent in an order that repeats.
        own = config.model_copy(update={"retries": 0, "seed": episode.turn_seed})
        asker = Asker(model, own, in_turn=episode.tokens_left is not None)
        async with EpisodeThread(on_exit=asker.close) as thread, abandonable(problem) as shown:
            try:
                patch = await thread.run(solve, self._method, shown, asker, config)
            finally:
                model.stop()
        tools = {schema["function"]["name"] for schema in episode.tools}
        episode.state["actions"] = actions = _actions(problem.changes(patch), tools)
        return model.reply_with(actions[0])

    async def aclose(self) -> None:
        await self._model.aclose()


def _actions(changes: Sequence[FileChange], tools: Collection[str]) -> list[str]:
    """One action where that can be, so that no budget ends the episode with half of the patch made."""
    for chosen in (tools, {*tools} - {"edit", "file_editor"}):
        with suppress(ActionError, InputError):
            actions = replay_actions(changes, chosen)
            calls = [call for action in actions for call in parse_action(action)]
            if len(calls) <= MAX_CALLS and parse_action(joined := "\n".join(actions)) == calls:
                return [joined]
    return replay_actions(changes, tools)


class _Recorded(Policy):
    """The model as one episode's pipeline sees it. Once a budget is spent, it answers with nothing."""

    def __init__(self, model: Policy, episode: Episode, config: EpisodeConfig) -> None:
        self.name, self._model, self._episode = model.name, model, episode
        self.max_context: int = getattr(model, "max_context", config.max_context)
        self._loop = asyncio.get_running_loop()
        self._deadline = time.monotonic() + (config.episode_timeout or math.inf)
        self._lock = threading.Lock()
        self._asked: list[tuple[list[Message], int, Reply]] = []
        self._pending: list[Future[str | Reply]] = []
        self._prompt_tokens = self._sampled_tokens = 0
        self._waited = 0.0
        self._is_stopped = self._is_spent = False

    def act(self, episode: Episode) -> Reply:
        budget = self._episode.tokens_left
        left = None if budget is None else budget - self._sampled_tokens
        if self._is_stopped:
            raise CancelledError
        if (left is not None and left <= 0) or time.monotonic() > self._deadline + self._waited:
            self._is_spent = True
            return Reply("")
        waited = self._waited
        own = replace(episode, instance_id=self._episode.instance_id, sample=self._episode.sample)
        answer = self._model.act(replace(own, tokens_left=left))
        reply = as_reply(self._wait_for(answer) if inspect.isawaitable(answer) else answer, self._model)
        read, sampled = token_counts(reply)
        with self._lock:
            self._asked.append((episode.messages, episode.seed, reply))
            self._prompt_tokens += read
            self._sampled_tokens += sampled
            self._waited = max(self._waited, waited + reply.waited_seconds)  # Waits may overlap.
        return reply

    def _wait_for(self, answer: Awaitable[str | Reply]) -> str | Reply:
        """On the rollout's own loop, whose connections all episodes share."""

        async def wait() -> str | Reply:
            return await answer

        with self._lock:
            self._pending.append(future := asyncio.run_coroutine_threadsafe(wait(), self._loop))
            if self._is_stopped:
                future.cancel()
        return future.result()

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for future in self._pending:
                future.cancel()

    def reply_with(self, action: str) -> Reply:
        """Answers to the same prompt are kept together, since a prompt may hold whole files."""
        questions = {content_key(x): Question(messages=x, answers=[]) for x, _, _ in self._asked}
        for messages, _, reply in sorted(self._asked, key=lambda asked: asked[1]):
            thoughts = f"<think>{reply.reasoning}</think>" if reply.reasoning else ""
            questions[content_key(messages)].answers.append(thoughts + reply.text)
        return Reply(
            action,
            cut_off=self._is_spent,
            questions=list(questions.values()),
            prompt_tokens=self._prompt_tokens,
            sampled_tokens=self._sampled_tokens,
            waited_seconds=self._waited,
        )
