"""Finding the lines that a change to a file writes, and averaging a measure of them over files."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

from repairgym.languages.syntax import parse_leniently
from repairgym.patches.budget import Budget
from repairgym.patches.changes import FileChange
from repairgym.patches.lines import LINE_STEPS, TrimmedMatcher
from repairgym.patches.similarity import similarity

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_FILE_BYTES = 1 << 20
MAX_EXCESS_BYTES = 50_000
"""How much more than the fix a patch may add to a file, and still be compared."""


@dataclass(frozen=True)
class Excerpt:
    """Some lines of one version of a file."""

    path: str
    source: bytes = b""
    spans: Sequence[tuple[int, int]] = ()
    """Each line's range of bytes, in order."""

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.spans)

    def touches(self, start: int, end: int) -> bool:
        at = bisect_right(self.spans, start, key=lambda span: span[1])
        return at < len(self.spans) and self.spans[at][0] < end

    def nodes(self) -> Iterator["Node"]:
        """Those that lie at least partly on these lines, parents first. Of a comment, only the whole."""
        root = parse_leniently(self.path, self.source) if self.spans else None
        pending = [root] if root else []
        while pending:
            node = pending.pop()
            if self.touches(node.start_byte, node.end_byte):
                yield node
                pending += () if is_comment(node) else node.children

    @cached_property
    def lines(self) -> list[bytes]:
        """Those that hold code, without comments or indentation."""
        source = bytearray(self.source)
        for node in filter(is_comment, self.nodes()):
            source[node.start_byte : node.end_byte] = b" " * (node.end_byte - node.start_byte)
        return [line for start, end in self.spans if (line := bytes(source[start:end].strip()))]

    @cached_property
    def code(self) -> str:
        return b"\n".join(self.lines).decode(errors="replace")


Measure = Callable[[Excerpt, Excerpt], float | None]
"""From 0 to 1, for a patch's lines and the reference's. None if the reference's give nothing to compare."""


def is_comment(node: "Node") -> bool:
    return node.is_extra and not node.is_error


def harmonic_mean(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision > 0 and recall > 0 else 0.0


def closeness(predicted: Sequence[FileChange], reference: Sequence[FileChange], measure: Measure) -> float:
    """The mean over the files that either side changes. One that only one side changes scores 0 unread."""
    ours = {change.path: change for change in predicted if change.old != change.new}
    theirs = {change.path: change for change in reference if change.old != change.new}
    budget = Budget(LINE_STEPS)
    total = sum(_score(ours[x], theirs[x], measure, budget) for x in sorted(ours.keys() & theirs.keys()))
    return total / len(ours.keys() | theirs.keys()) if total else 0.0


def _score(ours: FileChange, theirs: FileChange, measure: Measure, budget: Budget) -> float:
    if ours == theirs:
        return 1.0
    added, removed = _added_and_removed(ours, budget)
    wanted, unwanted = _added_and_removed(theirs, Budget(LINE_STEPS))
    if added.size > MAX_EXCESS_BYTES + wanted.size:
        return 0.0
    # Deleting what the fix rewrites removes the feature, so deletions earn only where they are the fix.
    given, model = (added, wanted) if wanted.lines else (removed, unwanted)
    if not model.lines or (value := measure(given, model)) is None:
        return similarity([ours], [theirs])
    if given is removed:
        return value
    size = len(wanted.lines) + len(unwanted.lines)
    lost = (Counter(removed.lines) - Counter(unwanted.lines)).total()
    return value * size / (size + lost)


def _added_and_removed(change: FileChange, budget: Budget) -> tuple[Excerpt, Excerpt]:
    """A line that is only indented anew, as under a guard, is no change."""
    sources = [blob.data if blob else b"" for blob in (change.old, change.new)]
    if any(len(source) > MAX_FILE_BYTES or b"\0" in source for source in sources):
        return Excerpt(change.path), Excerpt(change.path)
    old, new = (source.split(b"\n") for source in sources)
    before, after = ([line.strip().decode("latin-1") for line in lines] for lines in (old, new))
    matcher = TrimmedMatcher(before, after, budget)
    edits = [edit for edit in matcher.get_opcodes() if edit[0] != "equal"]

    def excerpt(source: bytes, lines: list[bytes], ranges: list[range]) -> Excerpt:
        starts = [0, *accumulate(len(line) + 1 for line in lines)]
        rows = [row for rows in ranges for row in rows if lines[row].strip()]
        return Excerpt(change.path, source, [(starts[row], starts[row + 1] - 1) for row in rows])

    return (
        excerpt(sources[1], new, [range(*edit[3:]) for edit in edits]),
        excerpt(sources[0], old, [range(*edit[1:3]) for edit in edits]),
    )
