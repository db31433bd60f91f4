"""Runs an episode's actions on a `Problem`. It has no access to the task, so it cannot grade."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import gymnasium as gym

from repairgym.envs.tools.tool import Workspace
from repairgym.envs.toolset import Toolset
from repairgym.errors import PatchError, SandboxError
from repairgym.harness.grading.workspace_diff import snapshot_changes
from repairgym.harness.problem import Problem, trials_of
from repairgym.harness.testing.running import run_visible_tests
from repairgym.harness.testing.services import service_failure, with_services
from repairgym.patches.diff import write_diff
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.pool import pool
from repairgym.sandbox.protocol import Entry, Sandbox, SandboxCrashed

# The tools at work on a problem. No task is in reach, so nothing here can grade or give away the answer.


class ActionResult(NamedTuple):
    """What came of an action."""

    observation: str
    stop_reason: str | None = None
    failed: bool = False
    """Some of it could not be run."""
    call_replies: tuple[str, ...] = ()


@dataclass(frozen=True)
class SessionSnapshot:
    steps: int = 0
    entries: tuple[Entry, ...] = field(default=(), repr=False)
    memory: dict[str, Any] = field(default_factory=dict, repr=False)


def _run_tests(sandbox: Sandbox, *arguments: Any, **options: Any) -> str:
    if failure := service_failure(sandbox):
        return f"{failure.output.strip()}\n\nNo tests ran: a service did not start.".lstrip()
    return run_visible_tests(sandbox, *arguments, **options)


class ToolSession:
    """At most one sandbox at a time, and the steps taken in it."""

    def __init__(self, toolset: Toolset, max_steps: int, command_timeout: float) -> None:
        self.toolset, self.max_steps, self.command_timeout = toolset, max_steps, command_timeout
        self._steps = 0
        self._workspace: Workspace | None = None
        self._known_entries: dict[str, Entry] = {}
        self._planned: Problem | None = None

    @property
    def workspace(self) -> Workspace:
        if self._planned:
            self.open(self._planned, SessionSnapshot())
        if self._workspace is None:
            raise gym.error.ResetNeeded("There is no sandbox. Call reset() first.")
        return self._workspace

    @property
    def call_replies(self) -> list[str]:
        return list(self._workspace.replies) if self._workspace else []

    def twin(self) -> "ToolSession":
        """With the same settings, and no sandbox yet."""
        return ToolSession(self.toolset, self.max_steps, self.command_timeout)

    def plan(self, problem: Problem) -> None:
        """Start anew when the workspace is first needed. A machine that cannot is found out now."""
        self._discard()
        get_backend(trials_of(problem).backend)
        self._planned = problem

    def open(self, problem: Problem, state: SessionSnapshot) -> None:
        """Go on from `state` in a new sandbox."""
        self._discard()
        trials = trials_of(problem)
        sandbox = pool().take(get_backend(trials.backend), trials.image, trials.limits, user=self)
        sandbox = with_services(sandbox, trials.recipe)
        run_tests = partial(
            _run_tests,
            sandbox,
            args=trials.recipe.test_args or (),
            timeout=self.command_timeout,
            rebuild=trials.recipe.rebuild or (),
            runner=trials.runner,
        )
        self._workspace = Workspace(
            sandbox,
            command_timeout=self.command_timeout,
            run_tests=run_tests,
            language=trials.language.name,
            memory=copy.deepcopy(state.memory),
        )
        self._steps, self._known_entries = state.steps, {entry.path: entry for entry in state.entries}
        try:
            if state.entries:
                sandbox.apply(state.entries)
        except OSError as error:
            self._discard()
            raise SandboxError(f"The state could not be restored: {error}. Check `limits`.") from error

    def act(self, action: str | Mapping[str, Any]) -> ActionResult:
        workspace = self.workspace
        self._steps += 1
        try:
            observation = self.toolset.act(action, workspace)
        except SandboxCrashed as error:
            return self.lose(error)
        reason = "submit" if workspace.submitted else "max_steps" if self._steps >= self.max_steps else None
        return ActionResult(observation, reason, workspace.failed, tuple(workspace.replies))

    def lose(self, cause: Exception) -> ActionResult:
        self._discard()
        return ActionResult(f"{cause} The workspace is lost.", "crash", failed=True)

    def snapshot(self) -> SessionSnapshot:
        # A file that is as it was shares its bytes with the last snapshot, so a search tree stays small.
        known, entries = self._known_entries, self.workspace.sandbox.changes()
        self._known_entries = {e.path: known[e.path] if known.get(e.path) == e else e for e in entries}
        memory = copy.deepcopy(self.workspace.memory)
        return SessionSnapshot(self._steps, tuple(self._known_entries.values()), memory)

    def close(self) -> None:
        self._discard()
        pool().leave(self)

    def _discard(self) -> None:
        self._planned = None
        if self._workspace:
            workspace, self._workspace = self._workspace, None
            pool().discard(workspace.sandbox)


# An environment as a search plays it: from any position, with a `Problem` and no grader.


@dataclass(frozen=True, eq=False)
class SearchState:
    """An episode after some step, as a value. With no arguments, its start."""

    work: SessionSnapshot = field(default_factory=SessionSnapshot)
    patch: str = ""
    flaw: str = ""
    """Why the last action left nothing to grade."""


class UngradedEnv(Protocol):
    def go_to(self, position: SearchState) -> None: ...

    def act(self, action: str) -> ActionResult: ...

    def settle(self, answer: ActionResult) -> tuple[ActionResult, SearchState]:
        """Where the action has led. The answer changes if the workspace turns out to be lost."""

    def close(self) -> None: ...


class UngradedRepair:
    def __init__(self, problem: Problem, work: ToolSession) -> None:
        self._problem, self._work = problem, work

    def go_to(self, position: SearchState) -> None:
        self._work.open(self._problem, position.work)

    def act(self, action: str) -> ActionResult:
        return self._work.act(action)

    def settle(self, answer: ActionResult) -> tuple[ActionResult, SearchState]:
        if answer.stop_reason == "crash":
            return answer, SearchState(flaw=answer.observation)
        try:
            state = self._work.snapshot()
        except (SandboxCrashed, OSError) as error:
            return self.settle(self._work.lose(error))
        try:
            patch = write_diff(snapshot_changes(state.entries, trials_of(self._problem).baseline).changes)
        except PatchError:
            patch = ""  # A later step may yet remove what is too large.
        return answer, SearchState(state, patch)

    def close(self) -> None:
        self._work.close()
