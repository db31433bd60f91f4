"""Running visible tests and scripts on an image. It is all that a `Problem` knows of the test runner."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from pydantic import BaseModel

from repairgym.errors import SetupError
from repairgym.files import content_key
from repairgym.harness.hidden_tests import Files, Suite, run_hidden_tests, runner_key
from repairgym.harness.test_run import TestRun
from repairgym.images.baseline import Baseline
from repairgym.images.snapshot import as_entries
from repairgym.languages.interface import Language
from repairgym.languages.python import related_tests
from repairgym.languages.python.pytest_runner import Pytest, in_sandbox_file
from repairgym.languages.registry import language_of, runner_for
from repairgym.languages.runner import TestRunner
from repairgym.patches.changes import SYMLINK, Blob, FileChange, digests
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.pool import pool
from repairgym.sandbox.protocol import Backend, CommandResult, Limits, Sandbox, SandboxCrashed
from repairgym.store.home import Store
from repairgym.store.image import Image
from repairgym.task import Recipe

_RUNS_VERSION = 1
"""Part of every cache key. Raise it when the same files could give other results."""
_SCRIPT = "repairgym_script.py"
_BUDGET_PLUGIN = "repairgym_budget"


@dataclass(frozen=True)
class CpuBudget:
    """In processor time, so that the same tests run however busy the machine is."""

    seconds: float
    """Counted from the first test. Later tests are left out."""
    test_timeout: float
    """A test that takes longer fails."""


class _Stored(BaseModel):
    run: TestRun


@dataclass(frozen=True, eq=False)
class Trials:
    image: Image
    recipe: Recipe
    baseline: Baseline
    backend: str | Backend
    limits: Limits

    def is_source(self, change: FileChange) -> bool:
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
        return not (change.old and self.language.is_named_like_a_test(path))

    def with_own_tests(self, change: FileChange) -> Blob | None:
        """The edited file. Tests that lie inside it are as they were."""
        old, new = change.old or Blob(b""), change.new
        if new is None or SYMLINK in (old.mode, new.mode):
            return new
        data = self.language.with_tests_of(change.path, new.data, old.data)
        return new if data is None else Blob(data, new.mode)

    def related_tests(self, changes: Sequence[FileChange]) -> list[str]:
        return related_tests.by_relevance(self._test_files, changes) if self.places_tests_in_files else []

    @contextmanager
    def sandbox(self, files: Files) -> Iterator[Sandbox]:
        sandbox = pool().take(get_backend(self.backend), self.image, self.limits)
        try:
            sandbox.apply(as_entries(files.items()))
            yield sandbox
        finally:
            pool().discard(sandbox)

    def run_tests(
        self,
        files: Files,
        paths: Sequence[str],
        only: Sequence[str],
        seconds: int | None,
        test_timeout: int | None,
        budget: CpuBudget | None,
        attempt: int,
    ) -> TestRun:
        args = self.recipe.test_args or ()
        if budget and isinstance(self.runner, Pytest):
            numbers = f"[{budget.seconds}, {budget.test_timeout}]".encode()
            plugin = Blob(in_sandbox_file("cpu_budget.py").replace(b"LIMITS", numbers))
            files, args = {**files, f"{_BUDGET_PLUGIN}.py": plugin}, (*args, "-p", _BUDGET_PLUGIN)
        suite = Suite(tuple(paths), tuple(only), args, self._rebuild)
        limits = replace(
            self.limits,
            grading_timeout=seconds or self.limits.grading_timeout,
            test_timeout=test_timeout or self.limits.test_timeout,
        )
        store, kind = Store.current(), f"results/{self.image.id}/runs"
        key = content_key(
            "visible",
            _RUNS_VERSION,
            digests(files),
            asdict(suite),
            asdict(limits),
            attempt,
            *runner_key(self.runner),
        )
        if stored := store.get(kind, key, _Stored):
            return stored.run
        run = run_hidden_tests(get_backend(self.backend), self.image, limits, files, suite, self.runner)
        if not (run.timed_out or run.crashed):  # It may go otherwise on a quieter machine.
            with suppress(SetupError):  # The store may be read-only.
                store.put(kind, key, _Stored(run=run))
        return run

    def run_script(self, files: Files, source: str, seconds: int | None) -> CommandResult:
        with self.sandbox({**files, _SCRIPT: Blob(source.encode(errors="replace"))}) as sandbox:
            try:
                if self._rebuild:
                    built = sandbox.run(self._rebuild, timeout=self.limits.grading_timeout)
                    if built.exit_code or built.stopped_by:
                        return built
                return sandbox.run(f"exec python {_SCRIPT}", timeout=seconds or self.limits.test_timeout)
            except SandboxCrashed as error:
                return CommandResult(137, str(error).encode())

    @cached_property
    def language(self) -> Language:
        return language_of(self.recipe, self.baseline)

    @cached_property
    def runner(self) -> TestRunner:
        return runner_for(self.recipe, self.baseline)

    @property
    def places_tests_in_files(self) -> bool:
        """Only pytest's ids always say which file a test lies in."""
        return isinstance(self.runner, Pytest)

    @property
    def _rebuild(self) -> str:
        return "\n".join(("set -e", *self.recipe.rebuild)) if self.recipe.rebuild else ""

    @cached_property
    def _test_files(self) -> dict[str, bytes]:
        return related_tests.test_files(self.baseline)

    @cached_property
    def _test_folders(self) -> tuple[str, ...]:
        return self.language.protected_folders(self.baseline, ())
