"""Defines what a policy sees and what it answers, with OpenAI-style tool calls."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from repairgym.envs.actions import format_call
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.harness.problem import Problem
from repairgym.trajectory import Message, Question, TokenSequence

NOT_RUN = "This call was not run."
_MAX_DEPTH = 64
_INVALID_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


@dataclass(frozen=True)
class Reply:
    """An action, with the tokens behind it where the policy knows them."""

    text: str
    prompt_ids: Sequence[int] = ()
    """Every token that the model read before it replied."""
    token_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    """The log-probability of each of `token_ids`."""
    _: KW_ONLY
    cut_off: bool = False
    """A token limit ended the reply."""
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """Native calls in OpenAI's form. Where there are any, they are the action and `text` is not."""
    reasoning: str = ""
    """Reasoning that the server returned apart from `text`."""
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    """This and `prompt_tokens` are for a policy that knows counts but no token ids."""
    waited_seconds: float = 0.0
    """Time spent in a queue or on a failing server, which `episode_timeout` leaves out."""
    questions: Sequence[Question] = ()
    """What a pipeline asked its model on the way to this reply."""


@dataclass
class Episode:
    """An episode so far. It holds neither the reference patch nor the hidden tests."""

    instance_id: str
    sample: int = 0
    seed: int = 0
    """A seed that differs between episodes, and repeats in every run with the same settings."""
    _: KW_ONLY
    messages: list[Message] = field(default_factory=list)
    """The system prompt, then observations (as `user` or `tool`) and replies (as `assistant`) in turn."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    tokens: list[TokenSequence] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)
    """The policy's own data, which is dropped when the episode ends."""
    tokens_left: int | None = None
    """How many more tokens may be sampled, where the episode has a budget."""
    problem: Problem | None = None
    """The issue and the unfixed repository, for a policy that `needs_problem`."""

    @property
    def turn(self) -> int:
        """How many replies have been given."""
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def turn_seed(self) -> int:
        """The seed for the next reply. It fits a signed 32-bit integer, which some servers need."""
        return int(content_key(self.seed, self.turn)[:8], 16) >> 1

    def token_budget(self, max_new_tokens: int, max_context: int, prompt_tokens: int) -> int:
        """Return how many tokens the next reply may have, or raise if the context is full."""
        if prompt_tokens >= max_context:
            raise self.context_error(f"a context of {max_context}, with {prompt_tokens} tokens")
        return min(max_new_tokens, max_context - prompt_tokens, self.tokens_left or max_new_tokens)

    def context_error(self, context: str) -> Exception:
        """Return the error to raise for a prompt that does not fit the context."""
        if self.turn:
            return ContextFull()
        # The model had no chance, so this must not count as its failure.
        return PromptTooLong(
            f"The first prompt does not fit {context}. "
            "Raise `max_context`, or use a model with a longer context."
        )

    def add_reply(self, reply: Reply) -> None:
        message: Message = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = _for_history(reply.tool_calls, self.messages)
        self.messages.append(message)
        if not reply.token_ids:
            return
        prompt = list(reply.prompt_ids)
        loss_mask: list[int] = []
        logprobs: list[float] = []
        # A prompt that does not extend the last sequence was rewritten, and starts a new one.
        if self.tokens and prompt[: len(self.tokens[-1].ids)] == self.tokens[-1].ids:
            extended = self.tokens.pop()
            loss_mask, logprobs = extended.loss_mask, extended.logprobs
        unsampled = len(prompt) - len(loss_mask)
        self.tokens.append(
            TokenSequence(
                ids=[*prompt, *reply.token_ids],
                loss_mask=loss_mask + [0] * unsampled + [1] * len(reply.token_ids),
                logprobs=[*logprobs, *[0.0] * unsampled, *reply.logprobs],
            )
        )


class ContextFull(Exception):
    """Raise this from `Policy.act` to end the episode and have the workspace graded as it is."""


class PromptTooLong(InputError):
    """A prompt does not fit the model's context, although the model has not replied yet."""


class Policy(ABC):
    """Chooses actions. One policy serves many episodes at once, so their state goes in `Episode.state`."""

    name: str = ""
    """The name that trajectories record and a resumed run compares. By default, the class's import path."""
    version: int = 0
    """The version of the weights that answer."""
    is_reference: bool = False
    native_calls: bool = False
    """The model gets `Episode.tools` from the policy, so the prompt teaches it no text syntax."""
    needs_problem: bool = False
    tokenizer: Any = None
    """It decodes `Reply.prompt_ids`, whose end shows whether the chat template has opened a thought."""

    @abstractmethod
    def act(self, episode: Episode) -> str | Reply | Awaitable[str | Reply]:
        """Choose the next action. It may be `async`; if not, it runs in the episode's own thread.

        Raise `PolicyError` for a failure that is worth another try.
        """

    async def aclose(self) -> None:  # noqa: B027 - most policies hold nothing.
        """Release what was opened on this event loop. The policy stays usable, on any loop."""


PolicyFunction: TypeAlias = Callable[[Episode], str | Reply | Awaitable[str | Reply]]
"""A function like `Policy.act`, which is accepted wherever a policy is."""


def as_reply(answer: object, policy: Policy) -> Reply:
    if isinstance(answer, str):
        return Reply(answer)
    if isinstance(answer, Reply):
        return answer
    raise InputError(
        f"{policy.name} returned {type(answer).__name__}. Return the action as a str or a Reply."
    )


def token_counts(reply: Reply) -> tuple[int, int]:
    """Count the tokens that the model read for a reply, and those that it sampled."""
    return len(reply.prompt_ids) or reply.prompt_tokens, len(reply.token_ids) or reply.sampled_tokens


def calls_as_action(calls: Sequence[Mapping[str, Any]]) -> str:
    """Write native calls as a text action. Malformed arguments stay, for the env to explain."""
    texts = []
    for call in calls:
        name, arguments = _name(call), _arguments(call)
        if isinstance(arguments, dict):
            texts.append(format_call(name, arguments))
        else:
            texts.append(f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>")
    return "\n".join(texts)


def _for_history(calls: Sequence[Mapping[str, Any]], earlier: Sequence[Message]) -> list[dict[str, Any]]:
    """Repair native calls for the chat history.

    Servers refuse a history with a missing or repeated id, an odd name, or malformed arguments.
    """
    taken = {call["id"] for message in earlier for call in message.get("tool_calls", ())}
    kept = []
    for call in calls:
        call_id, arguments = call.get("id"), _arguments(call)
        if not (call_id and isinstance(call_id, str)) or call_id in taken:
            call_id = f"call{len(taken):05}"  # Mistral's templates want nine letters and digits.
        taken.add(call_id)
        function = {"name": _INVALID_IN_NAME.sub("_", _name(call))[:64], "arguments": _strict_json(arguments)}
        kept.append({**call, "id": call_id, "type": "function", "function": function})
    return kept


def tool_messages(reply: Message, observation: str, call_replies: Sequence[str]) -> list[Message]:
    """Build a `tool` message for each call of `reply`. If no call ran, the observation says why."""
    calls = reply["tool_calls"]
    texts = call_replies if len(calls) > 1 and call_replies else [observation]
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": texts[at] if at < len(texts) else NOT_RUN}
        for at, call in enumerate(calls)
    ]


def is_too_deep(value: object, levels: int = _MAX_DEPTH) -> bool:
    """Tell whether arguments are nested so deeply that saving or reading them may overflow the stack."""
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(is_too_deep(item, levels - 1) for item in items)


def _strict_json(arguments: object) -> str:
    with suppress(ValueError):
        if isinstance(arguments, dict):
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return text.encode(errors="backslashreplace").decode()
    return "{}"


def _name(call: Mapping[str, Any]) -> str:
    return str((call.get("function") or {}).get("name") or "unnamed")


def _arguments(call: Mapping[str, Any]) -> object:
    """Decode a call's arguments if they are a JSON object, and otherwise return them as they came.

    Some servers send the object itself, and some encode it twice.
    """
    given = decoded = (call.get("function") or {}).get("arguments") or {}
    with suppress(ValueError, RecursionError):
        for _ in range(2):
            if isinstance(decoded, str):
                decoded = json.loads(decoded.strip() or "{}", strict=False)
        if is_too_deep(decoded):
            return "(nested too deeply)"
        return {} if decoded is None else decoded if isinstance(decoded, dict) else given
    return given
