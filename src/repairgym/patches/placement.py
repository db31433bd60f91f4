"""Finding where each hunk belongs in a file. Context must match exactly; only the position may differ."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from heapq import merge

from repairgym.errors import PatchError
from repairgym.patches.budget import Budget
from repairgym.patches.hunks import Hunk
from repairgym.patches.lines import split_lines

PLACEMENT_STEPS = 100_000_000
"""Line comparisons for one patch."""

# What trying one position costs, in line comparisons.
_TRY_STEPS = 50


def apply_hunks(
    text: str, hunks: Sequence[Hunk], *, is_original: bool, budget: Budget, mended: list[str]
) -> str:
    """`is_original` says that the patch is known to be made from this very text."""
    if 0 < text.count("\n") == text.count("\r\n") and _lack_carriage_returns(hunks):
        hunks = [replace(hunk, old=_with_crlf(hunk.old), new=_with_crlf(hunk.new)) for hunk in hunks]
        mended.append("matched the file's CRLF line ends")
    if all(hunk.start is not None for hunk in hunks):
        hunks = sorted(hunks, key=lambda hunk: hunk.start or 0)

    file = _File(split_lines(text), budget)
    result: list[str] = []
    done = 0
    for index, hunk in enumerate(hunks):
        if index and hunk == hunks[index - 1]:
            raise PatchError(f"{_describe(hunk)} is given twice. Remove one.")
        at = file.place(hunk, done, is_original)
        if hunk.may_be_cut and at + len(hunk.old) < len(file.lines):
            raise PatchError(f"{_describe(hunk)} is cut off before its end. Give the whole patch.")
        if hunk.start is not None and at != hunk.start:
            mended.append("moved a hunk to where its lines are")
        # Trailing context stays unconsumed, since the next hunk may share it.
        result += file.lines[done:at]
        result += hunk.new[: len(hunk.new) - hunk.trailing_context]
        done = at + len(hunk.old) - hunk.trailing_context
    result += file.lines[done:]
    if not all(line.endswith("\n") for line in result[:-1]):
        raise PatchError("a line without a newline would not be the last. Check the `\\ No newline` marks.")
    return "".join(result)


class _File:
    def __init__(self, lines: list[str], budget: Budget) -> None:
        self.lines = lines
        self.budget = budget

    def place(self, hunk: Hunk, floor: int, is_original: bool) -> int:
        """The index, `floor` or later, at which the hunk's old lines begin."""
        last = len(self.lines) - len(hunk.old)
        stated = hunk.start
        anchored = is_original or hunk.trailing_context or (stated == last and hunk.leading_context)
        if anchored and stated is not None and floor <= stated <= last and self.holds(hunk.old, stated):
            return stated

        near = floor if stated is None else stated
        if not hunk.old:
            if not floor <= near <= last or (stated is None and self.lines):
                raise PatchError(f"{_describe(hunk)} has no place in the file. Give it context lines.")
            at = near
        elif stated is not None and self.ends_file(hunk) and last >= floor:
            at = last
        else:
            matches = self.find(hunk.old, near, floor)
            at = next(matches, -1)
            if at < 0:
                raise self.mismatch(hunk, near)
            if stated is None and next(matches, None) is not None:
                raise PatchError(
                    f"{_describe(hunk)} fits in several places. Give line numbers or more context."
                )
        if self.looks_applied(hunk, at, near):
            raise _already_applied(hunk)
        return at

    def ends_file(self, hunk: Hunk) -> bool:
        """As in git, context before a change and none after it points to the end of the file."""
        last = len(self.lines) - len(hunk.old)
        return bool(hunk.leading_context) and not hunk.trailing_context and self.holds(hunk.old, last)

    def looks_applied(self, hunk: Hunk, at: int, near: int) -> bool:
        """Whether the new lines explain the file better than the old ones found at `at`."""
        if not hunk.old:
            return self.holds(hunk.new, at)
        # Additions at a hunk's edge leave its old lines in place, inside the new ones.
        growth = len(hunk.new) - len(hunk.old)
        if growth > 0 and (self.holds(hunk.new, at) or self.holds(hunk.new, at - growth)):
            return True
        if not hunk.new or hunk.start is None or at == near:
            return False
        for other in self.find(hunk.new, near, 0):
            if abs(other - near) >= abs(at - near):
                break
            if not at <= other <= at + len(hunk.old) - len(hunk.new):
                return True
        return False

    def holds(self, wanted: list[str], at: int) -> bool:
        if not self.budget.spend(_TRY_STEPS + len(wanted)):
            raise PatchError("the hunks take too long to place. Correct their line numbers.")
        return at >= 0 and self.lines[at : at + len(wanted)] == wanted

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for index, line in enumerate(self.lines):
            positions.setdefault(line, []).append(index)
        return positions

    def find(self, wanted: list[str], near: int, floor: int) -> Iterator[int]:
        """Where the lines occur, nearest first; as in git, the later place wins a tie."""
        rarest = min(range(len(wanted)), key=lambda index: len(self.positions.get(wanted[index], ())))
        places = self.positions.get(wanted[rarest], [])
        first = bisect_left(places, floor + rarest)
        middle = max(first, bisect_left(places, near + rarest))
        later = (places[index] - rarest for index in range(middle, len(places)))
        earlier = (places[index] - rarest for index in reversed(range(first, middle)))
        return (at for at in merge(later, earlier, key=lambda at: abs(at - near)) if self.holds(wanted, at))

    def mismatch(self, hunk: Hunk, near: int) -> PatchError:
        if next(self.find(hunk.old, near, 0), None) is not None:
            return PatchError(
                f"{_describe(hunk)} overlaps or precedes the one before. Merge or reorder them."
            )
        if hunk.new and next(self.find(hunk.new, near, 0), None) is not None:
            return _already_applied(hunk)
        absent = next((line for line in hunk.old if line not in self.positions), None)
        cause = f"the file has no line {absent[:120]!r}" if absent else "its lines are not in that order"
        return PatchError(f"{_describe(hunk)} does not match: {cause}. Copy the lines from the file exactly.")


def _describe(hunk: Hunk) -> str:
    return "a hunk" if hunk.start is None else f"the hunk at line {hunk.start + 1}"


def _already_applied(hunk: Hunk) -> PatchError:
    return PatchError(
        f"{_describe(hunk)} is already applied, or reversed. Diff from the original to the fix."
    )


def _lack_carriage_returns(hunks: Sequence[Hunk]) -> bool:
    """Whether the hunks cannot match a CRLF file as they are, and hold no CRLF of their own."""
    return any(line.endswith("\n") for hunk in hunks for line in hunk.old) and not any(
        line.endswith("\r\n") for hunk in hunks for line in hunk.old + hunk.new
    )


def _with_crlf(lines: list[str]) -> list[str]:
    return [line.replace("\n", "\r\n") for line in lines]
