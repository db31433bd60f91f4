"""Implements the `openai:MODEL` policy, which sends chat messages to any OpenAI-style server.

It speaks Chat Completions until a server asks for the Responses API. Requests and answers are then
translated at the edge, so episodes have the same form under both.
"""

import json
import logging
import math
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.model_server import Address, Client, Failure, first_choice
from repairgym.agents.policy import ContextFull, Episode, Policy, Reply
from repairgym.errors import RepairGymError, SetupError
from repairgym.trajectory import Message

_KEY = "OPENAI_API_KEY"
_OPENAI = "https://api.openai.com/v1"
_CHAT, _RESPONSES = "chat/completions", "responses"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_CUT_OFF = ("length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
# OpenAI's limit, and that of several other servers.
_MOST_LOGPROBS, _FEW_LOGPROBS = 20, 5
_SHORTEST_LIMIT = 16
"""The Responses API refuses a lower limit on a reply's tokens."""
_NESTED_IN_RESPONSES = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}

_WANTS_RESPONSES = re.compile(
    r"""
      v1/responses | responses\ (api|endpoint) | chatCompletion\ operation\ does\ not\ work
    | not\ (supported\ in|accessible\ via)\ the\ \S*chat/completions
    """,
    re.VERBOSE | re.IGNORECASE,
)
_UNSUPPORTED = re.compile(r"unsupported|not support|\bonly\b|deprecated", re.IGNORECASE)

_FEWEST_CHARS_PER_TOKEN, _MOST_CHARS_PER_TOKEN = 2, 6
_SMALLEST_CONTEXT = 512
"""No server cuts a prompt down to fewer tokens."""
_PADDING_TOKENS = 256
_RECHECK_GROWTH = 1.25

_T = TypeVar("_T")

logger = logging.getLogger(__name__)


class _Answer(NamedTuple):
    reply: Reply
    used: int
    """The tokens of context that the conversation now takes."""
    thoughts: dict[str, Any]
    """The message's reasoning fields, as a chat server wants them back."""
    items: Sequence[dict[str, Any]] = ()
    """The output items, as the Responses API wants them back."""


class OpenAIPolicy(Policy):
    def __init__(self, model: str, config: EpisodeConfig) -> None:
        self.name = f"openai:{model}"
        self.model, self._config = model, config
        self.native_calls = config.prefers_native_calls
        url = config.base_url or os.environ.get("OPENAI_BASE_URL")
        if not (url or os.environ.get(_KEY)):
            raise SetupError(f"{self.name} has no server. Give --base-url, or set {_KEY} to use OpenAI's.")
        self._client = Client(self.name, Address(url or _OPENAI, _KEY, config.extra_body), config)
        # These are learned from the server's answers and refusals.
        self._path, self._limit_field = _CHAT, "max_tokens"
        self._refused: set[str] = set()
        self._needs_all_thoughts = self._gives_finish_reasons = False
        self._most_logprobs = _MOST_LOGPROBS
        self._trusted_chars, self._sees_tools = 0.0, False
        self._client.wait_for(self._check_server())

    async def act(self, episode: Episode) -> Reply:
        # Only the server can count tokens, so the newest observation is not in this yet.
        used = episode.state.get("used", 0)
        limit: int | None = episode.token_budget(self._config.max_new_tokens, self._config.max_context, used)
        started = time.monotonic()
        while True:
            try:
                answer, seconds = await self._generate(episode, limit, self._read)
                break
            except Failure as failure:
                if not failure.is_context_full:
                    raise self._explain(failure) from None
                if limit is None:
                    raise episode.context_error("the server's context") from None
                # Some servers refuse a limit that overshoots the context. Without one they fill it.
                limit = None
        if await self._was_truncated(episode, answer.reply.prompt_tokens):
            raise self._truncation_error(episode, answer.reply.prompt_tokens)
        await self._check_tools_arrive(episode, answer.reply)
        episode.state.update(used=answer.used, read=(len(episode.messages), answer.reply.prompt_tokens))
        for name, kept in (("thoughts", answer.thoughts), ("items", answer.items)):
            if kept:
                episode.state.setdefault(name, {})[len(episode.messages)] = kept
        return replace(answer.reply, waited_seconds=max(time.monotonic() - started - seconds, 0))

    async def likeliest_next(self, messages: Sequence[Message]) -> tuple[dict[str, float], int]:
        """Return the log-probabilities of the likeliest first tokens, and the prompt's token count.

        There are none if the server gives none. A prompt that is too long raises `ContextFull`.
        """
        episode = Episode("", messages=list(messages))
        # The models that need the Responses API are reasoning models, which give no log-probabilities.
        while self._path == _CHAT:
            most = self._most_logprobs
            try:
                (listed, tokens), _ = await self._generate(
                    episode, 1, self._read_likeliest, logprobs=True, top_logprobs=most
                )
            except Failure as failure:
                if failure.is_context_full:
                    raise ContextFull from None
                if failure.status not in (400, 403, 422) or "logprobs" not in failure.text:
                    raise self._explain(failure) from None
                if self._config.extra_body.get("top_logprobs", most) != _MOST_LOGPROBS:
                    break
                if "top_logprobs" in self._config.extra_body:
                    raise self._explain(failure) from None
                self._most_logprobs = _FEW_LOGPROBS
            else:
                if await self._was_truncated(episode, tokens):
                    raise ContextFull
                return listed, tokens
        return {}, 0

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _check_server(self) -> None:
        """Find a wrong address or key before any image is built.

        The model's name is not checked, since servers' lists of models are often incomplete. A key may be
        good for sampling but not for listing, so a one-token completion decides on one that was refused.
        """
        for path, body in (("models", None), (_CHAT, self._request(_greeting(), 1))):
            try:
                return await self._client.probe(path, body)
            except Failure as failure:
                if failure.is_unreachable or (body and failure.status == 401):
                    raise
                if failure.status != 401:
                    break
        return None

    async def _generate(
        self, episode: Episode, limit: int | None, read: Callable[[dict[str, Any]], _T], **chat_fields: Any
    ) -> tuple[_T, float]:
        """Request a reply in the form that the server takes, and return it with the seconds that it took."""
        while True:
            path, body, started = self._path, self._request(episode, limit), time.monotonic()
            try:
                if path == _CHAT:
                    result, lost = await self._client.generate(path, chat_fields | body, read)
                else:
                    result, lost = await self._client.generate(path, body, lambda x: read(_as_completion(x)))
                return result, time.monotonic() - started - lost
            except Failure as failure:
                if failure.is_context_full or not self._adapt(failure, body):
                    raise

    def _request(self, episode: Episode, limit: int | None) -> dict[str, Any]:
        tools = episode.tools if self.native_calls else []
        body: dict[str, Any] = {"model": self.model, "temperature": self._config.temperature}
        extra: dict[str, Any] = dict(self._config.extra_body)
        if self._path == _CHAT:
            body |= {"messages": self._messages(episode, bool(tools)), "seed": episode.turn_seed}
            options = self._config.template_options
            optional = {"tools": tools, self._limit_field: limit, "chat_template_kwargs": options}
        else:
            body |= {"input": _as_input(episode), "store": False, "include": ["reasoning.encrypted_content"]}
            optional = {
                # A strict tool, which is the default here, would have no optional arguments.
                "tools": [{"type": "function", "strict": False, **tool["function"]} for tool in tools],
                "max_output_tokens": limit and max(limit, _SHORTEST_LIMIT),
            }
            for field, (group, name) in _NESTED_IN_RESPONSES.items():
                if field in extra:
                    extra[group] = {name: extra.pop(field), **extra.get(group, {})}
        body |= {field: value for field, value in optional.items() if value}
        return {field: value for field, value in body.items() if field not in self._refused} | extra

    def _messages(self, episode: Episode, has_tools: bool) -> list[Message]:
        """Write the history for a chat server. Thoughts go back where they may lead up to a call."""
        thoughts, messages = episode.state.get("thoughts", {}), []
        for at, message in enumerate(episode.messages):
            sent = {key: value for key, value in message.items() if key != "reasoning_content"}
            # Some servers refuse an empty message, even one that their own model wrote.
            if not message["content"]:
                sent["content"] = None if "tool_calls" in message else "(empty)"
            if self._needs_all_thoughts and message["role"] == "assistant":
                sent["reasoning_content"] = ""
            if self._needs_all_thoughts or has_tools or "tool_calls" in message:
                sent |= thoughts.get(at, {})
            messages.append(sent)
        return messages

    def _adapt(self, failure: Failure, body: dict[str, Any]) -> bool:
        """Change later requests as a refusal of `body` asks, and return whether there was a change."""
        said, messages = failure.message, body.get("messages")
        if messages is not None and failure.status in (400, 404, 422) and _WANTS_RESPONSES.search(said):
            self._path = _RESPONSES
        elif failure.status not in (400, 422):
            return False
        elif "max_tokens" in body and "max_completion_tokens" in failure.text:
            self._limit_field = "max_completion_tokens"
        elif "temperature" in body and "temperature" in said.lower() and _UNSUPPORTED.search(said):
            if body["temperature"] != 1 and "temperature" not in self._refused:
                logger.warning(
                    "%s takes no temperature of %s, so its own applies.", self.name, body["temperature"]
                )
            self._refused.add("temperature")
        elif "reasoning_content" in said and any(
            each["role"] == "assistant" and "reasoning_content" not in each for each in messages or ()
        ):
            self._needs_all_thoughts = True
        elif "seed" in body and "seed" in failure.text:
            self._refused.add("seed")
        else:
            return False
        return True

    def _explain(self, failure: Failure) -> RepairGymError:
        if self._path == _RESPONSES and failure.status in (404, 405, 501) and not self._client.has_answered:
            advice = 'The model asked for /responses. Use a server that has it, or set `tool_calls = "text"`.'
            return self._client.explain(failure, advice)
        return self._client.explain(failure)

    def _read(self, answer: dict[str, Any]) -> _Answer:
        choice, usage = first_choice(answer), answer.get("usage") or {}
        message, reason = choice["message"], str(choice.get("finish_reason") or "").lower()
        content = message.get("content") or message.get("refusal") or ""
        thought_in_parts = ""
        if not isinstance(content, str):
            thought_in_parts = "".join(_thought_in(x) for x in content if x.get("type") == "thinking")
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        thoughts = {x: message[x] for x in _REASONING_FIELDS if message.get(x) or message.get(x) == ""}
        reply = Reply(
            content,
            cut_off=reason in _CUT_OFF,
            tool_calls=[{**x, "function": {**x["function"]}} for x in message.get("tool_calls") or ()],
            reasoning=next((x for x in thoughts.values() if x and isinstance(x, str)), thought_in_parts),
            prompt_tokens=_prompt_tokens(answer),
            sampled_tokens=int(usage.get("completion_tokens") or 0),
        )
        unseen = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
        # Some servers give whole calls no finish reason, but half a call shows a stream that broke off.
        if not (reason or all(map(_is_whole, reply.tool_calls))):
            raise Failure(200, "the reply has half a call and no finish reason")
        if not reply.tool_calls:
            has_text = bool(content.strip())
            if not reason and (self._gives_finish_reasons or not has_text):
                raise Failure(200, "the reply has no finish reason")
            # Ending a turn at once takes a token, and some servers count thoughts only in the total.
            spent = (
                reply.sampled_tokens or unseen or int(usage.get("total_tokens") or 0) > reply.prompt_tokens
            )
            has_thought = reply.reasoning.strip() or thoughts.get("reasoning_details")
            has_sampled = spent or has_thought or (reply.cut_off and not usage)
            if not has_text and (reason == "tool_calls" or not has_sampled):
                raise Failure(200, "the reply is empty")
        self._gives_finish_reasons |= bool(reason)
        used = reply.prompt_tokens + max(reply.sampled_tokens - unseen, 0)
        return _Answer(reply, used, thoughts, answer.get("items", ()))

    def _read_likeliest(self, answer: dict[str, Any]) -> tuple[dict[str, float], int]:
        first = ((first_choice(answer).get("logprobs") or {}).get("content") or [{}])[0]
        # Several tokens may have one text. The likeliest of them is listed first.
        listed = {str(x["token"]): float(x["logprob"]) for x in reversed(first.get("top_logprobs") or ())}
        return listed, _prompt_tokens(answer) if listed else self._read(answer).reply.prompt_tokens

    async def _was_truncated(self, episode: Episode, tokens: int) -> bool:
        """Find out whether the server cut the prompt down to `tokens` and said nothing, as Ollama does.

        A low count alone proves little, since templates drop old thoughts. So the prompt is sent again with
        padding in the first user message, which is the first to be dropped: a whole prompt must then grow.
        """
        known, tokens_before = episode.state.get("read", (0, 0))
        chars: float = _shown_chars(episode.messages)
        least = tokens_before + _shown_chars(episode.messages[known:]) / _MOST_CHARS_PER_TOKEN
        if not _SMALLEST_CONTEXT <= tokens < least or chars <= self._trusted_chars:
            return False
        messages = [dict(message) for message in episode.messages]
        next((x for x in messages if x["role"] == "user"), messages[-1])["content"] += (
            " pad" * _PADDING_TOKENS
        )
        if 0 < await self._count(replace(episode, messages=messages)) < tokens + _PADDING_TOKENS / 2:
            if await self._count(_greeting()) < tokens:
                return True
            chars = math.inf  # The server's counts have nothing to do with the prompt.
        self._trusted_chars = max(self._trusted_chars, chars * _RECHECK_GROWTH)
        return False

    async def _check_tools_arrive(self, episode: Episode, reply: Reply) -> None:
        """Before an episode first ends as idle, find out whether the chat template leaves the tools out."""
        self._sees_tools |= bool(reply.tool_calls)
        is_due = self.native_calls and episode.tools and episode.turn + 1 == self._config.max_idle_replies
        if self._sees_tools or not is_due:
            return
        # A server whose counts are made up gives the longer prompt the same count.
        bare = await self._count(_greeting())
        if (
            0 < bare < reply.prompt_tokens
            and await self._count(replace(_greeting(), tools=episode.tools)) == bare
        ):
            raise SetupError(
                f"{self.name}: the server drops the tools, since the model's chat template has no place "
                'for them. Set `tool_calls = "text"`.'
            )
        self._sees_tools = True

    async def _count(self, episode: Episode) -> int:
        """Have the server count a prompt's tokens. The count is 0 if it refuses the prompt."""

        def read(answer: dict[str, Any]) -> int:
            return self._read(answer).reply.prompt_tokens

        try:
            return (await self._generate(episode, _SHORTEST_LIMIT, read))[0]
        except Failure as failure:
            if failure.is_retryable:
                raise self._explain(failure) from None
            return 0

    def _truncation_error(self, episode: Episode, tokens: int) -> Exception:
        """Tell a prompt that may have outgrown `max_context` from a server whose context is smaller."""
        known, _ = episode.state.get("read", (0, 0))
        added = _shown_chars(episode.messages[known:]) / _FEWEST_CHARS_PER_TOKEN
        if episode.state.get("used", 0) + added + _PADDING_TOKENS >= self._config.max_context:
            return episode.context_error("the server's context")
        return SetupError(
            f"{self.name}: the server cut a prompt down to {tokens} tokens, so the model lost part of it. "
            f"Give the server a context of at least `max_context` ({self._config.max_context}), "
            "as with OLLAMA_CONTEXT_LENGTH, or lower `max_context`."
        )


def _greeting() -> Episode:
    return Episode("", messages=[{"role": "user", "content": "Hi."}])


def _thought_in(part: dict[str, Any]) -> str:
    """Return the text of a `thinking` part, which Mistral divides into parts again."""
    thought = part.get("thinking") or ""
    return thought if isinstance(thought, str) else "".join(each.get("text", "") for each in thought)


def _is_whole(call: Mapping[str, Any]) -> bool:
    arguments = call["function"].get("arguments")
    try:
        if arguments and isinstance(arguments, str):
            json.loads(arguments, strict=False)
    except ValueError:
        return False
    return bool(call["function"].get("name"))


def _prompt_tokens(answer: dict[str, Any]) -> int:
    return int((answer.get("usage") or {}).get("prompt_tokens") or 0)


def _shown_chars(messages: Sequence[Message]) -> int:
    """Count the characters outside the model's own replies, which no chat template leaves out."""
    return sum(len(message["content"] or "") for message in messages if message["role"] != "assistant")


def _as_input(episode: Episode) -> list[dict[str, Any]]:
    """Write the history as input items of the Responses API."""
    items: list[dict[str, Any]] = []
    for at, message in enumerate(episode.messages):
        role, text = message["role"], message["content"]
        # The history's calls are the repaired ones, whose ids the results carry.
        calls = [
            {"type": "function_call", "call_id": call["id"], **call["function"]}
            for call in message.get("tool_calls", ())
        ]
        if role == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": text})
        elif output := episode.state.get("items", {}).get(at):
            items += [item | calls.pop(0) if item["type"] == "function_call" else item for item in output]
        else:
            items += [{"role": role, "content": text or "(empty)"}] if text or not calls else []
            items += calls
    return items


def _as_completion(response: dict[str, Any]) -> dict[str, Any]:
    """Translate an answer of the Responses API to a chat completion, with the `items` to send back."""
    status, output, usage = response.get("status"), response["output"], response.get("usage")
    reason = (response.get("incomplete_details") or {}).get("reason") if status == "incomplete" else "stop"
    if status not in ("completed", "incomplete") or reason not in ("stop", "content_filter", *_CUT_OFF):
        raise Failure(200, f"the response is {status}: {response.get('incomplete_details') or 'no details'}")
    said, thought, called = (
        [item for item in output if item["type"] == kind]
        for kind in ("message", "reasoning", "function_call")
    )
    texts = ["".join(x.get("text") or x.get("refusal") or "" for x in item["content"]) for item in said]
    thoughts = [x["text"] for item in thought for x in item.get("content") or item.get("summary") or ()]
    message = {
        "content": "\n\n".join(filter(None, texts)),
        "reasoning": "\n\n".join(thoughts) or None,
        "tool_calls": [
            {"id": x.get("call_id"), "function": {"name": x["name"], "arguments": x["arguments"]}}
            for x in called
        ],
    }
    items = list(output)
    # The server refuses a thought that nothing follows, as in a reply that was cut off.
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    # It has stored nothing, so it also refuses a thought that is only an id, and the items tied to one.
    is_whole = all(item.get("encrypted_content") or item.get("content") for item in thought)
    return {
        "choices": [{"message": message, "finish_reason": reason}],
        "items": items if is_whole else (),
        "usage": usage
        and {
            "prompt_tokens": usage.get("input_tokens"),
            "completion_tokens": usage.get("output_tokens"),
            "completion_tokens_details": usage.get("output_tokens_details"),
        },
    }
