"""Mines source releases: finds the tests that newly pass in each, and the least change that they need."""

import ast
import datetime
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TypeVar

from repairgym.errors import InputError, RepairGymError
from repairgym.files import content_key
from repairgym.harness.protection import GradedFiles
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.session import TestSession
from repairgym.images.build import builder_on, read_release
from repairgym.images.snapshot import Snapshot
from repairgym.languages.python.conventions import defining_tests, file_of
from repairgym.languages.python.parsing import bound_name, parse_python
from repairgym.mining.candidates import (
    BUILD,
    FILTER,
    REDUCTION,
    TESTS,
    CandidateRejected,
    check_size,
    compare_runs,
)
from repairgym.mining.layout import Hunk, Layout, hunks_of, is_code, with_hunks
from repairgym.mining.pipeline import Outcome, TaskPipeline
from repairgym.mining.source import Releases
from repairgym.mining.statements.sources import Function
from repairgym.mining.validation import (
    CandidateValidator,
    Reason,
    enter_phase,
    function_of,
    outcome_of,
    rejecting_failed_builds,
    tests_in,
)
from repairgym.patches.changes import SYMLINK, Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.runs.driver import run_jobs
from repairgym.sandbox.protocol import Limits
from repairgym.store.processes import usable_cpus
from repairgym.task import Recipe, Task

_NO_TESTS = "the newer release ships no tests"
_MOST_TRIALS = 100
# With only part of a change applied, a test may loop for ever.
_TRIAL_LIMITS = Limits(test_timeout=20)

_Period = tuple[datetime.date, datetime.date]
_Part = TypeVar("_Part")
_Edit = tuple[ast.stmt, list[str]]
"""A statement, and the lines to put in its place."""


@dataclass(frozen=True)
class Pair:
    """Two consecutive source releases."""

    base: Task
    """A task that names the older release."""
    version: str
    source: str
    """The newer release, as a task's `source`."""

    @property
    def name(self) -> str:
        return f"{self.base.instance_id}..{self.version}"


@dataclass(frozen=True)
class Group:
    """The cases of one test function that newly pass. If the pair has none, `rejection` says why."""

    pair: Pair
    tests: tuple[str, ...] = ()
    companions: tuple[str, ...] = ()
    """The tests to run in each trial. Groups that have the same ones share trials through the cache."""
    rejection: Outcome | None = None

    @property
    def key(self) -> str:
        return f"{self.pair.name} {function_of(self.tests[0])}" if self.tests else self.pair.name


@lru_cache(maxsize=8)
def _release_of(source: str, validator: CandidateValidator) -> Snapshot:
    with rejecting_failed_builds(), builder_on(validator.backend) as builder:
        return read_release(builder, source)


class PatchMinimizer:
    """Finds minimal fixes by running the newer release's tests on the older, with some of the changes."""

    def __init__(self, pair: Pair, validator: CandidateValidator) -> None:
        self._pair, self._validator = pair, validator
        self._newer = _release_of(pair.source, validator)
        new = self._newer.files
        if not Layout(new).has_tests:
            raise CandidateRejected(FILTER, _NO_TESTS)
        self._prepared = validator.prepared(pair.base)
        old = self._prepared.baseline
        layout = Layout([*old, *new])
        changes = [_change(path, old.get(path), new.get(path)) for path in sorted({*old, *new})]
        changes = [change for change in changes if change.old != change.new]
        self._source = [x for x in changes if layout.role(x.path) in ("source", "data")]
        if not self._source:
            raise CandidateRejected(FILTER, "no source file")
        self._tests = [x for x in changes if layout.role(x.path) == "test"]
        self._tolerant = [with_tolerant_imports(x) for x in self._tests]
        self._rewritten = {name for change in self._tests for name in rewritten_tests(change)}
        self._hunks = [hunk for change in self._source for hunk in hunks_of(change)]
        enter_phase("running the newer release's tests")
        self._before, self._after = self._run(self._tolerant), self._run(self._tolerant + self._source)
        self._tasks: dict[str, Task | CandidateRejected] = {}

    def groups(self) -> list[Group]:
        before, after = self._before, self._after
        if not _passing(after):
            cause = next((x.message for x in (after.collectors | after.tests).values()), after.ending)
            raise CandidateRejected(TESTS if _passing(before) else BUILD, Reason.NO_TEST_RUNS, cause)
        functions: dict[str, list[str]] = {}
        fail_to_pass, _ = compare_runs(before, after)
        for name in fail_to_pass:
            # If its file could not be imported, an unchanged test has not failed on its own account.
            is_informative = name in before.tests or function_of(name) in self._rewritten
            if is_informative and before.result_of(name).status in ("failed", "error", "timeout"):
                functions.setdefault(function_of(name), []).append(name)
        if not functions:
            raise CandidateRejected(TESTS, "no test newly passes")
        quick = [x for names in functions.values() for x in names if before.result_of(x).status != "timeout"]
        groups = []
        for function, names in functions.items():
            companions = [x for x in quick if file_of(x) == file_of(function)]
            groups.append(Group(self._pair, tuple(names), tuple(dict.fromkeys(companions + names))))
        return groups

    def task_for(self, group: Group) -> Task:
        enter_phase("finding the least fix")
        fix, run = self._minimal_fix(group)
        # The task depends on the fix alone, so groups that need the same fix give the same task.
        name = f"{self._pair.base.instance_id}-{content_key(write_diff(fix))[:8]}"
        if name not in self._tasks:
            base = self._pair.base.model_copy(update={"instance_id": name})
            columns = {"created_at": f"{self._newer.date}T00:00:00Z", "fix_release": self._pair.version}
            try:
                task = self._validator.validate(base, fix, self._tests_for(fix, run), "")
                self._tasks[name] = task.model_copy(update=columns)
            except CandidateRejected as rejection:
                self._tasks[name] = rejection
        if isinstance(found := self._tasks[name], CandidateRejected):
            raise found
        return found

    def _minimal_fix(self, group: Group) -> tuple[list[FileChange], TestRun]:
        """Find the group's fix, and run the whole suite with it. Tests that it breaks become required too."""
        required, running = group.tests, group.companions
        _, stable = compare_runs(self._before, self._after)
        position = {hunk: number for number, hunk in enumerate(self._hunks)}
        # A definition can only be dropped after its users: re-exports, then each file from its end.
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
                raise CandidateRejected(REDUCTION, f"not done in {_MOST_TRIALS} trials")
            return self._passes(self._tolerant + fix, required, running)

        while True:
            if not suffices(ordered):
                raise CandidateRejected(REDUCTION, "its tests pass only within the whole suite")
            fix = fix_of(minimize(ordered, suffices))
            check_size(fix, REDUCTION)
            run = self._run(self._tolerant + fix)
            if not (broken := [name for name in stable if not run.result_of(name).passed]):
                return fix, run
            if broken[0] in required:
                raise CandidateRejected(REDUCTION, "its tests pass only outside the whole suite", broken[0])
            required, running = (*required, *broken), (*running, *broken)

    def _tests_for(self, fix: list[FileChange], run: TestRun) -> list[FileChange]:
        """Choose the files in which `fix` makes a test pass, less other fixes' tests, and what they need."""
        fixed, _ = compare_runs(self._before, run)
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
        """Run the named tests with `changes` applied, or with no names the whole suite."""
        session = TestSession(self._prepared, self._validator.backend, _TRIAL_LIMITS, cache=True)
        suite = session.suite(tuple(names))
        if not names:
            layout, files = Layout(self._newer.files), self._newer.files
            found = defining_tests({x: files[x] for x in sorted(files) if layout.role(x) == "test"})
            suite = replace(suite, files=tuple(found))
        return session.run("structured", GradedFiles({x.path: x.new for x in changes}, {}, ()), suite)


def minimize(parts: Sequence[_Part], suffices: Callable[[list[_Part]], bool]) -> list[_Part]:
    """Find a subset that suffices, and from which no single part can be taken. All of `parts` must suffice.

    Earlier parts are tried first. It takes about 2k log(n/k) trials to find k parts among n.
    """
    kept = list(parts)

    def drop(some: list[_Part], is_needed: bool = False) -> bool:
        """Drop as much of `some` as can go, and tell whether that was all of it."""
        nonlocal kept
        if not is_needed and suffices(rest := [part for part in kept if part not in some]):
            kept = rest
            return True
        if len(some) > 1:
            drop(some[len(some) // 2 :], is_needed=drop(some[: len(some) // 2]))
        return False

    if kept:
        drop(kept)
    # A part may have been needed only by one that was dropped later.
    while any([drop([part]) for part in kept]):  # noqa: C419 - every part gets its turn.
        pass
    return kept


def _change(path: str, old: Blob | None, new: Blob | None) -> FileChange:
    """Compare two releases' files, ignoring modes and line ends, which depend on who packed each release."""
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


# Fitting a release's test file to a fix that is only a part of the release.


def rewritten_tests(change: FileChange) -> set[str]:
    """Give the ids of the test functions that are new or changed."""
    old, new = _modules(change)
    before = {name: ast.dump(node) for name, node, _ in tests_in(old)}
    return {f"{change.path}::{name}" for name, node, _ in tests_in(new) if before.get(name) != ast.dump(node)}


def with_tolerant_imports(change: FileChange) -> FileChange:
    """Wrap new imports in `try`, so that a missing name fails only the tests that use it."""
    old, new = _modules(change)
    known = {text for node in old.body for _, text in _imports(node)}
    edits = [
        (node, [line for _, x in _imports(node) for line in (f"try: {x}", "except ImportError: pass")])
        for node in new.body
        if any(text not in known for _, text in _imports(node))
    ]
    return _edited(change, edits)


def without_tests(change: FileChange, unwanted: Collection[str]) -> FileChange:
    """Remove the `unwanted` test functions, and the new imports and helpers that only they used."""
    old, new = _modules(change)
    edits: list[_Edit] = []
    gone = [(node, owner) for name, node, owner in tests_in(new) if f"{change.path}::{name}" in unwanted]
    for node, owner in gone:
        is_last = owner and node is owner.body[-1] and sum(x is owner for _, x in gone) == len(owner.body)
        edits.append((node, [" " * node.col_offset + "pass"] if is_last else []))
    known = {name for node in old.body for name in _defined(node)}
    was_used = _words(change)
    while edits:
        change = _edited(change, edits)
        module, used = _modules(change)[1], _words(change)
        emptied = {owner.name for _, owner in gone if owner} - {x.name for _, _, x in tests_in(module) if x}
        unused = {x for x in was_used if used.get(x) == 1 and (was_used[x] > 1 or x in emptied)} - known
        edits = [edit for node in module.body if (edit := _without_names(node, unused, emptied))]
        if _edited(change, edits) == change:
            break
    return change


def _without_names(node: ast.stmt, unused: set[str], emptied: set[str]) -> _Edit | None:
    if not unused & set(_defined(node)):
        return None
    if isinstance(node, ast.Import | ast.ImportFrom):
        node.names = [x for x in node.names if bound_name(x) not in unused]
        return node, [ast.unparse(node)] if node.names else []
    is_test = isinstance(node, ast.ClassDef | Function) and "test" in node.name.lower()
    return None if is_test and not emptied & set(_defined(node)) else (node, [])


def _modules(change: FileChange) -> tuple[ast.Module, ast.Module]:
    old, new = (
        (blob and change.path.endswith(".py") and parse_python(blob.data)) or ast.Module([], [])
        for blob in (change.old, change.new)
    )
    return old, new


def _imports(node: ast.stmt) -> list[tuple[str, str]]:
    """List each name that a statement imports, with a statement that imports that name alone."""
    if isinstance(node, ast.Import):
        return [(bound_name(x), ast.unparse(ast.Import([x]))) for x in node.names]
    if isinstance(node, ast.ImportFrom) and node.module != "__future__":
        alone = [ast.unparse(ast.ImportFrom(node.module, [x], node.level)) for x in node.names]
        return [(bound_name(x), text) for x, text in zip(node.names, alone, strict=True)]
    return []


def _defined(node: ast.stmt) -> list[str]:
    match node:
        case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            return [name]
        case ast.Assign([ast.Name(name)]):
            return [name]
    return [name for name, _ in _imports(node)]


def _words(change: FileChange) -> dict[str, int]:
    """Count the words in the new file's text, since a fixture may be named in a string or an argument."""
    return Counter(re.findall(r"\w+", change.new.data.decode(errors="replace") if change.new else ""))


def _edited(change: FileChange, edits: list[_Edit]) -> FileChange:
    """Apply `edits` to the new file, unless the result does not parse, as when statements share a line."""
    if not (edits and change.new):
        return change
    lines = change.new.data.splitlines(keepends=True)
    for node, text in sorted(edits, key=lambda edit: -edit[0].lineno):
        start = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())]) - 1
        while not text and start and not lines[start - 1].strip():
            start -= 1
        ending = b"\r\n" if lines[start].endswith(b"\r\n") else b"\n"
        lines[start : node.end_lineno] = [line.encode() + ending for line in text]
    data = b"".join(lines)
    return FileChange(change.path, change.old, Blob(data, change.new.mode)) if parse_python(data) else change


# Mining a range of releases.


def pairs_to_mine(found: Releases, recipe: Recipe | None) -> list[Pair]:
    if len(found.versions) < 2:
        raise InputError(
            f"Fixes lie between releases, and that is only one. Write pypi:{found.repo}==OLD..NEW."
        )
    newer = reversed(range(1, len(found.versions)))
    return [Pair(found.snapshot_task(recipe, n - 1), found.versions[n], found.sources[n]) for n in newer]


def mine_releases(
    pipeline: TaskPipeline, pairs: list[Pair], validator: CandidateValidator, period: _Period
) -> None:
    """Run each pair's groups of tests as jobs. With a limit, only one pair a worker is built ahead."""
    batch = len(pairs) if pipeline.limit is None else pipeline.workers or usable_cpus()
    find_groups = partial(_find_groups, validator=validator, period=period)
    job = partial(_mine_group, validator=validator)
    for start in range(0, len(pairs), batch):
        some = pairs[start : start + batch]
        results = run_jobs(find_groups, some, pipeline.workers, pipeline.executor)
        found = {pair.name: result for pair, result in results}
        groups: list[Group] = []
        for pair in some:
            if isinstance(result := found[pair.name], RepairGymError):
                result = [Group(pair, rejection=Outcome.of_error(pair.name, result))]
            groups += result
        pipeline.run(job, groups, affinity=lambda group: group.pair.name)
        if pipeline.enough:
            return
    name = pairs[0].base.repo
    if not pipeline.funnel.candidates:
        raise InputError(f"None of those releases of {name} is from that period. Change --since or --until.")
    if pipeline.funnel.fell[FILTER].get(_NO_TESTS) == pipeline.funnel.candidates:
        raise InputError(f"Those source releases of {name} ship no tests. Mine its git repository instead.")


@lru_cache(maxsize=4)
def _minimizer_for(pair: Pair, validator: CandidateValidator) -> PatchMinimizer:
    return PatchMinimizer(pair, validator)


def _find_groups(pair: Pair, validator: CandidateValidator, period: _Period) -> list[Group]:
    try:
        with validator.working_on(pair.name):
            if not period[0] <= _release_of(pair.source, validator).date <= period[1]:
                return []
            return _minimizer_for(pair, validator).groups()
    except CandidateRejected as rejection:
        return [Group(pair, rejection=rejection.outcome(pair.name))]


def _mine_group(group: Group, validator: CandidateValidator) -> list[Outcome]:
    if group.rejection:
        return [group.rejection]
    try:
        with validator.working_on(group.key):
            return [outcome_of(group.key, _minimizer_for(group.pair, validator).task_for(group))]
    except CandidateRejected as rejection:
        return [rejection.outcome(group.key)]
