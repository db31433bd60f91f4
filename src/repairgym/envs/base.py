"""Defines `TaskEnv`, the base of both environments, and the Gymnasium space for their text."""

import multiprocessing
import string
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import gymnasium as gym
from gymnasium.spaces import Text
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory, write_to_shared_memory

from repairgym.datasets.tasks import (
    TaskSource,
    blank_statements,
    empty_statement,
    load_tasks,
    with_statements,
)
from repairgym.envs.session import UngradedEnv, WorkspaceState
from repairgym.envs.toolset import ActionResult
from repairgym.errors import InputError
from repairgym.harness.grading.grader import Grader
from repairgym.harness.problem import Problem
from repairgym.task import Task
from repairgym.verdict import Verdict

_SAMPLE_CHARACTERS = string.ascii_letters + string.digits + " \néß→語🙂"
_MAX_SAMPLE_LENGTH = 64
_BYTE_COUNT = struct.Struct("Q")

StepResult = tuple[str, float, bool, bool, dict[str, Any]]
MAX_ACTION_CHARS = 100_000
"""The size of the action space. Longer actions are still accepted."""

_CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}


class UnicodeText(Text):
    """The space of all strings up to `max_length` characters, which also works in vector envs.

    Its samples are short, and come from a small alphabet.
    """

    def __init__(self, max_length: int) -> None:
        super().__init__(max_length, min_length=0, charset=_SAMPLE_CHARACTERS)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) and len(x) <= self.max_length

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        if mask is None and probability is None:
            mask = (int(self.np_random.integers(min(self.max_length, _MAX_SAMPLE_LENGTH) + 1)), None)
        return super().sample(mask, probability)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"UnicodeText({self.max_length})"


class _SharedTexts(Sequence[str]):
    """A live view of each worker's latest text.

    `AsyncVectorEnv` asks for its reader once and hands out a deep copy of it at each step,
    so the copy is where the bytes become a tuple of strings.
    """

    def __init__(self, slots: Sequence[Any]) -> None:
        self._slots = slots

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(_SharedTexts(self._slots[index]))
        slot = memoryview(self._slots[index]).cast("B")
        (size,) = _BYTE_COUNT.unpack_from(slot)
        return str(slot[_BYTE_COUNT.size : _BYTE_COUNT.size + size], "utf-8", "surrogatepass")

    def __deepcopy__(self, memo: dict[int, Any]) -> tuple[str, ...]:
        return tuple(self)


@create_shared_memory.register(UnicodeText)
def _create_slots(space: UnicodeText, n: int = 1, ctx: Any = multiprocessing) -> tuple[Any, ...]:
    return tuple(ctx.RawArray("B", _BYTE_COUNT.size + 4 * space.max_length) for _ in range(n))


@read_from_shared_memory.register(UnicodeText)
def _view_slots(space: UnicodeText, shared_memory: Sequence[Any], n: int = 1) -> Any:
    return _SharedTexts(shared_memory)


@write_to_shared_memory.register(UnicodeText)
def _write_slot(space: UnicodeText, index: int, value: str, shared_memory: Sequence[Any]) -> None:
    if len(value) > space.max_length:
        raise ValueError(f"An observation of {len(value)} characters does not fit in {space}.")
    data = value.encode("utf-8", "surrogatepass")
    record = _BYTE_COUNT.pack(len(data)) + data
    memoryview(shared_memory[index]).cast("B")[: len(record)] = record


class TaskEnv(gym.Env[str, Any], ABC):
    """The base of both environments: all that the agent loop and a search use beyond Gymnasium's API."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi", "human"], "render_fps": 1}  # type: ignore[misc]

    system_prompt: str
    verdict: Verdict | None = None
    """The verdict on the episode, once it has ended."""
    max_steps = 1
    grading_seconds = 0.0
    """How long the verdict took. It is 0 until the episode has ended."""
    driven_by_loop = False
    """Set by the agent loop, and never for a user, whose `info` holds only plain values.

    `reset` then leaves the sandbox to `start_sandbox`, and `step` adds `info["action_result"]`.
    """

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
        """The current task. It holds the reference fix and the hidden tests, so keep it from the policy."""
        if self._task is None:
            raise gym.error.ResetNeeded("There is no episode yet. Call reset() first.")
        return self._task

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        """The tools, as OpenAI-style function schemas. An env without tools has none."""
        return []

    def use_native_calls(self) -> None:
        """Teach no text syntax in the prompt or in replies, because the model is given `tool_schemas`."""

    def start_sandbox(self) -> None:
        """Start the episode's sandbox, if the env has one and it is not running yet."""

    @abstractmethod
    def finish(self, reason: str = "finished") -> StepResult:
        """End the episode now, grade it as it stands, and return what `step` would."""

    @abstractmethod
    def ungraded(self, problem: Problem) -> UngradedEnv:
        """Make an env with the same rules for a search. It holds no reference to this one."""

    @abstractmethod
    def grade_state(self, state: WorkspaceState, reason: str, verdicts: dict[str, Verdict]) -> StepResult:
        """End the episode in `state` and grade it. `verdicts` caches each patch's verdict across calls."""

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
        self._task, self.verdict, self._transcript, self.grading_seconds = task, None, [], 0.0
        observation = self._fit(observation)
        self._record("task", observation)
        return observation, {"instance_id": task.instance_id}

    def _fit(self, text: str) -> str:
        assert isinstance(self.observation_space, UnicodeText)
        text = text.encode(errors="replace").decode()
        most, note = self.observation_space.max_length, "\n[... cut]"
        return text if len(text) <= most else text[: most - len(note)] + note

    def _require_running(self) -> None:
        if self.task and self.verdict:
            raise gym.error.ResetNeeded("The episode has ended. Call reset() to start another.")

    def _with_result(self, step: StepResult, result: ActionResult) -> StepResult:
        if self.driven_by_loop:
            step[-1]["action_result"] = result
        return step

    @contextmanager
    def _timing_grading(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.grading_seconds = time.perf_counter() - started

    def _end(self, observation: str, verdict: Verdict, reason: str) -> StepResult:
        self.verdict = verdict
        self._record("verdict", f"{verdict.outcome}, reward {verdict.reward:.3f} ({reason})")
        info = {
            "instance_id": verdict.instance_id,
            "outcome": verdict.outcome,
            "resolved": verdict.resolved,
            "log_only": verdict.log_only,
            "script_only": verdict.script_only,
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
        """Return the transcript so far, or None in `human` mode, which prints it as it grows."""
        return None if self.render_mode == "human" else "\n".join(_shown(*turn) for turn in self._transcript)


def _shown(speaker: str, text: str) -> str:
    """Format a turn with its control characters made visible, so that an agent cannot drive a terminal."""
    return f"── {speaker} ──\n{text.encode(errors='replace').decode().translate(_CONTROL_PICTURES)}\n"
