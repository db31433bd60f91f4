"""SWE-RL's reward (arXiv 2502.18449): how closely a change's diff resembles the reference's."""

from collections.abc import Sequence

from repairgym.patches.budget import Budget
from repairgym.patches.changes import FileChange
from repairgym.patches.lines import LINE_STEPS, LineMatcher
from repairgym.patches.matching import SEARCH_STEPS, ratio, ratio_within

__all__ = ["ratio", "similarity"]

MAX_FILE_BYTES = 16 * 2**20
MAX_FILE_LINES = 500_000


def similarity(predicted: Sequence[FileChange], reference: Sequence[FileChange]) -> float:
    """The mean, over the files that either side changes, of difflib's ratio between the two diffs.

    A file scores 1 if both sides change it identically, and 0 if only one changes it. So does one
    with no lines to compare (binary, empty, or changed only in mode or line ends): 1 or 0.
    Work is bounded by a count of steps. Past it the score can fall short of difflib's, never exceed it.
    """
    ours = {change.path: change for change in predicted if change.old != change.new}
    theirs = {change.path: change for change in reference if change.old != change.new}
    line_budget, search_budget = Budget(LINE_STEPS), Budget(SEARCH_STEPS)
    total = 0.0
    for path in sorted(ours.keys() & theirs.keys()):
        if ours[path] == theirs[path]:
            total += 1.0
        elif (wanted := _diff_text(theirs[path], line_budget)) and (
            given := _diff_text(ours[path], line_budget)
        ):
            total += ratio_within(given, wanted, search_budget)
    return total / len(ours.keys() | theirs.keys()) if total else 0.0


def _diff_text(change: FileChange, budget: Budget) -> str:
    """The hunks of `difflib.unified_diff`; empty where there are none or they cost too much."""
    sides = [blob.data if blob else b"" for blob in (change.old, change.new)]
    if any(len(data) > MAX_FILE_BYTES or b"\0" in data for data in sides):
        return ""
    old, new = (data.decode(errors="surrogateescape").splitlines() for data in sides)
    if max(len(old), len(new)) > MAX_FILE_LINES or not budget.spend(len(old) + len(new)):
        return ""
    matcher = LineMatcher(old, new, budget)
    text = "\n".join(line for header, lines in matcher.hunks() for line in (header, *lines))
    # Coarse hunks hold unchanged lines, which would make unlike changes look alike.
    return text if matcher.exact else ""
