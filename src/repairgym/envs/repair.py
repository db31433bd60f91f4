"""`repairgym/Repair-v0`: an agent works on a repository with tools, and its diff is graded at the end."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from repairgym.datasets.tasks import TaskSource
from repairgym.envs.base import StepResult, TaskEnv
from repairgym.envs.session import SearchState, SessionSnapshot, ToolSession, UngradedEnv, UngradedRepair
from repairgym.envs.tools.tool import Workspace
from repairgym.envs.toolset import MAX_OBSERVATION_CHARS, ToolsetSpec, make_toolset
from repairgym.errors import InputError, PatchError
from repairgym.harness.grading.grader import Grader
from repairgym.harness.grading.rewards import Reward
from repairgym.harness.grading.workspace_diff import WorkspaceDiff, snapshot_changes, workspace_changes
from repairgym.harness.prepare import PreparedTask, prepare, require_tests
from repairgym.harness.problem import Problem, problem_from
from repairgym.patches.diff import write_diff
from repairgym.sandbox.protocol import REPO_ROOT, Backend, Limits, SandboxCrashed
from repairgym.task import Task
from repairgym.verdict import Verdict


@dataclass(frozen=True)
class EpisodeState:
    """An episode at one moment: a plain value that any env can restore, on either backend."""

    task: Task = field(repr=False)
    _image_id: str = field(repr=False)
    _work: SessionSnapshot
    _transcript: tuple[tuple[str, str], ...] = field(repr=False)
    _verdict: Verdict | None = field(repr=False)

    @property
    def steps(self) -> int:
        return self._work.steps


class RepairEnv(TaskEnv):
    """One task an episode: tool calls in, their replies out, and a reward only at the last step."""

    _prepared: PreparedTask
    _problem: Problem
    defers_sandbox = False
    """`reset` leaves the sandbox to `start_sandbox`, or to whatever needs it first."""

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
        render_mode: str | None = None,
    ) -> None:
        if not isinstance(max_steps, int) or max_steps < 1:
            raise InputError(f"max_steps is {max_steps!r}. Give a whole number of at least 1.")
        if not isinstance(command_timeout, int | float) or not 0 < command_timeout <= 86_400:
            raise InputError(
                f"command_timeout is {command_timeout!r}. Give seconds, above 0 and at most a day."
            )
        super().__init__(
            tasks,
            Grader(backend, reward, limits or Limits(), cache, full_suite=full_suite),
            MAX_OBSERVATION_CHARS,
            render_mode,
        )
        self.max_steps, self.command_timeout = max_steps, command_timeout
        self._work = ToolSession(make_toolset(toolset), max_steps, command_timeout)
        self.system_prompt = self._work.toolset.system_prompt if system_prompt is None else system_prompt
        self.grading_seconds = 0.0
        """How long the verdict on the episode took."""

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        """The tools, as OpenAI-style function schemas."""
        return self._work.toolset.schemas

    @property
    def call_replies(self) -> list[str]:
        """The last observation call by call, for as many calls as were run."""
        return self._work.call_replies

    def use_native_calls(self) -> None:
        """Teach no text syntax in the prompt or in replies, because the model is given `tool_schemas`."""
        work = self._work
        taught, work.toolset = work.toolset.system_prompt, work.toolset.for_native_calls()
        if self.system_prompt == taught:
            self.system_prompt = work.toolset.system_prompt

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        require_tests(task := self._choose_task(seed, options))
        prepared, problem = self._prepare(task)
        self._work.plan(problem)
        if not self.defers_sandbox:
            self.start_sandbox()
        self._prepared, self._problem, self.grading_seconds = prepared, problem, 0.0
        statement = prepared.task.problem_statement.strip()
        observation = f"Fix this issue in the repository at {REPO_ROOT}.\n\n<issue>\n{statement}\n</issue>"
        return self._begin(prepared.task, observation)

    def start_sandbox(self) -> None:
        _ = self._work.workspace

    def step(self, action: str | Mapping[str, Any]) -> StepResult:
        self._require_running()
        self._record("action", str(action))
        observation, reason, _, _ = self._work.act(action)
        if reason == "crash":
            return self._end_in_crash(observation)
        self._record("observation", observation)
        if reason:
            return self._grade_workspace(observation, reason)
        return observation, 0.0, False, False, {"instance_id": self.task.instance_id}

    def finish(self, reason: str = "finished") -> StepResult:
        """End the episode now and grade the workspace as it is. Returns what `step` would."""
        self._require_running()
        return self._grade_workspace("", reason)

    def snapshot(self) -> EpisodeState:
        """The files and the step count. Running processes are not kept."""
        work = self._work.snapshot()
        return EpisodeState(self.task, self._prepared.image.id, work, tuple(self._transcript), self.verdict)

    def restore(self, state: EpisodeState) -> None:
        """Go on from `state` in a new sandbox. A state can be restored any number of times."""
        if not isinstance(state, EpisodeState):
            raise InputError(f"restore() takes what snapshot() returned, not {type(state).__name__}.")
        same_task = self._task is state.task
        prepared, problem = (self._prepared, self._problem) if same_task else self._prepare(state.task)
        if prepared.image.id != state._image_id:
            raise InputError(
                f"{state.task.instance_id}: the state is of another image. Use the store it came from."
            )
        self._work.open(problem, state._work)
        self._prepared, self._problem, self._task = prepared, problem, prepared.task
        self.verdict, self._transcript = state._verdict, list(state._transcript)

    def fork(self) -> Self:
        """An independent env at the same point. Close it when done."""
        state, twin = self.snapshot(), copy.copy(self)
        twin._work, twin._np_random = self._work.twin(), copy.deepcopy(self._np_random)
        twin.observation_space, twin.action_space = (
            copy.copy(self.observation_space),
            copy.copy(self.action_space),
        )
        twin.restore(state)
        return twin

    def ungraded(self, problem: Problem) -> UngradedEnv:
        return UngradedRepair(problem, self._work.twin())

    def conclude(self, position: SearchState, reason: str, known: dict[str, Verdict]) -> StepResult:
        if position.flaw:
            return self._end_in_crash(position.flaw)
        entries, prepared = position.work.entries, self._prepared
        return self._grade(
            lambda: snapshot_changes(entries, prepared.baseline, prepared.reference), "", reason, known
        )

    def close(self) -> None:
        self._work.close()

    @property
    def _workspace(self) -> Workspace:
        return self._work.workspace

    def _prepare(self, task: Task) -> tuple[PreparedTask, Problem]:
        prepared = prepare(task, self._grader.backend)
        return prepared, problem_from(prepared, self._grader.backend, self._grader.limits)

    def _grade_workspace(self, observation: str, reason: str) -> StepResult:
        started, sandbox = time.perf_counter(), self._workspace.sandbox
        result = self._grade(lambda: workspace_changes(sandbox, self._prepared), observation, reason, {})
        self.grading_seconds = time.perf_counter() - started
        return result

    def _grade(
        self,
        changes: Callable[[], WorkspaceDiff],
        observation: str,
        reason: str,
        known: dict[str, Verdict],
    ) -> StepResult:
        try:
            found = changes()
            patch = write_diff(found.changes)
        except SandboxCrashed as error:
            return self._end_in_crash(self._work.lose(error).observation)
        except (PatchError, OSError) as error:
            failed = Verdict(
                self.task.instance_id, "patch_failed", "", f"The workspace gives no patch: {error}"
            )
            return self._end(observation, self._grader.rewarded(failed, self.task), reason)
        if patch not in known:
            known[patch] = self._grader.grade(self._prepared, patch)
        verdict = replace(known[patch], dropped_edits=(*known[patch].dropped_edits, *found.left_out))
        return self._end(observation, verdict, reason)

    def _end_in_crash(self, observation: str) -> StepResult:
        self._record("observation", observation)
        lost = Verdict(self.task.instance_id, "empty_patch", "", observation)
        return self._end(observation, self._grader.rewarded(lost, self.task), "crash")
