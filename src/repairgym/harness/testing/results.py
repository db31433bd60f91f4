"""What one run of a task's tests found, under whichever names the task's lists use."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from repairgym.languages.python import test_names
from repairgym.languages.python.pytest_runner import without_addresses
from repairgym.languages.runner import Observation
from repairgym.verdict import NOT_RUN, TestResult, severity


@dataclass
class TestRun:
    __test__ = False

    tests: dict[str, TestResult] = field(default_factory=dict)
    collectors: dict[str, TestResult] = field(default_factory=dict)
    console: str = ""
    timed_out: bool = False
    """One test, or the whole run."""
    cut_short: bool = False
    """The whole run."""
    crashed: bool = False
    killed: bool = False
    """By a signal that no limit explains, so perhaps from outside: a scheduler sends one to every process."""
    canary: TestResult | None = None
    """The result of a test that must fail."""
    read_from_log: bool = False
    apply_error: str = ""
    compile_error: str = ""
    needs_no_canary: bool = False
    """The runner cannot be given one, and reported results that its exit status agrees with."""
    aliases: dict[str, list[str]] | None = None
    """The tests behind each published name. None for Python's runners, whose names `test_names` knows."""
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
    def is_trusted(self) -> bool:
        """Whether the runner got to its end, and still failed the tests that must fail."""
        return self.ran and not (self.canary and self.canary.passed)

    @property
    def ran(self) -> bool:
        return self.read_from_log or self.needs_no_canary or self.canary is not None

    @property
    def is_repeatable(self) -> bool:
        """A run that hit a limit may go otherwise on a quieter machine."""
        return not (self.timed_out or self.crashed or self.restarted)

    @cached_property
    def ending(self) -> str:
        return without_addresses(self.console.strip()[-1500:])

    def matches(self, name: str) -> list[str]:
        """The reported tests that a listed name stands for."""
        return [name] if name in self.tests else self._by_alias.get(name, [])

    def result_of(self, name: str) -> TestResult:
        """The worst of its matches."""
        if results := [self.tests[match] for match in self.matches(name)]:
            return max(results, key=severity)
        if "::" in name and self.aliases is not None:
            own = self.collectors.get(name.partition("::")[0]) or self.collectors.get("")
            return own or TestResult("missing", self.ending)
        for place, result in self.collectors.items():
            inside = name.startswith((f"{place}::", f"{place}/")) or place in ("", ".")
            if module := test_names.module_of(name):
                dotted = place.partition("::")[0].removesuffix(".py").replace("/", ".")
                inside |= f".{dotted}".endswith(f".{module}") or f".{dotted}." in f".{module}."
            elif not test_names.is_node_id(name):
                # It may lie anywhere, but another file's skip does not explain why it is absent.
                inside |= result.status == "error" or (test_names.is_bare(name) and not self.tests)
            if inside:
                return result
        return TestResult("missing", self.ending)

    def is_listed(self, test: str, names: Iterable[str]) -> bool:
        """Whether one of `names` stands for the test, which need not have a result yet."""
        return not self._names_of(test).isdisjoint(names)

    def passes_in_part(self, name: str) -> bool:
        """A published name for a class or a file also covers the tests that it skips."""
        result = self.result_of(name)
        if self.aliases is None or result.status not in NOT_RUN:
            return result.passed
        return any(self.tests[match].passed for match in self.matches(name))

    @cached_property
    def files(self) -> set[str]:
        return set(map(test_names.file_of, self.tests))

    @cached_property
    def _by_alias(self) -> dict[str, list[str]]:
        if self.aliases is not None:
            return self.aliases
        found: dict[str, list[str]] = {}
        for name in self.tests:
            for alias in self._names_of(name):
                found.setdefault(alias, []).append(name)
        return found

    def _names_of(self, test: str) -> set[str]:
        names = {test, *self.other_names.get(test, ())}
        return names.union(*map(test_names.aliases, names))
