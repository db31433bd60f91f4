"""Defines `Problem`, a task as it is known at test time.

It can run the visible tests, and has no access to the answers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property

from repairgym.errors import InputError
from repairgym.harness.prepare import PreparedTask, prepare
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import (
    Files,
    Suite,
    as_script,
    cached_run,
    run_hidden_tests,
    run_key,
    runner_key,
)
from repairgym.harness.testing.services import commands_before_tests, service_failure, with_services
from repairgym.images.snapshot import Baseline, as_entries
from repairgym.languages.interface import Language
from repairgym.languages.python import test_files
from repairgym.languages.python.pytest_runner import Pytest, in_sandbox_file
from repairgym.languages.runner import TestRunner
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import SYMLINK, Blob, FileChange, Tree
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.pool import pool
from repairgym.sandbox.protocol import Backend, CommandResult, Limits, Sandbox, SandboxCrashed
from repairgym.store.layers import Image
from repairgym.task import Recipe, Task

# Trying patches on an image's visible tests: what a `Problem` does, with our own verifiers' options.


_SCRIPT = "repairgym_script.py"
_BUDGET_PLUGIN = "repairgym_budget"


@dataclass(frozen=True)
class CpuBudget:
    """In processor time, so that the same tests run however busy the machine is."""

    seconds: float
    """Counted from the first test. Later tests are left out."""
    test_timeout: float
    """A test that takes longer fails."""


@dataclass(frozen=True, eq=False)
class VisibleTests:
    image: Image
    recipe: Recipe
    baseline: Baseline
    language: Language
    runner: TestRunner
    backend: str | Backend
    limits: Limits

    @property
    def places_tests_in_files(self) -> bool:
        """Only pytest's ids always say which file a test lies in."""
        return isinstance(self.runner, Pytest)

    def source_changes(self, patch: str) -> tuple[FileChange, ...]:
        return tuple(filter(self._is_source, apply_patch(patch, self.baseline).changes))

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
        """As `Problem.run_tests`. Only pytest heeds `budget`. Each `attempt` is stored apart."""
        files = {x.path: self._with_own_tests(x) for x in self.source_changes(patch) if x.path not in paths}
        files |= {path: Blob(text.encode(errors="replace")) for path, text in (extra_files or {}).items()}
        args = self.recipe.test_args or ()
        if budget and isinstance(self.runner, Pytest):
            numbers = f"[{budget.seconds}, {budget.test_timeout}]".encode()
            plugin = Blob(in_sandbox_file("cpu_budget.py").replace(b"LIMITS", numbers))
            files, args = {**files, f"{_BUDGET_PLUGIN}.py": plugin}, (*args, "-p", _BUDGET_PLUGIN)
        suite = Suite(tuple(paths), tuple(only), args, as_script(commands_before_tests(self.recipe)))
        limits = replace(
            self.limits,
            grading_timeout=math.ceil(timeout or self.limits.grading_timeout),
            test_timeout=math.ceil(test_timeout or self.limits.test_timeout),
        )
        return cached_run(
            self.image,
            run_key(files, ("visible", asdict(suite), attempt, *runner_key(self.runner)), limits),
            lambda backend: run_hidden_tests(backend, self.image, limits, files, suite, self.runner),
            self.backend,
        )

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

    def _is_source(self, change: FileChange) -> bool:
        """As grading decides, but by the unfixed files alone."""
        path = change.path
        if self.language.is_hook(path) or path.startswith(self._test_folders):
            return False
        if self.language.holds_runner_settings(path):
            if change.new and change.new.mode == SYMLINK:
                return False
            old, new = (
                self.language.runner_settings(path, x.data if x else b"") for x in (change.old, change.new)
            )
            return old == new
        return not (change.old and self.language.holds_tests(path, change.old.data))

    def _with_own_tests(self, change: FileChange) -> Blob | None:
        """The edited file. Tests that lie inside it are as they were."""
        old, new = change.old or Blob(b""), change.new
        if new is None or SYMLINK in (old.mode, new.mode):
            return new
        data = self.language.with_tests_of(change.path, new.data, old.data)
        return new if data is None else Blob(data, new.mode)

    @cached_property
    def _test_files(self) -> dict[str, bytes]:
        return test_files.test_files(self.baseline)

    @cached_property
    def _test_folders(self) -> tuple[str, ...]:
        return self.language.protected_folders(self.baseline, ())


# A task as it is known at test time. Nothing here leads to the hidden tests or the reference fix.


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
    _trials: VisibleTests = field(repr=False)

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


def trials_of(problem: Problem) -> VisibleTests:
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
    return Problem(task.instance_id, task.problem_statement, VisibleTests(*visible, backend, limits))
