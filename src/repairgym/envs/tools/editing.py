"""Change part of a file and keep every other byte. Nothing here touches a sandbox."""

from collections import defaultdict, deque
from typing import NamedTuple

from repairgym.envs.tools.nearest import nearest_lines
from repairgym.envs.tools.text import TextFile, encoded
from repairgym.envs.workspace import ToolError
from repairgym.sandbox.protocol import MAX_FILE_BYTES

_MAX_REPLACEMENTS = 10_000
_MAX_PLACES_SHOWN = 5
_CONTEXT_LINES = 2


class Edit(NamedTuple):
    """A file's new bytes, and the reply to give once they are written."""

    data: bytes
    reply: str


def replace(file: TextFile, old: str, new: str, *, everywhere: bool = False) -> Edit:
    """Replace `old`. Its LFs match CRLFs too, unless it spells out a CR and so is taken literally."""
    if not old:
        raise ToolError("The text to replace is empty. Nothing was changed.")
    if old == new:
        raise ToolError("The old and the new text are the same. Nothing was changed.")
    adapt_endings = "\r" not in old and b"\r" in file.data
    content = file.data.replace(b"\r\n", b"\n") if adapt_endings else file.data
    try:
        target = encoded(old, file.encoding)
    except ToolError:
        raise _no_match(file, old) from None
    first = content.find(target)
    if first < 0:
        raise _no_match(file, old)
    if not everywhere and content.find(target, first + 1) >= 0:
        raise _several_matches(file, content, target)

    replacement = encoded(new, file.encoding)
    count = content.count(target) if everywhere else 1
    if count > _MAX_REPLACEMENTS or len(content) + count * (len(replacement) - len(target)) > MAX_FILE_BYTES:
        raise ToolError(f"Replacing {count} matches is too large an edit. Use the shell for it.")
    if adapt_endings:
        data = _replace_keeping_endings(file.data, content.split(target)[:-1], len(target), replacement)
    else:
        data = content.replace(target, replacement)
    summary = f"Edited {file.path}" + (f" in {count} places. The first:" if count > 1 else ":")
    return _finished(file, data, summary, content.count(b"\n", 0, first) + 1, new)


def insert(file: TextFile, after_line: int, text: str) -> Edit:
    """Add whole lines after a line; 0 is the top of the file."""
    if not 0 <= after_line <= file.line_count:
        raise ToolError(f"The line to insert after must be 0 to {file.line_count}. Nothing was changed.")
    offset = file.offset_of(after_line + 1)
    before, after = file.data[:offset], file.data[offset:]
    ending = _ending_at(file.data, max(0, offset - 1))
    lines = encoded(text, file.encoding).replace(b"\r\n", b"\n").removesuffix(b"\n").replace(b"\n", ending)
    lacks_final_newline = after_line > 0 and not before.endswith(b"\n")
    data = before + (ending + lines if lacks_final_newline else lines + ending) + after
    return _finished(file, data, f"Edited {file.path}:", after_line + 1, text)


def _finished(file: TextFile, data: bytes, summary: str, line: int, new: str) -> Edit:
    last = line + new.removesuffix("\n").count("\n")
    return Edit(data, f"{summary}\n{TextFile(file.path, data).excerpt(line, last, _CONTEXT_LINES)}")


def _replace_keeping_endings(data: bytes, gaps: list[bytes], length: int, replacement: bytes) -> bytes:
    """`gaps` hold what precedes each match, and `length` is a match's size, both with CRLF as LF."""
    pieces, position, line_end, ending = [], 0, -1, b"\n"
    for gap in gaps:
        start = _advance(data, position, len(gap))
        end = _advance(data, start, length)
        if start > line_end:
            ending = _ending_at(data, start)
            line_end = found if (found := data.find(b"\n", start)) >= 0 else len(data)
        pieces += [data[position:start], _with_endings_of(data[start:end], replacement, ending)]
        position = end
    return b"".join([*pieces, data[position:]])


def _advance(data: bytes, position: int, steps: int) -> int:
    """The offset `steps` bytes on, where a CRLF counts as one."""
    while steps:
        position, steps = position + steps, data.count(b"\r\n", position, position + steps + 1)
    return position


def _ending_at(data: bytes, offset: int) -> bytes:
    """The ending of the line at `offset`, or of the one before if it has none."""
    newline = data.find(b"\n", offset)
    if newline < 0:
        newline = data.rfind(b"\n")
    return b"\r\n" if newline > 0 and data[newline - 1] == ord("\r") else b"\n"


def _with_endings_of(original: bytes, replacement: bytes, ending: bytes) -> bytes:
    """Lines that stay keep their own ending. Others get that of the line whose place they take."""
    by_place: list[bytes] = []
    by_text: defaultdict[bytes, deque[bytes]] = defaultdict(deque)
    for line in original.split(b"\n")[:-1]:
        by_place.append(b"\r\n" if line.endswith(b"\r") else b"\n")
        by_text[line.removesuffix(b"\r")].append(by_place[-1])
    *lines, rest = replacement.replace(b"\r\n", b"\n").split(b"\n")
    pieces = []
    for place, line in enumerate(lines):
        if by_text.get(line):
            ending = by_text[line].popleft()
        elif place < len(by_place):
            ending = by_place[place]
        pieces.append(line + ending)
    return b"".join([*pieces, rest])


def _no_match(file: TextFile, old: str) -> ToolError:
    problem = f"The text to replace is not in {file.path}. Nothing was changed."
    place = nearest_lines(file, old)
    if place is None:
        return ToolError(f"{problem} Nothing like it was found; read the file again.")
    return ToolError(f"{problem} It must match exactly, whitespace too. Nearest:\n{file.excerpt(*place, 1)}")


def _several_matches(file: TextFile, content: bytes, target: bytes) -> ToolError:
    lines: list[int] = []
    offset = content.find(target)
    while offset >= 0 and len(lines) < _MAX_PLACES_SHOWN:
        lines.append(content.count(b"\n", 0, offset) + 1)
        offset = content.find(target, offset + 1)
    # `count` misses matches that overlap.
    count = max(content.count(target), len(lines))
    height = min(target.removesuffix(b"\n").count(b"\n"), 3)
    places = "\n--\n".join(file.excerpt(line, line + height, 1) for line in dict.fromkeys(lines))
    return ToolError(
        f"The text to replace occurs {count} times in {file.path}. Nothing was changed. "
        f"Add nearby lines to pick one{' (the first are shown)' if offset >= 0 else ''}:\n{places}"
    )
