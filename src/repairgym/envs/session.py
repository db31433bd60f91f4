"""Runs an episode's actions on a `Problem`. Nothing here holds the task, so nothing can grade or leak it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import gymnasium as gym

from repairgym.envs.tools.tool import Workspace
from repairgym.envs.toolset import ActionResult, Toolset
from repairgym.errors import PatchError, SandboxError
from repairgym.harness.grading.workspace_diff import snapshot_changes
from repairgym.harness.harbor import HarborEnvironment
from repairgym.harness.problem import Problem, visible_tests_of
from repairgym.harness.testing.running import run_visible_tests
from repairgym.harness.testing.services import service_failure, with_services
from repairgym.patches.diff import write_diff
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.pool import pool
from repairgym.sandbox.protocol import (
    Sandbox,
    SandboxCrashed,
    SavedEntry,
    StartSandbox,
    restore_changes,
    save_changes,
)
from repairgym.store.scratch import check_layers

Site = Problem | HarborEnvironment
"""What an episode's sandboxes are started from."""


@dataclass(frozen=True)
class WorkspaceState:
    """What an agent has done up to some step, as a value. The default is an episode's start."""

    steps: int = 0
    entries: tuple[SavedEntry, ...] = field(default=(), repr=False)
    """The files that have changed in the sandbox."""
    memory: dict[str, Any] = field(default_factory=dict, repr=False)
    patch: str = field(default="", repr=False)
    """The diff of the repository. Only `UngradedEnv.capture_state` works it out."""
    error: str = ""
    """Why the last action left nothing to grade."""


def _run_tests(sandbox: Sandbox, *arguments: Any, **options: Any) -> str:
    if failure := service_failure(sandbox):
        return f"{failure.output.strip()}\n\nNo tests ran: a service did not start.".lstrip()
    return run_visible_tests(sandbox, *arguments, **options)


def _no_tests(*arguments: Any, **options: Any) -> str:
    return "This task names no test command. Run any tests that you find or write in the shell."


class ToolSession:
    """Runs actions in at most one sandbox at a time, and counts the steps."""

    def __init__(self, toolset: Toolset, max_steps: int, command_timeout: float) -> None:
        self.toolset, self.max_steps, self.command_timeout = toolset, max_steps, command_timeout
        self._steps = 0
        self._workspace: Workspace | None = None
        self._known_entries: dict[str, SavedEntry] = {}
        self._pending: Site | None = None

    @property
    def workspace(self) -> Workspace:
        if self._pending:
            self.open(self._pending, WorkspaceState())
        if self._workspace is None:
            raise gym.error.ResetNeeded("There is no sandbox. Call reset() first.")
        return self._workspace

    def clone(self) -> "ToolSession":
        """Make a session with the same settings and no sandbox yet."""
        return ToolSession(self.toolset, self.max_steps, self.command_timeout)

    def open_later(self, site: Site) -> None:
        """Start afresh once the workspace is first needed. An unusable backend raises now."""
        self._discard()
        get_backend((visible_tests_of(site) if isinstance(site, Problem) else site).backend)
        self._pending = site

    def open(self, site: Site, state: WorkspaceState, start: StartSandbox | None = None) -> None:
        """Continue from `state` in a new sandbox, which comes from `start` or else from the pool."""
        self._discard()
        self._steps, self._known_entries = state.steps, {entry.path: entry for entry in state.entries}
        workspace = partial(
            Workspace, command_timeout=self.command_timeout, memory=copy.deepcopy(state.memory)
        )
        try:
            if isinstance(site, HarborEnvironment):
                sandbox = site.start(state.entries, start)
                self._workspace = workspace(sandbox, run_tests=_no_tests, root=site.workdir)
            else:
                sandbox, run_tests = self._take(site, start)
                self._workspace = workspace(sandbox, run_tests=run_tests, language=site.language)
                if state.entries:
                    restore_changes(sandbox, state.entries)
        except OSError as error:
            self._discard()
            raise SandboxError(f"The state could not be restored: {error}. Check `limits`.") from error

    def _take(self, problem: Problem, start: StartSandbox | None) -> tuple[Sandbox, Callable[..., str]]:
        """Give a fresh copy of the repository, and the function that runs its visible tests."""
        trials = visible_tests_of(problem)
        if start:
            pool().join(self)
        take = start or partial(pool().take, user=self)
        sandbox = with_services(take(get_backend(trials.backend), trials.image, trials.limits), trials.recipe)
        return sandbox, partial(
            _run_tests,
            sandbox,
            args=trials.recipe.test_args or (),
            timeout=self.command_timeout,
            rebuild=trials.recipe.rebuild or (),
            runner=trials.runner,
        )

    def act(self, action: str | Mapping[str, Any]) -> ActionResult:
        workspace = self.workspace
        self._steps += 1
        try:
            result = self.toolset.act(action, workspace)
        except SandboxCrashed as error:
            return self.abandon(error)
        is_last_step = self._steps >= self.max_steps and not result.stop_reason
        return result._replace(stop_reason="max_steps") if is_last_step else result

    def abandon(self, cause: Exception) -> ActionResult:
        """Discard a sandbox that has crashed, and return the result that ends the episode."""
        sandbox = self._workspace and self._workspace.sandbox
        self._discard()
        check_layers(sandbox)
        return ActionResult(f"{cause} The workspace is lost.", "crash", failed=True)

    def snapshot(self) -> WorkspaceState:
        # A file that is as it was shares its bytes with the last snapshot, so a search tree stays small.
        known, entries = self._known_entries, save_changes(self.workspace.sandbox)
        self._known_entries = {e.path: known[e.path] if known.get(e.path) == e else e for e in entries}
        memory = copy.deepcopy(self.workspace.memory)
        return WorkspaceState(self._steps, tuple(self._known_entries.values()), memory)

    def close(self) -> None:
        self._discard()
        pool().leave(self)

    def _discard(self) -> None:
        self._pending = None
        if self._workspace:
            workspace, self._workspace = self._workspace, None
            pool().discard(workspace.sandbox)


class UngradedEnv(Protocol):
    """An environment as a search plays it: from any state, with a `Problem` and no grader."""

    def restore(self, state: WorkspaceState) -> None: ...

    def act(self, action: str) -> ActionResult: ...

    def capture_state(self, result: ActionResult) -> tuple[ActionResult, WorkspaceState]:
        """Return the state after an action. `result` becomes a crash if the workspace is lost."""

    def close(self) -> None: ...


class UngradedRepair:
    def __init__(self, problem: Problem, session: ToolSession) -> None:
        self._problem, self._session = problem, session

    def restore(self, state: WorkspaceState) -> None:
        self._session.open(self._problem, state)

    def act(self, action: str) -> ActionResult:
        return self._session.act(action)

    def capture_state(self, result: ActionResult) -> tuple[ActionResult, WorkspaceState]:
        if result.stop_reason == "crash":
            return result, WorkspaceState(error=result.observation)
        try:
            state = self._session.snapshot()
        except (SandboxCrashed, OSError) as error:
            return self.capture_state(self._session.abandon(error))
        try:
            patch = write_diff(
                snapshot_changes(state.entries, visible_tests_of(self._problem).baseline).changes
            )
        except PatchError:
            patch = ""  # A later step may yet remove what is too large.
        return result, replace(state, patch=patch)

    def close(self) -> None:
        self._session.close()
