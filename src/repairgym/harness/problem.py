"""A task as it is known at test time. Nothing here leads to the hidden tests or the reference fix."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from repairgym.errors import InputError
from repairgym.harness.prepare import PreparedTask, prepare
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.trials import Trials
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import FileChange, Tree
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
    def language(self) -> str:
        """The repository's, as a recipe names it."""
        return self._trials.language.name

    def changes(self, patch: str) -> tuple[FileChange, ...]:
        """Each file that `patch` changes, as `path`, `old` and `new`."""
        return apply_patch(patch, self.files).changes

    def source_changes(self, patch: str) -> tuple[FileChange, ...]:
        """Without those to tests, hooks and runner settings."""
        return self._trials.source_changes(patch)

    def related_tests(self, patch: str) -> list[str]:
        """The repository's test files, those most likely to exercise the patch first. For pytest alone."""
        return self._trials.related_tests(patch)

    def run_tests(
        self,
        patch: str = "",
        paths: Sequence[str] = (),
        *,
        only: Sequence[str] = (),
        extra_files: Mapping[str, str] | None = None,
        timeout: float | None = None,
        test_timeout: float | None = None,
    ) -> TestRun:
        """Run the test files at `paths`, or else all, in a fresh sandbox with the patch's `source_changes`.

        `only` narrows them to these ids. `extra_files` are added to the repository first, by path.
        `timeout` bounds the whole run and `test_timeout` each test; by default they are those of `Limits`.
        Results are stored by content, unless a limit was hit.
        """
        for name, value in (("paths", paths), ("only", only)):
            if isinstance(value, str):
                raise InputError(f"{name} is one string. Give a list, such as [{value!r}].")
        _check_timeouts(timeout=timeout, test_timeout=test_timeout)
        return self._trials.run_tests(
            patch, paths, only=only, extra_files=extra_files, timeout=timeout, test_timeout=test_timeout
        )

    def run_script(self, patch: str, source: str, *, timeout: float | None = None) -> CommandResult:
        """Run the Python program `source` in a fresh copy with the patch's `source_changes`."""
        _check_timeouts(timeout=timeout)
        return self._trials.run_script(patch, source, timeout)

    @contextmanager
    def sandbox(self, patch: str = "") -> Iterator[Sandbox]:
        """A fresh copy of the repository with all of `patch` applied."""
        with self._trials.sandbox({x.path: x.new for x in self.changes(patch)}) as sandbox:
            yield sandbox


def _check_timeouts(**timeouts: float | None) -> None:
    for name, seconds in timeouts.items():
        if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds <= 86_400):
            raise InputError(f"{name} is {seconds!r}. Give seconds, above 0 and at most a day.")


def trials_of(problem: Problem) -> Trials:
    """For the package's own envs and verifiers. Unlike a problem's methods, it is not public."""
    return problem._trials


def on_backend(problem: Problem, backend: Backend) -> Problem:
    return replace(problem, _trials=replace(problem._trials, backend=backend))


def without_answers(task: Task) -> Task:
    """It builds to the same image."""
    return task.model_copy(update={name: Task.model_fields[name].default for name in _ANSWERS})


def problem_of(task: Task, backend: str | Backend = "auto", limits: Limits | None = None) -> Problem:
    """Builds the task if need be."""
    return problem_from(prepare(without_answers(task), backend), backend, limits or Limits())


def problem_from(prepared: PreparedTask, backend: str | Backend, limits: Limits) -> Problem:
    """It takes only the parts that know nothing hidden."""
    visible = (prepared.image, prepared.locked_recipe, prepared.baseline, prepared.language, prepared.runner)
    task = prepared.task
    return Problem(task.instance_id, task.problem_statement, Trials(*visible, backend, limits))
