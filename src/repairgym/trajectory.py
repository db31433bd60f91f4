"""The record of one episode, as plain data."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, FiniteFloat, model_validator

Message = dict[str, Any]
"""A chat message with a `role` and a `content`."""


class TokenSequence(BaseModel):
    """Token ids exactly as the model read and sampled them. The three lists have one length."""

    model_config = ConfigDict(frozen=True)

    ids: list[int]
    loss_mask: list[int]
    """1 where the model sampled the token; 0 for prompts and observations."""
    logprobs: list[float]
    """Of each sampled token, at the sampling temperature; 0.0 elsewhere."""

    @model_validator(mode="after")
    def _is_aligned(self) -> Self:
        if not len(self.ids) == len(self.loss_mask) == len(self.logprobs):
            raise ValueError("`ids`, `loss_mask` and `logprobs` must have one length")
        if self.loss_mask and self.loss_mask[0]:
            raise ValueError("the first token has no context, so it cannot have been sampled")
        return self


class Trajectory(BaseModel):
    """One attempt at one task. Fields that a later release adds are kept as attributes."""

    model_config = ConfigDict(frozen=True, extra="allow")

    repairgym_format: Literal[1] = 1
    instance_id: str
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
    patch: str = ""
    stop_reason: str | None = None
    truncated: bool = False
    """A limit on steps or tokens ended the episode."""
    error: str | None = None
    attempts: int = 1
    timings: dict[str, float] = {}
    """Seconds spent in `reset`, in the `policy` and in the `env` (tools and grading)."""

    messages: list[Message] = []
    tools: list[dict[str, Any]] = []
    tokens: list[TokenSequence] = []
    """One sequence, and one more for each time that the history was rewritten. Empty for text policies."""

    @model_validator(mode="after")
    def _only_verdicts_are_rewarded(self) -> Self:
        if (self.outcome == "error") != (self.reward is None):
            raise ValueError("an `error` has no reward, and every other outcome has one")
        return self

    @property
    def resolved(self) -> bool:
        return self.outcome == "resolved"

    @property
    def sampled_tokens(self) -> int:
        return sum(sum(sequence.loss_mask) for sequence in self.tokens)
