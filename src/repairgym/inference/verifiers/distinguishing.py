"""Implements S*'s selection (arXiv 2502.14382): patches are grouped by output, and groups compared in pairs.

For a repository, an input is a short script that uses it.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from repairgym.agents.llm import (
    LLMClient,
    NoUsableAnswer,
    code_in,
    flaw_in_code,
    section,
    user,
)
from repairgym.agents.policy import PromptTooLong
from repairgym.errors import PatchError
from repairgym.harness.problem import Problem
from repairgym.inference.verifiers.interface import Abstention, Candidate, Memo, Scores, Verifier
from repairgym.languages.python.pytest_runner import without_addresses
from repairgym.patches.diff import write_diff

_INPUTS = 3
_MOST_GROUPS = 6
_SCRIPT_SECONDS = 20
_RULES = """\
Print what the project returns or raises, and assert nothing. Do not read or inspect the source code. Use no \
network, no clock and no randomness.

Give the whole script in one ```python block."""
_ANY_INPUT = f"""\
Below is an issue in a Python project. Write a short script that uses the project on the issue's case, and \
on a few cases near it that a careless fix would get wrong. {_RULES}"""
_DISTINGUISHING_INPUT = f"""\
Below are an issue in a Python project and two patches for it. Write a short script that uses the project \
and prints something else with the one patch than with the other. {_RULES}"""
_JUDGE = """\
Below are an issue in a Python project, a script, and what it printed with two different patches. Which \
output is right, going by the issue? End with one of these lines:

Answer: A
Answer: B
Answer: neither is better"""
_VERDICT = re.compile(r"(?i:answer)\W*(?:(?i:output)\W*)?(A\b|B\b|(?i:neither))")
# Two patches with the same behaviour differ in where their lines are.
_FRAMES = re.compile(r'^  File ".*", line \d+.*\n(?:    .*\n|  \[Previous line .*\n)*', re.M)
_WARNING_PLACE = re.compile(r"^\S+\.py:\d+: (?=\w*Warning)(.*\n)(?:  .*\n)?", re.M)


class DistinguishingInputs(Verifier):
    """Scores a patch by the share of comparisons that its group won, so scores depend on the set."""

    def __init__(self, llm: LLMClient) -> None:
        self._llm = llm
        self._inputs, self._outputs = Memo[list[str]](), Memo[str]()
        self._matches = Memo[list[float]]()

    def score(self, problem: Problem, candidates: Sequence[Candidate]) -> Scores:
        patches = [_source_patch(problem, candidate.patch) for candidate in candidates]
        weights = Counter[str]()
        for patch, candidate in zip(patches, candidates, strict=True):
            if patch is not None:
                weights[patch] += candidate.count
        scores = self._scores(problem, weights)
        return [0.0 if patch is None else scores[patch] for patch in patches]

    def close(self) -> None:
        self._llm.close()

    def _scores(self, problem: Problem, weights: Counter[str]) -> dict[str, float | Abstention]:
        def abstaining(reason: str) -> dict[str, float | Abstention]:
            return dict.fromkeys(weights, Abstention(reason))

        if len(weights) < 2:
            return abstaining("There is no other patch to compare it with.")
        if problem.language != "python":
            return abstaining("Inputs are written only for Python.")
        if not (inputs := self._inputs.get(problem, partial(self._write_inputs, problem))):
            return abstaining("The model wrote no usable input.")
        by_outputs: dict[tuple[str, ...], list[str]] = {}
        for patch in sorted(weights, key=lambda patch: (len(patch), patch)):
            by_outputs.setdefault(tuple(self._output(problem, patch, x) for x in inputs), []).append(patch)
        if len(by_outputs) < 2:
            return abstaining("Every patch gives the same output.")

        # The largest groups are compared, each through its shortest patch.
        groups = sorted(by_outputs.values(), key=lambda group: -sum(weights[patch] for patch in group))
        points: dict[str, list[float]] = {group[0]: [] for group in groups[:_MOST_GROUPS]}
        pairs = list(itertools.combinations(sorted(points), 2))

        def compare(pair: tuple[str, str]) -> list[float]:
            return self._matches.get(problem, partial(self._compare_pair, problem, inputs, *pair), *pair)

        for (first, second), won in zip(pairs, self._llm.map(compare, pairs), strict=True):
            points[first] += won
            points[second] += [1 - each for each in won]
        # Smaller groups score 0. With an abstention they would tie with the winner.
        scores: dict[str, float | Abstention] = dict.fromkeys(weights, 0.0)
        for group in groups[:_MOST_GROUPS]:
            won = points[group[0]]
            score = sum(won) / len(won) if won else Abstention("The model gave no verdict.")
            scores |= dict.fromkeys(group, score)
        return scores

    def _write_inputs(self, problem: Problem) -> list[str]:
        def prompt(max_chars: int) -> list[str]:
            return [_ANY_INPUT, section("The issue", problem.problem_statement, max_chars // 2)]

        def write(number: int) -> str:
            return self._script(problem, prompt, partial(self._check_deterministic, problem, ""), number)

        return list(dict.fromkeys(filter(None, self._llm.map(write, range(_INPUTS)))))

    def _compare_pair(self, problem: Problem, inputs: Sequence[str], first: str, second: str) -> list[float]:
        """Compare two patches, and return the points of `first` in each judgement: 1, 0 or 0.5."""

        def prompt(max_chars: int) -> list[str]:
            issue = section("The issue", problem.problem_statement, max_chars // 4)
            patches = (section("A patch", patch, max_chars // 4, "diff") for patch in (first, second))
            return [_DISTINGUISHING_INPUT, issue, *patches]

        def differs(script: str) -> bool:
            return self._output(problem, first, script) != self._output(problem, second, script)

        def validate(script: str) -> str | None:
            if differs(script):
                return self._check_deterministic(problem, first, script)
            output = section("The output", self._output(problem, first, script), 1000)
            return f"it prints the same with both patches\n\n{output}\n\nLook at where they differ"

        script = self._script(problem, prompt, validate, first, second) or next(filter(differs, inputs))
        outputs = [self._output(problem, patch, script) for patch in (first, second)]
        # The judge is asked in both orders, since models have a position bias.
        forward, backward = (
            self._judge(problem, script, *outputs),
            self._judge(problem, script, *outputs[::-1]),
        )
        return [*forward, *(1 - won for won in backward)]

    def _judge(self, problem: Problem, script: str, output_a: str, output_b: str) -> list[float]:
        """Ask which output is right, without showing a patch. Return A's points, if any verdict."""

        def ask(max_chars: int) -> str:
            parts = [_JUDGE, section("The issue", problem.problem_statement, max_chars // 3)]
            parts.append(section("The script", script, max_chars // 5, "python"))
            parts += [
                section("Output A", output_a, max_chars // 5),
                section("Output B", output_b, max_chars // 5),
            ]
            seed = self._llm.seed_for(problem.instance_id, script, output_a, output_b)
            return self._llm.ask([user("\n\n".join(parts))], seed=seed)

        with suppress(PromptTooLong):
            return [
                {"A": 1.0, "B": 0.0}.get(x, 0.5)
                for x in _VERDICT.findall(self._llm.shrink_to_context(ask))[-1:]
            ]
        return []

    def _script(
        self,
        problem: Problem,
        prompt: Callable[[int], list[str]],
        validate: Callable[[str], str | None],
        *seed_parts: object,
    ) -> str:
        """Ask for a script that `validate` accepts, or return "" if the model writes none."""

        def check(answer: str) -> str | None:
            script = code_in(answer, r"\bprint")
            return flaw_in_code(script) or validate(script) if script else "there is no block that prints"

        def ask(max_chars: int) -> str:
            seed = self._llm.seed_for(problem.instance_id, "input", *seed_parts)
            return self._llm.ask_with_validation([user("\n\n".join(prompt(max_chars)))], check, seed=seed)

        with suppress(NoUsableAnswer, PromptTooLong):
            return code_in(self._llm.shrink_to_context(ask), r"\bprint")
        return ""

    def _output(self, problem: Problem, patch: str, script: str) -> str:
        return self._outputs.get(problem, partial(_run, problem, patch, script), patch, script)

    def _check_deterministic(self, problem: Problem, patch: str, script: str) -> str | None:
        is_same = self._output(problem, patch, script) == _run(problem, patch, script)
        return None if is_same else "its output differs from run to run"


def _source_patch(problem: Problem, patch: str) -> str | None:
    """Drop a patch's edits to tests, or return None if it does not apply."""
    try:
        return write_diff(problem.source_changes(patch))
    except PatchError:
        return None


def _run(problem: Problem, patch: str, script: str) -> str:
    result = problem.run_script(patch, script, timeout=_SCRIPT_SECONDS)
    if result.stopped_by:  # The partial output varies from run to run.
        return f"[Stopped at the limit on {result.stopped_by}.]"
    output = _WARNING_PLACE.sub(r"\1", _FRAMES.sub("", without_addresses(result.output)))
    return output + (f"[Exit code {result.exit_code}.]" if result.exit_code else "")
