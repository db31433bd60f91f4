"""A warm sandbox in which one bug after another meets some of the tests."""

import stat
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from repairgym.errors import SandboxError
from repairgym.harness.grading.workspace_diff import workspace_changes
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.testing.running import Files
from repairgym.images.snapshot import as_entries
from repairgym.mining.synthesis.suite import SurveyedTest, start_sandbox
from repairgym.patches.changes import Blob
from repairgym.sandbox.protocol import Backend, Entry, Limits, Sandbox, SandboxCrashed
from repairgym.verdict import TestResult

_EMPTY_TMP = Entry("/tmp", stat.S_IFDIR | 0o1777, 0, b"")


@dataclass(frozen=True)
class Trial:
    tests: Mapping[str, TestResult]
    """In the order in which they ran."""
    import_error: str = ""
    overran: bool = False
    """A test met a limit, or ended the process."""
    swapped: bool = False
    compile_error: str = ""

    @property
    def failed(self) -> list[str]:
        return [name for name, result in self.tests.items() if result.status in ("failed", "error")]

    @property
    def passed(self) -> set[str]:
        return {name for name, result in self.tests.items() if result.passed}


class Trials(ABC):
    """The sandbox starts at the first run, and again after a `close`."""

    def __init__(self, prepared: PreparedTask, backend: Backend, suite: Sequence[SurveyedTest]) -> None:
        self._prepared, self._backend, self._suite = prepared, backend, suite
        self._slowest = max(test.seconds for test in suite)
        self._sandbox: Sandbox | None = None

    @abstractmethod
    def run(
        self,
        files: Mapping[str, Blob],
        tests: Sequence[SurveyedTest],
        *,
        swap: bool = False,
        tracebacks: Sequence[str] = (),
        stop_at: int = 0,
    ) -> Trial:
        """With `files` in place of the snapshot's, until `stop_at` tests have failed. `tracebacks` are ids.

        With `swap`, the new code replaces that of functions already imported, if it can. That is only right
        if no changed statement runs on import. Otherwise the project is imported anew, as in grading.
        """

    def is_the_bugs_doing(self, trial: Trial) -> bool:
        """False if the way in which the trial ran may have made it fail, so that it must run again."""
        return True

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        self._sandbox = None

    def _ready(self, files: Files, swap: bool = False) -> Sandbox:
        """None of the new code has run yet, so a failure here is no verdict on it."""
        is_new = self._sandbox is None
        try:
            self._sandbox = self._sandbox or start_sandbox(self._prepared, self._backend, Limits())
            self._set_up(self._sandbox, is_new, swap)
            self._sandbox.apply(as_entries(files.items()))
        except (OSError, SandboxCrashed) as error:
            self.close()
            if is_new:
                raise SandboxError(f"A sandbox failed before any bug ran in it: {error}") from error
            return self._ready(files, swap)
        return self._sandbox

    def _set_up(self, sandbox: Sandbox, is_new: bool, swap: bool) -> None:  # noqa: B027 - only pytest has any.
        """What a run needs done while the files are still the snapshot's."""

    def _tidy(self, sandbox: Sandbox) -> None:
        """Build products stay. A file that comes back is dated now, so that they are made again."""
        changes, left_out = workspace_changes(sandbox, self._prepared)
        undone = [*((change.path, change.old) for change in changes), *((path, None) for path in left_out)]
        sandbox.apply([*as_entries(undone), _EMPTY_TMP])
