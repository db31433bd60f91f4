"""Runs one job of `synth`: tries a few bugs in one sandbox, and makes validated tasks of those caught.

A set of the survey's tests is an int here, in which bit n stands for test n.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import combinations, islice
from operator import or_
from typing import Any, NamedTuple

from repairgym.files import content_key
from repairgym.harness.evaluation.audit.special_cases import is_hardcodable
from repairgym.harness.prepare import PreparedTask, prepare
from repairgym.harness.testing.running import Files
from repairgym.harness.testing.session import TestSession
from repairgym.harness.testing.trials import BugRunner, ForkServerRunner, RebuildRunner, SurveyedTest, Trial
from repairgym.languages.mutation import KINDS, Mutation
from repairgym.languages.runner import Edited
from repairgym.mining.candidates import COVERING_TESTS, STATEMENT, VALIDATION, CandidateRejected, compare_runs
from repairgym.mining.pipeline import Outcome
from repairgym.mining.statements import Evidence, ExampleRunner, Writer
from repairgym.mining.statements.evidence import parent_tests
from repairgym.mining.statements.writer import HARDCODABLE
from repairgym.mining.synthesis import model_bugs
from repairgym.mining.synthesis.auditing import audited
from repairgym.mining.synthesis.hiding import GenericTestRemover, PytestTestRemover
from repairgym.mining.synthesis.model_bugs import ask_for_bug
from repairgym.mining.synthesis.survey import SuiteCoverage
from repairgym.patches.changes import Blob, FileChange, Tree, digests
from repairgym.patches.diff import write_diff
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.task import Task

_MOST_PASSING = 30
_TRACEBACKS, _TRACEBACKS_FOR_A_PART = 3, 2
_ROUNDS = 3

COMBINED = "combined"
_MOST_COMBINED = 3


@dataclass(frozen=True)
class Bug:
    """One mutation, or several that do not overlap."""

    parts: tuple[Mutation, ...]
    files: dict[str, Blob]

    @classmethod
    def of(cls, snapshot: Tree, *parts: Mutation) -> "Bug":
        files = {x.path: snapshot[x.path] for x in parts}
        for part in sorted(parts, key=lambda x: -x.start):  # An edit moves only what follows it.
            files[part.path] = Blob(part.applied_to(files[part.path].data), files[part.path].mode)
        return cls(parts, files)

    @cached_property
    def id(self) -> str:
        """Hash the changed code, so that equal bugs have equal ids, which do not hint at their place."""
        return content_key(digests(self.files))[:12]

    @property
    def name(self) -> str:
        return " + ".join(f"{x.path}:{x.line} {x.kind}" for x in self.parts)

    def covering(self, survey: SuiteCoverage) -> list[int]:
        return [survey.covering(x.path, x.line) for x in self.parts]

    def can_swap(self, survey: SuiteCoverage) -> bool:
        """Tell whether no change runs on import. A rule's may only at its line, and any other anywhere."""
        return survey.can_swap and all(
            x.kind in KINDS and x.line not in survey.on_import.get(x.path, ()) for x in self.parts
        )


class Caught(NamedTuple):
    """A bug that made a task, with the tests that it fails."""

    bug: Bug
    failed: int

    def covering(self, survey: SuiteCoverage) -> int:
        return reduce(or_, self.bug.covering(survey))


Combination = tuple[Caught, ...]


def _failed_alone(bugs: Combination) -> list[int]:
    """Give, for each of the bugs, the tests that it fails and none of the others does."""
    return [x.failed & ~reduce(or_, (y.failed for y in bugs if y is not x)) for x in bugs]


def pair_up(
    groups: Sequence[Combination], survey: SuiteCoverage, can_join: Callable[[Combination], bool]
) -> Iterator[Combination]:
    """Join the groups two by two, first those that the same tests run, since one behaviour goes through both.

    Each bug must fail a test that the others do not, or the statement could not show them all.
    """
    covering = [reduce(or_, (x.covering(survey) for x in group)) for group in groups]

    def distance(pair: tuple[int, int]) -> float:
        one, other = (covering[at] for at in pair)
        return -(one & other).bit_count() / max((one | other).bit_count(), 1)

    taken: set[int] = set()
    for first, second in sorted(combinations(range(len(groups)), 2), key=distance):
        joined = groups[first] + groups[second]
        if not taken & {first, second} and all(_failed_alone(joined)) and can_join(joined):
            taken |= {first, second}
            yield joined


@dataclass(frozen=True)
class _Lists:
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]
    revealing: tuple[SurveyedTest, ...]
    """Every test that ever failed with the bug."""
    failures: dict[str, str]
    """The tracebacks of a few of `fail_to_pass`, for the statement."""
    faults: tuple[frozenset[str], ...]
    """For each part of a combination, the ids in `failures` that are due to it alone."""
    messages: dict[str, str]
    """The runner's message for each of `fail_to_pass`. For pytest it has no traceback."""


def most_failures(tests: int) -> int:
    """Give the most tests that a bug may fail. Beyond that it is obvious, and hiding them guts the suite."""
    return max(2, min(tests // 3, max(30, tests // 20)))


def screen(runner: BugRunner, survey: SuiteCoverage, bug: Bug, tests: int) -> int:
    """Find which of `tests` fail with the bug. It is rejected if that is none or too many."""
    most = most_failures(len(survey.tests))
    trial = runner.run(bug.files, survey.members(tests), swap=bug.can_swap(survey), stop_at=most + 1)
    _require_finished(trial, COVERING_TESTS)
    failed = set(trial.failed)
    if len(failed) > most:
        raise CandidateRejected(COVERING_TESTS, "it breaks too many tests")
    if not runner.is_due_to_bug(trial):
        return screen(runner, survey, bug, tests)
    if not any(test.stable and test.id in failed for test in survey.tests):
        reason = "only flaky tests notice it" if failed else "no test notices it"
        raise CandidateRejected(COVERING_TESTS, reason)
    return sum(1 << at for at, test in enumerate(survey.tests) if test.id in failed)


def confirm(
    runner: BugRunner, survey: SuiteCoverage, bug: Bug, failed: int, alone: Sequence[int] = ()
) -> _Lists:
    """Make test lists that hold when only they are run, as in grading. A test that does otherwise is dropped.

    `alone` has, for each part of a combination, the tests that only that part fails.
    """
    revealing = {test.id: test for test in survey.members(failed)}
    failing = [test for test in revealing.values() if test.stable]
    passing = _nearest_passing(survey, bug, failed)
    for _ in range(_ROUNDS):
        listed = [*failing, *passing]
        faults = tuple(
            frozenset(_varied([x for x in survey.members(own) if x in failing], _TRACEBACKS_FOR_A_PART))
            for own in alone
        )
        if not all(faults):
            raise CandidateRejected(VALIDATION, "one bug masks the other")
        shown = sorted(frozenset[str]().union(*faults)) or _varied(failing, _TRACEBACKS)
        before = runner.run(bug.files, listed, swap=bug.can_swap(survey), tracebacks=shown)
        _require_finished(before, VALIDATION)
        after = runner.run({}, listed)
        fixed, unharmed = compare_runs(before, after)
        still_failed = set(before.failed)  # A test that the bug only skips does not count.
        revealing |= {test.id: test for test in passing if test.id in still_failed}
        failing = [test for test in failing if test.id in fixed and test.id in still_failed]
        passing = [test for test in passing if test.id in unharmed]
        if not failing or after.aborted or after.import_error or after.compile_error:
            break
        if len(failing) + len(passing) == len(listed):
            fail_to_pass, pass_to_pass = (tuple(test.id for test in each) for each in (failing, passing))
            failures = {name: before.tests[name].message for name in shown}
            messages = {name: before.tests[name].message for name in fail_to_pass}
            return _Lists(fail_to_pass, pass_to_pass, tuple(revealing.values()), failures, faults, messages)
    runner.close()  # A bug may have left something behind, which must not fail the next ones too.
    raise CandidateRejected(VALIDATION, "the results do not repeat")


def _varied(tests: Sequence[SurveyedTest], count: int) -> list[str]:
    """Choose `count` tests: a case of each function before a second of any, and no parent of a subtest."""
    parents = parent_tests(test.id for test in tests if ".py::" not in test.id)
    tests = [test for test in tests if test.id not in parents]
    firsts = {test.id.partition("[")[0]: test.id for test in reversed(tests)}
    return sorted((test.id for test in tests), key=lambda x: firsts[x.partition("[")[0]] != x)[:count]


def _require_finished(trial: Trial, stage: str) -> None:
    if trial.aborted:
        raise CandidateRejected(stage, "a test hangs, crashes or runs out of memory")
    if trial.compile_error:
        raise CandidateRejected(stage, "it does not compile", trial.compile_error[:1000])
    if trial.import_error:
        raise CandidateRejected(stage, "it breaks importing", trial.import_error[-1000:])


def _nearest_passing(survey: SuiteCoverage, bug: Bug, failed: int) -> list[SurveyedTest]:
    """Choose tests that a wrong fix would likely break: half run the bug's lines, the rest its files."""
    near = reduce(or_, bug.covering(survey))
    in_files = reduce(or_, (tests for path in bug.files for tests in survey.lines[path].values()))
    rng, chosen = random.Random(bug.id), set[str]()

    def add(tests: Sequence[SurveyedTest], total: int) -> None:
        left = [test.id for test in tests if test.stable and test.id not in chosen]
        chosen.update(rng.sample(left, min(len(left), max(total - len(chosen), 0))))

    add(survey.members(near & ~failed), _MOST_PASSING // 2)
    add(survey.members(in_files & ~failed), _MOST_PASSING)
    add(survey.members(((1 << len(survey.tests)) - 1) & ~failed), _MOST_PASSING // 4)
    return [test for test in survey.tests if test.id in chosen]


@dataclass(frozen=True)
class Batch:
    mutations: tuple[Mutation, ...]
    category: str = ""
    """If given, the mutations are whole functions, into which a model is to put this kind of bug."""

    @cached_property
    def key(self) -> str:
        spans = [(x.path, x.start, x.end, x.text.hex()) for x in self.mutations]
        return content_key(self.category, spans)[:16]


@dataclass(frozen=True)
class TryBatch:
    snapshot: Task
    backend: str | Backend
    survey: SuiteCoverage
    remover: PytestTestRemover | None
    """None unless the tests are pytest's."""
    writer: Writer
    seed: int
    combine: bool

    def __call__(self, batch: Batch) -> list[Outcome]:
        prepared = prepare(self.snapshot, self.backend)
        files, outcomes = prepared.baseline, []
        kept: list[Combination] = []
        with closing(self._runner(prepared)) as runner:
            for mutation in batch.mutations:
                try:
                    bug = Bug.of(files, self._rewritten_by_model(mutation, batch.category))
                except CandidateRejected as rejection:
                    outcomes.append(rejection.outcome(Bug.of(files, mutation).name))
                    continue
                outcome, failed = self._try(runner, prepared, bug, bug.covering(self.survey)[0])
                outcomes.append(outcome)
                kept += [(Caught(bug, failed),)] * bool(outcome.task)
            pairs = pair_up(kept, self.survey, self._meet_across_files) if self.combine else ()
            outcomes += [self._try_together(runner, prepared, x) for x in islice(pairs, _MOST_COMBINED)]
        return outcomes

    def try_combinations(self, chosen: Sequence[Combination]) -> list[Outcome]:
        """Run a job whose bugs have made tasks already, and are now tried together."""
        prepared = prepare(self.snapshot, self.backend)
        with closing(self._runner(prepared)) as runner:
            return [self._try_together(runner, prepared, bugs) for bugs in chosen]

    def _runner(self, prepared: PreparedTask) -> BugRunner:
        kind = ForkServerRunner if self.remover else RebuildRunner
        return kind(prepared, get_backend(self.backend), self.survey.tests)

    def _rewritten_by_model(self, mutation: Mutation, category: str) -> Mutation:
        if not (category and self.writer.llm):
            return mutation
        seed = int(content_key(self.seed, mutation.path, mutation.start, category)[:7], 16)
        return ask_for_bug(self.writer.llm, mutation, category, seed)

    def _meet_across_files(self, pair: Combination) -> bool:
        one, other = pair
        is_shared = one.covering(self.survey) & other.covering(self.survey)
        return bool(is_shared) and one.bug.files.keys() != other.bug.files.keys()

    def _try_together(self, runner: BugRunner, prepared: PreparedTask, bugs: Combination) -> Outcome:
        bug = Bug.of(prepared.baseline, *(part for x in bugs for part in x.bug.parts))
        # A test that runs only one of the bugs does as it did with that one alone.
        shared = (x.covering(self.survey) & y.covering(self.survey) for x, y in combinations(bugs, 2))
        tests = reduce(or_, [*shared, *(x.failed for x in bugs)])
        return self._try(runner, prepared, bug, tests, *_failed_alone(bugs))[0]

    def _try(
        self, runner: BugRunner, prepared: PreparedTask, bug: Bug, tests: int, *alone: int
    ) -> tuple[Outcome, int]:
        """Give a bug's outcome, and the tests that it fails. `alone` is as for `confirm`."""
        files = prepared.baseline
        try:
            failed = screen(runner, self.survey, bug, tests)
            revealing = self.survey.members(failed)
            hiding = self.remover.hide(files, revealing) if self.remover else []
            lists = confirm(runner, self.survey, bug, failed, alone)
            if isinstance(runner, RebuildRunner):  # Its hiding takes runs of its own, so it comes last.
                remover = GenericTestRemover(prepared, runner, self.survey.tests)
                hiding = remover.hide(bug.files, lists.messages)
            elif self.remover and len(lists.revealing) > len(revealing):
                hiding = self.remover.hide(files, lists.revealing)
            return Outcome.kept(self._task(runner, prepared, bug, lists, hiding)), failed
        except CandidateRejected as rejection:
            return rejection.outcome(bug.name), 0

    def _task(
        self, runner: BugRunner, prepared: PreparedTask, bug: Bug, lists: _Lists, hiding: list[FileChange]
    ) -> Task:
        files, language = prepared.baseline, prepared.language
        trimmed = [change for change in hiding if change.new]
        hidden_paths = tuple(change.path for change in hiding if not change.new)
        seen: dict[str, Blob | None] = {**bug.files, **{change.path: change.new for change in trimmed}}
        fix = []
        for path, blob in bug.files.items():
            fixed = files[path]
            if (shown := seen[path] or blob) != blob:  # Its tests lie inside it.
                fixed = Blob(language.with_tests_of(path, fixed.data, shown.data) or b"", fixed.mode)
            fix.append(FileChange(path, shown, fixed))
        edits = seen | dict.fromkeys(hidden_paths)
        evidence = Evidence(
            project=self.snapshot.repo,
            files=Edited(files, edits),
            fix=fix,
            tests=_reversed(hiding),
            failures=lists.failures,
            injected=True,
            faults=lists.faults,
            language=language,
            has_pytest_ids=prepared.runner.has_pytest_ids,
        )
        row = self.snapshot.model_dump(exclude_unset=True, exclude_none=True) | {
            "instance_id": f"{self.snapshot.instance_id}-{bug.id}",
            "bug_patch": write_diff([FileChange(path, files[path], blob) for path, blob in seen.items()]),
            "patch": write_diff(fix),
            "test_patch": write_diff(_reversed(trimmed)),
            "hidden_paths": hidden_paths,
            "FAIL_TO_PASS": lists.fail_to_pass,
            "PASS_TO_PASS": lists.pass_to_pass,
            "bug_kind": COMBINED if len(bug.parts) > 1 else bug.parts[0].kind,
        }
        if any(part.kind == model_bugs.KIND for part in bug.parts):
            row["bug_author"] = self.writer.author
        task = Task.model_validate(row | self._statement(prepared, bug, evidence, edits, lists.fail_to_pass))
        return audited(task, evidence, files, bug.files, runner, self.survey)

    def _statement(
        self, prepared: PreparedTask, bug: Bug, evidence: Evidence, edits: Files, failing: Sequence[str]
    ) -> dict[str, Any]:
        """Give the statement's columns. `edits` turn the snapshot into what the agent gets."""
        # The snapshot still has all its tests, so with the bug it is what an empty patch is graded on.
        with_bug = tuple(FileChange(path, prepared.baseline[path], blob) for path, blob in bug.files.items())
        session = TestSession(replace(prepared, hidden_tests=with_bug), self.backend, Limits(), cache=False)
        with closing(ExampleRunner(prepared, self.backend, evidence.fix, edits)) as runner:
            columns = self.writer.write(evidence, runner, partial(is_hardcodable, session, targets=failing))
        if columns.get("hardcodable"):
            raise CandidateRejected(STATEMENT, HARDCODABLE)
        return columns


def _reversed(changes: list[FileChange]) -> list[FileChange]:
    return [FileChange(change.path, change.new, change.old) for change in changes]
