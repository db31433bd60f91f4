"""Implements the `openai:MODEL` policy, which sends chat messages to any OpenAI-style server."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.model_server import Address, Client, Failure
from repairgym.agents.policy import ContextFull, Episode, Policy, Reply
from repairgym.errors import SetupError
from repairgym.trajectory import Message

_KEY = "OPENAI_API_KEY"
_OPENAI = "https://api.openai.com/v1"
_TEXT_TOOLSETS = ("bash", "r2e-gym")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
# OpenAI's limit, and that of several other servers.
_MOST_LOGPROBS, _FEW_LOGPROBS = 20, 5


class OpenAIPolicy(Policy):
    def __init__(self, model: str, config: EpisodeConfig) -> None:
        self.name = f"openai:{model}"
        self.model, self._config = model, config
        by_default = "text" if config.toolset in _TEXT_TOOLSETS else "native"
        self.native_calls = (config.tool_calls or by_default) == "native"
        url = config.base_url or os.environ.get("OPENAI_BASE_URL")
        if not (url or os.environ.get(_KEY)):
            raise SetupError(f"{self.name} has no server. Give --base-url, or set {_KEY} to use OpenAI's.")
        self._client = Client(self.name, Address(url or _OPENAI, _KEY, config.extra_body), config)
        self._limit_field, self._takes_seed = "max_tokens", True
        self._most_logprobs = _MOST_LOGPROBS
        self._client.wait_for(self._check_server())

    async def act(self, episode: Episode) -> Reply:
        # Only the server can count tokens, so the newest observation is not in this yet.
        max_tokens = episode.token_budget(
            self._config.max_new_tokens, self._config.max_context, episode.state.get("used", 0)
        )
        started = time.monotonic()
        limit: int | None = max_tokens
        while True:
            body, refused_for = self._request(episode, limit), time.monotonic() - started
            try:
                (reply, thoughts, used), waited = await self._client.generate("chat/completions", body, _read)
                break
            except Failure as failure:
                if failure.is_context_full and limit is None:
                    raise episode.context_error("the server's context") from None
                if failure.is_context_full:
                    # Some servers refuse a limit that overshoots the context. Without one they fill it.
                    limit = None
                elif not self._adapt(failure, body):
                    raise self._client.explain(failure) from None
        episode.state["used"] = used
        if reply.tool_calls and thoughts:
            episode.state.setdefault("thoughts", {})[len(episode.messages)] = thoughts
        return replace(reply, waited_seconds=refused_for + waited)

    async def likeliest_next(self, messages: Sequence[Message]) -> tuple[dict[str, float], int]:
        """Return the log-probabilities of the likeliest first tokens, and the prompt's token count.

        There are none if the server gives none. A prompt that is too long raises `ContextFull`.
        """
        while True:
            body: dict[str, Any] = {"logprobs": True, "top_logprobs": self._most_logprobs}
            body |= self._request(Episode("", messages=list(messages)), 1)
            try:
                return (await self._client.generate("chat/completions", body, _read_likeliest))[0]
            except Failure as failure:
                if failure.is_context_full:
                    raise ContextFull from None
                if failure.status in (400, 403, 422) and "logprobs" in failure.text:
                    if body["top_logprobs"] != _MOST_LOGPROBS:
                        return {}, 0
                    if "top_logprobs" in self._config.extra_body:
                        raise self._client.explain(failure) from None
                    self._most_logprobs = _FEW_LOGPROBS
                elif not self._adapt(failure, body):
                    raise self._client.explain(failure) from None

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _check_server(self) -> None:
        """Find a wrong address or key before any image is built.

        The model's name is not checked, since servers' lists of models are often incomplete.
        """
        try:
            await self._client.probe("models")
        except Failure as failure:
            # A key may be allowed to sample, but not to list.
            if failure.is_unreachable or (failure.status == 401 and "scope" not in failure.text):
                raise

    def _request(self, episode: Episode, limit: int | None) -> dict[str, Any]:
        thoughts = episode.state.get("thoughts", {})
        body: dict[str, Any] = {
            "model": self.model,
            "messages": [_to_send(each) | thoughts.get(at, {}) for at, each in enumerate(episode.messages)],
            "temperature": self._config.temperature,
        }
        if limit:
            body[self._limit_field] = limit
        if self._takes_seed:
            body["seed"] = episode.turn_seed
        if self.native_calls and episode.tools:
            body["tools"] = episode.tools
        return body | self._config.extra_body

    def _adapt(self, failure: Failure, body: dict[str, Any]) -> bool:
        """Stop sending a field that this server does not know, and return whether there was one."""
        ours = body if failure.status in (400, 422) else {}
        if "max_tokens" in ours and "max_completion_tokens" in failure.text:
            self._limit_field = "max_completion_tokens"
        elif "seed" in ours and "seed" in failure.text:
            self._takes_seed = False
        else:
            return False
        return True


def _to_send(message: Message) -> Message:
    sent = {key: value for key, value in message.items() if key != "reasoning_content"}
    # Some servers refuse an empty message, even one that their own model wrote.
    if not message["content"]:
        sent["content"] = None if "tool_calls" in message else "(empty)"
    return sent


def _read_likeliest(answer: dict[str, Any]) -> tuple[dict[str, float], int]:
    first = ((answer["choices"][0].get("logprobs") or {}).get("content") or [{}])[0]
    # Several tokens may have one text. The likeliest of them is listed first.
    listed = {str(x["token"]): float(x["logprob"]) for x in reversed(first.get("top_logprobs") or ())}
    return listed, int((answer.get("usage") or {}).get("prompt_tokens") or 0)


def _read(answer: dict[str, Any]) -> tuple[Reply, dict[str, Any], int]:
    """Return the reply, its reasoning as the server wants it back, and the tokens of context now used."""
    choice, usage = answer["choices"][0], answer.get("usage") or {}
    message = choice["message"]
    content = message.get("content") or message.get("refusal") or ""
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    thoughts = {field: message[field] for field in _REASONING_FIELDS if message.get(field)}
    reply = Reply(
        content,
        cut_off=choice.get("finish_reason") in ("length", "model_length"),
        tool_calls=[{**call, "function": {**call["function"]}} for call in message.get("tool_calls") or ()],
        reasoning=next((text for text in thoughts.values() if isinstance(text, str)), ""),
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        sampled_tokens=int(usage.get("completion_tokens") or 0),
    )
    unseen = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    return reply, thoughts, reply.prompt_tokens + reply.sampled_tokens - unseen
