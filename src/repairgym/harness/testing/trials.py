"""Trying patches on an image's visible tests: what a `Problem` does, with our own verifiers' options."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from repairgym.harness.testing.cache import cached_run, run_key
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import Files, Suite, as_script, run_hidden_tests, runner_key
from repairgym.harness.testing.services import commands_before_tests, service_failure, with_services
from repairgym.images.baseline import Baseline
from repairgym.images.snapshot import as_entries
from repairgym.languages.interface import Language
from repairgym.languages.python import related_tests
from repairgym.languages.python.pytest_runner import Pytest, in_sandbox_file
from repairgym.languages.runner import TestRunner
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import SYMLINK, Blob, FileChange
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.pool import pool
from repairgym.sandbox.protocol import Backend, CommandResult, Limits, Sandbox, SandboxCrashed
from repairgym.store.image import Image
from repairgym.task import Recipe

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
class Trials:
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
        return related_tests.by_relevance(self._test_files, changes) if self.places_tests_in_files else []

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
        return related_tests.test_files(self.baseline)

    @cached_property
    def _test_folders(self) -> tuple[str, ...]:
        return self.language.protected_folders(self.baseline, ())
