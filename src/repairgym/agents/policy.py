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

# OpenAI-style tool calls: as an action for the env, and as messages that a server accepts back.


NOT_RUN = "This call was not run."
_DEEPEST = 64
_UNFIT_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


def as_action(calls: Sequence[Mapping[str, Any]]) -> str:
    """Malformed arguments stay as they came, so that the env says what is wrong with them."""
    texts = []
    for call in calls:
        name, arguments = _name(call), _arguments(call)
        if isinstance(arguments, dict):
            texts.append(format_call(name, arguments))
        else:
            texts.append(f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>")
    return "\n".join(texts)


def for_history(calls: Sequence[Mapping[str, Any]], earlier: Sequence[Message]) -> list[dict[str, Any]]:
    """Servers refuse a history with a missing or repeated id, an odd name, or malformed arguments."""
    taken = {call["id"] for message in earlier for call in message.get("tool_calls", ())}
    kept = []
    for call in calls:
        call_id, arguments = call.get("id"), _arguments(call)
        if not (call_id and isinstance(call_id, str)) or call_id in taken:
            call_id = f"call{len(taken):05}"  # Mistral's templates want nine letters and digits.
        taken.add(call_id)
        function = {"name": _UNFIT_IN_NAME.sub("_", _name(call))[:64], "arguments": _strict_json(arguments)}
        kept.append({**call, "id": call_id, "type": "function", "function": function})
    return kept


def answers(reply: Message, observation: str, call_replies: Sequence[str]) -> list[Message]:
    """One `tool` message for each call of `reply`. Where no call ran, the observation says why."""
    calls = reply["tool_calls"]
    texts = call_replies if len(calls) > 1 and call_replies else [observation]
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": texts[at] if at < len(texts) else NOT_RUN}
        for at, call in enumerate(calls)
    ]


def is_too_deep(value: object, levels: int = _DEEPEST) -> bool:
    """Arguments that can be parsed here may still overflow the stack of whoever saves or reads them."""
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
    """Decoded where they are a JSON object. Some servers send the object itself, and some encode it twice."""
    given = decoded = (call.get("function") or {}).get("arguments") or {}
    with suppress(ValueError, RecursionError):
        for _ in range(2):
            if isinstance(decoded, str):
                decoded = json.loads(decoded.strip() or "{}", strict=False)
        if is_too_deep(decoded):
            return "(nested too deeply)"
        return {} if decoded is None else decoded if isinstance(decoded, dict) else given
    return given


# What a policy sees, and what it answers.


@dataclass(frozen=True)
class Reply:
    """An action, with the tokens behind it where the policy knows them."""

    text: str
    prompt_ids: Sequence[int] = ()
    """Every token that the model read before it replied."""
    token_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    """One for each of `token_ids`."""
    _: KW_ONLY
    cut_off: bool = False
    """A token limit ended the reply."""
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """Native calls in OpenAI's form. Where there are any, they are the action and `text` is not."""
    reasoning: str = ""
    """Thoughts that came apart from `text`."""
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    """Counts, for a policy that has no ids."""
    waited_seconds: float = 0.0
    """Spent in a queue or on a failing server. It does not count against the episode's time."""
    questions: Sequence[Question] = ()
    """What a pipeline asked its model on the way to this reply."""


@dataclass
class Episode:
    """An episode so far. It holds neither the reference patch nor the hidden tests."""

    instance_id: str
    sample: int = 0
    seed: int = 0
    """Differs from episode to episode, and is the same in every run with the same settings."""
    _: KW_ONLY
    messages: list[Message] = field(default_factory=list)
    """The system prompt, then observations (as `user` or `tool`) and replies (as `assistant`) in turn."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    tokens: list[TokenSequence] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)
    """For the policy's own use. It is dropped when the episode ends."""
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
        """For sampling the next reply. It fits a signed 32-bit integer, which some servers need."""
        return int(content_key(self.seed, self.turn)[:8], 16) >> 1

    def room(self, max_new_tokens: int, max_context: int, prompt_tokens: int) -> int:
        """How many tokens the next reply may have. Raises where that is none."""
        if prompt_tokens >= max_context:
            raise self.no_room(f"a context of {max_context}, with {prompt_tokens} tokens")
        return min(max_new_tokens, max_context - prompt_tokens, self.tokens_left or max_new_tokens)

    def no_room(self, context: str) -> Exception:
        """What to raise for a prompt that is too long."""
        if self.turn:
            return ContextFull()
        # The model had no chance, so this must not count as its failure.
        return InputError(
            f"The first prompt does not fit {context}. "
            "Raise `max_context`, or use a model with a longer context."
        )

    def add_reply(self, reply: Reply) -> None:
        message: Message = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = for_history(reply.tool_calls, self.messages)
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


class Policy(ABC):
    """Chooses actions. One policy serves many episodes at once, so their state goes in `Episode.state`."""

    name: str = ""
    """Recorded in trajectories, and compared when a run resumes. By default, where the class is defined."""
    version: int = 0
    """Which weights answer."""
    is_reference: bool = False
    native_calls: bool = False
    """The model gets `Episode.tools` from the policy, so the prompt teaches it no text syntax."""
    needs_problem: bool = False

    @abstractmethod
    def act(self, episode: Episode) -> str | Reply | Awaitable[str | Reply]:
        """The next action. May be `async`; if not, it runs in the episode's own thread.

        Raise `PolicyError` for a failure that is worth another try.
        """

    async def aclose(self) -> None:  # noqa: B027 - most policies hold nothing.
        """Release what was opened on this event loop. The policy stays usable, on any loop."""


PolicyFunction: TypeAlias = Callable[[Episode], str | Reply | Awaitable[str | Reply]]
"""`Policy.act` on its own, which does as a policy."""


def as_reply(answer: object, policy: Policy) -> Reply:
    if isinstance(answer, str):
        return Reply(answer)
    if isinstance(answer, Reply):
        return answer
    raise InputError(
        f"{policy.name} returned {type(answer).__name__}. Return the action as a str or a Reply."
    )
