"""Runs one job of `synth`: it tries a few bugs in one sandbox, and makes validated tasks of those that tests
catch.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations
from operator import or_

from repairgym.files import content_key
from repairgym.harness.prepare import PreparedTask, prepare
from repairgym.languages.mutation import Mutation
from repairgym.languages.python.pytest_runner import Pytest
from repairgym.languages.runner import Edited
from repairgym.mining.pipeline import Outcome
from repairgym.mining.statements import Evidence, Rejected, Writer
from repairgym.mining.statements.evidence import parent_tests
from repairgym.mining.synthesis import model_bugs
from repairgym.mining.synthesis.hiding import GenericTestRemover, PytestTestRemover
from repairgym.mining.synthesis.model_bugs import ask_for_bug
from repairgym.mining.synthesis.survey import SuiteCoverage
from repairgym.mining.synthesis.trials import BugRunner, ForkServerRunner, RebuildRunner, SurveyedTest, Trial
from repairgym.patches.changes import Blob, FileChange, Tree, digests
from repairgym.patches.diff import write_diff
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend
from repairgym.task import Task

# From a bug to a validated task: the tests that cover it first, then the task's own lists both ways.


_MOST_PASSING = 30
_TRACEBACKS, _TRACEBACKS_FOR_A_PART = 3, 2
_ROUNDS = 3


@dataclass(frozen=True)
class Bug:
    """One mutation, or several in different files."""

    parts: tuple[Mutation, ...]
    files: dict[str, Blob]

    @classmethod
    def of(cls, snapshot: Tree, *parts: Mutation) -> "Bug":
        blobs = {x.path: (x, snapshot[x.path]) for x in parts}
        return cls(parts, {path: Blob(x.applied_to(old.data), old.mode) for path, (x, old) in blobs.items()})

    @cached_property
    def id(self) -> str:
        """The same for the same code, however it came about, and no hint at the bug's place."""
        return content_key(digests(self.files))[:12]

    @property
    def name(self) -> str:
        return " + ".join(f"{x.path}:{x.line} {x.kind}" for x in self.parts)

    def covering(self, survey: SuiteCoverage) -> list[int]:
        return [survey.covering(x.path, x.line) for x in self.parts]

    def can_swap(self, survey: SuiteCoverage) -> bool:
        """A model may change a function's defaults, which are worked out on import."""
        return survey.can_swap and not any(
            x.kind == model_bugs.KIND or x.line in survey.on_import.get(x.path, ()) for x in self.parts
        )


@dataclass(frozen=True)
class Lists:
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]
    revealing: tuple[SurveyedTest, ...]
    """Every test that ever failed with the bug."""
    failures: dict[str, str]
    """What a few of `fail_to_pass` printed."""
    faults: tuple[frozenset[str], ...]
    """For each part of a combination, those of `failures` that are due to it alone."""
    messages: dict[str, str]
    """What the runner said of each of `fail_to_pass`, which for pytest is little."""


def most_failures(tests: int) -> int:
    """A bug that fails more is found at a glance, and hiding them all would gut the suite."""
    return max(2, min(tests // 3, max(30, tests // 20)))


def screen(trials: BugRunner, survey: SuiteCoverage, bug: Bug, tests: int) -> int:
    """Those of `tests` that fail with the bug. Raises `Rejected` if that is none or too many."""
    most = most_failures(len(survey.tests))
    trial = _checked(
        trials.run(bug.files, survey.members(tests), swap=bug.can_swap(survey), stop_at=most + 1)
    )
    failed = set(trial.failed)
    if len(failed) > most:
        raise Rejected("it breaks too many tests")
    if not trials.is_the_bugs_doing(trial):
        return screen(trials, survey, bug, tests)
    if not any(test.steady and test.id in failed for test in survey.tests):
        raise Rejected("only flaky tests notice it" if failed else "no test notices it")
    return sum(1 << at for at, test in enumerate(survey.tests) if test.id in failed)


def confirm(
    trials: BugRunner, survey: SuiteCoverage, bug: Bug, failed: int, alone: Sequence[int] = ()
) -> Lists:
    """Lists that hold when just they are run, as in grading. A test that does otherwise is dropped.

    `alone` has, for each part of a combination, the tests that only that part fails.
    """
    revealing = {test.id: test for test in survey.members(failed)}
    failing = [test for test in revealing.values() if test.steady]
    passing = _nearest_passing(survey, bug, failed)
    for _ in range(_ROUNDS):
        listed = [*failing, *passing]
        faults = tuple(
            frozenset(_varied([x for x in survey.members(own) if x in failing], _TRACEBACKS_FOR_A_PART))
            for own in alone
        )
        if not all(faults):
            raise Rejected("one bug masks the other")
        shown = sorted(frozenset[str]().union(*faults)) or _varied(failing, _TRACEBACKS)
        before = _checked(trials.run(bug.files, listed, swap=bug.can_swap(survey), tracebacks=shown))
        after = trials.run({}, listed)
        still_failed, fixed, unharmed = set(before.failed), after.passed, before.passed
        revealing |= {test.id: test for test in passing if test.id in still_failed}
        failing = [test for test in failing if test.id in still_failed and test.id in fixed]
        passing = [test for test in passing if test.id in unharmed and test.id in fixed]
        if not failing or after.overran or after.import_error or after.compile_error:
            break
        if len(failing) + len(passing) == len(listed):
            fail_to_pass, pass_to_pass = (tuple(test.id for test in each) for each in (failing, passing))
            failures = {name: before.tests[name].message for name in shown}
            messages = {name: before.tests[name].message for name in fail_to_pass}
            return Lists(fail_to_pass, pass_to_pass, tuple(revealing.values()), failures, faults, messages)
    trials.close()  # A bug may have left something behind, which must not fell the next ones too.
    raise Rejected("the results do not repeat")


def _varied(tests: Sequence[SurveyedTest], count: int) -> list[str]:
    """A case of each function comes before a second of any. A subtest says more than its test."""
    parents = parent_tests(test.id for test in tests if ".py::" not in test.id)
    tests = [test for test in tests if test.id not in parents]
    firsts = {test.id.partition("[")[0]: test.id for test in reversed(tests)}
    return sorted((test.id for test in tests), key=lambda x: firsts[x.partition("[")[0]] != x)[:count]


def _checked(trial: Trial) -> Trial:
    if trial.overran:
        raise Rejected("a test hangs, crashes or runs out of memory")
    if trial.compile_error:
        raise Rejected("it does not compile", trial.compile_error[:1000])
    if trial.import_error:
        raise Rejected("it breaks importing", trial.import_error[-1000:])
    return trial


def _nearest_passing(survey: SuiteCoverage, bug: Bug, failed: int) -> list[SurveyedTest]:
    """Those that a wrong fix would most likely break: half run the bug's lines, the rest its files."""
    near = reduce(or_, bug.covering(survey))
    in_files = reduce(or_, (tests for path in bug.files for tests in survey.lines[path].values()))
    rng, chosen = random.Random(bug.id), set[str]()

    def add(tests: Sequence[SurveyedTest], total: int) -> None:
        left = [test.id for test in tests if test.steady and test.id not in chosen]
        chosen.update(rng.sample(left, min(len(left), max(total - len(chosen), 0))))

    add(survey.members(near & ~failed), _MOST_PASSING // 2)
    add(survey.members(in_files & ~failed), _MOST_PASSING)
    add(survey.members(((1 << len(survey.tests)) - 1) & ~failed), _MOST_PASSING // 4)
    return [test for test in survey.tests if test.id in chosen]


# One job of `synth`: a few bugs, tried in one sandbox, and the rows for those that make tasks.


COMBINED = "combined"
MODEL, COVERING_TESTS, HIDING, VALIDATION, STATEMENT = STAGES = (
    "model",
    "covering tests",
    "hiding",
    "validation",
    "statement",
)
_MOST_COMBINED = 3


@dataclass(frozen=True)
class Batch:
    mutations: tuple[Mutation, ...]
    slip: str = ""
    """If given, the mutations are whole functions, into which a model is to put this kind of bug."""

    @cached_property
    def key(self) -> str:
        return content_key(self.slip, [(x.path, x.start, x.end, x.text.hex()) for x in self.mutations])[:16]


@dataclass(frozen=True)
class TryBatch:
    snapshot: Task
    backend: str | Backend
    survey: SuiteCoverage
    hider: PytestTestRemover | None
    """For the tests of pytest."""
    writer: Writer
    seed: int
    combine: bool

    def __call__(self, batch: Batch) -> list[Outcome]:
        prepared = prepare(self.snapshot, self.backend)
        files, outcomes = prepared.baseline, []
        kept: list[tuple[Bug, int]] = []
        kind = ForkServerRunner if self.hider else RebuildRunner
        trials = kind(prepared, get_backend(self.backend), self.survey.tests)
        with closing(trials):
            for mutation in batch.mutations:
                try:
                    bug = Bug.of(files, self._written(mutation, batch.slip))
                except Rejected as why:
                    outcomes.append(Outcome.fell(Bug.of(files, mutation).name, MODEL, why.reason, why.detail))
                    continue
                outcome, failed = self._try(trials, prepared, bug, bug.covering(self.survey)[0])
                outcomes.append(outcome)
                kept += [(bug, failed)] * bool(outcome.task)
            for (first, one), (second, other), shared in self._pairs(kept) if self.combine else ():
                bug = Bug.of(files, *first.parts, *second.parts)
                # A test that runs only one of the two does as it did with that one alone.
                outcomes.append(
                    self._try(trials, prepared, bug, one | other | shared, one & ~other, other & ~one)[0]
                )
        return outcomes

    def _written(self, mutation: Mutation, slip: str) -> Mutation:
        if not (slip and self.writer.asker):
            return mutation
        seed = int(content_key(self.seed, mutation.path, mutation.start, slip)[:7], 16)
        return ask_for_bug(self.writer.asker, mutation, slip, seed)

    def _pairs(self, kept: list[tuple[Bug, int]]) -> Iterator[tuple[tuple[Bug, int], tuple[Bug, int], int]]:
        """Bugs in different files that the same tests run, so that one behaviour goes through both.

        Each must fail a test that the other does not, or the statement could not show both.
        """
        pairs = []
        for first, second in combinations(kept, 2):
            [one], [other] = first[0].covering(self.survey), second[0].covering(self.survey)
            is_told_apart = first[1] & ~second[1] and second[1] & ~first[1]
            if one & other and is_told_apart and first[0].files.keys() != second[0].files.keys():
                pairs.append(
                    ((one & other).bit_count() / (one | other).bit_count(), first, second, one & other)
                )
        taken: set[str] = set()
        for _, first, second, shared in sorted(pairs, key=lambda pair: -pair[0]):
            if len(taken) < 2 * _MOST_COMBINED and not taken & {first[0].id, second[0].id}:
                taken |= {first[0].id, second[0].id}
                yield first, second, shared

    def _try(
        self, trials: BugRunner, prepared: PreparedTask, bug: Bug, tests: int, *alone: int
    ) -> tuple[Outcome, int]:
        """With the tests that fail. `alone` are those that only one part of a combination fails."""
        stage, files = COVERING_TESTS, prepared.baseline
        try:
            failed = screen(trials, self.survey, bug, tests)
            stage = HIDING
            revealing = self.survey.members(failed)
            hiding = self.hider.hide(files, revealing) if self.hider else []
            stage = VALIDATION
            lists = confirm(trials, self.survey, bug, failed, alone)
            if isinstance(trials, RebuildRunner):  # This takes runs of its own, so it comes last.
                stage = HIDING
                hiding = GenericTestRemover(prepared, trials, self.survey.tests).hide(
                    bug.files, lists.messages
                )
            elif self.hider and len(lists.revealing) > len(revealing):
                hiding = self.hider.hide(files, lists.revealing)
            stage = STATEMENT
            return Outcome.kept(self._task(prepared, bug, lists, hiding)), failed
        except Rejected as why:
            return Outcome.fell(bug.name, stage, why.reason, why.detail), 0

    def _task(self, prepared: PreparedTask, bug: Bug, lists: Lists, hiding: list[FileChange]) -> Task:
        files, language = prepared.baseline, prepared.language
        trimmed = [change for change in hiding if change.new]
        hidden_paths = tuple(change.path for change in hiding if not change.new)
        seen: dict[str, Blob | None] = {**bug.files, **{change.path: change.new for change in trimmed}}
        fix = []
        for path, blob in bug.files.items():
            mended = files[path]
            if (shown := seen[path] or blob) != blob:  # Its tests lie inside it.
                mended = Blob(language.with_tests_of(path, mended.data, shown.data) or b"", mended.mode)
            fix.append(FileChange(path, shown, mended))
        evidence = Evidence(
            project=self.snapshot.repo,
            files=Edited(files, seen | dict.fromkeys(hidden_paths)),
            fix=fix,
            tests=_undone(hiding),
            failures=lists.failures,
            injected=True,
            faults=lists.faults,
            language=language,
            by_pytest=isinstance(prepared.runner, Pytest),
        )
        row = self.snapshot.model_dump(exclude_unset=True, exclude_none=True) | {
            "instance_id": f"{self.snapshot.instance_id}-{bug.id}",
            "bug_patch": write_diff([FileChange(path, files[path], blob) for path, blob in seen.items()]),
            "patch": write_diff(fix),
            "test_patch": write_diff(_undone(trimmed)),
            "hidden_paths": hidden_paths,
            "FAIL_TO_PASS": lists.fail_to_pass,
            "PASS_TO_PASS": lists.pass_to_pass,
            "bug_kind": COMBINED if len(bug.parts) > 1 else bug.parts[0].kind,
        }
        if any(part.kind == MODEL for part in bug.parts):
            row["bug_author"] = self.writer.author
        return Task.model_validate(row | self.writer.write(evidence))


def _undone(changes: list[FileChange]) -> list[FileChange]:
    return [FileChange(change.path, change.new, change.old) for change in changes]
