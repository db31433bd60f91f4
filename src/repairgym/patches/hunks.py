"""Reading one hunk, whose header may have the wrong counts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from repairgym.errors import PatchError

_HEADER = re.compile(r"@@ -([0-9]{1,12})(?:,([0-9]{1,12}))? \+[0-9]{1,12}(?:,([0-9]{1,12}))? @@")
_LIST_ITEM_OR_RULE = re.compile(r"- \S|-{3,}$|-- $")
_MAIL_SIGNATURE = "-- "
FENCES = ("```", "~~~")


@dataclass(frozen=True, slots=True)
class Hunk:
    """Lines before and after, context included, each with its line end."""

    start: int | None
    """Index of the first old line in the file; None if the header has no numbers."""
    old: list[str]
    new: list[str]
    leading_context: int
    trailing_context: int
    may_be_cut: bool
    """The patch ends amid this hunk's changes, short of the lines that its header promises."""


def starts_file(lines: Sequence[str], at: int) -> bool:
    """Whether a file's header begins here."""
    if lines[at].startswith("--- "):
        return at + 2 < len(lines) and lines[at + 1].startswith("+++ ") and lines[at + 2].startswith("@@")
    return lines[at].startswith("diff --git ")


def read_hunk(lines: Sequence[str], at: int, mended: list[str]) -> tuple[Hunk, int]:
    """The hunk whose header is `lines[at]`, and the index of the line after it."""
    header = _HEADER.match(lines[at])
    if lines[at].startswith("@@@"):
        raise PatchError(
            f"Patch line {at + 1}: a merge's combined diff cannot apply. Diff against one parent."
        )
    counts = (int(header[2] or 1), int(header[3] or 1)) if header else None
    end = _end_by_counts(lines, at + 1, *counts) if counts else None
    if end is None or not _nothing_follows(lines, end):
        end = _end_by_signs(lines, at + 1)
        _refuse_stray_changes(lines, end)
        mended.append("corrected a hunk's line counts" if header else "placed a hunk without line numbers")
    elif end < len(lines) and lines[end] not in ("", _MAIL_SIGNATURE):
        _refuse_stray_changes(lines, end)
    # Empty lines after the context may be a gap before prose that high counts took in.
    last = next(index for index in reversed(range(at, end)) if lines[index])
    if lines[last].startswith(" "):
        end = last + 1

    old: list[str] = []
    new: list[str] = []
    signs = []
    for index in range(at + 1, end):
        sign, text = lines[index][:1] or " ", lines[index][1:]
        if sign == "\\":
            continue
        if not (index + 1 < end and lines[index + 1].startswith("\\")):
            text += "\n"
        signs.append(sign)
        if sign != "+":
            old.append(text)
        if sign != "-":
            new.append(text)
    shape = "".join(signs)
    if not shape.strip():
        raise PatchError(f"Patch line {at + 1}: the hunk changes nothing. Begin changed lines with - or +.")
    # An empty range is numbered by the line before it.
    start = max(int(header[1]) - bool(old), 0) if header else None
    leading, trailing = len(shape) - len(shape.lstrip()), len(shape) - len(shape.rstrip())
    is_short = counts is not None and len(old) + len(new) < sum(counts)
    return Hunk(start, old, new, leading, trailing, is_short and not trailing and end == len(lines)), end


def _end_by_counts(lines: Sequence[str], at: int, old_left: int, new_left: int) -> int | None:
    has_context = False
    while old_left or new_left:
        sign = (lines[at][:1] or " ") if at < len(lines) else None
        if sign not in (" ", "-", "+", "\\"):
            return None
        has_context |= sign == " "
        old_left -= sign in (" ", "-")
        new_left -= sign in (" ", "+")
        if old_left < 0 or new_left < 0:
            return None
        at += 1
    # Counts one too high swallow the next file's header. A true hunk would end in context before an `@@`.
    if has_context and lines[at - 2].startswith("--- ") and starts_file(lines, at - 2):
        return None
    return at + 1 if at < len(lines) and lines[at].startswith("\\") else at


def _end_by_signs(lines: Sequence[str], at: int) -> int:
    """Where the run of hunk-like lines ends, without the empty lines at its end."""
    end = at
    while at < len(lines) and lines[at][:1] in " -+\\" and not starts_file(lines, at):
        at += 1
        if lines[at - 1]:
            end = at
    return end


def _nothing_follows(lines: Sequence[str], at: int) -> bool:
    """Whether hunk-like lines past the counted end are absent, or are plainly prose."""
    rest = lines[at : _end_by_signs(lines, at)]
    if not rest or rest == [_MAIL_SIGNATURE]:
        return True
    is_list = _LIST_ITEM_OR_RULE.match(next(filter(None, rest)))
    return not rest[0] and bool(is_list) and not any(map(_is_change, rest))


def _is_change(line: str) -> bool:
    return line.startswith(("+", "-")) and not _LIST_ITEM_OR_RULE.match(line)


def _refuse_stray_changes(lines: Sequence[str], end: int) -> None:
    """A line that lost its sign cuts a hunk short; dropping the rest would apply it in part."""
    for at in range(end, len(lines)):
        if lines[at].startswith(("@@", *FENCES)) or starts_file(lines, at):
            return
        if _is_change(lines[at]):
            culprit = next(index for index in range(end, at + 1) if lines[index])
            raise PatchError(
                f"Patch line {culprit + 1}: {lines[culprit][:80]!r} interrupts a hunk. "
                "Begin each of a hunk's lines with a space, - or +."
            )
