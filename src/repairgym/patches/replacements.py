"""A change to one file as replacements of unique text, the form that edit tools take."""

from collections.abc import Iterator
from itertools import accumulate

from repairgym.patches.budget import Budget
from repairgym.patches.lines import LINE_STEPS, TrimmedMatcher, split_lines

# Each replacement scans the whole file. Past this many characters in all, they merge into one.
_SCAN_LIMIT = 100_000_000
_EXHAUSTIVE_CONTEXT = 8


def unique_replacements(old: str, new: str) -> list[tuple[str, str]]:
    """Pairs (before, after) that turn `old` into `new` when applied in order.

    At its turn each `before` occurs exactly once, overlaps counted. It is whole lines: those that change,
    and as few neighbours as make it unique. It is empty only when `old` is.
    """
    if not old:
        return [("", new)] if new else []
    old_lines, new_lines = split_lines(old), split_lines(new)
    old_offsets, new_offsets = ([0, *accumulate(map(len, lines))] for lines in (old_lines, new_lines))
    opcodes = TrimmedMatcher(old_lines, new_lines, Budget(LINE_STEPS)).get_opcodes()
    blocks = [opcode[1:] for opcode in opcodes if opcode[0] != "equal"]
    if len(blocks) * (len(old) + len(new)) > _SCAN_LIMIT:
        blocks = [(blocks[0][0], blocks[-1][1], blocks[0][2], blocks[-1][3])]

    replacements = []
    for old_start, old_end, new_start, new_end in blocks:
        # By now the file is new above this block, and still old from it on.
        text = new[: new_offsets[new_start]] + old[old_offsets[old_start] :]
        removed = old[old_offsets[old_start] : old_offsets[old_end]]
        added = new[new_offsets[new_start] : new_offsets[new_end]]
        for above, below in _growing_contexts():
            head = "".join(new_lines[max(new_start - above, 0) : new_start])
            tail = "".join(old_lines[old_end : old_end + below])
            if occurs_once(head + removed + tail, text):
                replacements.append((head + removed + tail, head + added + tail))
                break
    return replacements


def occurs_once(part: str, text: str) -> bool:
    first = text.find(part)
    return first >= 0 and text.find(part, first + 1) < 0


def _growing_contexts() -> Iterator[tuple[int, int]]:
    """Lines above and below to try. In the end they span the file, which is unique."""
    for total in range(_EXHAUSTIVE_CONTEXT + 1):
        for below in range(total + 1):
            yield total - below, below
    size = _EXHAUSTIVE_CONTEXT
    while True:
        yield size, size
        size *= 2
