"""Defines `Problem`, a task as it is known at test time.

It can run the visible tests, and has no access to the answers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from repairgym.errors import InputError
from repairgym.harness.prepare import PreparedTask, prepare
from repairgym.harness.protection import EditRule
from repairgym.harness.test_inputs import TestInputs
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import Files, Suite, SuiteJob, TestExecutor, as_script
from repairgym.harness.testing.services import commands_before_tests, service_failure, with_services
from repairgym.images.snapshot import Baseline, as_entries
from repairgym.languages.interface import Language
from repairgym.languages.python import test_files
from repairgym.languages.runner import TestRunner
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import Blob, FileChange, Tree
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.pool import pool
from repairgym.sandbox.protocol import Backend, CommandResult, Limits, Sandbox, SandboxCrashed
from repairgym.store.layers import Image
from repairgym.task import Recipe, Task

_SCRIPT = "repairgym_script.py"
_ANSWERS = (
    *("patch", "test_patch", "fail_to_pass", "pass_to_pass", "security_tests"),
    *("eval_script", "expected_results", "release_fix"),
)


@dataclass(frozen=True)
class CpuBudget:
    """Limits on a run in processor time, so that the same tests run however busy the machine is."""

    seconds: float
    """Counted from the first test. Later tests are left out."""
    test_timeout: float
    """A test that takes longer fails."""


@dataclass(frozen=True, eq=False)
class VisibleTests:
    """Does a `Problem`'s work, with the further options that our own envs and verifiers use."""

    image: Image
    recipe: Recipe
    baseline: Baseline
    language: Language
    runner: TestRunner
    backend: str | Backend
    limits: Limits

    @property
    def places_tests_in_files(self) -> bool:
        return self.runner.has_pytest_ids

    def source_changes(self, patch: str) -> tuple[FileChange, ...]:
        changes = apply_patch(patch, self.baseline).changes
        graded = self._rule.graded(changes)
        return tuple(change for change in changes if change.path in graded)

    def related_tests(self, patch: str) -> list[str]:
        changes = self.source_changes(patch)
        return test_files.by_relevance(self._test_files, changes) if self.places_tests_in_files else []

    @contextmanager
    def sandbox(self, files: Files) -> Iterator[Sandbox]:
        sandbox = pool().take(get_backend(self.backend), self.image, self.limits)
        try:
            sandbox.apply(as_entries(files.items()))
            yield with_services(sandbox, self.recipe)
        finally:
            pool().discard(sandbox)

    def run_tests(
        self,
        patch: str = "",
        paths: Sequence[str] = (),
        *,
        only: Sequence[str] = (),
        extra_files: Mapping[str, str] | None = None,
        timeout: float | None = None,
        test_timeout: float | None = None,
        budget: CpuBudget | None = None,
        attempt: int = 0,
    ) -> TestRun:
        """Do as `Problem.run_tests` does. A runner may ignore `budget`. Each `attempt` is stored apart."""
        graded = self._rule.graded(apply_patch(patch, self.baseline).changes)
        files = {path: blob for path, blob in graded.items() if path not in paths}
        files |= {path: Blob(text.encode(errors="replace")) for path, text in (extra_files or {}).items()}
        args = self.recipe.test_args or ()
        if budget:
            plugin, options = self.runner.cpu_budget(budget.seconds, budget.test_timeout)
            files, args = {**files, **plugin}, (*args, *options)
        suite = Suite(tuple(paths), tuple(only), args, as_script(commands_before_tests(self.recipe)))
        limits = replace(
            self.limits,
            grading_timeout=math.ceil(timeout or self.limits.grading_timeout),
            test_timeout=math.ceil(test_timeout or self.limits.test_timeout),
        )
        job = SuiteJob(files, suite, self.runner, attempt=attempt, label=("visible",))
        return TestExecutor(self.image, self.backend, limits, cache=True).run(job)

    def run_script(self, patch: str, source: str, timeout: float | None) -> CommandResult:
        files = {x.path: x.new for x in self.source_changes(patch)}
        with self.sandbox({**files, _SCRIPT: Blob(source.encode(errors="replace"))}) as sandbox:
            try:
                if self.recipe.rebuild:
                    built = sandbox.run(as_script(self.recipe.rebuild), timeout=self.limits.grading_timeout)
                    if built.exit_code or built.stopped_by:
                        return built
                if failure := service_failure(sandbox):
                    return failure
                return sandbox.run(f"exec python {_SCRIPT}", timeout=timeout or self.limits.test_timeout)
            except SandboxCrashed as error:
                return CommandResult(137, str(error).encode())

    @cached_property
    def _test_files(self) -> dict[str, bytes]:
        return test_files.test_files(self.baseline)

    @cached_property
    def _rule(self) -> EditRule:
        return EditRule(TestInputs(self.language, self.baseline, tests={}, hidden=(), fixed=()))


@dataclass(frozen=True, eq=False)
class Problem:
    """The issue and the unfixed repository: all that a verifier or a search is given.

    Threads may share it. Each method raises `PatchError` for a patch that does not apply.
    """

    instance_id: str
    problem_statement: str
    _visible: VisibleTests = field(repr=False)

    @property
    def files(self) -> Tree:
        """The unfixed repository by path. Each value has the file's bytes as `data`."""
        return self._visible.baseline

    @property
    def language(self) -> str:
        """The repository's language, as a recipe names it."""
        return self._visible.language.name

    def changes(self, patch: str) -> tuple[FileChange, ...]:
        """List each file that `patch` changes, as `path`, `old` and `new`."""
        return apply_patch(patch, self.files).changes

    def source_changes(self, patch: str) -> tuple[FileChange, ...]:
        """List the changes without those to tests, hooks and runner settings."""
        return self._visible.source_changes(patch)

    def related_tests(self, patch: str) -> list[str]:
        """List the test files, those most likely to exercise the patch first. This needs pytest."""
        return self._visible.related_tests(patch)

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
        return self._visible.run_tests(
            patch, paths, only=only, extra_files=extra_files, timeout=timeout, test_timeout=test_timeout
        )

    def run_script(self, patch: str, source: str, *, timeout: float | None = None) -> CommandResult:
        """Run the Python program `source` in a fresh copy with the patch's `source_changes`."""
        _check_timeouts(timeout=timeout)
        return self._visible.run_script(patch, source, timeout)

    @contextmanager
    def sandbox(self, patch: str = "") -> Iterator[Sandbox]:
        """Lend a fresh copy of the repository with all of `patch` applied."""
        with self._visible.sandbox({x.path: x.new for x in self.changes(patch)}) as sandbox:
            yield sandbox


def _check_timeouts(**timeouts: float | None) -> None:
    for name, seconds in timeouts.items():
        if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds <= 86_400):
            raise InputError(f"{name} is {seconds!r}. Give seconds, above 0 and at most a day.")


def visible_tests_of(problem: Problem) -> VisibleTests:
    """Give our own envs and verifiers the object behind a problem. It is not public."""
    return problem._visible


def on_backend(problem: Problem, backend: Backend) -> Problem:
    return replace(problem, _visible=replace(problem._visible, backend=backend))


def without_answers(task: Task) -> Task:
    """Blank the columns that hold the fix and the hidden tests. The task builds to the same image."""
    return task.model_copy(update={name: Task.model_fields[name].default for name in _ANSWERS})


def problem_of(task: Task, backend: str | Backend = "auto", limits: Limits | None = None) -> Problem:
    """Give the task as a `Problem`, building it first if need be."""
    return problem_from(prepare(without_answers(task), backend), backend, limits or Limits())


def problem_from(prepared: PreparedTask, backend: str | Backend, limits: Limits) -> Problem:
    """Make a `Problem` from those parts of a prepared task that know nothing hidden."""
    visible = (prepared.image, prepared.locked_recipe, prepared.baseline, prepared.language, prepared.runner)
    task = prepared.task
    return Problem(task.instance_id, task.problem_statement, VisibleTests(*visible, backend, limits))
