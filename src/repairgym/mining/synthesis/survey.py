"""What a project's tests do on its unchanged code: which pass every time, and which statements each runs."""

import base64
import json
import logging
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, PlainSerializer

from repairgym.errors import BuildError
from repairgym.executors.local import wait_for
from repairgym.files import content_key, write_atomically
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import Suite, as_script, run_hidden_tests, run_to_the_end
from repairgym.harness.testing.services import service_commands
from repairgym.languages.python.pytest_runner import Pytest
from repairgym.languages.python.test_names import file_of
from repairgym.mining.synthesis.forking import Forks
from repairgym.mining.synthesis.suite import SurveyedTest, add_plugin, must_run, start_sandbox, whole_suite
from repairgym.patches.changes import Blob
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import Backend, Limits, SandboxCrashed
from repairgym.versions import FORMAT_VERSION, FormatVersion, parse_stored

log = logging.getLogger(__name__)

_FOLDER = f"{RUN_DIR}/coverage"
_TESTS_AT_ONCE = 1024
_ANY_LINE = 0

TestSet = Annotated[
    int, BeforeValidator(lambda x: int(x, 16) if isinstance(x, str) else x), PlainSerializer(hex)
]
"""Bit n stands for the survey's test n."""


class Survey(BaseModel):
    repairgym_format: FormatVersion = FORMAT_VERSION
    key: str
    tests: tuple[SurveyedTest, ...]
    """Those that passed the first run, in its order."""
    lines: dict[str, dict[int, TestSet]]
    """By file and by a statement's first line: the tests that may depend on it. Line 0 is any other."""
    on_import: dict[str, list[int]]
    """The lines that run before any test does."""
    can_swap: bool
    """The tests also pass in a fork of a process that has collected them."""

    def covering(self, path: str, line: int) -> int:
        lines = self.lines.get(path, {})
        return lines.get(line) or lines.get(_ANY_LINE, 0)

    def members(self, tests: int) -> list[SurveyedTest]:
        return [test for test, bit in zip(self.tests, bin(tests)[:1:-1], strict=False) if bit == "1"]


def survey_tests(prepared: PreparedTask, sources: Sequence[str], backend: Backend, file: Path) -> Survey:
    """Kept in `file`, so that a resumed run places the same bugs. Raises BuildError if no test passes."""
    key = content_key(
        prepared.image.id, prepared.test_args, sources, *(prepared.locked_recipe.services or ())
    )
    with suppress(OSError, ValueError):
        if (stored := Survey.model_validate(parse_stored(file.read_bytes(), file))).key == key:
            return stored
    survey = _with_coverage if isinstance(prepared.runner, Pytest) else _without_coverage
    found = survey(prepared, sources, backend, key)
    write_atomically(file, found.model_dump_json())
    return found


def _without_coverage(prepared: PreparedTask, sources: Sequence[str], backend: Backend, key: str) -> Survey:
    """Any test may run any line. The second run compiles every source, and so bounds the time of a trial."""
    log.info("Running the tests, to see which pass")
    files, suite = prepared.baseline, whole_suite(prepared)
    first = run_hidden_tests(backend, prepared.image, Limits(), {}, suite, prepared.runner)
    touched = {path: Blob(files[path].data + b"\n", files[path].mode) for path in sources}
    start = time.monotonic()
    second = run_hidden_tests(backend, prepared.image, Limits(), touched, suite, prepared.runner)
    seconds = time.monotonic() - start
    tests = tuple(
        SurveyedTest(id=name, seconds=seconds, definitions=(), steady=second.result_of(name).passed)
        for name, result in first.tests.items()
        if result.passed
    )
    if not (first.ran and any(test.steady for test in tests)):
        raise BuildError(f"No test passes. The run ended:\n{first.compile_error or first.ending}")
    lines = {path: {_ANY_LINE: (1 << len(tests)) - 1} for path in sources}
    return Survey(key=key, tests=tests, lines=lines, on_import={}, can_swap=False)


def _with_coverage(prepared: PreparedTask, sources: Sequence[str], backend: Backend, key: str) -> Survey:
    log.info("Running the tests, to see what each covers")
    record = partial(_record, prepared, sources, backend)
    threads = ThreadPoolExecutor(1)
    try:
        pending = threads.submit(record, "--repairgym-backwards")
        forwards, backwards = record(), wait_for(pending)
        tests = [
            SurveyedTest(id=name, seconds=seconds, definitions=definitions)
            for name, (seconds, definitions, _) in forwards.tests.items()
            if forwards.run.result_of(name).passed
        ]
        if not (twice := [test for test in tests if backwards.run.result_of(test.id).passed]):
            raise BuildError(f"No test passes. The run ended:\n{forwards.run.ending}")
        swapping = threads.submit(_can_swap, prepared, backend, twice)
        graded, can_swap = _as_graded(prepared, backend, [test.id for test in twice]), wait_for(swapping)
    finally:
        threads.shutdown(wait=False)
    for test in twice:
        test.steady = graded.result_of(test.id).passed
    if not (graded.ran and any(test.steady for test in tests)):
        raise BuildError(f"No test passes when it is run as in grading. The run ended:\n{graded.ending}")
    lines, on_import = _lines(tests, forwards, backwards)
    return Survey(key=key, tests=tuple(tests), lines=lines, on_import=on_import, can_swap=can_swap)


def _can_swap(prepared: PreparedTask, backend: Backend, tests: Sequence[SurveyedTest]) -> bool:
    """Whether a fork made after collecting passes them all. It has none of the threads that imports start."""
    with closing(Forks(prepared, backend, tests)) as trials:
        trial = trials.run({}, tests, swap=True, stop_at=1)
    return trial.swapped and len(trial.passed) == len(tests)


def _as_graded(prepared: PreparedTask, backend: Backend, names: Sequence[str]) -> TestRun:
    files, set_up = tuple(dict.fromkeys(map(file_of, names))), service_commands(prepared.locked_recipe)
    suite = Suite(files, tuple(names), (*prepared.test_args, "--tb=no"), as_script(set_up))
    return run_hidden_tests(backend, prepared.image, Limits(), {}, suite)


@dataclass(frozen=True)
class _Recording:
    run: TestRun
    places: list[tuple[str, int]]
    tests: dict[str, tuple[float, tuple[tuple[str, str], ...], str]]
    """Each with its seconds, its definitions, and a packed byte for each of the places."""
    imports: list[str]
    """The packed bytes of what ran outside any test."""

    def columns(self, packed: Sequence[str | None]) -> list[int]:
        """For each place, the set of rows that ran it."""
        width, digits = len(self.places), bytes.maketrans(b"\0\1", b"01")
        sets = [0] * width
        for first in range(0, len(packed), _TESTS_AT_ONCE):
            rows = packed[first : first + _TESTS_AT_ONCE]
            table = b"".join(zlib.decompress(base64.b64decode(x)) if x else bytes(width) for x in rows)
            for place in range(width):
                sets[place] |= int(table[place::width].translate(digits)[::-1], 2) << first
        return sets


def _record(prepared: PreparedTask, sources: Sequence[str], backend: Backend, *options: str) -> _Recording:
    limits, run = Limits(), TestRun()
    try:
        with closing(start_sandbox(prepared, backend, limits)) as sandbox:
            plugin = add_plugin(sandbox, "coverage_recorder")
            sandbox.write(f"{_FOLDER}/sources.json", json.dumps(sources).encode())
            sandbox.write(f"{_FOLDER}/tests.jsonl", b"")
            must_run(sandbox, f"python {RUN_DIR}/{plugin[1]}.py")
            suite = Suite(args=(*prepared.test_args, *plugin, *options, "--assert=plain"))
            run_to_the_end(sandbox, suite, limits, time.monotonic() + limits.grading_timeout, run)
            places = json.loads(sandbox.read(f"{_FOLDER}/places.json"))
            rows = [json.loads(line) for line in sandbox.read(f"{_FOLDER}/tests.jsonl").split(b"\n")[:-1]]
    except (OSError, SandboxCrashed, ValueError) as error:
        raise BuildError(f"The tests could not run to their end: {error}\n{run.ending}") from error
    tests = {name: (seconds, tuple(map(tuple, found)), hits) for name, seconds, found, hits in rows if name}
    return _Recording(run, places, tests, [hits for name, *_, hits in rows if not name])


def _lines(
    tests: Sequence[SurveyedTest], forwards: _Recording, backwards: _Recording
) -> tuple[dict[str, dict[int, int]], dict[str, list[int]]]:
    """What runs on import, or for whichever test comes first, as a cache is filled, counts for every test."""
    one_way, other_way = (
        run.columns([run.tests[x.id][2] if x.id in run.tests else None for x in tests])
        for run in (forwards, backwards)
    )
    steady = sum(1 << at for at, test in enumerate(tests) if test.steady)
    lines: dict[str, dict[int, int]] = {}
    on_import: dict[str, list[int]] = {}
    columns = zip(forwards.places, one_way, other_way, forwards.columns(forwards.imports), strict=True)
    for (path, line), first, second, imported in columns:
        if imported:
            on_import.setdefault(path, []).append(line)
        if imported or (first ^ second) & steady:
            first = (1 << len(tests)) - 1
        if first & steady:
            lines.setdefault(path, {})[line] = first
    return lines, on_import
