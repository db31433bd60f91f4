"""Surveys a project's tests on its unchanged code, and chooses from their coverage where bugs may go."""

import logging
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from repairgym.errors import BuildError
from repairgym.files import content_key, write_atomically
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.protection import GradedFiles
from repairgym.harness.testing.coverage import ANY_LINE, Coverage, coverage_of, members, record_coverage
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import Suite, as_script
from repairgym.harness.testing.services import service_commands
from repairgym.harness.testing.session import TestSession
from repairgym.harness.testing.trials import ForkServerRunner, SurveyedTest, whole_suite
from repairgym.languages.braces import mutations as in_braces
from repairgym.languages.mutation import Mutation
from repairgym.languages.python import conventions, mutations as in_python
from repairgym.languages.python.conventions import file_of
from repairgym.languages.syntax import has_grammar
from repairgym.mining.layout import is_product
from repairgym.patches.changes import SYMLINK, Blob, Tree
from repairgym.runs.threads import wait_for
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.versions import FORMAT_VERSION, FormatVersion, parse_stored

log = logging.getLogger(__name__)

_NOT_THE_PRODUCT = re.compile(
    r"(docs?|examples?|benchmarks?|scripts|testing|build|\.[^/]+)/|(.*/)?(_?vendor(ed)?|_version\.py)\b"
    r"|(setup|noxfile|versioneer)\.py"
)
_GENERATED = re.compile(rb"DO NOT EDIT|@generated")
_CODE_LINE = re.compile(rb"""[\w][^"'\\]{25,}[;{)]""")
_SAMPLE_LINES = 3
_MANY_TESTS = 20


class SuiteCoverage(Coverage):
    """What the tests do on the unchanged code: which pass every time, and which statements each runs."""

    repairgym_format: FormatVersion = FORMAT_VERSION
    key: str
    tests: tuple[SurveyedTest, ...]
    """The tests that passed the first run, in its order."""
    can_swap: bool
    """Whether the tests also pass in a fork of a process that has collected them."""

    def members(self, tests: int) -> list[SurveyedTest]:
        return members(tests, self.tests)

    def statements_in(self, path: str, lines: range) -> list[int]:
        """List the first line of each statement that may reach into `lines`, in order."""
        known = sorted(self.lines.get(path, ()))
        return [x for x in known if x <= lines.start][-1:] + [x for x in known if x in lines[1:]]


def survey_tests(
    prepared: PreparedTask, sources: Sequence[str], backend: Backend, file: Path
) -> SuiteCoverage:
    """Survey the tests, or raise BuildError if none passes. `file` keeps the result for a resumed run."""
    key = content_key(
        prepared.image.id, prepared.test_args, sources, *(prepared.locked_recipe.services or ())
    )
    with suppress(OSError, ValueError):
        if (stored := SuiteCoverage.model_validate(parse_stored(file.read_bytes(), file))).key == key:
            return stored
    survey = _with_coverage if prepared.runner.can_start_pytest else _without_coverage
    found = survey(prepared, sources, backend, key)
    write_atomically(file, found.model_dump_json())
    return found


def _without_coverage(
    prepared: PreparedTask, sources: Sequence[str], backend: Backend, key: str
) -> SuiteCoverage:
    """Assume that any test runs any line. The second run compiles everything, to bound a trial's time."""
    log.info("Running the tests, to see which pass")
    files, suite = prepared.baseline, whole_suite(prepared)
    touched = {path: Blob(files[path].data + b"\n", files[path].mode) for path in sources}
    first, second = _run(prepared, backend, suite, {}), _run(prepared, backend, suite, touched)
    tests = tuple(
        SurveyedTest(id=name, seconds=second.seconds, definitions=(), stable=second.result_of(name).passed)
        for name, result in first.tests.items()
        if result.passed
    )
    if not (first.ran and any(test.stable for test in tests)):
        raise BuildError(f"No test passes. The run ended:\n{first.compile_error or first.ending}")
    lines = {path: {ANY_LINE: (1 << len(tests)) - 1} for path in sources}
    return SuiteCoverage(key=key, tests=tests, lines=lines, on_import={}, can_swap=False)


def _with_coverage(
    prepared: PreparedTask, sources: Sequence[str], backend: Backend, key: str
) -> SuiteCoverage:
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
        test.stable = graded.result_of(test.id).passed
    if not (graded.ran and any(test.stable for test in tests)):
        raise BuildError(f"No test passes when it is run as in grading. The run ended:\n{graded.ending}")
    coverage = coverage_of([x.id for x in tests], {x.id for x in tests if x.stable}, forwards, backwards)
    return SuiteCoverage(key=key, tests=tuple(tests), can_swap=can_swap, **dict(coverage))


def _can_swap(prepared: PreparedTask, backend: Backend, tests: Sequence[SurveyedTest]) -> bool:
    """Tell whether all tests pass in a fork made after collecting. It lacks threads that imports start."""
    with closing(ForkServerRunner(prepared, backend, tests)) as runner:
        trial = runner.run({}, tests, swap=True, stop_at=1)
    return trial.swapped and len(trial.passed) == len(tests)


def _as_graded(prepared: PreparedTask, backend: Backend, names: Sequence[str]) -> TestRun:
    files, set_up = tuple(dict.fromkeys(map(file_of, names))), service_commands(prepared.locked_recipe)
    suite = Suite(files, tuple(names), (*prepared.test_args, "--tb=no"), as_script(set_up))
    return _run(prepared, backend, suite, {})


def _run(prepared: PreparedTask, backend: Backend, suite: Suite, files: Tree) -> TestRun:
    session = TestSession(prepared, backend, Limits(), cache=False)
    return session.run("structured", GradedFiles(dict(files), {}, ()), suite)


def source_files(prepared: PreparedTask) -> list[str]:
    """List the project's own modules, except those with an identical copy, which would show the fix."""
    language = prepared.language
    modules = {
        path: blob.data
        for path in sorted(prepared.baseline)
        if path.endswith(language.suffixes) and (blob := prepared.baseline[path]).mode != SYMLINK
    }
    copies = Counter(modules.values())
    if language.may_bundle_files:
        own = (x for x, data in modules.items() if copies[data] == 1 and not _GENERATED.search(data, 0, 1000))
        found = [
            x for x in own if has_grammar(x) and is_product(x, language) and not _NOT_THE_PRODUCT.match(x)
        ]
        return without_bundled(found, prepared.baseline)
    return [
        path
        for path, data in modules.items()
        if copies[data] == 1
        and not (conventions.is_test(path) or conventions.is_hook(path) or _NOT_THE_PRODUCT.match(path))
    ]


def without_bundled(paths: Sequence[str], files: Tree) -> list[str]:
    """Leave out a bundle, source map or single header, and the files it repeats: each shows the other."""

    def lines(path: str) -> set[bytes]:
        return {line.strip() for line in re.split(rb"\n|\\n", files[path].data)}

    longest = {
        path: sorted(filter(_CODE_LINE.fullmatch, lines(path)), key=lambda x: (len(x), x))[-_SAMPLE_LINES:]
        for path in paths
    }
    holders = {line: set[str]() for own in longest.values() for line in own}
    for path in files:
        for line in lines(path) & holders.keys():
            holders[line].add(path)
    groups = (
        set.intersection(*(holders[x] for x in own)) for own in longest.values() if len(own) == _SAMPLE_LINES
    )
    copied = {path for group in groups if len(group) > 1 for path in group}
    return [path for path in paths if path not in copied]


def mutations(path: str, source: bytes) -> list[Mutation]:
    return (in_python.mutations if path.endswith(".py") else in_braces.mutations)(path, source)


def covered_files(survey: SuiteCoverage) -> list[str]:
    with_tests = {path for test in survey.tests for path, _ in test.definitions}
    return [path for path in survey.lines if path not in with_tests]


def place_mutations(
    files: Tree, survey: SuiteCoverage, kinds: Collection[str], seed: int
) -> tuple[list[Mutation], int]:
    """List the mutations that a test runs, in the order to try them, and count the others in those files."""
    found = [
        x for path in covered_files(survey) for x in mutations(path, files[path].data) if x.kind in kinds
    ]
    reached = [x for x in found if survey.covering(x.path, x.line) and survey.covering(x.path, x.needs_line)]
    return spread(reached, survey, seed), len(found) - len(reached)


def spread(candidates: Sequence[Mutation], survey: SuiteCoverage, seed: int) -> list[Mutation]:
    """Put mutations in a seeded order in which every prefix is spread over files, functions and kinds.

    Functions take turns. One in a crowded file gets its turn less often, and so does a line that very many
    tests run: a bug there is slow to try, and mostly breaks too much.
    """
    rng = random.Random(seed)
    by_function = defaultdict[tuple[str, str], list[Mutation]](list)
    for candidate in candidates:
        by_function[candidate.path, candidate.function].append(candidate)
    functions_in_file = Counter(path for path, _ in by_function)
    turns = []
    for (path, _), own in by_function.items():
        for turn, candidate in enumerate(_kinds_in_turn(own, rng)):
            breadth = 1 + survey.covering(path, candidate.line).bit_count() / _MANY_TESTS
            turns.append(((turn + rng.random()) * math.sqrt(functions_in_file[path]) * breadth, candidate))
    return [candidate for _, candidate in sorted(turns, key=lambda each: each[0])]


def _kinds_in_turn(candidates: Iterable[Mutation], rng: random.Random) -> list[Mutation]:
    shuffled, seen = list(candidates), Counter[str]()
    rng.shuffle(shuffled)

    def turn(candidate: Mutation) -> float:
        seen[candidate.kind] += 1
        return seen[candidate.kind] + rng.random()

    return sorted(shuffled, key=turn)
