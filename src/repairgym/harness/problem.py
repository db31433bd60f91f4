"""A task as it is known at test time. Nothing here leads to the hidden tests or the reference fix."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from repairgym.harness.prepare import prepare
from repairgym.harness.test_run import TestRun
from repairgym.harness.trials import CpuBudget, Trials
from repairgym.languages.interface import Language
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import Blob, FileChange, Tree
from repairgym.sandbox.protocol import Backend, CommandResult, Limits, Sandbox
from repairgym.task import Task

_ANSWERS = (
    *("patch", "test_patch", "fail_to_pass", "pass_to_pass", "security_tests"),
    *("eval_script", "expected_results", "release_fix"),
)


@dataclass(frozen=True, eq=False)
class Problem:
    """The issue and the unfixed repository: all that a verifier or a search is given.

    Threads may share it. Each method raises `PatchError` for a patch that does not apply.
    """

    instance_id: str
    problem_statement: str
    _trials: Trials = field(repr=False)

    @property
    def files(self) -> Tree:
        """The unfixed repository by path. Each value has the file's bytes as `data`."""
        return self._trials.baseline

    @property
    def language(self) -> Language:
        return self._trials.language

    def changes(self, patch: str) -> tuple[FileChange, ...]:
        """Each file that `patch` changes, as `path`, `old` and `new`."""
        return apply_patch(patch, self.files).changes

    def source_changes(self, patch: str) -> tuple[FileChange, ...]:
        """Without those to tests, hooks and runner settings."""
        return tuple(filter(self._trials.is_source, self.changes(patch)))

    def related_tests(self, patch: str) -> list[str]:
        """The repository's test files, those most likely to exercise the patch first. For pytest alone."""
        return self._trials.related_tests(self.source_changes(patch))

    def run_tests(
        self,
        patch: str = "",
        paths: Sequence[str] = (),
        *,
        only: Sequence[str] = (),
        extra_files: Mapping[str, str] | None = None,
        seconds: int | None = None,
        test_timeout: int | None = None,
        budget: CpuBudget | None = None,
        attempt: int = 0,
    ) -> TestRun:
        """Run the test files at `paths`, or else all, in a fresh sandbox with the patch's `source_changes`.

        `only` narrows them to these ids. `extra_files` are added to the repository first, by path.
        Results are stored by content, unless a limit was hit. Each `attempt` is stored apart.
        """
        extra = {path: Blob(text.encode(errors="replace")) for path, text in (extra_files or {}).items()}
        changes = (x for x in self.source_changes(patch) if x.path not in paths)
        files = {x.path: self._trials.with_own_tests(x) for x in changes} | extra
        return self._trials.run_tests(files, paths, only, seconds, test_timeout, budget, attempt)

    def run_script(self, patch: str, source: str, *, seconds: int | None = None) -> CommandResult:
        """Run the Python program `source` in a fresh copy with the patch's `source_changes`."""
        return self._trials.run_script({x.path: x.new for x in self.source_changes(patch)}, source, seconds)

    @contextmanager
    def sandbox(self, patch: str = "") -> Iterator[Sandbox]:
        """A fresh copy of the repository with all of `patch` applied."""
        with self._trials.sandbox({x.path: x.new for x in self.changes(patch)}) as sandbox:
            yield sandbox


def without_answers(task: Task) -> Task:
    """It builds to the same image."""
    return task.model_copy(update={name: Task.model_fields[name].default for name in _ANSWERS})


def problem_of(task: Task, backend: str | Backend = "auto", limits: Limits | None = None) -> Problem:
    """Builds the task if need be."""
    prepared = prepare(without_answers(task), backend)
    trials = Trials(prepared.image, prepared.locked_recipe, prepared.baseline, backend, limits or Limits())
    return Problem(task.instance_id, task.problem_statement, trials)
