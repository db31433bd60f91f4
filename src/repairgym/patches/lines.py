"""Compares two lists of lines within a budget of steps, so that every machine gives the same result."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import Match, SequenceMatcher
from itertools import accumulate

CONTEXT_LINES = 3
LINE_STEPS = 10_000_000
"""The most line comparisons for one patch. It takes a few seconds, and real patches need far fewer."""

_LINE = re.compile(r"[^\n]*\n|[^\n]+")


@dataclass(slots=True)
class Budget:
    """Limits work by counting steps. A limit in seconds would give each machine another result."""

    left: int

    def spend(self, cost: int) -> bool:
        """Take `cost` if that much is left."""
        if cost > self.left:
            return False
        self.left -= cost
        return True


def split_lines(text: str) -> list[str]:
    """Split text into lines that keep their ends. As in git, only a line feed ends a line."""
    return _LINE.findall(text)


class LineMatcher(SequenceMatcher[str]):
    """Matches lines as difflib does, except that a stretch too costly to search counts as replaced."""

    b2j: dict[str, list[int]]

    def __init__(self, old: Sequence[str], new: Sequence[str], budget: Budget) -> None:
        super().__init__(None, old, new)
        self.exact = True
        self._old, self._new, self._budget = old, new, budget
        self._steps_before = [0, *accumulate(1 + len(self.b2j.get(line, ())) for line in old)]

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        if self._budget.spend(self._steps_before[-1 if ahi is None else ahi] - self._steps_before[alo]):
            return super().find_longest_match(alo, ahi, blo, bhi)
        self.exact = False
        return Match(alo, blo, 0)

    def hunks(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each hunk's header, and its lines with their leading signs."""
        for group in self.get_grouped_opcodes(CONTEXT_LINES):
            lines = []
            for tag, old_start, old_end, new_start, new_end in group:
                lines += [(" " if tag == "equal" else "-") + line for line in self._old[old_start:old_end]]
                if tag != "equal":
                    lines += ["+" + line for line in self._new[new_start:new_end]]
            yield f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@", lines


class TrimmedMatcher(LineMatcher):
    """Skips the common head and tail. Its hunks are quicker and tighter, but not always difflib's."""

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        old, new = self._old, self._new
        ahi, bhi = len(old) if ahi is None else ahi, len(new) if bhi is None else bhi
        most, size = min(ahi - alo, bhi - blo), 0
        while size < most and old[alo + size] == new[blo + size]:
            size += 1
        if size:
            return Match(alo, blo, size)
        while size < most and old[ahi - size - 1] == new[bhi - size - 1]:
            size += 1
        if size:
            return Match(ahi - size, bhi - size, size)
        return super().find_longest_match(alo, ahi, blo, bhi)


def _span(start: int, end: int) -> str:
    if end - start == 1:
        return str(end)
    return f"{start + 1 if end > start else start},{end - start}"
