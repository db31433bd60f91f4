"""What both environments share: choosing a task, the last step's `info`, and the transcript."""

from typing import Any, ClassVar

import gymnasium as gym

from repairgym.datasets.task_list import blank_statements
from repairgym.datasets.tasks import TaskSource, empty_statement, load_tasks, with_statements
from repairgym.envs.spaces import UnicodeText
from repairgym.envs.ungraded import Position, UngradedEnv
from repairgym.errors import InputError
from repairgym.harness.grading.grader import Grader
from repairgym.harness.problem import Problem
from repairgym.task import Task
from repairgym.verdict import Verdict

StepResult = tuple[str, float, bool, bool, dict[str, Any]]
MAX_ACTION_CHARS = 100_000
"""The size of the action space. Longer actions are still accepted."""


class TaskEnv(gym.Env[str, Any]):
    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi", "human"], "render_fps": 1}  # type: ignore[misc]

    system_prompt: str
    verdict: Verdict | None = None
    """The verdict on the episode, once it has ended."""

    def __init__(
        self, tasks: TaskSource, grader: Grader, longest_observation: int, render_mode: str | None
    ) -> None:
        self.tasks = with_statements(load_tasks(tasks))
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise InputError(f"Unknown render_mode {render_mode!r}. Use 'ansi' or 'human'.")
        self.render_mode = render_mode
        self.observation_space = UnicodeText(longest_observation)
        self.action_space = UnicodeText(MAX_ACTION_CHARS)
        self._grader = grader
        self._task: Task | None = None
        self._transcript: list[tuple[str, str]] = []

    @property
    def task(self) -> Task:
        """The current task, with its reference fix and hidden tests: not for the policy's eyes."""
        if self._task is None:
            raise gym.error.ResetNeeded("There is no episode yet. Call reset() first.")
        return self._task

    def ungraded(self, problem: Problem) -> UngradedEnv:
        """An env with these rules for a search to play in. Nothing in it leads back to this one."""
        raise NotImplementedError

    def conclude(self, position: Position, reason: str, known: dict[str, Verdict]) -> StepResult:
        """End the episode at a position that a search has reached. `known` gathers verdicts by patch."""
        raise NotImplementedError

    def _choose_task(self, seed: int | None, options: dict[str, Any] | None) -> Task:
        super().reset(seed=seed)
        if unknown := sorted(set(options or ()) - {"instance_id"}):
            raise InputError(f"reset() has no option {unknown[0]!r}. Its only option is 'instance_id'.")
        if (instance_id := (options or {}).get("instance_id")) is None:
            task = self.tasks[int(self.np_random.integers(len(self.tasks)))]
        else:
            try:
                task = self.tasks.by_id(str(instance_id))
            except KeyError:
                if str(instance_id) in blank_statements(self.tasks):
                    raise empty_statement(str(instance_id)) from None
                # The loader's error suggests the nearest id.
                [task] = load_tasks(self.tasks, ids=[str(instance_id)])
        return task

    def _begin(self, task: Task, observation: str) -> tuple[str, dict[str, Any]]:
        self._task, self.verdict, self._transcript = task, None, []
        observation = self._fit(observation)
        self._record("task", observation)
        return observation, {"instance_id": task.instance_id}

    def _fit(self, text: str) -> str:
        assert isinstance(self.observation_space, UnicodeText)
        text, most, note = (
            text.encode(errors="replace").decode(),
            self.observation_space.max_length,
            "\n[... cut]",
        )
        return text if len(text) <= most else text[: most - len(note)] + note

    def _require_running(self) -> None:
        if self.task and self.verdict:
            raise gym.error.ResetNeeded("The episode has ended. Call reset() to start another.")

    def _end(self, observation: str, verdict: Verdict, reason: str) -> StepResult:
        self.verdict = verdict
        self._record("verdict", f"{verdict.outcome}, reward {verdict.reward:.3f} ({reason})")
        info = {
            "instance_id": verdict.instance_id,
            "outcome": verdict.outcome,
            "resolved": verdict.resolved,
            "log_only": verdict.log_only,
            "tampering": verdict.tampering,
            "similarity": verdict.similarity,
            "patch": verdict.patch,
            "reward_terms": verdict.reward_terms,
            "stop_reason": reason,
        }
        terminated = reason in ("submit", "crash")
        return observation, verdict.reward, terminated, not terminated, info

    def _record(self, speaker: str, text: str) -> None:
        self._transcript.append((speaker, text))
        if self.render_mode == "human":
            print(_shown(speaker, text))

    def render(self) -> Any:
        """The transcript so far. In `human` mode it is printed as it grows instead."""
        return None if self.render_mode == "human" else "\n".join(_shown(*turn) for turn in self._transcript)


_CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}


def _shown(speaker: str, text: str) -> str:
    """Control characters are made visible, so that an agent cannot drive the reader's terminal."""
    return f"── {speaker} ──\n{text.encode(errors='replace').decode().translate(_CONTROL_PICTURES)}\n"
