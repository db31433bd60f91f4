"""Mines source releases: it finds the tests that newly pass in each, and the least change that makes them
pass.
"""

import datetime
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from repairgym.errors import InputError, RepairGymError
from repairgym.files import content_key
from repairgym.harness.protection import GradedFiles
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.session import TestSession
from repairgym.images.build import builder_on, read_release
from repairgym.images.snapshot import Snapshot
from repairgym.languages.python.conventions import defining_tests, file_of
from repairgym.languages.python.parsing import parse_python
from repairgym.mining.fixes import BUILD, FILTER, REDUCTION, TESTS, Unfit, check_size
from repairgym.mining.layout import Hunk, Layout, hunks_of, is_code, minimize, with_hunks
from repairgym.mining.pipeline import Outcome, TaskPipeline
from repairgym.mining.source import Releases
from repairgym.mining.validation import (
    NO_TEST_RUNS,
    CandidateValidator,
    building,
    enter_phase,
    function_of,
    rewritten_tests,
    with_tolerant_imports,
    without_tests,
)
from repairgym.patches.changes import SYMLINK, Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.runs.jobs import run_jobs
from repairgym.sandbox.protocol import Limits
from repairgym.task import Recipe, Task

# Two consecutive source releases: which tests newly pass, and the least of the change that each needs.


NO_TESTS = "the newer release ships no tests"
_MOST_TRIALS = 100
# Half of a change may loop for ever.
_TRIAL_LIMITS = Limits(test_timeout=20)


@dataclass(frozen=True)
class Pair:
    base: Task
    """Names the older release."""
    version: str
    source: str
    """The newer release."""

    @property
    def name(self) -> str:
        return f"{self.base.instance_id}..{self.version}"


@dataclass(frozen=True)
class Group:
    """The cases of one test function that newly pass. For a pair that has none, `fallen` says why."""

    pair: Pair
    tests: tuple[str, ...] = ()
    companions: tuple[str, ...] = ()
    """The tests of each trial. Groups that have the same ones share their trials through the cache."""
    fallen: Outcome | None = None

    @property
    def key(self) -> str:
        return f"{self.pair.name} {function_of(self.tests[0])}" if self.tests else self.pair.name


@lru_cache(maxsize=8)
def release_of(source: str, prover: CandidateValidator) -> Snapshot:
    with building(), builder_on(prover.backend) as builder:
        return read_release(builder, source)


class PatchMinimizer:
    """The older release's image, on which the newer one's tests run with any part of its changes."""

    def __init__(self, pair: Pair, prover: CandidateValidator) -> None:
        self._pair, self._prover = pair, prover
        self._newer = release_of(pair.source, prover)
        new = self._newer.files
        if not Layout(new).has_tests:
            raise Unfit(FILTER, NO_TESTS)
        self._prepared = prover.prepared(pair.base)
        old = self._prepared.baseline
        layout = Layout([*old, *new])
        changes = [_change(path, old.get(path), new.get(path)) for path in sorted({*old, *new})]
        changes = [change for change in changes if change.old != change.new]
        self._source = [x for x in changes if layout.role(x.path) in ("source", "data")]
        if not self._source:
            raise Unfit(FILTER, "no source file")
        self._tests = [x for x in changes if layout.role(x.path) == "test"]
        self._tolerant = [with_tolerant_imports(x) for x in self._tests]
        self._rewritten = {name for change in self._tests for name in rewritten_tests(change)}
        self._hunks = [hunk for change in self._source for hunk in hunks_of(change)]
        enter_phase("running the newer release's tests")
        self._before, self._after = self._run(self._tolerant), self._run(self._tolerant + self._source)
        self._tasks: dict[str, Task | Unfit] = {}

    def groups(self) -> list[Group]:
        before, after = self._before, self._after
        if not any(result.passed for result in after.tests.values()):
            cause = next(
                (x.message for x in (*after.collectors.values(), *after.tests.values())), after.ending
            )
            raise Unfit(TESTS if _passing(before) else BUILD, NO_TEST_RUNS, cause)
        functions: dict[str, list[str]] = {}
        for name in _passing(after):
            # An old test in a file that could not be imported tells nothing of its own.
            tells = name in before.tests or function_of(name) in self._rewritten
            if tells and before.result_of(name).status in ("failed", "error", "timeout"):
                functions.setdefault(function_of(name), []).append(name)
        if not functions:
            raise Unfit(TESTS, "no test newly passes")
        quick = [x for names in functions.values() for x in names if before.result_of(x).status != "timeout"]
        groups = []
        for function, names in functions.items():
            companions = [x for x in quick if file_of(x) == file_of(function)]
            groups.append(Group(self._pair, tuple(names), tuple(dict.fromkeys(companions + names))))
        return groups

    def task_for(self, group: Group) -> Task:
        enter_phase("finding the least fix")
        fix, run = self._reduced(group)
        # The task depends on the fix alone, so groups that need the same fix give the same task.
        name = f"{self._pair.base.instance_id}-{content_key(write_diff(fix))[:8]}"
        if name not in self._tasks:
            base = self._pair.base.model_copy(update={"instance_id": name})
            columns = {"created_at": f"{self._newer.date}T00:00:00Z", "fix_release": self._pair.version}
            try:
                task = self._prover.prove(base, fix, self._tests_for(fix, run), "")
                self._tasks[name] = task.model_copy(update=columns)
            except Unfit as unfit:
                self._tasks[name] = unfit
        if isinstance(found := self._tasks[name], Unfit):
            raise found
        return found

    def _reduced(self, group: Group) -> tuple[list[FileChange], TestRun]:
        """The fix, and the whole suite's run with it. Tests that it breaks join those it must pass."""
        required, running = group.tests, group.companions
        steady = [name for name in _passing(self._before) if self._after.result_of(name).passed]
        position = {hunk: number for number, hunk in enumerate(self._hunks)}
        # What uses a definition has to go before it can: re-exports, then each file from its end.
        ordered = sorted(
            self._hunks, key=lambda x: (not x.path.endswith("__init__.py"), x.path, -position[x])
        )
        trials = 0

        def fix_of(hunks: list[Hunk]) -> list[FileChange]:
            return with_hunks(self._source, sorted(hunks, key=position.__getitem__))

        def suffices(hunks: list[Hunk]) -> bool:
            nonlocal trials
            if not hunks or not all(map(self._compiles, fix := fix_of(hunks))):
                return False
            if (trials := trials + 1) > _MOST_TRIALS:
                raise Unfit(REDUCTION, f"not done in {_MOST_TRIALS} trials")
            return self._passes(self._tolerant + fix, required, running)

        while True:
            if not suffices(ordered):
                raise Unfit(REDUCTION, "its tests pass only within the whole suite")
            fix = fix_of(minimize(ordered, suffices))
            check_size(fix, REDUCTION)
            run = self._run(self._tolerant + fix)
            if not (broken := [name for name in steady if not run.result_of(name).passed]):
                return fix, run
            if broken[0] in required:
                raise Unfit(REDUCTION, "its tests pass only outside the whole suite", broken[0])
            required, running = (*required, *broken), (*running, *broken)

    def _tests_for(self, fix: list[FileChange], run: TestRun) -> list[FileChange]:
        """The files in which `fix` turns a test to passing, less other fixes' tests, and what they need."""
        fixed = [x for x in _passing(run) if not self._before.result_of(x).passed]
        passing = set(map(function_of, _passing(run)))
        files = set(map(file_of, fixed))
        own = [without_tests(x, self._rewritten - passing) for x in self._tests if x.path in files]
        others = {x.path: x for x in self._tests if x.new and x.path not in files}
        support = minimize(
            sorted(others, key=lambda x: not defining_tests({x: self._newer.files[x]})),
            lambda paths: self._passes([*fix, *own, *(others[x] for x in paths)], fixed, fixed),
        )
        return own + [others[path] for path in support]

    def _compiles(self, change: FileChange) -> bool:
        if not (change.path.endswith(".py") and change.old and change.new):
            return True
        if change.new.data == self._newer.files[change.path].data:
            return True
        return _is_python(change.new.data) or not _is_python(self._newer.files[change.path].data)

    def _passes(self, changes: list[FileChange], required: Iterable[str], running: Sequence[str]) -> bool:
        run = self._run(changes, running)
        return all(run.result_of(name).passed for name in required)

    def _run(self, changes: list[FileChange], names: Sequence[str] = ()) -> TestRun:
        """With no names, the whole suite."""
        session = TestSession(self._prepared, self._prover.backend, _TRIAL_LIMITS, cache=True)
        suite = session.suite(tuple(names))
        if not names:
            layout, files = Layout(self._newer.files), self._newer.files
            found = defining_tests({x: files[x] for x in sorted(files) if layout.role(x) == "test"})
            suite = replace(suite, files=tuple(found))
        return session.run("structured", GradedFiles({x.path: x.new for x in changes}, {}, ()), suite)


def _change(path: str, old: Blob | None, new: Blob | None) -> FileChange:
    """Modes and line ends differ with the machine that made a release, and would hide the real change."""
    if not (old and new) or SYMLINK in (old.mode, new.mode):
        return FileChange(path, old, new)
    data = new.data
    if is_code(path) and (b"\r\n" in old.data) != (b"\r\n" in data):
        data = data.replace(b"\r\n", b"\n") if b"\r\n" in data else data.replace(b"\n", b"\r\n")
    return FileChange(path, old, Blob(data, old.mode))


@lru_cache(maxsize=256)
def _is_python(source: bytes) -> bool:
    return parse_python(source) is not None


def _passing(run: TestRun) -> list[str]:
    return [name for name, result in run.tests.items() if result.passed]


# A range of source releases: first each pair's groups of tests are found, and then each group is a job.


def pairs_to_mine(found: Releases, recipe: Recipe | None) -> list[Pair]:
    if len(found.versions) < 2:
        raise InputError(
            f"Fixes lie between releases, and that is only one. Write pypi:{found.repo}==OLD..NEW."
        )
    newer = reversed(range(1, len(found.versions)))
    return [Pair(found.snapshot_task(recipe, n - 1), found.versions[n], found.sources[n]) for n in newer]


def mine_releases(
    factory: TaskPipeline,
    pairs: list[Pair],
    prover: CandidateValidator,
    period: tuple[datetime.date, datetime.date],
) -> None:
    """With a limit, no more pairs are built ahead than keep the workers busy."""
    batch = len(pairs) if factory.limit is None else factory.workers or os.cpu_count() or 1
    look = partial(_survey, prover=prover, since=period[0], until=period[1])
    for start in range(0, len(pairs), batch):
        some = pairs[start : start + batch]
        surveyed = {
            pair.name: result for pair, result in run_jobs(look, some, factory.workers, factory.executor)
        }
        groups: list[Group] = []
        for pair in some:
            if isinstance(result := surveyed[pair.name], RepairGymError):
                result = [Group(pair, fallen=Outcome.of_error(pair.name, result))]
            groups += result
        factory.run(partial(_mine_group, prover=prover), groups, affinity=lambda group: group.pair.name)
        if factory.enough:
            return
    name = pairs[0].base.repo
    if not factory.funnel.candidates:
        raise InputError(f"None of those releases of {name} is from that period. Change --since or --until.")
    if factory.funnel.fell[FILTER].get(NO_TESTS) == factory.funnel.candidates:
        raise InputError(f"Those source releases of {name} ship no tests. Mine its git repository instead.")


@lru_cache(maxsize=4)
def _bench(pair: Pair, prover: CandidateValidator) -> PatchMinimizer:
    return PatchMinimizer(pair, prover)


def _survey(
    pair: Pair, prover: CandidateValidator, since: datetime.date, until: datetime.date
) -> list[Group]:
    try:
        with prover.working_on(pair.name):
            if not since <= release_of(pair.source, prover).date <= until:
                return []
            return _bench(pair, prover).groups()
    except Unfit as unfit:
        return [Group(pair, fallen=unfit.outcome(pair.name))]


def _mine_group(group: Group, prover: CandidateValidator) -> list[Outcome]:
    if group.fallen:
        return [group.fallen]
    try:
        with prover.working_on(group.key):
            return [Outcome(candidate=group.key, task=_bench(group.pair, prover).task_for(group))]
    except Unfit as unfit:
        return [unfit.outcome(group.key)]
