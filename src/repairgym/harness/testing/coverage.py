"""Records which of a project's pytest tests run each statement of its functions."""

import base64
import json
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, PlainSerializer

from repairgym.errors import BuildError
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import Files, Suite, SuiteJob, TestExecutor, as_script
from repairgym.languages.python.pytest_runner import PYTEST, in_sandbox_file
from repairgym.languages.runner import TestRunner
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import Backend, Limits, Sandbox

ANY_LINE = 0
"""Stands for every line of a file that has no coverage of its own."""
_FOLDER = f"{RUN_DIR}/coverage"
_TESTS_AT_ONCE = 1024
_Test = TypeVar("_Test")

TestSet = Annotated[
    int, BeforeValidator(lambda x: int(x, 16) if isinstance(x, str) else x), PlainSerializer(hex)
]
"""A set of tests from a list. Bit n stands for test n."""


class Coverage(BaseModel):
    lines: dict[str, dict[int, TestSet]]
    """The tests that may depend on each statement, by its file and its first line."""
    on_import: dict[str, list[int]]
    """The lines that run before any test does."""

    def covering(self, path: str, line: int) -> int:
        lines = self.lines.get(path, {})
        return lines.get(line) or lines.get(ANY_LINE, 0)


@dataclass(frozen=True)
class CoverageRun:
    run: TestRun
    places: list[tuple[str, int]]
    tests: dict[str, tuple[float, tuple[tuple[str, str], ...], str]]
    """Each test's seconds, its definitions, and a packed byte for each of the places."""
    imports: list[str]
    """The packed bytes of what ran outside any test."""

    def columns(self, packed: Sequence[str | None]) -> list[int]:
        """Give, for each place, the set of rows that ran it."""
        width, digits = len(self.places), bytes.maketrans(b"\0\1", b"01")
        sets = [0] * width
        for first in range(0, len(packed), _TESTS_AT_ONCE):
            rows = packed[first : first + _TESTS_AT_ONCE]
            table = b"".join(zlib.decompress(base64.b64decode(x)) if x else bytes(width) for x in rows)
            for place in range(width):
                sets[place] |= int(table[place::width].translate(digits)[::-1], 2) << first
        return sets


def members(tests: int, listed: Iterable[_Test]) -> list[_Test]:
    """List those of the tests `listed` that are in the set `tests`."""
    return [test for test, bit in zip(listed, bin(tests)[:1:-1], strict=False) if bit == "1"]


def add_plugin(sandbox: Sandbox, name: str) -> tuple[str, str]:
    """Install a module of `in_sandbox` for the sandbox's interpreter, and give pytest's arguments for it."""
    module = f"_repairgym_{name}"
    sandbox.write(f"{RUN_DIR}/{module}.py", in_sandbox_file(f"{name}.py"))
    packages = "$(python -c 'import sysconfig; print(sysconfig.get_path(\"purelib\"))')"
    _must_run(sandbox, f'cp {RUN_DIR}/{module}.py "{packages}"')
    return "-p", module


def _must_run(sandbox: Sandbox, command: str) -> None:
    if (result := sandbox.run(command, timeout=Limits().grading_timeout)).exit_code:
        raise BuildError(f"`{command}` failed:\n{result.output}")


@dataclass(kw_only=True)
class _CoverageJob(SuiteJob):
    sources: Sequence[str]
    backwards: bool
    recorded: CoverageRun | None = None

    def before_tests(self, sandbox: Sandbox) -> Suite:
        self.recorded = None
        plugin = add_plugin(sandbox, "coverage_recorder")
        sandbox.write(f"{_FOLDER}/sources.json", json.dumps(self.sources).encode())
        sandbox.write(f"{_FOLDER}/tests.jsonl", b"")
        _must_run(sandbox, f"python {RUN_DIR}/{plugin[1]}.py")
        options = (*plugin, *["--repairgym-backwards"] * self.backwards, "--assert=plain")
        return replace(self.suite, args=(*self.suite.args, *options))

    def after_tests(self, sandbox: Sandbox, run: TestRun) -> None:
        try:
            places = json.loads(sandbox.read(f"{_FOLDER}/places.json"))
            rows = [json.loads(line) for line in sandbox.read(f"{_FOLDER}/tests.jsonl").split(b"\n")[:-1]]
        except ValueError as error:
            raise BuildError(f"The record of coverage is damaged: {error}\n{run.ending}") from error
        tests = {name: (time, tuple(map(tuple, found)), hits) for name, time, found, hits in rows if name}
        self.recorded = CoverageRun(run, places, tests, [hits for name, *_, hits in rows if not name])


def record_coverage(
    prepared: PreparedTask,
    sources: Sequence[str],
    backend: str | Backend,
    limits: Limits,
    *,
    backwards: bool,
    files: Files | None = None,
    runner: TestRunner = PYTEST,
) -> CoverageRun:
    """Run the whole suite with `files` in place. Raises BuildError if it cannot run to its end."""
    suite = Suite(args=prepared.test_args, set_up=as_script(prepared.rebuild))
    job = _CoverageJob(files or {}, suite, runner, sources=sources, backwards=backwards)
    run = TestExecutor(prepared.image, backend, limits, cache=False).run(job)
    if not job.recorded:
        raise BuildError(run.compile_error or run.ending)
    return job.recorded


def coverage_of(
    tests: Sequence[str], stable: Collection[str], forwards: CoverageRun, backwards: CoverageRun
) -> Coverage:
    """Join two runs of `tests`. A line that none of the `stable` ones runs is left out.

    What runs on import, or for whichever test comes first, as a cache is filled, counts for every test.
    """
    one_way, other_way = (
        run.columns([run.tests[x][2] if x in run.tests else None for x in tests])
        for run in (forwards, backwards)
    )
    counted = sum(1 << at for at, test in enumerate(tests) if test in stable)
    lines: dict[str, dict[int, int]] = {}
    on_import: dict[str, list[int]] = {}
    columns = zip(forwards.places, one_way, other_way, forwards.columns(forwards.imports), strict=True)
    for (path, line), first, second, imported in columns:
        if imported:
            on_import.setdefault(path, []).append(line)
        if imported or (first ^ second) & counted:
            first = (1 << len(tests)) - 1
        if first & counted:
            lines.setdefault(path, {})[line] = first
    return Coverage(lines=lines, on_import=on_import)
