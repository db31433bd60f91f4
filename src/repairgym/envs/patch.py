"""`repairgym/Patch-v0`, the single-turn form: the issue and its files in, search/replace edits out."""

from dataclasses import replace
from typing import Any

from repairgym.datasets.tasks import TaskSource
from repairgym.envs.base import StepResult, TaskEnv
from repairgym.errors import InputError, PatchError
from repairgym.harness.grading import Grader
from repairgym.harness.prepare import prepare, require_tests
from repairgym.harness.rewards import Reward, reward_of
from repairgym.harness.unbuilt import unbuilt
from repairgym.patches.diff import write_diff
from repairgym.patches.edits import apply_edits
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.verdict import Verdict

MALFORMED_REWARD = -1.0
_MAX_OBSERVATION_CHARS = 1_000_000
_SYSTEM_PROMPT = """\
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


class PatchEnv(TaskEnv):
    def __init__(
        self,
        tasks: TaskSource = "starter",
        *,
        backend: str | Backend = "auto",
        reward: Reward | None = None,
        system_prompt: str | None = None,
        limits: Limits | None = None,
        cache: bool = True,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(
            tasks, Grader(backend, reward, limits or Limits(), cache), _MAX_OBSERVATION_CHARS, render_mode
        )
        self.system_prompt = _SYSTEM_PROMPT if system_prompt is None else system_prompt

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
        parts = [f"<issue>\n{prepared.task.problem_statement.strip()}\n</issue>"]
        if task.similarity_only:
            parts.append("Not every file below needs to change.")
        for path in (
            sorted(prepared.baseline) if task.similarity_only else (x.path for x in prepared.reference)
        ):
            if (blob := prepared.baseline.get(path)) and b"\0" not in blob.data:
                text = blob.data.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n")
                parts.append(f"### {path}\n<file>\n{text}\n</file>")
        self._prepared = prepared
        return self._begin(prepared.task, "\n\n".join(parts))

    def step(self, action: str) -> StepResult:
        self._require_running()
        self._record("action", str(action))
        try:
            patch = write_diff(apply_edits(str(action), self._prepared.baseline))
        except PatchError as error:
            verdict = self._grader.rewarded(Verdict(self.task.instance_id, "patch_failed", "", str(error)))
            if not callable(self._grader.reward):
                verdict = replace(verdict, reward=MALFORMED_REWARD)
            return self._end(self._fit(str(error)), verdict, "submit")
        return self._end("Submitted.", self._grader.grade(self._prepared, patch), "submit")

    def finish(self, reason: str = "finished") -> StepResult:
        """End the episode with no answer. Returns what `step` would."""
        self._require_running()
        return self._end("", self._grader.grade(self._prepared, ""), reason)
