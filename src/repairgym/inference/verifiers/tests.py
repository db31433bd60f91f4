"""Scores patches by running tests: the repository's own, or those that a model writes from the issue."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from repairgym.agents.llm import (
    LLMClient,
    NoUsableAnswer,
    code_in,
    files_by_relevance,
    flaw_in_test,
    section,
    user,
)
from repairgym.agents.policy import PromptTooLong
from repairgym.errors import PatchError
from repairgym.files import content_key
from repairgym.harness.problem import CpuBudget, Problem, visible_tests_of
from repairgym.harness.testing.results import TestRun
from repairgym.inference.verifiers.interface import Abstention, Candidate, Memo, Scores, Verifier
from repairgym.languages.python.test_files import test_files
from repairgym.patches.changes import FileChange
from repairgym.verdict import TestResult

_FEWEST_FILES = 3

_REPRODUCTION_FILES = 3
_TEST_SECONDS, _RUN_SECONDS = 20, 120
_REPRODUCTION_PROMPT = """\
Below is an issue in a Python project. Write one pytest file that reproduces it: each test must fail on the \
code as it is now, and pass once the issue is fixed.

- Assert what the issue says should happen, through the project's interface, so that any correct fix passes.
- Import a name that does not exist yet inside the test function.
- Do not read or inspect the source code. Use no network, no clock and no randomness.

Give the whole file in one ```python block."""

_AUTHOR_ERRORS = ("ImportError", "ModuleNotFoundError", "AttributeError", "TypeError", "FileNotFoundError")
"""Raised by a test's own line, these are its author's mistake unless the issue mentions them."""
_FRAME = re.compile(r"^(\S.*?):\d+: in \S+\n(?: .*\n)*(?:E +(\w+)(.*))?", re.M)
_MISSING = re.compile(r"(?:cannot import name|No module named|has no attribute|keyword argument) '?([\w.]+)")


class RegressionVerifier(Verifier):
    """Scores 1 / (1 + broken tests), whatever the other candidates are."""

    def __init__(self, seconds: int = 30) -> None:
        """Let a patch's tests start only within `seconds` of processor time."""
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
                found = self._find_regressions(problem, patch)
                known[changes] = found if isinstance(found, Abstention) else 1 / (1 + len(found))
            return known[changes]

        return [score(candidate.patch) for candidate in candidates]

    def regressions(self, problem: Problem, patch: str) -> dict[str, TestResult]:
        """Find the tests that fail with the patch, pass without it, and fail with it again."""
        found = self._find_regressions(problem, patch)
        return {} if isinstance(found, Abstention) else found

    def _find_regressions(self, problem: Problem, patch: str) -> dict[str, TestResult] | Abstention:
        if not problem.source_changes(patch):
            return {}
        if not visible_tests_of(problem).places_tests_in_files:
            return _find_in_whole_suite(problem, patch)
        if not (paths := problem.related_tests(patch)[: self._files]):
            return Abstention("The repository has no tests that pytest runs.")
        run = visible_tests_of(problem).run_tests(patch, paths, budget=self._patched)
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
        """Run suspects again without the patch and with it, and return those that it breaks.

        Most tests that are flaky, or that depend on others, drop out here.
        """
        if not paths:
            return {}
        run_tests = partial(visible_tests_of(problem).run_tests, paths=paths, only=only)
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


def _find_in_whole_suite(problem: Problem, patch: str) -> dict[str, TestResult] | Abstention:
    unfixed = problem.run_tests()
    passing = [name for name, result in unfixed.tests.items() if result.passed]
    if unfixed.cut_short or not (passing and _is_trusted(unfixed)):
        return Abstention(f"The test suite does not run on the unfixed code: {unfixed.ending[-300:]}")
    broken: dict[str, TestResult] = {}
    for attempt in range(2):
        run = visible_tests_of(problem).run_tests(patch, attempt=attempt)
        results = {name: run.result_of(name) for name in passing}
        if not _is_trusted(run):
            cause = run.compile_error or f"The tests did not run properly.\n{run.ending}"
            results = dict.fromkeys(passing, TestResult("missing", cause))
        broken = {name: result for name, result in results.items() if not result.passed}
        if not (passing := list(broken)):
            break
    return broken


def _is_trusted(run: TestRun) -> bool:
    """Tell whether a run's canary failed as it must, or the time limit ended the run before the canary."""
    return run.is_trusted or (not run.canary and run.timed_out and bool(run.tests))


def _overlap(path: str, collector: str) -> bool:
    """Tell whether `collector` names the file, a class in it, or a folder above it."""
    return collector in ("", ".") or f"{path}/".startswith(f"{collector.partition('::')[0]}/")


@dataclass(frozen=True)
class _TestFile:
    path: str
    code: str
    ids: tuple[str, ...]
    """The tests in it that count."""


class ReproductionTests(Verifier):
    """Scores the share of model-written tests that pass, with equal weight for each file.

    Only tests that fail on the unfixed code count.
    """

    def __init__(self, llm: LLMClient) -> None:
        self._llm = llm
        self._written = Memo[list[_TestFile] | Abstention]()

    def score(self, problem: Problem, candidates: Sequence[Candidate]) -> Scores:
        files = self._written.get(problem, partial(self._write_all, problem))
        if isinstance(files, Abstention):
            return [files] * len(candidates)
        scores = {patch: _share_passed(problem, patch, files) for patch in {x.patch for x in candidates}}
        return [scores[candidate.patch] for candidate in candidates]

    def close(self) -> None:
        self._llm.close()

    def _write_all(self, problem: Problem) -> list[_TestFile] | Abstention:
        if problem.language != "python":
            return Abstention("Reproduction tests are written only for Python.")
        nearest = next(iter(files_by_relevance(problem.problem_statement, test_files(problem.files))), "")
        tries = self._llm.map(partial(self._write, problem, nearest), range(_REPRODUCTION_FILES))
        files = list({x.path: x for x in tries if isinstance(x, _TestFile)}.values())
        if not files:
            return Abstention(f"The model wrote no test that reproduces the issue: {tries[0]}")
        # Once more and all together, as they will run on a patch.
        again = _run(problem, "", files, attempt=1)
        files = [_TestFile(x.path, x.code, _failing(problem, again, x.ids)) for x in files]
        return [x for x in files if x.ids] or Abstention("The model's tests do not fail every time.")

    def _write(self, problem: Problem, nearest: str, number: int) -> _TestFile | str:
        """Ask the model for a file of tests, and return it or what was wrong with the last try."""
        kept = []

        def validate(answer: str) -> str | None:
            if flaw := flaw_in_test(answer):
                return flaw
            code = code_in(answer)
            path = posixpath.join(posixpath.dirname(nearest), f"test_issue_{content_key(code)[:8]}.py")
            run = _run(problem, "", [_TestFile(path, code, ())])
            # The project's own settings may name more files, whose tests may be failing already.
            run = replace(run, tests={x: y for x, y in run.tests.items() if x.startswith(f"{path}::")})
            if not (ids := _failing(problem, run, list(run.tests))):
                return _why_none_counts(run)
            kept.append(_TestFile(path, code, ids))
            return None

        def ask(max_chars: int) -> str:
            parts = [_REPRODUCTION_PROMPT, section("The issue", problem.problem_statement, max_chars // 2)]
            if nearest:
                example = problem.files[nearest].data.decode(errors="replace")
                parts.append(
                    section(f"{nearest}, for its style", example, min(3000, max_chars // 4), "python")
                )
            seed = self._llm.seed_for(problem.instance_id, "reproduction", number)
            return self._llm.ask_with_validation([user("\n\n".join(parts))], validate, seed=seed)

        try:
            self._llm.shrink_to_context(ask)
        except (NoUsableAnswer, PromptTooLong) as error:
            return str(error)
        return kept[-1]


def _run(problem: Problem, patch: str, files: Sequence[_TestFile], attempt: int = 0) -> TestRun:
    return visible_tests_of(problem).run_tests(
        patch,
        [file.path for file in files],
        extra_files={file.path: file.code for file in files},
        timeout=_RUN_SECONDS,
        test_timeout=_TEST_SECONDS,
        attempt=attempt,
    )


def _share_passed(problem: Problem, patch: str, files: Sequence[_TestFile]) -> float:
    with suppress(PatchError):
        if problem.source_changes(patch) and (run := _run(problem, patch, files)).is_trusted:
            passed = {name for name, result in run.tests.items() if result.passed}
            return sum(len(passed.intersection(file.ids)) / len(file.ids) for file in files) / len(files)
    return 0.0


def _failing(problem: Problem, run: TestRun, ids: Sequence[str]) -> tuple[str, ...]:
    results = {name: run.tests[name] for name in ids if name in run.tests and run.is_trusted}
    return tuple(
        name
        for name, result in results.items()
        if result.status in ("failed", "timeout")
        and not _is_own_fault(name, result, problem.problem_statement)
    )


def _is_own_fault(test_id: str, result: TestResult, statement: str) -> bool:
    frames = _FRAME.findall(result.message.partition("\n--- Captured")[0])
    path, kind, detail = next((frame for frame in reversed(frames) if frame[1]), ("", "", ""))
    if path != test_id.partition("::")[0]:
        return False
    if kind in ("NameError", "UnboundLocalError"):
        return True
    if kind not in _AUTHOR_ERRORS:
        return False
    missing = _MISSING.search(detail)
    name = missing[1].rpartition(".")[2] if missing else kind
    return not re.search(rf"\b{re.escape(name)}\b", statement)


def _why_none_counts(run: TestRun) -> str:
    messages = [x.message for x in (*run.collectors.values(), *run.tests.values()) if x.message]
    if not messages and any(result.passed for result in run.tests.values()):
        return "it passes on the code as it is now, so it does not reproduce the issue"
    output = section("What it gives", messages[0] if messages else run.ending, 2000)
    return f"it does not run, or fails by a mistake of its own\n\n{output}\n\nCorrect that"
