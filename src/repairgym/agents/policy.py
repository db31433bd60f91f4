"""What a policy sees, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from repairgym.agents.native_calls import for_history
from repairgym.errors import InputError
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
