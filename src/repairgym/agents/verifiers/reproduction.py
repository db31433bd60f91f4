"""Tests that a model writes from the issue. Only those count that fail on the unfixed code."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from repairgym.agents.asking import Asker, NoUsableAnswer, PromptTooLong
from repairgym.agents.prompting import code_in, flaw_in_test, section, user
from repairgym.agents.relevance import files_by_relevance
from repairgym.agents.verifiers.interface import Abstention, Candidate, Scores, Verifier
from repairgym.agents.verifiers.memo import Memo
from repairgym.errors import PatchError
from repairgym.files import content_key
from repairgym.harness.problem import Problem, trials_of
from repairgym.harness.testing.results import TestRun
from repairgym.languages.python.related_tests import test_files
from repairgym.verdict import TestResult

_FILES = 3
_TEST_SECONDS, _RUN_SECONDS = 20, 120
_PROMPT = """\
Below is an issue in a Python project. Write one pytest file that reproduces it: each test must fail on the \
code as it is now, and pass once the issue is fixed.

- Assert what the issue says should happen, through the project's interface, so that any correct fix passes.
- Import a name that does not exist yet inside the test function.
- Do not read or inspect the source code. Use no network, no clock and no randomness.

Give the whole file in one ```python block."""

_SLIPS = ("ImportError", "ModuleNotFoundError", "AttributeError", "TypeError", "FileNotFoundError")
"""Raised by a test's own line, these are its author's mistake unless the issue speaks of them."""
_FRAME = re.compile(r"^(\S.*?):\d+: in \S+\n(?: .*\n)*(?:E +(\w+)(.*))?", re.M)
_MISSING = re.compile(r"(?:cannot import name|No module named|has no attribute|keyword argument) '?([\w.]+)")


@dataclass(frozen=True)
class _TestFile:
    path: str
    code: str
    ids: tuple[str, ...]
    """The tests in it that count."""


class ReproductionTests(Verifier):
    """Scores the share of the tests that pass, with equal weight for each file of them."""

    def __init__(self, asker: Asker) -> None:
        self._asker = asker
        self._written = Memo[list[_TestFile] | Abstention]()

    def score(self, problem: Problem, candidates: Sequence[Candidate]) -> Scores:
        files = self._written.get(problem, partial(self._write_all, problem))
        if isinstance(files, Abstention):
            return [files] * len(candidates)
        scores = {patch: _share_passed(problem, patch, files) for patch in {x.patch for x in candidates}}
        return [scores[candidate.patch] for candidate in candidates]

    def close(self) -> None:
        self._asker.close()

    def _write_all(self, problem: Problem) -> list[_TestFile] | Abstention:
        if problem.language != "python":
            return Abstention("Reproduction tests are written only for Python.")
        nearest = next(iter(files_by_relevance(problem.problem_statement, test_files(problem.files))), "")
        tries = self._asker.map(partial(self._write, problem, nearest), range(_FILES))
        files = list({x.path: x for x in tries if isinstance(x, _TestFile)}.values())
        if not files:
            return Abstention(f"The model wrote no test that reproduces the issue: {tries[0]}")
        # Once more and all together, as they will run on a patch.
        again = _run(problem, "", files, attempt=1)
        files = [_TestFile(x.path, x.code, _failing(problem, again, x.ids)) for x in files]
        return [x for x in files if x.ids] or Abstention("The model's tests do not fail every time.")

    def _write(self, problem: Problem, nearest: str, number: int) -> _TestFile | str:
        """A file of tests, or what was wrong with the last try."""
        kept = []

        def complaint(answer: str) -> str | None:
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

        def converse(room: int) -> str:
            parts = [_PROMPT, section("The issue", problem.problem_statement, room // 2)]
            if nearest:
                example = problem.files[nearest].data.decode(errors="replace")
                parts.append(section(f"{nearest}, for its style", example, min(3000, room // 4), "python"))
            seed = self._asker.seed_for(problem.instance_id, "reproduction", number)
            return self._asker.converse([user("\n\n".join(parts))], complaint, seed=seed)

        try:
            self._asker.fitting(converse)
        except (NoUsableAnswer, PromptTooLong) as error:
            return str(error)
        return kept[-1]


def _run(problem: Problem, patch: str, files: Sequence[_TestFile], attempt: int = 0) -> TestRun:
    return trials_of(problem).run_tests(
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
    if kind not in _SLIPS:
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
