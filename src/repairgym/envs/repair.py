"""Implements `repairgym/Repair-v0`: an agent edits a repository with tools, and its diff is then graded."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, get_args

from repairgym.datasets.tasks import TaskSource
from repairgym.envs.base import StepResult, TaskEnv
from repairgym.envs.session import Site, ToolSession, UngradedEnv, UngradedRepair, WorkspaceState
from repairgym.envs.tools.tool import Workspace
from repairgym.envs.toolset import MAX_OBSERVATION_CHARS, ToolsetSpec, make_toolset
from repairgym.errors import InputError, PatchError
from repairgym.harness.grading.grader import Grader
from repairgym.harness.grading.harbor import grade_files
from repairgym.harness.grading.rewards import Reward
from repairgym.harness.grading.workspace_diff import WorkspaceDiff, snapshot_changes, workspace_changes
from repairgym.harness.harbor import HarborEnvironment, Network, PreparedFolder, prepare_folder
from repairgym.harness.prepare import PreparedTask, prepare, require_tests, retrying_after_damage
from repairgym.harness.problem import Problem, problem_from
from repairgym.patches.diff import write_diff
from repairgym.sandbox.protocol import (
    REPO_ROOT,
    Backend,
    Limits,
    Sandbox,
    SandboxCrashed,
    StartSandbox,
    save_changes,
)
from repairgym.task import Task
from repairgym.verdict import Verdict

_HARBOR_JOB = (
    "You are given a task on a Linux machine. Do it, and check your work. {} "
    "Hidden tests will judge the files that you leave."
)
_REACH = {
    "none": "There is no network.",
    "packages": "The only network is that of the package managers.",
    "public": "You may use the network.",
}


@dataclass(frozen=True)
class EpisodeState:
    """A `WorkspaceState` with its task and transcript, which any env can restore on either backend."""

    task: Task = field(repr=False)
    _image_id: str = field(repr=False)
    _workspace: WorkspaceState
    _transcript: tuple[tuple[str, str], ...] = field(repr=False)
    _verdict: Verdict | None = field(repr=False)

    @property
    def steps(self) -> int:
        return self._workspace.steps


class RepairEnv(TaskEnv):
    """Plays one task an episode. It answers tool calls, and gives a reward only at the last step."""

    _prepared: PreparedTask | PreparedFolder
    _site: Site

    def __init__(
        self,
        tasks: TaskSource = "starter",
        *,
        backend: str | Backend = "auto",
        max_steps: int = 50,
        command_timeout: float = 60,
        toolset: ToolsetSpec = "default",
        reward: Reward | None = None,
        system_prompt: str | None = None,
        limits: Limits | None = None,
        cache: bool = True,
        full_suite: bool = False,
        fail_fast: bool = False,
        network: Network = "packages",
        render_mode: str | None = None,
    ) -> None:
        if not isinstance(max_steps, int) or max_steps < 1:
            raise InputError(f"max_steps is {max_steps!r}. Give a whole number of at least 1.")
        if not isinstance(command_timeout, int | float) or not 0 < command_timeout <= 86_400:
            raise InputError(
                f"command_timeout is {command_timeout!r}. Give seconds, above 0 and at most a day."
            )
        if network not in get_args(Network):
            raise InputError(f"network is {network!r}. Give {', '.join(get_args(Network))}.")
        super().__init__(
            tasks,
            Grader(backend, reward, limits or Limits(), cache, full_suite=full_suite, fail_fast=fail_fast),
            MAX_OBSERVATION_CHARS,
            render_mode,
        )
        self.max_steps, self.command_timeout = max_steps, command_timeout
        self._session = ToolSession(make_toolset(toolset), max_steps, command_timeout)
        self.system_prompt = self._session.toolset.system_prompt if system_prompt is None else system_prompt
        self._taught = self._session.toolset.system_prompt
        self._network, self._given_limits = network, limits
        self._teach(self.tasks[0], network)
        self._call_replies: tuple[str, ...] = ()

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        return self._session.toolset.schemas

    @property
    def call_replies(self) -> list[str]:
        """The last observation split by call, for a user's own loop."""
        return list(self._call_replies)

    @property
    def has_network(self) -> bool:
        """Whether the agent may reach any host, as only that of a Harbor task can."""
        return isinstance(self._site, HarborEnvironment) and self._site.hosts != ()

    def use_native_calls(self) -> None:
        self._session.toolset = self._session.toolset.for_native_calls()
        self._teach(self._task or self.tasks[0], self._network)

    def _teach(self, task: Task, network: Network) -> None:
        """Fit the system prompt to the tools and to the kind of task, unless it is the user's own."""
        toolset, is_ours = self._session.toolset, self.system_prompt == self._taught
        job = f"{_HARBOR_JOB.format(_REACH[network])}\n\n{toolset.instructions}"
        self._taught = job if task.harbor else toolset.system_prompt
        if is_ours:
            self.system_prompt = self._taught

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        if not (task := self._choose_task(seed, options)).harbor:
            require_tests(task)
        prepared, site = self._open(task)
        self._prepared, self._site, self._call_replies = prepared, site, ()
        statement = prepared.task.problem_statement.strip()
        observation = f"Fix this issue in the repository at {REPO_ROOT}.\n\n<issue>\n{statement}\n</issue>"
        if isinstance(site, HarborEnvironment):
            observation = f"{statement}\n\nCommands start in {site.workdir}."
        self._teach(task, self._network if self.has_network else "none")
        return self._begin(prepared.task, observation)

    @retrying_after_damage
    def _open(self, task: Task) -> tuple[PreparedTask | PreparedFolder, Site]:
        prepared, site = self._prepare(task)
        self._session.open_later(site)
        if not self.driven_by_loop:
            self.start_sandbox()
        return prepared, site

    def start_sandbox(self) -> None:
        _ = self._session.workspace

    def lend_workspace(self, start: StartSandbox) -> Sandbox:
        """Play this episode in a sandbox from `start`, in which the caller works without our tools."""
        self._session.open(self._site, WorkspaceState(), start)
        return self._workspace.sandbox

    def abandon(self, crash: SandboxCrashed) -> StepResult:
        """End an episode whose sandbox has crashed."""
        return self._end_in_crash(self._session.abandon(crash).observation)

    def step(self, action: str | Mapping[str, Any]) -> StepResult:
        self._require_running()
        self._record("action", str(action))
        result = self._session.act(action)
        self._call_replies = result.call_replies
        if result.stop_reason == "crash":
            return self._with_result(self._end_in_crash(result.observation), result)
        self._record("observation", result.observation)
        if result.stop_reason:
            return self._with_result(self._grade(result.observation, result.stop_reason, {}), result)
        info = {"instance_id": self.task.instance_id}
        return self._with_result((result.observation, 0.0, False, False, info), result)

    def finish(self, reason: str = "finished") -> StepResult:
        self._require_running()
        self.start_sandbox()  # A failure to start must raise, and not become a verdict in `_grade`.
        return self._grade("", reason, {})

    def snapshot(self) -> EpisodeState:
        """Save the episode's files, step count and transcript. Running processes are not kept."""
        state = self._session.snapshot()
        return EpisodeState(self.task, self._prepared.image.id, state, tuple(self._transcript), self.verdict)

    def restore(self, state: EpisodeState) -> None:
        """Continue from `state` in a new sandbox. A state can be restored any number of times."""
        if not isinstance(state, EpisodeState):
            raise InputError(f"restore() takes what snapshot() returned, not {type(state).__name__}.")
        same_task = self._task is state.task
        prepared, site = (self._prepared, self._site) if same_task else self._prepare(state.task)
        if prepared.image.id != state._image_id:
            raise InputError(
                f"{state.task.instance_id}: the state is of another image. Use the store it came from."
            )
        self._session.open(site, state._workspace)
        self._prepared, self._site, self._task = prepared, site, prepared.task
        self.verdict, self._transcript, self._call_replies = state._verdict, list(state._transcript), ()

    def fork(self) -> Self:
        """Make an independent env at the same point. Close it when done."""
        state, fork = self.snapshot(), copy.copy(self)
        fork._session, fork._np_random = self._session.clone(), copy.deepcopy(self._np_random)
        fork.observation_space = copy.copy(self.observation_space)
        fork.action_space = copy.copy(self.action_space)
        fork.restore(state)
        return fork

    def ungraded(self, problem: Problem) -> UngradedEnv:
        return UngradedRepair(problem, self._session.clone())

    def grade_state(self, state: WorkspaceState, reason: str, verdicts: dict[str, Verdict]) -> StepResult:
        return self._end_in_crash(state.error) if state.error else self._grade("", reason, verdicts, state)

    def close(self) -> None:
        self._session.close()

    @property
    def _workspace(self) -> Workspace:
        return self._session.workspace

    def _prepare(self, task: Task) -> tuple[PreparedTask | PreparedFolder, Site]:
        if task.harbor:
            folder = prepare_folder(task, self._grader.backend, self._given_limits, self._network)
            return folder, folder.environment
        prepared = prepare(task, self._grader.backend)
        return prepared, problem_from(prepared, self._grader.backend, self._grader.limits)

    def _grade(
        self, observation: str, reason: str, verdicts: dict[str, Verdict], state: WorkspaceState | None = None
    ) -> StepResult:
        """End the episode and grade the diff of `state`, or else that of the running sandbox."""
        if isinstance(prepared := self._prepared, PreparedFolder):
            return self._grade_files(prepared, observation, reason)
        with self._timing_grading():
            try:
                diff = self._diff(prepared, state)
                patch = write_diff(diff.changes)
            except SandboxCrashed as error:
                return self.abandon(error)
            except (PatchError, OSError) as error:
                cause = f"The workspace gives no patch: {error}"
                failed = Verdict(self.task.instance_id, "patch_failed", "", cause)
                return self._end(observation, self._grader.rewarded(failed, self.task), reason)
            if patch not in verdicts:
                verdicts[patch] = self._grader.grade(prepared, patch)
            dropped = (*verdicts[patch].dropped_edits, *diff.left_out)
            return self._end(observation, replace(verdicts[patch], dropped_edits=dropped), reason)

    def _grade_files(self, prepared: PreparedFolder, observation: str, reason: str) -> StepResult:
        with self._timing_grading():
            try:
                entries = save_changes(self._workspace.sandbox)
            except (SandboxCrashed, OSError) as error:
                return self._end_in_crash(self._session.abandon(error).observation)
            verdict = grade_files(prepared, entries, cache=self._grader.cache)
            return self._end(observation, self._grader.rewarded(verdict, self.task), reason)

    def _diff(self, prepared: PreparedTask, state: WorkspaceState | None) -> WorkspaceDiff:
        if state is None:
            return workspace_changes(self._workspace.sandbox, prepared)
        return snapshot_changes(state.entries, prepared.baseline, prepared.reference)

    def _end_in_crash(self, observation: str) -> StepResult:
        self._record("observation", observation)
        lost = Verdict(
            self.task.instance_id, "empty_patch", "", observation, script_only=bool(self.task.harbor)
        )
        return self._end(observation, self._grader.rewarded(lost, self.task), "crash")
