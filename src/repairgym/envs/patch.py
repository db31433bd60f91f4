"""Implements `repairgym/Patch-v0`, the single-turn form: the issue and its files go in, and search/replace
edits come out.
"""

from dataclasses import replace
from typing import Any

from repairgym.datasets.tasks import TaskSource
from repairgym.envs.base import StepResult, TaskEnv
from repairgym.envs.session import ActionResult, SearchState, UngradedEnv
from repairgym.errors import InputError, PatchError
from repairgym.harness.grading.grader import Grader
from repairgym.harness.grading.rewards import Reward, reward_of
from repairgym.harness.prepare import prepare, require_tests, unbuilt
from repairgym.harness.problem import Problem
from repairgym.patches.changes import Blob, Tree
from repairgym.patches.diff import write_diff
from repairgym.patches.edits import apply_edits
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.verdict import Verdict

# How a model is asked for search/replace edits. It is part of `Patch-v0`.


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


def shown_issue(statement: str) -> str:
    return f"<issue>\n{statement.strip()}\n</issue>"


def shown_file(path: str, text: str) -> str:
    return f"### {path}\n<file>\n{text}\n</file>"


def text_of(blob: Blob) -> str | None:
    """None for a binary file."""
    if b"\0" in blob.data:
        return None
    return blob.data.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n")


# `repairgym/Patch-v0`, the single-turn form: the issue and its files in, search/replace edits out.


MALFORMED_REWARD = -1.0
_MAX_OBSERVATION_CHARS = 1_000_000
_SUBMITTED = "Submitted."


class PatchEnv(TaskEnv):
    """One task an episode, and one step: the reply is its whole answer."""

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
        render_mode: str | None = None,
    ) -> None:
        super().__init__(
            tasks,
            Grader(backend, reward, limits or Limits(), cache, full_suite=full_suite),
            _MAX_OBSERVATION_CHARS,
            render_mode,
        )
        self.system_prompt = SYSTEM_PROMPT if system_prompt is None else system_prompt

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        """Always empty: this form has no tools."""
        return []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        task = self._choose_task(seed, options)
        reward_of(task, self._grader.reward)  # A reward that cannot be had is refused before any reply.
        if not task.similarity_only:
            require_tests(task)
        prepared = unbuilt(task) if task.similarity_only else prepare(task, self._grader.backend)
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
        return self._begin(prepared.task, "\n\n".join(parts))

    def step(self, action: str) -> StepResult:
        self._require_running()
        self._record("action", str(action))
        return self.conclude(_edited(str(action), self._prepared.baseline), "submit", {})

    def finish(self, reason: str = "finished") -> StepResult:
        """End the episode with no answer. Returns what `step` would."""
        self._require_running()
        return self._end("", self._grader.grade(self._prepared, ""), reason)

    def ungraded(self, problem: Problem) -> UngradedEnv:
        return _Ungraded(problem)

    def conclude(self, position: SearchState, reason: str, known: dict[str, Verdict]) -> StepResult:
        if position.flaw:
            failed = Verdict(self.task.instance_id, "patch_failed", "", position.flaw)
            verdict = self._grader.rewarded(failed, self.task)
            if not callable(self._grader.reward):
                verdict = replace(verdict, reward=MALFORMED_REWARD)
            return self._end(self._fit(position.flaw), verdict, reason)
        if position.patch not in known:
            known[position.patch] = self._grader.grade(self._prepared, position.patch)
        return self._end(_SUBMITTED, known[position.patch], reason)


class _Ungraded:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._position = problem, SearchState()

    def go_to(self, position: SearchState) -> None:
        self._position = position

    def act(self, action: str) -> ActionResult:
        self._position = _edited(action, self._problem.files)
        flaw = self._position.flaw.encode(errors="replace").decode()
        return ActionResult(flaw or _SUBMITTED, "submit", failed=bool(flaw))

    def settle(self, answer: ActionResult) -> tuple[ActionResult, SearchState]:
        return answer, self._position

    def close(self) -> None:
        """There is no sandbox."""


def _edited(reply: str, files: Tree) -> SearchState:
    try:
        return SearchState(patch=write_diff(apply_edits(reply, files)))
    except PatchError as error:
        return SearchState(flaw=str(error))
