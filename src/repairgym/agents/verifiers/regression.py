"""The repository's own tests: how many that pass on the unfixed code does a patch break?"""

from collections.abc import Sequence
from functools import partial

from repairgym.agents.verifiers.interface import Abstention, Candidate, Scores, Verifier
from repairgym.errors import PatchError
from repairgym.harness.problem import Problem, trials_of
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.trials import CpuBudget
from repairgym.patches.changes import FileChange
from repairgym.verdict import TestResult

_FEWEST_FILES = 3


class RegressionVerifier(Verifier):
    """Scores 1 / (1 + broken tests), whatever the other candidates are."""

    def __init__(self, seconds: int = 30) -> None:
        """`seconds` is the processor time in which one patch's tests may start."""
        self.name = f"regression:{seconds}"
        self._files = max(_FEWEST_FILES, seconds // 2)
        self._patched = CpuBudget(seconds, seconds / 3)
        # A test that is merely slow must not pass for one that the patch made hang.
        self._unfixed = CpuBudget(seconds, seconds / 6)

    def score(self, problem: Problem, candidates: Sequence[Candidate]) -> Scores:
        known: dict[tuple[FileChange, ...], float | Abstention] = {}

        def score(patch: str) -> float | Abstention:
            try:
                changes = problem.source_changes(patch)
            except PatchError:
                return 0.0
            if changes not in known:
                found = self._examine(problem, patch)
                known[changes] = found if isinstance(found, Abstention) else 1 / (1 + len(found))
            return known[changes]

        return [score(candidate.patch) for candidate in candidates]

    def regressions(self, problem: Problem, patch: str) -> dict[str, TestResult]:
        """The tests that fail with the patch, pass without it, and fail with it again."""
        found = self._examine(problem, patch)
        return {} if isinstance(found, Abstention) else found

    def _examine(self, problem: Problem, patch: str) -> dict[str, TestResult] | Abstention:
        if not problem.source_changes(patch):
            return {}
        if not trials_of(problem).places_tests_in_files:
            return _examine_whole_suite(problem, patch)
        if not (paths := problem.related_tests(patch)[: self._files]):
            return Abstention("The repository has no tests that pytest runs.")
        run = trials_of(problem).run_tests(patch, paths, budget=self._patched)
        if _is_trusted(run):
            failing = [name for name, result in run.tests.items() if not result.passed]
            # The budget leaves tests out too, so only a failure to collect speaks against a missing one.
            whole = [x for x in paths if any(_overlap(x, place) for place in run.collectors)]
        else:
            failing, whole = [], paths
        holding = [path for path in paths if any(name.startswith(f"{path}::") for name in failing)]
        broken = self._confirmed(problem, patch, whole, []) | self._confirmed(
            problem, patch, holding, failing
        )
        if broken or (_is_trusted(run) and any(result.passed for result in run.tests.values())):
            return broken
        return Abstention(f"No related test passes, with the patch or without: {run.ending[-300:]}")

    def _confirmed(
        self, problem: Problem, patch: str, paths: Sequence[str], only: Sequence[str]
    ) -> dict[str, TestResult]:
        """Both sides run the same tests anew, so one that is flaky or depends on others mostly drops out."""
        if not paths:
            return {}
        run_tests = partial(trials_of(problem).run_tests, paths=paths, only=only)
        unfixed = run_tests("", budget=self._unfixed)
        passing = [name for name, result in unfixed.tests.items() if result.passed]
        if not (passing and _is_trusted(unfixed)):
            return {}
        again = run_tests(patch, budget=self._patched, attempt=1)
        if not _is_trusted(again):
            forged = TestResult("missing", f"The tests did not run properly.\n{again.ending}")
            return {x: forged if (found := again.result_of(x)).passed else found for x in passing}
        results = {name: again.result_of(name) for name in passing}
        return {name: x for name, x in results.items() if not x.passed and x.status != "missing"}


def _examine_whole_suite(problem: Problem, patch: str) -> dict[str, TestResult] | Abstention:
    unfixed = problem.run_tests()
    passing = [name for name, result in unfixed.tests.items() if result.passed]
    if unfixed.cut_short or not (passing and _is_trusted(unfixed)):
        return Abstention(f"The test suite does not run on the unfixed code: {unfixed.ending[-300:]}")
    broken: dict[str, TestResult] = {}
    for attempt in range(2):
        run = trials_of(problem).run_tests(patch, attempt=attempt)
        results = {name: run.result_of(name) for name in passing}
        if not _is_trusted(run):
            cause = run.compile_error or f"The tests did not run properly.\n{run.ending}"
            results = dict.fromkeys(passing, TestResult("missing", cause))
        broken = {name: result for name, result in results.items() if not result.passed}
        if not (passing := list(broken)):
            break
    return broken


def _is_trusted(run: TestRun) -> bool:
    """The test that must fail did, or else the clock stopped the run before it."""
    return run.is_trusted or (not run.canary and run.timed_out and bool(run.tests))


def _overlap(path: str, collector: str) -> bool:
    """`collector` names the file, a class in it, or a folder above it."""
    return collector in ("", ".") or f"{path}/".startswith(f"{collector.partition('::')[0]}/")
