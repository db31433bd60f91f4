"""What became of each candidate for a task, and the counts of that."""

from typing import Self

from pydantic import BaseModel, ConfigDict

from repairgym.task import Task
from repairgym.versions import FORMAT_VERSION, FormatVersion

ERROR, DUPLICATE = "error", "duplicate"
"""The two stages that every factory has after its own."""
TIMEOUT = "timeout"
"""The stage of a candidate that was stopped at its time limit. A higher limit tries it again."""


class Outcome(BaseModel):
    """One candidate: a task, or the stage at which it fell."""

    model_config = ConfigDict(frozen=True)

    candidate: str
    task: Task | None = None
    stage: str = ""
    reason: str = ""
    """A few words that many candidates share. The funnel counts by them."""
    detail: str = ""
    """What is particular to this candidate, such as a log."""

    @classmethod
    def kept(cls, task: Task) -> Self:
        return cls(candidate=task.instance_id, task=task)

    @classmethod
    def fell(cls, candidate: str, stage: str, reason: str, detail: str = "") -> Self:
        text = detail.encode(errors="backslashreplace").decode()
        return cls(candidate=candidate, stage=stage, reason=reason, detail=text)

    @classmethod
    def of_error(cls, candidate: str, error: Exception) -> Self:
        return cls.fell(candidate, ERROR, type(error).__name__, str(error))


class Funnel(BaseModel):
    """How many candidates were looked at, how many fell at each stage and why, and how many became tasks."""

    repairgym_format: FormatVersion = FORMAT_VERSION
    candidates: int = 0
    fell: dict[str, dict[str, int]] = {}
    """By stage, in the order of the stages, and then by reason."""
    tasks: int = 0

    @property
    def errors(self) -> int:
        """Candidates that met a failure of ours. The same call tries them again."""
        return sum(self.fell.get(ERROR, {}).values())

    def count(self, outcome: Outcome) -> None:
        self.candidates += 1
        if outcome.task:
            self.tasks += 1
        else:
            reasons = self.fell.setdefault(outcome.stage, {})
            reasons[outcome.reason] = reasons.get(outcome.reason, 0) + 1


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the funnel of the candidates that had finished by then."""

    def __init__(self, funnel: Funnel) -> None:
        super().__init__()
        self.funnel = funnel
