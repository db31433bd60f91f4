"""One-off prompts for any policy, from plain threads."""

import inspect
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.policy import ContextFull, Episode, Policy, Reply, as_reply
from repairgym.agents.specs import PolicySource, load_policy
from repairgym.agents.threads import LoopThread
from repairgym.errors import InputError, PolicyError
from repairgym.trajectory import Message

_FIRST_RETRY_SECONDS = 0.5


class Asker:
    """Loads its policy on first use. Threads may share it, and a pickled copy loads its own."""

    def __init__(self, policy_source: PolicySource, config: EpisodeConfig | None = None) -> None:
        if policy_source == "reference":
            raise InputError("The policy `reference` only replays fixes. Give a model, such as openai:MODEL.")
        self._source, self._config = policy_source, config or EpisodeConfig()
        self._lock = threading.Lock()
        self._policy: Policy | None = None
        self._loop: LoopThread | None = None

    @property
    def policy(self) -> Policy:
        with self._lock:
            if self._policy is None:
                self._policy = load_policy(self._source, (), self._config)
            return self._policy

    def ask(self, messages: Sequence[Message], *, seed: int) -> str:
        """The text of the answer, without the thoughts that a model put before it."""
        _, has_thought, answer = (text := self.reply(messages, seed=seed).text).partition("</think>")
        return answer.lstrip() if has_thought else text

    def reply(self, messages: Sequence[Message], *, seed: int) -> Reply:
        """The whole answer. A prompt that does not fit the context raises `InputError`."""
        for attempt in range(self._config.retries):
            try:
                return self._reply_once(messages, seed)
            except PolicyError:
                time.sleep(_FIRST_RETRY_SECONDS * 2**attempt)
        return self._reply_once(messages, seed)

    def close(self) -> None:
        """Release connections and threads. The next question opens them again."""
        with self._lock:
            loop, self._loop = self._loop, None
        if loop:
            try:
                loop.run(self.policy.aclose())
            finally:
                loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._config)

    def _reply_once(self, messages: Sequence[Message], seed: int) -> Reply:
        policy = self.policy
        with self._lock:
            loop = self._loop = self._loop or LoopThread()
        try:
            answer = policy.act(Episode("", seed=seed, messages=[dict(message) for message in messages]))
            return as_reply(loop.run(answer) if inspect.isawaitable(answer) else answer, policy)
        except ContextFull:
            raise InputError(f"The prompt is too long for {policy.name}. Use a longer context.") from None
