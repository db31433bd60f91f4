"""Defines what a verifier sees and answers, and calls one so that none of its faults becomes a score."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from repairgym.agents.config import hide_own_secrets
from repairgym.agents.llm import TokenMeter, current_meter
from repairgym.errors import RepairGymError
from repairgym.files import content_key
from repairgym.harness.problem import Problem, on_backend, visible_tests_of
from repairgym.sandbox.backends import StoppableBackend
from repairgym.trajectory import Message

_T = TypeVar("_T")
_REMEMBERED = 4096

_REASON_CHARACTERS = 500


@dataclass(frozen=True)
class Candidate:
    """An attempt at a problem, finished or under way. It carries no verdict."""

    patch: str
    _: KW_ONLY
    messages: Sequence[Message] = ()
    """The conversation that led to the patch, where it is known."""
    finished: bool = True
    """False for a step in the middle of a search."""
    count: int = 1
    """How many samples it stands for."""


@dataclass(frozen=True)
class Abstention:
    """Stands in for a score that a verifier cannot give, with a reason for the report."""

    reason: str


Scores: TypeAlias = Sequence[float | Abstention | None]


class Verifier(ABC):
    """Scores candidates. A value model is a verifier that also scores unfinished ones."""

    name: str = ""
    """The name in reports. By default, the class's import path."""

    @abstractmethod
    def score(self, problem: Problem, candidates: Sequence[Candidate]) -> Scores:
        """Give each candidate a score from 0 to 1, higher for better, or an `Abstention` or None.

        Several threads may call this at once. If it raises, it abstains on all, and that is reported.
        """

    def close(self) -> None:  # noqa: B027 - most verifiers hold nothing.
        """Release models and connections. The verifier stays usable."""


VerifierFunction: TypeAlias = Callable[[Problem, Sequence[Candidate]], Scores]
"""A function like `Verifier.score`, which is accepted wherever a verifier is."""


@dataclass
class _Slot(Generic[_T]):
    lock: threading.Lock = field(default_factory=threading.Lock)
    made: list[_T] = field(default_factory=list)


class Memo(Generic[_T]):
    """Caches what a model wrote for a problem, because a search asks a verifier again and again.

    Threads that want the same value wait for one of them to make it. A failure is not cached.
    """

    def __init__(self) -> None:
        self._slots = OrderedDict[str, _Slot[_T]]()
        self._lock = threading.Lock()

    def get(self, problem: Problem, make: Callable[[], _T], *details: str) -> _T:
        key = content_key(problem.instance_id, problem.problem_statement, details)
        with self._lock:
            slot = self._slots.setdefault(key, _Slot())
            self._slots.move_to_end(key)
            if len(self._slots) > _REMEMBERED:
                self._slots.popitem(last=False)
        with slot.lock:
            if not slot.made:
                slot.made.append(make())
            return slot.made[0]

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()


@asynccontextmanager
async def cancellable_problem(problem: Problem) -> AsyncIterator[Problem]:
    """Yield a copy of `problem` whose sandboxes end if the block is cancelled or fails.

    Without this, a verifier that is at work could go on running tests for many minutes.
    """
    backend = StoppableBackend(visible_tests_of(problem).backend)
    try:
        yield on_backend(problem, backend)
    except BaseException:
        await asyncio.to_thread(backend.stop)
        raise


@dataclass(frozen=True)
class VerifierResult:
    """The result of one call of a verifier."""

    scores: tuple[float | None, ...]
    reasons: tuple[str, ...]
    """Why each score is None, and empty where it is not."""
    failed: bool = False
    """The verifier raised or broke its contract, as opposed to choosing to abstain."""
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    error: Exception | None = field(default=None, compare=False)
    """The exception that the verifier raised, if any."""

    @property
    def abstentions(self) -> int:
        return self.scores.count(None)


def run_verifier(verifier: Verifier, problem: Problem, candidates: Sequence[Candidate]) -> VerifierResult:
    """Score the candidates, and turn an exception or an invalid score into an abstention."""
    meter, raised = TokenMeter(), None
    outer = current_meter.set(meter)
    try:
        answers = _answers(verifier.score(problem, tuple(candidates)), len(candidates)) if candidates else []
    except Exception as error:  # noqa: BLE001 - it may be anyone's code, and the reason is kept.
        said = str(error) if isinstance(error, RepairGymError) else f"{type(error).__name__}: {error}"
        answers, raised = [Failure(said)] * len(candidates), error
    finally:
        current_meter.reset(outer)
    return VerifierResult(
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
