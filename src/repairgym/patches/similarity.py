"""Computes SWE-RL's reward (arXiv 2502.18449): how closely a change's diff resembles the reference's."""

from collections.abc import Sequence

from repairgym.patches.changes import FileChange
from repairgym.patches.lines import LINE_STEPS, Budget, LineMatcher

_SEARCH_STEPS = 4_000_000_000
"""The most characters scanned for one score. It takes a few seconds, and real patches need far fewer."""

# What one turn of a Python loop costs, in characters scanned.
_TURN_STEPS = 1000
# Below this length a probe is nearly always found, and so rules nothing out.
_SHORTEST_PROBE = 4

MAX_FILE_BYTES = 16 * 2**20
_MAX_FILE_LINES = 500_000


def ratio(a: str, b: str) -> float:
    """Compute `SequenceMatcher(None, a, b, autojunk=False).ratio()`, or less if that costs too much."""
    return ratio_within(a, b, Budget(_SEARCH_STEPS))


def ratio_within(a: str, b: str, budget: Budget) -> float:
    """Compute difflib's ratio with `str.find`, in place of a table of every pair of characters.

    Only blocks that difflib counts are counted, so running out of budget can only lower the result.
    """
    if a == b:
        return 1.0
    matched = 0
    pending = [(a, b, min(len(a), len(b)))]
    while pending:
        a_part, b_part, at_most = pending.pop()
        a_start, size = _longest_match(a_part, b_part, at_most, budget)
        if size:
            matched += size
            b_start = b_part.find(a_part[a_start : a_start + size])
            a_end, b_end = a_start + size, b_start + size
            if a_end < len(a_part) and b_end < len(b_part):
                pending.append((a_part[a_end:], b_part[b_end:], size))
            # An equally long match further left would have won the tie.
            if a_start and b_start and size > 1:
                pending.append((a_part[:a_start], b_part[:b_start], size - 1))
    return 2.0 * matched / (len(a) + len(b))


def _longest_match(a: str, b: str, at_most: int, budget: Budget) -> tuple[int, int]:
    """Find the start and size of the first longest part of `a` in `b`. Past the budget, the size is 0."""
    a_size, b_size = len(a), len(b)
    if not budget.spend(_TURN_STEPS + (a_size + b_size) // 8):
        return 0, 0
    if at_most > b_size:
        at_most = b_size
    turn_cost = b_size + _TURN_STEPS
    turns = allowed_turns = budget.left // turn_cost
    best_start = best = start = 0
    probe = _SHORTEST_PROBE
    # Only a window one longer than the best match so far can beat it.
    while (end := start + best + 1) <= a_size and best < at_most:
        if not turns:
            best = 0
            break
        turns -= 1
        if probe <= best:
            # If the window's tail is not in b, neither is any later window that still holds that tail.
            if a[end - probe : end] in b:
                probe *= 2
            else:
                start = end - probe + 1
                if probe > _SHORTEST_PROBE:
                    probe = probe * 3 // 4
        elif (found := b.find(a[start:end])) < 0:
            start += 1
            probe = best // 2 if best > 2 * _SHORTEST_PROBE else _SHORTEST_PROBE
        else:
            best_start = start
            best += 1
            if end < a_size and b.startswith(a[end], found + best):  # Most matches go no further.
                best += 1 + _common_length(a, end + 1, b, found + best + 1)
    budget.spend((allowed_turns - turns) * turn_cost)
    return best_start, best


def _common_length(a: str, a_start: int, b: str, b_start: int) -> int:
    length, step = 0, 1
    most = len(a) - a_start
    growing = True  # Steps double until one fails, and then only halve.
    while step:
        if length + step <= most and b.startswith(
            a[a_start + length : a_start + length + step], b_start + length
        ):
            length += step
            step = step * 2 if growing else step // 2
        else:
            growing = False
            step //= 2
    return length


def similarity(predicted: Sequence[FileChange], reference: Sequence[FileChange]) -> float:
    """Average difflib's ratio between the two diffs, over the files that either side changes.

    A file scores 1 if both sides change it identically, and 0 if only one changes it. A file with no lines to
    compare (binary, empty, or changed only in mode or line ends) scores either 1 or 0. Work is bounded by a
    count of steps. Past it, the score can fall short of difflib's but never exceed it.
    """
    ours = {change.path: change for change in predicted if change.old != change.new}
    theirs = {change.path: change for change in reference if change.old != change.new}
    line_budget, search_budget = Budget(LINE_STEPS), Budget(_SEARCH_STEPS)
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
    """Write the hunks of `difflib.unified_diff`, or nothing if they cost too much to find."""
    sides = [blob.data if blob else b"" for blob in (change.old, change.new)]
    if any(len(data) > MAX_FILE_BYTES or b"\0" in data for data in sides):
        return ""
    old, new = (data.decode(errors="surrogateescape").splitlines() for data in sides)
    if max(len(old), len(new)) > _MAX_FILE_LINES or not budget.spend(len(old) + len(new)):
        return ""
    matcher = LineMatcher(old, new, budget)
    text = "\n".join(line for header, lines in matcher.hunks() for line in (header, *lines))
    # Coarse hunks hold unchanged lines, which would make unlike changes look alike.
    return text if matcher.exact else ""
