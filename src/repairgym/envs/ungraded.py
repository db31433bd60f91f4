"""An environment as a search plays it: from any position, with a `Problem` and no grader."""

from dataclasses import dataclass, field
from typing import Protocol

from repairgym.envs.work import Answer, Work, WorkState
from repairgym.errors import PatchError
from repairgym.harness.grading.workspace_diff import snapshot_changes
from repairgym.harness.problem import Problem, trials_of
from repairgym.patches.diff import write_diff
from repairgym.sandbox.protocol import SandboxCrashed


@dataclass(frozen=True, eq=False)
class Position:
    """An episode after some step, as a value. With no arguments, its start."""

    work: WorkState = field(default_factory=WorkState)
    patch: str = ""
    flaw: str = ""
    """Why the last action left nothing to grade."""


class UngradedEnv(Protocol):
    def go_to(self, position: Position) -> None: ...

    def act(self, action: str) -> Answer: ...

    def settle(self, answer: Answer) -> tuple[Answer, Position]:
        """Where the action has led. The answer changes if the workspace turns out to be lost."""

    def close(self) -> None: ...


class UngradedRepair:
    def __init__(self, problem: Problem, work: Work) -> None:
        self._problem, self._work = problem, work

    def go_to(self, position: Position) -> None:
        self._work.open(self._problem, position.work)

    def act(self, action: str) -> Answer:
        return self._work.act(action)

    def settle(self, answer: Answer) -> tuple[Answer, Position]:
        if answer.stop_reason == "crash":
            return answer, Position(flaw=answer.observation)
        try:
            state = self._work.snapshot()
        except (SandboxCrashed, OSError) as error:
            return self.settle(self._work.lose(error))
        try:
            patch = write_diff(snapshot_changes(state.entries, trials_of(self._problem).baseline).changes)
        except PatchError:
            patch = ""  # A later step may yet remove what is too large.
        return answer, Position(state, patch)

    def close(self) -> None:
        self._work.close()
