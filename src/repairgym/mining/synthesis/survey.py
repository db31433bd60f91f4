"""What a project's tests do on its unchanged code: which pass every time, and which statements each runs."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from repairgym.errors import BuildError
from repairgym.executors.local import wait_for
from repairgym.files import content_key, write_atomically
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.testing.coverage import ANY_LINE, Coverage, coverage_of, members, record_coverage
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import Suite, as_script, run_hidden_tests
from repairgym.harness.testing.services import service_commands
from repairgym.languages.python.pytest_runner import Pytest
from repairgym.languages.python.test_names import file_of
from repairgym.mining.synthesis.forking import Forks
from repairgym.mining.synthesis.suite import SurveyedTest, whole_suite
from repairgym.patches.changes import Blob
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.versions import FORMAT_VERSION, FormatVersion, parse_stored

log = logging.getLogger(__name__)


class Survey(Coverage):
    repairgym_format: FormatVersion = FORMAT_VERSION
    key: str
    tests: tuple[SurveyedTest, ...]
    """Those that passed the first run, in its order."""
    can_swap: bool
    """The tests also pass in a fork of a process that has collected them."""

    def members(self, tests: int) -> list[SurveyedTest]:
        return members(tests, self.tests)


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
    lines = {path: {ANY_LINE: (1 << len(tests)) - 1} for path in sources}
    return Survey(key=key, tests=tests, lines=lines, on_import={}, can_swap=False)


def _with_coverage(prepared: PreparedTask, sources: Sequence[str], backend: Backend, key: str) -> Survey:
    log.info("Running the tests, to see what each covers")
    record = partial(record_coverage, prepared, sources, backend, Limits())
    threads = ThreadPoolExecutor(1)
    try:
        pending = threads.submit(record, backwards=True)
        forwards, backwards = record(backwards=False), wait_for(pending)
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
    coverage = coverage_of([x.id for x in tests], {x.id for x in tests if x.steady}, forwards, backwards)
    return Survey(key=key, tests=tuple(tests), can_swap=can_swap, **dict(coverage))


def _can_swap(prepared: PreparedTask, backend: Backend, tests: Sequence[SurveyedTest]) -> bool:
    """Whether a fork made after collecting passes them all. It has none of the threads that imports start."""
    with closing(Forks(prepared, backend, tests)) as trials:
        trial = trials.run({}, tests, swap=True, stop_at=1)
    return trial.swapped and len(trial.passed) == len(tests)


def _as_graded(prepared: PreparedTask, backend: Backend, names: Sequence[str]) -> TestRun:
    files, set_up = tuple(dict.fromkeys(map(file_of, names))), service_commands(prepared.locked_recipe)
    suite = Suite(files, tuple(names), (*prepared.test_args, "--tb=no"), as_script(set_up))
    return run_hidden_tests(backend, prepared.image, Limits(), {}, suite)
