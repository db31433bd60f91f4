"""Runs a statement's examples in the task's sandbox, without the fix and with it."""

import json
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from repairgym.errors import SandboxError
from repairgym.harness.evaluation.audit.wrong_fixes import WrongFix
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.protection import files_to_grade
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import (
    RUNNER_DIR,
    Files,
    Suite,
    as_script,
    run_hidden_tests,
    set_up,
)
from repairgym.images.snapshot import as_entries
from repairgym.languages.python.pytest_runner import Pytest, in_sandbox_file
from repairgym.mining.statements.symptoms import CRASH, HANG, Symptom, read_exception
from repairgym.patches.changes import REGULAR, FileChange
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend, Entry, Limits, Sandbox, SandboxCrashed

SCRIPT = "example.py"
_CPU_SECONDS, _SECONDS = 5, 30


@dataclass(frozen=True)
class Program:
    """A Python example, with the data files that it reads."""

    code: str
    path: str = SCRIPT
    """Any other path than `SCRIPT` is run by pytest."""
    data: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    passed: bool = False
    failures: Mapping[int, Symptom] = field(default_factory=dict)
    """For an instrumented example, the steps that failed, in the order in which they ran."""
    values: Mapping[int, str] = field(default_factory=dict)
    """For the steps that passed a comparison with no plain expected side, the value that both sides had."""


class ExampleRunner:
    """Runs examples in the repository as an agent has it. Close it after use.

    `edits` turn the files of `prepared` into the agent's, as for a bug that no image has yet.
    """

    def __init__(
        self,
        prepared: PreparedTask,
        backend: str | Backend,
        fix: Sequence[FileChange],
        edits: Files | None = None,
    ) -> None:
        self._prepared, self._backend, self._fix = prepared, backend, tuple(fix)
        self._edits = dict(edits or {})
        self._sandboxes: dict[bool, Sandbox] = {}
        self._open = ExitStack()

    def close(self) -> None:
        self._sandboxes.clear()
        self._open.close()

    def shows_the_bug(self, programs: Sequence[Program]) -> list[bool]:
        """Tell which programs, exactly as written, fail without the fix and pass with it.

        They run in new sandboxes. A script gets a new interpreter, so it cannot rely on our imports.
        """
        self.close()
        before, after = (self.run(programs, fixed=fixed, imports=None) for fixed in (False, True))
        return [late.passed and not early.passed for early, late in zip(before, after, strict=True)]

    def run(self, programs: Sequence[Program], *, fixed: bool, imports: Sequence[str] | None) -> list[Result]:
        """Run each program in a fork of a process that has run the statements `imports`, or else afresh."""
        if not programs:
            return []
        examples = [
            {"path": x.path, "is_test": x.path != SCRIPT, "files": {**x.data, x.path: x.code}}
            for x in programs
        ]
        limits = {"cpu_seconds": _CPU_SECONDS, "seconds": _SECONDS}
        request = {"examples": examples, "imports": imports, "args": self._prepared.test_args, **limits}
        inputs = {
            "run_examples.py": in_sandbox_file("run_examples.py"),
            "examples.json": json.dumps(request).encode(),
            "results": b"",
        }
        runner = self._prepared.runner
        env = runner.command.env if isinstance(runner, Pytest) else {}
        command = shlex.join(["env", *map("=".join, env.items()), "python", f"{RUNNER_DIR}/run_examples.py"])
        sandbox = self._sandbox(fixed)
        try:
            sandbox.apply([Entry(f"{RUNNER_DIR}/{name}", REGULAR, 0, x) for name, x in inputs.items()])
            sandbox.run(f". {RUNNER_DIR}/env 2>/dev/null; {command}", timeout=Limits().grading_timeout)
            return [_result(**each) for each in json.loads(sandbox.read(f"{RUNNER_DIR}/results"))]
        except (OSError, ValueError, SandboxCrashed):  # An example has met a limit, or broken the sandbox.
            self.close()
            return [Result()] * len(programs)

    def run_with(self, wrong: WrongFix, programs: Sequence[Program], imports: Sequence[str]) -> list[Result]:
        """Run programs with a wrong fix in place of the right one. Nothing is rebuilt for it."""
        right = next(x.new for x in self._fix if x.path == wrong.path and x.new)
        self._sandbox(True).apply(
            as_entries([(wrong.path, replace(right, data=wrong.applied_to(right.data)))])
        )
        results = self.run(programs, fixed=True, imports=imports)
        self._sandbox(True).apply(as_entries([(wrong.path, right)]))
        return results

    def run_test(self, name: str, tests: Sequence[FileChange], *, fixed: bool) -> TestRun:
        """Run one test with the project's own runner, with `tests` in place of the hidden ones."""
        prepared = replace(self._prepared, reference=self._fix, hidden_tests=tuple(tests))
        files = self._edits | files_to_grade(prepared, self._fix if fixed else ()).with_tests
        runner = prepared.runner
        paths = tuple(runner.files_of([name], prepared.hidden_files))
        suite = Suite(paths, (runner.selector(name),), prepared.test_args, as_script(prepared.rebuild))
        return run_hidden_tests(get_backend(self._backend), prepared.image, Limits(), files, suite, runner)

    def _sandbox(self, fixed: bool) -> Sandbox:
        if fixed not in self._sandboxes:
            started = get_backend(self._backend).start(self._prepared.image, Limits())
            sandbox, run = self._open.enter_context(closing(started)), TestRun()
            try:
                files = self._edits | {change.path: change.new for change in self._fix if fixed}
                sandbox.apply(as_entries(files.items()))
                if script := as_script(self._prepared.rebuild):
                    set_up(sandbox, script, Limits(), run)
            except (OSError, SandboxCrashed) as error:
                raise SandboxError(f"A sandbox failed before any example ran in it: {error}") from error
            self._sandboxes[fixed] = sandbox
        return self._sandboxes[fixed]


def _result(passed: bool, is_late: bool, events: list[dict[str, Any]]) -> Result:
    failures: dict[int, Symptom] = {}
    values, step = dict[int, str](), None
    for event in events:
        if "error" in event and step is not None:
            failures.setdefault(step, read_exception(**event))
        elif "equal" in event and step is not None:
            values[step] = event["equal"]
        elif isinstance(number := event.get("step"), int):
            step = number
    if step is not None and not events[-1].get("ended"):
        failures.setdefault(step, Symptom(HANG if is_late else CRASH))
    return Result(passed and not failures, failures, values)
