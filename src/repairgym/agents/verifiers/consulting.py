"""Calling a verifier so that nothing it does wrong becomes a score."""

import threading
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from repairgym.agents.play import token_counts
from repairgym.agents.policy import Reply
from repairgym.agents.secrets import hide_own_secrets
from repairgym.agents.verifiers.interface import Abstention, Candidate, Verifier
from repairgym.errors import RepairGymError
from repairgym.harness.problem import Problem

_REASON_CHARACTERS = 500


@dataclass(frozen=True)
class Opinion:
    """What one verifier said of some candidates."""

    scores: tuple[float | None, ...]
    reasons: tuple[str, ...]
    """Why each score is None, and empty where it is not."""
    failed: bool = False
    """The verifier raised or broke its contract, as opposed to choosing to abstain."""
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    error: Exception | None = field(default=None, compare=False)
    """What it raised."""

    @property
    def abstentions(self) -> int:
        return self.scores.count(None)


@dataclass
class _Meter:
    prompt: int = 0
    sampled: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


_meter: ContextVar[_Meter | None] = ContextVar("meter", default=None)


def count_tokens(reply: Reply) -> None:
    """Charge a model's reply to the `consult` under way. Another thread needs a copy of its context."""
    if meter := _meter.get():
        read, sampled = token_counts(reply)
        with meter.lock:
            meter.prompt += read
            meter.sampled += sampled


def consult(verifier: Verifier, problem: Problem, candidates: Sequence[Candidate]) -> Opinion:
    """Never raises an `Exception`: a failure or a bad score is an abstention with its reason."""
    meter, raised = _Meter(), None
    outer = _meter.set(meter)
    try:
        answers = _answers(verifier.score(problem, tuple(candidates)), len(candidates)) if candidates else []
    except Exception as error:  # noqa: BLE001 - it may be anyone's code, and the reason is kept.
        said = str(error) if isinstance(error, RepairGymError) else f"{type(error).__name__}: {error}"
        answers, raised = [Failure(said)] * len(candidates), error
    finally:
        _meter.reset(outer)
    return Opinion(
        tuple(None if isinstance(x, Abstention) else x for x in answers),
        tuple(_as_saved(x.reason) if isinstance(x, Abstention) else "" for x in answers),
        any(isinstance(x, Failure) for x in answers),
        meter.prompt,
        meter.sampled,
        raised,
    )


class Failure(Abstention):
    """An abstention that a fault forced, so that asking again may give a score."""


def _as_saved(reason: str) -> str:
    return hide_own_secrets(reason)[:_REASON_CHARACTERS]


def _answers(given: Any, count: int) -> list[float | Abstention]:
    if isinstance(given, str | bytes | dict | set) or not hasattr(given, "__iter__"):
        return [Failure(f"It returned {type(given).__name__}. Return a list of scores.")] * count
    scores = list(given)
    if len(scores) != count:
        return [Failure(f"It gave {len(scores)} scores for {count} candidates. Give one each.")] * count
    return list(map(_checked, scores))


def _checked(score: Any) -> float | Abstention:
    if score is None:
        return Abstention("It gave no reason.")
    if isinstance(score, Abstention):
        return (Failure if isinstance(score, Failure) else Abstention)(
            str(score.reason) or "It gave no reason."
        )
    if hasattr(score, "__float__") and 0 <= float(score) <= 1:
        return float(score)
    return Failure(f"The score is {score!r}. Give a number from 0 to 1, or None.")
