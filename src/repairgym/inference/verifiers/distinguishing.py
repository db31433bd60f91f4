"""S*'s selection (arXiv 2502.14382): group patches by what they print, and let the groups meet in pairs.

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
    PromptTooLong,
    code_in,
    flaw_in_code,
    section,
    user,
)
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
_TELLING_INPUT = f"""\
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
    """Scores a group's share of the judgements that it took part in, so scores depend on the set."""

    def __init__(self, asker: LLMClient) -> None:
        self._asker = asker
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
        self._asker.close()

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

        # The largest groups meet, each through its shortest patch.
        groups = sorted(by_outputs.values(), key=lambda group: -sum(weights[patch] for patch in group))
        points: dict[str, list[float]] = {group[0]: [] for group in groups[:_MOST_GROUPS]}
        pairs = list(itertools.combinations(sorted(points), 2))

        def meet(pair: tuple[str, str]) -> list[float]:
            return self._matches.get(problem, partial(self._meet, problem, inputs, *pair), *pair)

        for (first, second), won in zip(pairs, self._asker.map(meet, pairs), strict=True):
            points[first] += won
            points[second] += [1 - each for each in won]
        # Smaller groups are out. With an abstention they would tie with the winner, and the lot would decide.
        scores: dict[str, float | Abstention] = dict.fromkeys(weights, 0.0)
        for group in groups[:_MOST_GROUPS]:
            won = points[group[0]]
            score = sum(won) / len(won) if won else Abstention("The model gave no verdict.")
            scores |= dict.fromkeys(group, score)
        return scores

    def _write_inputs(self, problem: Problem) -> list[str]:
        def prompt(room: int) -> list[str]:
            return [_ANY_INPUT, section("The issue", problem.problem_statement, room // 2)]

        def write(number: int) -> str:
            return self._script(problem, prompt, partial(self._unsteadiness, problem, ""), number)

        return list(dict.fromkeys(filter(None, self._asker.map(write, range(_INPUTS)))))

    def _meet(self, problem: Problem, inputs: Sequence[str], first: str, second: str) -> list[float]:
        """What `first` wins of each judgement: 1, 0, or a half."""

        def prompt(room: int) -> list[str]:
            issue = section("The issue", problem.problem_statement, room // 4)
            patches = (section("A patch", patch, room // 4, "diff") for patch in (first, second))
            return [_TELLING_INPUT, issue, *patches]

        def differs(script: str) -> bool:
            return self._output(problem, first, script) != self._output(problem, second, script)

        def complaint(script: str) -> str | None:
            if differs(script):
                return self._unsteadiness(problem, first, script)
            output = section("The output", self._output(problem, first, script), 1000)
            return f"it prints the same with both patches\n\n{output}\n\nLook at where they differ"

        script = self._script(problem, prompt, complaint, first, second) or next(filter(differs, inputs))
        outputs = [self._output(problem, patch, script) for patch in (first, second)]
        # In both orders, since a model favours one place.
        forward, backward = (
            self._judge(problem, script, *outputs),
            self._judge(problem, script, *outputs[::-1]),
        )
        return [*forward, *(1 - won for won in backward)]

    def _judge(self, problem: Problem, script: str, output_a: str, output_b: str) -> list[float]:
        """What A wins, or nothing without a verdict. The judge sees no patch."""

        def ask(room: int) -> str:
            parts = [_JUDGE, section("The issue", problem.problem_statement, room // 3)]
            parts.append(section("The script", script, room // 5, "python"))
            parts += [section("Output A", output_a, room // 5), section("Output B", output_b, room // 5)]
            seed = self._asker.seed_for(problem.instance_id, script, output_a, output_b)
            return self._asker.ask([user("\n\n".join(parts))], seed=seed)

        with suppress(PromptTooLong):
            return [{"A": 1.0, "B": 0.0}.get(x, 0.5) for x in _VERDICT.findall(self._asker.fitting(ask))[-1:]]
        return []

    def _script(
        self,
        problem: Problem,
        prompt: Callable[[int], list[str]],
        complaint: Callable[[str], str | None],
        *occasion: object,
    ) -> str:
        """One that draws no complaint, or else an empty text."""

        def check(answer: str) -> str | None:
            script = code_in(answer, r"\bprint")
            return flaw_in_code(script) or complaint(script) if script else "there is no block that prints"

        def ask_with_validation(room: int) -> str:
            seed = self._asker.seed_for(problem.instance_id, "input", *occasion)
            return self._asker.ask_with_validation([user("\n\n".join(prompt(room)))], check, seed=seed)

        with suppress(NoUsableAnswer, PromptTooLong):
            return code_in(self._asker.fitting(ask_with_validation), r"\bprint")
        return ""

    def _output(self, problem: Problem, patch: str, script: str) -> str:
        return self._outputs.get(problem, partial(_run, problem, patch, script), patch, script)

    def _unsteadiness(self, problem: Problem, patch: str, script: str) -> str | None:
        is_steady = self._output(problem, patch, script) == _run(problem, patch, script)
        return None if is_steady else "its output differs from run to run"


def _source_patch(problem: Problem, patch: str) -> str | None:
    """None if it does not apply."""
    try:
        return write_diff(problem.source_changes(patch))
    except PatchError:
        return None


def _run(problem: Problem, patch: str, script: str) -> str:
    result = problem.run_script(patch, script, timeout=_SCRIPT_SECONDS)
    if result.stopped_by:  # How far it came is chance.
        return f"[Stopped at the limit on {result.stopped_by}.]"
    output = _WARNING_PLACE.sub(r"\1", _FRAMES.sub("", without_addresses(result.output)))
    return output + (f"[Exit code {result.exit_code}.]" if result.exit_code else "")
