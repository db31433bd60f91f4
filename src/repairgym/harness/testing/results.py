"""Defines what a run of tests found, and which of its results count against a patch."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from repairgym.languages.python import conventions
from repairgym.languages.python.pytest_runner import without_addresses
from repairgym.languages.runner import Observation
from repairgym.task import Task
from repairgym.verdict import NOT_RUN, TestResult, severity

_AS_R2E_GYM = {"passed": "PASSED", "error": "ERROR", "failed": "FAILED"}
"""The statuses that R2E-Gym's parser reads, in the order of pytest's summary."""


@dataclass
class TestRun:
    """The results of one run of tests, which can be looked up by the names that a task lists."""

    __test__ = False

    tests: dict[str, TestResult] = field(default_factory=dict)
    collectors: dict[str, TestResult] = field(default_factory=dict)
    console: str = ""
    timed_out: bool = False
    """One test, or the whole run, ran out of time."""
    cut_short: bool = False
    """The whole run ran out of time."""
    crashed: bool = False
    killed: bool = False
    """A signal that no limit explains ended the run. It may have come from outside, as from a scheduler."""
    paused: bool = False
    """The sandbox, or a process in it, stood still for a while, which may be why a test did not pass."""
    canary: TestResult | None = None
    """The result of a test that must fail."""
    read_from_log: bool = False
    apply_error: str = ""
    compile_error: str = ""
    needs_no_canary: bool = False
    """The runner cannot be given a canary, and reported results that its exit status agrees with."""
    aliases: dict[str, list[str]] | None = None
    """The tests behind each published name. It is None where the run `has_pytest_names`."""
    other_names: dict[str, list[str]] = field(default_factory=dict)
    """For each test, the names that only the running test could tell, such as its docstring."""
    restarted: bool = False
    """An unlisted test hung or crashed, and the tests ran again without it."""
    last_counts: bool = False
    """Of tests that share a name, R2E-Gym takes the last. Its unittest runners list them as they ran."""
    stray_text: tuple[str, ...] = ()
    """In the reference fix's run, the listed names that can be no test."""
    observations: list[Observation] = field(default_factory=list)
    seconds: float = field(default=0.0, compare=False)

    @property
    def has_pytest_names(self) -> bool:
        """Whether pytest's conventions match listed names to tests. Stored runs say so by lacking aliases."""
        return self.aliases is None

    @property
    def is_trusted(self) -> bool:
        """Whether the runner got to its end, and still failed the tests that must fail."""
        return self.ran and not (self.canary and self.canary.passed)

    @property
    def ran(self) -> bool:
        return self.read_from_log or self.needs_no_canary or self.canary is not None

    @property
    def is_flawless(self) -> bool:
        """Whether the run got to its end with no test failing, so that no pause can have harmed it."""
        results = (*self.tests.values(), *self.collectors.values())
        return self.ran and not (self.timed_out or self.crashed or any(severity(x) == 2 for x in results))

    @property
    def is_repeatable(self) -> bool:
        """Whether the run may be cached. One that hit a limit may go otherwise on a quieter machine."""
        return not (self.timed_out or self.crashed or self.restarted or self.paused)

    @cached_property
    def ending(self) -> str:
        return without_addresses(self.console.strip()[-1500:])

    def matches(self, name: str) -> list[str]:
        """List the reported tests that a listed name stands for."""
        return [name] if name in self.tests else self._by_alias.get(name, [])

    def result_of(self, name: str) -> TestResult:
        """Give the worst result of a name's tests, or else the result of the place that did not load."""
        if results := [self.tests[match] for match in self.matches(name)]:
            return max(results, key=severity)
        if "::" in name and not self.has_pytest_names:
            own = self.collectors.get(name.partition("::")[0]) or self.collectors.get("")
            return own or TestResult("missing", self.ending)
        for place, result in self.collectors.items():
            # A name without a place may lie anywhere, but another file's skip does not explain its absence.
            may_lie_here = result.status == "error" or (conventions.is_bare(name) and not self.tests)
            has_place = conventions.module_of(name) or conventions.is_node_id(name)
            if conventions.lies_in(name, place) or (may_lie_here and not has_place):
                return result
        return TestResult("missing", self.ending)

    def is_listed(self, test: str, names: Iterable[str]) -> bool:
        """Tell whether one of `names` stands for the test, which need not have a result yet."""
        return not self._names_of(test).isdisjoint(names)

    def passes_in_part(self, name: str) -> bool:
        """Tell whether a name passes, where a name for a class or a file may also cover skipped tests."""
        result = self.result_of(name)
        if self.has_pytest_names or result.status not in NOT_RUN:
            return result.passed
        return any(self.tests[match].passed for match in self.matches(name))

    @cached_property
    def files(self) -> set[str]:
        return set(map(conventions.file_of, self.tests))

    @cached_property
    def _by_alias(self) -> dict[str, list[str]]:
        if not self.has_pytest_names:
            return self.aliases or {}
        found: dict[str, list[str]] = {}
        for name in self.tests:
            for alias in self._names_of(name):
                found.setdefault(alias, []).append(name)
        return found

    def _names_of(self, test: str) -> set[str]:
        names = {test, *self.other_names.get(test, ())}
        return names.union(*map(conventions.aliases, names))


def listed_tests(task: Task) -> tuple[str, ...]:
    if task.expected_results:
        return tuple(name for name, _ in task.expected_results if name)
    return task.fail_to_pass + task.pass_to_pass


def lacks_lists(task: Task) -> bool:
    """Tell whether a test list has yet to be found by running the tests."""
    lacks_list = not task.fail_to_pass or "pass_to_pass" not in task.model_fields_set
    return lacks_list and not task.expected_results


def failing_tests(task: Task, run: TestRun, reference: TestRun | None) -> list[str]:
    """List the tests that count against a patch under the strict rules.

    Given the `reference` fix's run, a test that is skipped or missing there too may be excused.
    """
    if task.expected_results:
        return _unexpected(task, run)

    def fails(name: str) -> bool:
        if reference and lost_test(name, run, reference):
            return True
        return not (run.result_of(name).passed or (reference and _is_excused(task, name, run, reference)))

    return list(filter(fails, listed_tests(task)))


def is_ambiguous_test_id(name: str, run: TestRun) -> bool:
    """Tell whether a listed name means a class, a file, subtests, or tests that share a title or prefix."""
    if any(conventions.skipped_subtest(test, 1) in run.tests for test in run.matches(name)):
        return True
    if name in run.tests:
        return False
    if not run.has_pytest_names:
        return True
    # In Python, one of several tests with the same name can disappear only if its file is not collected.
    return bool(run.matches(name)) and (conventions.is_cut(name) or bool(run.collectors))


def lost_test(name: str, run: TestRun, reference: TestRun) -> str | None:
    """Find a test behind an ambiguous name that passes with the reference fix and not in `run`.

    Titles can vary, so a missing test is excused if one of a new title passes in its file instead.
    """
    if not is_ambiguous_test_id(name, run):
        return None
    for test in run.matches(name):
        # A patch may not skip more of a test's subtests than the reference fix does.
        parts = (conventions.skipped_subtest(test, number) for number in count(1))
        if (part := next(x for x in parts if x not in reference.tests)) in run.tests:
            return part
    new = (test for test in run.matches(name) if test not in reference.tests and run.tests[test].passed)
    stand_ins = Counter(map(conventions.file_of, new))
    for test in reference.matches(name):
        if reference.tests[test].passed and not run.result_of(test).passed:
            if test in run.tests or not stand_ins[conventions.file_of(test)]:
                return test
            stand_ins[conventions.file_of(test)] -= 1
    return None


def _is_excused(task: Task, name: str, run: TestRun, reference: TestRun) -> bool:
    status = run.result_of(name).status
    if status != reference.result_of(name).status:
        return False
    if status != "missing":
        return status in NOT_RUN
    if run.read_from_log:
        return task.eval_type == "fail_only"
    return is_no_test(task, name, reference) or has_altered_parameters(task, name, reference)


def is_no_test(task: Task, name: str, reference: TestRun) -> bool:
    """Tell whether a listed name is stray text from a log, or a test that another test wrote and ran."""
    return name in reference.stray_text and name not in task.fail_to_pass


def has_altered_parameters(task: Task, name: str, reference: TestRun) -> bool:
    """Tell whether the test's function ran, and a log parser may have changed the parameters in its id."""
    function, bracket, _ = name.partition("[")
    if not (task.eval_script and bracket and reference.has_pytest_names) or name in task.fail_to_pass:
        return False
    return any(test.startswith(f"{function}[") for test in reference.tests)


def _r2e_gym_status(name: str, run: TestRun) -> str | None:
    """Give a test's status as R2E-Gym's parser would: it knows three, and keeps a name's last line."""
    statuses = [run.tests[test].status for test in run.matches(name)]
    in_log = statuses if run.last_counts else [status for status in _AS_R2E_GYM if status in statuses]
    return next((_AS_R2E_GYM[status] for status in reversed(in_log) if status in _AS_R2E_GYM), None)


def _unexpected(task: Task, run: TestRun) -> list[str]:
    expected = {name: status for name, status in task.expected_results if name}
    differing = [x for x, status in expected.items() if _r2e_gym_status(x, run) != status]
    accounted_for = {match for name in expected for match in run.matches(name)}
    extra = [
        name
        for name, result in run.tests.items()
        if result.status in _AS_R2E_GYM and name not in accounted_for and conventions.is_node_id(name)
    ]
    return differing + extra
