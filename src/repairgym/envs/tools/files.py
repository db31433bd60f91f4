"""Shows and edits text files for the tools, and keeps every byte that an edit does not name.

Lines end at LF, as they do for grep and git. Only `TextFile.load` touches a sandbox.
"""

import codecs
import heapq
import operator
import re
from collections import defaultdict, deque
from functools import cached_property
from typing import NamedTuple

from repairgym.envs.tools.tool import ToolError, Workspace
from repairgym.languages import syntax
from repairgym.patches.edits import text_encoding
from repairgym.sandbox.protocol import MAX_FILE_BYTES

MAX_LINES = 500
MAX_BYTES = 20_000
_MAX_PATH_CHARS = 4096
_CHUNK_BYTES = 1 << 16
_BINARY_PROBE_BYTES = 8000
_FALLBACK_ENCODING = "latin-1"
"""How bytes that are not UTF-8 are read. It gives every byte a character."""
_STRAY_BYTES = {0xDC00 + byte: bytes([byte]).decode(_FALLBACK_ENCODING) for byte in range(0x80, 0x100)}
_UNPASSABLE = re.compile("[\0\ud800-\udfff]")
# Formatting line numbers is otherwise the largest cost of a read.
_LABELS = [f"{number}\t" for number in range(4 * MAX_LINES)]

_MAX_FILE_BYTES = 2 << 20
_MAX_FILE_LINES = 30_000
_MAX_WANTED_LINES = 30
_MAX_LINE_CHARS = 200
_ANCHORS = 3
_PROBES_PER_ANCHOR = 16
_CANDIDATES_PER_ANCHOR = 12
_MIN_SIMILARITY = 0.15

_MAX_REPLACEMENTS = 10_000
_MAX_PLACES_SHOWN = 5
_CONTEXT_LINES = 2

_MAX_PARSED_BYTES = 2 << 20
_MAX_SUGGESTIONS = 40


class TextFile:
    """A text file's bytes. One encoding holds for the whole file, so that an edit can be written back."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.data = data

    @classmethod
    def load(cls, workspace: Workspace, path: str) -> "TextFile":
        path = checked_path(path)
        data = workspace.sandbox.read(path)
        if data.find(b"\0", 0, _BINARY_PROBE_BYTES) >= 0:
            raise ToolError(f"{path} is a binary file of {len(data)} bytes. Use the shell for it.")
        return cls(path, data)

    @cached_property
    def encoding(self) -> str:
        return text_encoding(self.data)

    @cached_property
    def line_count(self) -> int:
        return self.data.count(b"\n") + (self.data[-1:] not in (b"", b"\n"))

    def offset_of(self, line: int) -> int:
        """Find where a line starts, after any byte order mark. A missing line starts at the end."""
        data, offset, to_skip = self.data, 0, line - 1
        if to_skip == 0:
            return len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
        # By chunks, so that a huge file is never split into a huge list.
        while offset < len(data):
            chunk = data[offset : offset + _CHUNK_BYTES]
            pieces = chunk.split(b"\n", to_skip)
            to_skip -= len(pieces) - 1
            offset += len(chunk)
            if to_skip == 0:
                return offset - len(pieces[-1])
        return len(data)

    def numbered(self, start: int, end: int, max_bytes: int = MAX_BYTES) -> list[str]:
        """Number the lines from `start` to `end`, as many as the limits allow but at least one."""
        offset = self.offset_of(start)
        window = self.data[offset : offset + max_bytes]
        if offset + max_bytes < len(self.data):
            if b"\n" not in window:
                return [f"{start}\t{window.decode(self.encoding, 'ignore')}[... rest of the line omitted]"]
            window = window[: window.rindex(b"\n") + 1]
        text = window.decode(self.encoding)
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        count = min(end - start + 1, MAX_LINES)
        lines = text.removesuffix("\n").split("\n", count)[:count]
        if start + count <= len(_LABELS):
            return list(map(operator.add, _LABELS[start : start + count], lines))
        return [f"{number}\t{line}" for number, line in enumerate(lines, start)]

    def excerpt(self, start: int, end: int, context: int) -> str:
        """Number a few lines around a range, to show what an edit found or did."""
        last = min(end + context, self.line_count)
        first = max(1, min(start - context, last))
        lines = self.numbered(first, min(last, first + 29), max_bytes=2000) if last else []
        return "\n".join([*lines, "..."] if first + len(lines) <= last else lines)


def decode_mixed(data: bytes) -> str:
    """Decode text that may come from files of several encodings, falling back byte by byte."""
    return data.decode(errors="surrogateescape").translate(_STRAY_BYTES)


OMISSION = re.compile(r"\n\[\.\.\. \d+ characters omitted \.\.\.\]\n")
"""What `cut_middle` leaves in place of the middle."""


def cut_middle(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    kept = (limit - 50) // 2
    return f"{text[:kept]}\n[... {len(text) - 2 * kept} characters omitted ...]\n{text[-kept:]}"


def encoded(text: str, encoding: str) -> bytes:
    """Encode text for a file. Surrogates stand for raw bytes, as in Python's file names."""
    try:
        return text.encode(encoding, "surrogateescape")
    except UnicodeEncodeError as error:
        raise ToolError(
            f"{error.object[error.start]!r} cannot be stored in a {encoding} file. Nothing was changed."
        ) from None


def checked_text(name: str, text: str) -> str:
    """Return `text`, or raise `ToolError` if a program cannot take it as an argument."""
    if found := _UNPASSABLE.search(text):
        raise ToolError(f"{name} holds {found[0]!r}, which cannot be passed to a program.")
    return text


def checked_path(path: str) -> str:
    path = path.strip("\r\n")
    if not 0 < len(path) <= _MAX_PATH_CHARS:
        raise ToolError("path is empty or too long. Give a path such as src/module.py.")
    return checked_text("path", path)


def _nearest_lines(file: TextFile, text: str) -> tuple[int, int] | None:
    """Find the first and last line of the passage most like `text`, or None if none is alike.

    The longest lines of `text` propose places, and shared trigrams choose among those. The work is bounded.
    """
    lines = _bare_lines(file.data[:_MAX_FILE_BYTES].decode(file.encoding, "ignore"), _MAX_FILE_LINES)
    wanted = _bare_lines(text.strip(), _MAX_WANTED_LINES)
    starts: set[int] = set()
    for anchor in heapq.nlargest(_ANCHORS, range(len(wanted)), key=lambda index: len(wanted[index])):
        trigrams = sorted(_trigrams(wanted[anchor]))
        probes = trigrams[:: len(trigrams) // _PROBES_PER_ANCHOR + 1]
        size = len(wanted[anchor])
        scores = [(sum(map(line.__contains__, probes)), -abs(len(line) - size)) for line in lines]
        best = heapq.nlargest(_CANDIDATES_PER_ANCHOR, range(len(lines)), key=scores.__getitem__)
        starts.update(max(0, index - anchor) for index in best)
    wanted_trigrams = _trigrams("\n".join(wanted))

    def similarity(start: int) -> float:
        trigrams = _trigrams("\n".join(lines[start : start + len(wanted)]))
        shared = len(trigrams & wanted_trigrams)
        # Mostly how much of `text` is there, since it may be a small part of a line.
        return shared / (len(wanted_trigrams) + 0.1 * (len(trigrams) - shared) + 1)

    start = max(sorted(starts), key=similarity)
    return (start + 1, start + len(wanted)) if similarity(start) >= _MIN_SIMILARITY else None


def _bare_lines(text: str, limit: int) -> list[str]:
    return [line.strip()[:_MAX_LINE_CHARS].lower() for line in text.split("\n", limit)[:limit]]


def _trigrams(text: str) -> set[str]:
    return {text[index : index + 3] for index in range(len(text) - 2)}


class Edit(NamedTuple):
    """A file's new bytes, and the reply to give once they are written."""

    data: bytes
    reply: str


def replace(file: TextFile, old: str, new: str, *, everywhere: bool = False) -> Edit:
    """Replace `old` with `new`. An LF in `old` also matches CRLF, unless `old` itself holds a CR."""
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
    """Insert whole lines after a line, where line 0 is the top of the file."""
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
    """Replace each match in `data`, and keep the file's own line endings.

    `gaps` holds what precedes each match, and `length` is a match's size. Both count a CRLF as an LF.
    """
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
    """Move `steps` bytes on from `position`, counting a CRLF as one."""
    while steps:
        position, steps = position + steps, data.count(b"\r\n", position, position + steps + 1)
    return position


def _ending_at(data: bytes, offset: int) -> bytes:
    """Return the ending of the line at `offset`, or of the line before if it has none."""
    newline = data.find(b"\n", offset)
    if newline < 0:
        newline = data.rfind(b"\n")
    return b"\r\n" if newline > 0 and data[newline - 1] == ord("\r") else b"\n"


def _with_endings_of(original: bytes, replacement: bytes, ending: bytes) -> bytes:
    """Give each new line the ending that it had in `original`, or that of the line it replaces."""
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
    place = _nearest_lines(file, old)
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


def show_lines(file: TextFile, start: int | None, end: int | None, *, how_to_go_on: str) -> str:
    """Show a range of numbered lines, where a negative `end` means the last line.

    If the range is cut short, `how_to_go_on` is formatted with the next `start` and shown to the model.
    """
    total = file.line_count
    if total == 0:
        return f"[{file.path} is empty.]"
    start = start or 1
    end = total if end is None or end < 0 else min(end, total)
    if not 1 <= start <= end:
        raise ToolError(f"{file.path} has lines 1 to {total}. Ask for a range within them, lowest first.")
    lines = file.numbered(start, end)
    last = start + len(lines) - 1
    if last < end:
        lines.append(f"[Lines {start}-{last} of {total}. For more, use {how_to_go_on.format(last + 1)}.]")
    return "\n".join(lines)


def show_symbol(file: TextFile, name: str) -> str:
    """Show every definition of `name`. Those past the size limit are only listed by their lines."""
    source = _parsable_source(file)
    symbols = syntax.find_symbols(file.path, source, name)
    if not symbols:
        names = list(dict.fromkeys(symbol.name for symbol in syntax.outline(file.path, source)))
        wanted = name.rpartition(".")[2].lower()
        names.sort(key=lambda known: wanted not in known.lower())
        listed = ", ".join(names[:_MAX_SUGGESTIONS]) + (", ..." if len(names) > _MAX_SUGGESTIONS else "")
        raise ToolError(f"{file.path} does not define {name[:100]!r}. It defines: {listed or 'nothing'}.")
    parts: list[str] = []
    for index, symbol in enumerate(symbols):
        part = show_lines(file, symbol.start, symbol.end, how_to_go_on=f"start={{}}, end={symbol.end}")
        if parts and (index == _MAX_SUGGESTIONS or sum(map(len, parts)) + len(part) > MAX_BYTES):
            places = ", ".join(f"{other.start}-{other.end}" for other in symbols[index:][:_MAX_SUGGESTIONS])
            parts.append(f"[{len(symbols) - index} more not shown, at lines {places}.]")
            break
        parts.append(part)
    return "\n\n".join(parts)


def show_outline(file: TextFile) -> str:
    """List a file's definitions, one a line. A long outline loses its deepest levels first."""
    symbols = syntax.outline(file.path, _parsable_source(file))
    if not symbols:
        return f"[{file.path} defines no classes or functions.]"
    for depth in (None, 1, 0):
        lines = [
            f"{'  ' * symbol.depth}{symbol.start}-{symbol.end} {symbol.signature}"
            for symbol in symbols
            if depth is None or symbol.depth <= depth
        ]
        text = "\n".join(lines[:MAX_LINES])
        if len(lines) <= MAX_LINES and len(text) <= MAX_BYTES:
            break
    if len(text) > MAX_BYTES:
        text = text[:MAX_BYTES].rpartition("\n")[0]
    hidden = len(symbols) - text.count("\n") - 1
    return f"{text}\n[{hidden} more definitions are not shown. Search for them.]" if hidden else text


def _parsable_source(file: TextFile) -> bytes:
    if not syntax.has_grammar(file.path):
        raise ToolError(f"Symbols are not known for files like {file.path}. Read it by lines, or search it.")
    if len(file.data) > _MAX_PARSED_BYTES:
        raise ToolError(f"{file.path} is too large to parse. Read it by lines, or search it.")
    return file.data.decode(file.encoding).encode()
