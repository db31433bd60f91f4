"""From a bug to a validated task: the tests that cover it first, then the task's own lists both ways."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

from repairgym.files import content_key
from repairgym.languages.mutation import Mutation
from repairgym.mining.statements import Rejected
from repairgym.mining.statements.evidence import parent_tests
from repairgym.mining.synthesis import model_bugs
from repairgym.mining.synthesis.suite import SurveyedTest
from repairgym.mining.synthesis.survey import Survey
from repairgym.mining.synthesis.trials import Trial, Trials
from repairgym.patches.changes import Blob, Tree, digests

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

    def covering(self, survey: Survey) -> list[int]:
        return [survey.covering(x.path, x.line) for x in self.parts]

    def can_swap(self, survey: Survey) -> bool:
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


def screen(trials: Trials, survey: Survey, bug: Bug, tests: int) -> int:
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


def confirm(trials: Trials, survey: Survey, bug: Bug, failed: int, alone: Sequence[int] = ()) -> Lists:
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


def _nearest_passing(survey: Survey, bug: Bug, failed: int) -> list[SurveyedTest]:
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
