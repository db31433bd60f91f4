"""Implements `repairgym/Patch-v0`: an issue and its files go in, and search/replace edits come out."""

from dataclasses import replace
from typing import Any

from repairgym.datasets.tasks import TaskSource
from repairgym.envs.base import StepResult, TaskEnv
from repairgym.envs.session import UngradedEnv, WorkspaceState
from repairgym.envs.toolset import ActionResult
from repairgym.errors import InputError, PatchError
from repairgym.harness.grading.grader import Grader
from repairgym.harness.grading.rewards import Reward, reward_of
from repairgym.harness.prepare import prepare, prepare_similarity_only, require_tests
from repairgym.harness.problem import Problem
from repairgym.patches.changes import Blob, Tree
from repairgym.patches.diff import write_diff
from repairgym.patches.edits import apply_edits
from repairgym.sandbox.pool import pool
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.verdict import Verdict

# The prompt is part of `Patch-v0`, so changing it needs a new version of the env.
SYSTEM_PROMPT = """\
You are a software engineer. You get an issue and the files that need to change. Fix the issue.

Reason inside one <think> block, then give your edits inside one <solution> block:

<think>
Your reasoning.
</think>
<solution>
```python
### path/to/file.py
<<<<<<< SEARCH
the lines as they are now
=======
the lines as they should be
>>>>>>> REPLACE
```
</solution>

Write one fenced block for each edit. SEARCH holds whole lines, exactly as in the file, and every place \
where they occur is replaced. An empty SEARCH creates a file."""

_MALFORMED_REWARD = -1.0
_MAX_OBSERVATION_CHARS = 1_000_000
_SUBMITTED = "Submitted."


def shown_issue(statement: str) -> str:
    return f"<issue>\n{statement.strip()}\n</issue>"


def shown_file(path: str, text: str) -> str:
    return f"### {path}\n<file>\n{text}\n</file>"


def text_of(blob: Blob) -> str | None:
    """Decode a file for the prompt, or return None if it is binary."""
    if b"\0" in blob.data:
        return None
    return blob.data.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n")


class PatchEnv(TaskEnv):
    """Plays one task in a single step, in which the reply is the whole answer."""

    def __init__(
        self,
        tasks: TaskSource = "starter",
        *,
        backend: str | Backend = "auto",
        reward: Reward | None = None,
        system_prompt: str | None = None,
        limits: Limits | None = None,
        cache: bool = True,
        full_suite: bool = False,
        fail_fast: bool = False,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(
            tasks,
            Grader(backend, reward, limits or Limits(), cache, full_suite=full_suite, fail_fast=fail_fast),
            _MAX_OBSERVATION_CHARS,
            render_mode,
        )
        self.system_prompt = SYSTEM_PROMPT if system_prompt is None else system_prompt

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        task = self._choose_task(seed, options)
        reward_of(task, self._grader.reward)  # A reward that cannot be had is refused before any reply.
        if not task.similarity_only:
            require_tests(task)
        prepared = (
            prepare_similarity_only(task) if task.similarity_only else prepare(task, self._grader.backend)
        )
        if not prepared.reference:
            raise InputError(f"{task.instance_id}: `patch` is empty. Patch-v0 shows the files that it edits.")
        parts = [shown_issue(prepared.task.problem_statement)]
        if task.similarity_only:
            parts.append("Not every file below needs to change.")
        for path in (
            sorted(prepared.baseline) if task.similarity_only else (x.path for x in prepared.reference)
        ):
            if (blob := prepared.baseline.get(path)) and (text := text_of(blob)) is not None:
                parts.append(shown_file(path, text))
        self._prepared = prepared
        pool().join(self)
        return self._begin(prepared.task, "\n\n".join(parts))

    def step(self, action: str) -> StepResult:
        self._require_running()
        self._record("action", str(action))
        with self._timing_grading():
            state = _edited(str(action), self._prepared.baseline)
            step = self.grade_state(state, "submit", {})
        return self._with_result(step, _result_of(state))

    def finish(self, reason: str = "finished") -> StepResult:
        self._require_running()
        with self._timing_grading():
            return self._end("", self._grader.grade(self._prepared, ""), reason)

    def close(self) -> None:
        pool().leave(self)

    def ungraded(self, problem: Problem) -> UngradedEnv:
        return _UngradedPatch(problem)

    def grade_state(self, state: WorkspaceState, reason: str, verdicts: dict[str, Verdict]) -> StepResult:
        if state.error:
            failed = Verdict(self.task.instance_id, "patch_failed", "", state.error)
            verdict = self._grader.rewarded(failed, self.task)
            if not callable(self._grader.reward):
                verdict = replace(verdict, reward=_MALFORMED_REWARD)
            return self._end(self._fit(state.error), verdict, reason)
        if state.patch not in verdicts:
            verdicts[state.patch] = self._grader.grade(self._prepared, state.patch)
        return self._end(_SUBMITTED, verdicts[state.patch], reason)


class _UngradedPatch:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._state = problem, WorkspaceState()

    def restore(self, state: WorkspaceState) -> None:
        self._state = state

    def act(self, action: str) -> ActionResult:
        self._state = _edited(action, self._problem.files)
        return _result_of(self._state)

    def capture_state(self, result: ActionResult) -> tuple[ActionResult, WorkspaceState]:
        return result, self._state

    def close(self) -> None:
        """Do nothing, since there is no sandbox."""


def _edited(reply: str, files: Tree) -> WorkspaceState:
    try:
        return WorkspaceState(patch=write_diff(apply_edits(reply, files)))
    except PatchError as error:
        return WorkspaceState(error=str(error))


def _result_of(state: WorkspaceState) -> ActionResult:
    error = state.error.encode(errors="replace").decode()
    return ActionResult(error or _SUBMITTED, "submit", failed=bool(error))
