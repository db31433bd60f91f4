"""Defines what a policy sees and what it answers, with OpenAI-style tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from repairgym.conversation import for_history
from repairgym.errors import InputError, PolicyError
from repairgym.files import content_key
from repairgym.harness.problem import Problem
from repairgym.trajectory import Message, Question, TokenSequence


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
    room: int | None = None
    """How many of the policy's tokens the answer to this reply may take. A longer one is cut."""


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
            message["tool_calls"] = for_history(reply.tool_calls, self.messages)
        self.messages.append(message)
        if reply.token_ids:
            self.add_tokens(reply)

    def add_tokens(self, reply: Reply) -> None:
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


class RequestRefused(PolicyError):
    """A server that works has refused one request for what it holds."""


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
