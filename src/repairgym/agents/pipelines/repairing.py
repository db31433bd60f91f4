"""Sampling repairs of the located files as search/replace edits, and S*'s rounds of debugging."""

import itertools
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from repairgym.agents.asking import Asker, PromptTooLong
from repairgym.agents.prompting import section, user
from repairgym.agents.relevance import by_relevance
from repairgym.agents.verifiers.regression import RegressionVerifier
from repairgym.envs.patch_prompt import SYSTEM_PROMPT, shown_file, shown_issue, text_of
from repairgym.envs.tools.text import cut_middle
from repairgym.errors import PatchError
from repairgym.harness.problem import Problem
from repairgym.languages.syntax import outline
from repairgym.patches.diff import write_diff
from repairgym.patches.edits import apply_edits
from repairgym.trajectory import Message

_PIECE_LINES = 40
_GAP = "[... lines left out ...]"
_FAILURES_SHOWN = 3
_AGAIN = "Give all your edits again, corrected. They apply to the files as they were first shown."


class Repairer:
    """Threads may share it."""

    def __init__(self, problem: Problem, asker: Asker, paths: Sequence[str]) -> None:
        self._problem, self._asker = problem, asker
        self._texts = {path: text_of(problem.files[path]) or "" for path in paths}
        self._testing = threading.Lock()  # So that `workers` still bounds the test runs.

    def repair(self, number: int, debug_rounds: int) -> str:
        """A patch, or an empty text. Of its revisions, the last one that breaks the fewest visible tests."""
        seed = partial(self._asker.seed_for, "repair", number)
        answer = self._asker.fitting(partial(self._ask, [], seed(0)))
        best, fewest = "", None
        for revision in range(debug_rounds + 1):
            try:
                patch = self._patch_in(answer)
            except PatchError as error:
                feedback = f"Your edits do not apply: {error}"
            else:
                broken, feedback = self._try(patch) if debug_rounds else (0, "")
                if fewest is None or broken <= fewest:
                    best, fewest = patch, broken
            if not feedback or revision == debug_rounds:
                break
            # Only the latest try is shown, so that the prompt does not grow from round to round.
            sequel = [{"role": "assistant", "content": answer}, user(f"{feedback}\n\n{_AGAIN}")]
            with suppress(PromptTooLong):
                answer = self._asker.fitting(partial(self._ask, sequel, seed(revision + 1)))
        return best

    def _try(self, patch: str) -> tuple[int, str]:
        with self._testing:
            broken = RegressionVerifier().regressions(self._problem, patch)
        shown = [section(name, x.message, 1500) for name, x in list(broken.items())[:_FAILURES_SHOWN]]
        opening = f"Your edits break {len(broken)} of the repository's tests, which passed before."
        return len(broken), "\n\n".join([opening, *shown]) if broken else ""

    def _ask(self, sequel: Sequence[Message], seed: int, room: int) -> str:
        statement = self._problem.problem_statement
        parts = [shown_issue(cut_middle(statement, room // 3)), "Not every file below needs to change."]
        taken = len(SYSTEM_PROMPT) + sum(map(len, parts)) + sum(len(x["content"]) for x in sequel)
        texts = fitted(self._texts, statement, max(room - taken, room // 4))
        parts += itertools.starmap(shown_file, texts.items())
        system = {"role": "system", "content": SYSTEM_PROMPT}
        return self._asker.ask([system, user("\n\n".join(parts)), *sequel], seed=seed)

    def _patch_in(self, answer: str) -> str:
        """Only the edits matter here, so the tags that `Patch-v0` insists on may be missing."""
        edits = answer.rpartition("<solution>")[2].partition("</solution>")[0]
        response = f"<think>.</think><solution>\n{edits.replace('<think>', '')}\n</solution>"
        patch = write_diff(apply_edits(response, self._problem.files))
        self._problem.changes(patch)  # It may be more than a patch can hold.
        return patch


def fitted(texts: dict[str, str], statement: str, room: int) -> dict[str, str]:
    """Short files stay whole, and long ones share the characters that are left."""
    shown = dict(texts)
    for done, path in enumerate(sorted(texts, key=lambda path: len(texts[path]))):
        if len(texts[path]) > (share := room // (len(texts) - done)):
            shown[path] = _excerpt(path, texts[path], statement, share)
        room -= len(shown[path])
    return shown


def _excerpt(path: str, text: str, statement: str, room: int) -> str:
    """The definitions that share most words with the issue, in the file's order."""
    lines = text.split("\n")
    starts = sorted({0, len(lines), *(x.start - 1 for x in outline(path, text.encode()))})
    pieces = [
        "\n".join(lines[at : min(at + _PIECE_LINES, end)])
        for start, end in itertools.pairwise(starts)
        for at in range(start, end, _PIECE_LINES)
    ]
    chosen, room = set(), room - len(_GAP)
    for index in by_relevance(statement, dict(enumerate(pieces))):
        if (cost := len(pieces[index]) + len(_GAP) + 2) <= room:
            chosen.add(index)
            room -= cost
    runs = itertools.groupby(range(len(pieces)), chosen.__contains__)
    return "\n".join("\n".join(pieces[index] for index in run) if is_kept else _GAP for is_kept, run in runs)
