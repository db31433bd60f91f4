"""Defines the record of one episode, as plain data."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, model_validator

from repairgym.versions import FORMAT_VERSION, FormatVersion

Message = dict[str, Any]
"""An OpenAI-style chat message: a `role`, a `content` that is text, and the keys of native tool calls."""
GIVEN = {"weight": 0}
"""Marks a reply that came with its conversation's prompt, and is not to be learnt from there."""


def is_given(message: Message) -> bool:
    return message.get("weight") == 0


class TokenSequence(BaseModel):
    """Token ids exactly as the model read and sampled them. The three lists have one length."""

    model_config = ConfigDict(frozen=True)

    ids: list[int]
    loss_mask: list[int]
    """1 where the model sampled the token; 0 for prompts and observations."""
    logprobs: list[float]
    """The log-probability of each sampled token at the sampling temperature, and 0.0 elsewhere."""

    @model_validator(mode="after")
    def _is_aligned(self) -> Self:
        if not len(self.ids) == len(self.loss_mask) == len(self.logprobs):
            raise ValueError("`ids`, `loss_mask` and `logprobs` must have one length")
        if self.loss_mask and self.loss_mask[0]:
            raise ValueError("the first token has no context, so it cannot have been sampled")
        return self

    def sampled_spans(self) -> Iterator[tuple[int, int]]:
        """Yield where each reply starts and ends."""
        end = 0
        for is_sampled, run in groupby(self.loss_mask):
            start, end = end, end + len(list(run))
            if is_sampled:
                yield start, end


class Question(BaseModel):
    """A prompt that a pipeline put to its model, outside the episode's conversation."""

    model_config = ConfigDict(frozen=True)

    messages: list[Message]
    answers: list[str]


class Turn(BaseModel):
    """What is known of one reply beyond its message."""

    model_config = ConfigDict(frozen=True, extra="allow")

    action: str | None = None
    """What the env was given, where that is not the message's `content`."""
    calls: list[dict[str, Any]] = []
    """The `name` and `arguments` of each tool call in the action, whatever its syntax."""
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    """This and `prompt_tokens` are 0 where the policy does not count tokens."""
    cut_off: bool = False
    policy_seconds: float = 0.0
    env_seconds: float = 0.0
    questions: list[Question] = []
    """What a pipeline asked its model for this reply. The turn's token counts are their sums."""


class Exchange(NamedTuple):
    """A reply, and the messages that answered it."""

    reply: Message
    turn: Turn
    observations: list[Message]

    @property
    def action(self) -> str:
        return str(self.reply["content"] if self.turn.action is None else self.turn.action)


class Conversation(BaseModel):
    """One of the histories that a harness kept. The fields mean what they do in a `Trajectory`."""

    model_config = ConfigDict(frozen=True, extra="allow")

    messages: list[Message] = []
    turns: list[Turn] = []
    tools: list[dict[str, Any]] = []
    sequences: NonNegativeInt = 0
    """How many of the episode's `tokens` are this conversation's."""


class TestOutcome(BaseModel):
    __test__ = False
    model_config = ConfigDict(frozen=True)

    name: str
    status: str
    message: str = ""
    is_target: bool = False
    """The test is in FAIL_TO_PASS."""


class Ending(BaseModel):
    """The verdict on one path of a search. The fields mean what they do in a `Trajectory`."""

    model_config = ConfigDict(frozen=True, extra="allow")

    outcome: str
    reward: FiniteFloat | None = None
    reward_terms: dict[str, float] = {}
    similarity: float | None = None
    log_only: bool = False
    tampering: str = ""
    reason: str = ""
    stop_reason: str | None = None
    truncated: bool = False
    error: str | None = None

    @model_validator(mode="after")
    def _only_verdicts_are_rewarded(self) -> Self:
        _check_reward(self.outcome, self.reward)
        return self


class TreeNode(BaseModel):
    """One step of a search, with nothing of the steps before it."""

    model_config = ConfigDict(frozen=True, extra="allow")

    parent: NonNegativeInt | None = None
    messages: list[Message] = []
    """The reply and its observations. The root has the prompt."""
    turn: Turn | None = None
    """None at the root, and where a path ended without a further reply."""
    kept_tokens: NonNegativeInt = 0
    prompt_ids: list[int] = []
    """The model read the first `kept_tokens` of the path's last sequence, and then these."""
    token_ids: list[int] = []
    logprobs: list[float] = []
    patch: str | None = None
    """The whole diff after the step, where it is not the parent's."""
    count: NonNegativeInt = 1
    """How often the policy gave this very reply here."""
    failed: bool = False
    """The action could not be run."""
    score: FiniteFloat | None = None
    """The verifier's last score, or None where it abstained or was not asked."""
    ending: Ending | None = None
    """The verdict, if the episode ended here. It was graded after the search had made its choice."""

    @property
    def exchange(self) -> Exchange:
        """The node's reply and observations. Only a node with a turn has them."""
        at = max(at for at, message in enumerate(self.messages) if message["role"] == "assistant")
        return Exchange(self.messages[at], self.turn or Turn(), self.messages[at + 1 :])


class SearchTree(BaseModel):
    """All that a search tried, and what that cost."""

    model_config = ConfigDict(frozen=True, extra="allow")

    repairgym_format: FormatVersion = FORMAT_VERSION
    strategy: str
    verifier: str
    budget: int
    replies: int
    """How many replies the policy gave, repeats included. It is never more than `budget`."""
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    """This and `prompt_tokens` are sums over all the replies."""
    verifier_tokens: int = 0
    """The tokens that the verifier's models read and sampled."""
    scored: int = 0
    abstained: int = 0
    """How many scores the verifier did not give, of the `scored` that it was asked for."""
    verifier_failures: list[str] = []
    chosen: NonNegativeInt
    nodes: list[TreeNode]
    """The root first, and each node after its parent."""

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        for index, node in enumerate(self.nodes):
            if (node.parent is None) != (index == 0) or (node.parent is not None and node.parent >= index):
                raise ValueError(f"node {index} must come after its parent, and only the first has none")
            if len(node.token_ids) != len(node.logprobs):
                raise ValueError(f"node {index} must have one of `logprobs` for each of `token_ids`")
            roles = [message.get("role") for message in node.messages]
            if None in roles or (node.turn and "assistant" not in roles):
                raise ValueError(f"node {index} must have a reply for its turn, and a `role` in each message")
        if self.chosen >= len(self.nodes) or not self.nodes[self.chosen].ending:
            raise ValueError("`chosen` must be a node with an ending")
        return self

    @property
    def any_resolved(self) -> bool:
        """Whether an oracle, which knows the hidden tests, could have chosen a fix."""
        return any(node.ending and node.ending.outcome == "resolved" for node in self.nodes)


class Trajectory(BaseModel):
    """One attempt at one task. Fields that a later release adds are kept as attributes."""

    model_config = ConfigDict(frozen=True, extra="allow")

    repairgym_format: FormatVersion = FORMAT_VERSION
    instance_id: str
    repo: str = ""
    """The task's `repo`, or else its source without a version."""
    sample: int = 0
    """Which attempt at the task this is, from 0."""

    policy: str
    policy_version: int = 0
    is_reference: bool = False
    """The known fix was replayed. This is not a model's work."""

    outcome: str
    """The verdict on the patch, or `error` where there is none."""
    reward: FiniteFloat | None = None
    reward_terms: dict[str, float] = {}
    similarity: float | None = None
    log_only: bool = False
    """The verdict rests on console output, which the patch itself could have printed."""
    script_only: bool = Field(default=False, exclude_if=lambda marked: not marked)
    """The verdict rests on a Harbor task's own script, and none of our checks for tampering applies."""
    tampering: str = ""
    """Why a pass was not believed."""
    rules_version: int = 0
    """The version of the grading rules that gave the verdict. It is 0 where that was not recorded."""
    patch: str = ""
    reason: str = ""
    """Why the patch did not resolve the task."""
    tests: list[TestOutcome] = []
    """The first few of the target tests, and of the other hidden tests that count against the patch."""
    test_counts: dict[str, int] = {}
    """How many of all the hidden tests had each status."""
    stop_reason: str | None = None
    truncated: bool = False
    """A limit on steps, tokens or time ended the episode."""
    error: str | None = None
    attempts: int = 1
    timings: dict[str, float] = {}
    """Seconds spent in `reset`, the `policy`, the `env`'s tools, `grading`, and the rest of a `search`."""

    messages: list[Message] = []
    """The conversation as the model saw it. Observations are `user`, or `tool` after native calls."""
    turns: list[Turn] = []
    """One for each `assistant` message."""
    tools: list[dict[str, Any]] = []
    native_calls: bool = False
    """The model was given `tools` apart from the prompt."""
    tokens: list[TokenSequence] = []
    """One sequence, and one more for each time that the history was rewritten. Empty for text policies."""
    search: SearchTree | None = None
    """The whole tree, if this episode is the path that a search chose."""
    further_conversations: list[Conversation] = []
    """What a harness asked beyond its first conversation: for a sub-agent, or after a compaction."""
    harness_output: str = ""
    """The ends of what a harness printed, if it failed."""

    @model_validator(mode="after")
    def _only_verdicts_are_rewarded(self) -> Self:
        _check_reward(self.outcome, self.reward)
        return self

    @model_validator(mode="after")
    def _messages_have_roles(self) -> Self:
        for messages in (self.messages, *(each.messages for each in self.further_conversations)):
            for number, message in enumerate(messages):
                if "role" not in message:
                    raise ValueError(f"message {number} has no `role`")
        return self

    @property
    def resolved(self) -> bool:
        return self.outcome == "resolved"

    @property
    def sampled_tokens(self) -> int:
        further = (turn for each in self.further_conversations for turn in each.turns)
        counted = sum(turn.sampled_tokens for turn in (*self.turns, *further))
        return counted or sum(sum(sequence.loss_mask) for sequence in self.tokens)

    def conversations(self) -> Iterator["Trajectory"]:
        """Yield the episode once for each of its conversations, with that one's messages and tokens alone."""
        if not (further := self.further_conversations):
            yield self
            return
        own = len(self.tokens) - sum(each.sequences for each in further)
        start, first = 0, Conversation(messages=self.messages, turns=self.turns, tools=self.tools)
        for each, count in ((first, own), *((x, x.sequences) for x in further)):
            parts = {"messages": each.messages, "turns": each.turns, "tools": each.tools}
            tokens, start = self.tokens[start : start + count], start + count
            yield self.model_copy(update=parts | {"tokens": tokens, "further_conversations": []})

    def exchanges(self) -> Iterator[Exchange]:
        starts = [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]
        for number, (start, end) in enumerate(zip(starts, [*starts[1:], None], strict=False)):
            turn = self.turns[number] if number < len(self.turns) else Turn()
            yield Exchange(self.messages[start], turn, self.messages[start + 1 : end])


def truncation_warning(truncated: int, graded: int) -> str:
    """Say so if limits ended over a quarter of the episodes. Otherwise return an empty string."""
    if 4 * truncated <= graded:
        return ""
    return (
        f"A limit cut {truncated} of {graded} episodes short. "
        "Their `stop_reason` names it: raise `max_steps`, `max_context` or `max_new_tokens`."
    )


def _check_reward(outcome: str, reward: float | None) -> None:
    if (outcome == "error") != (reward is None):
        raise ValueError("an `error` has no reward, and every other outcome has one")
