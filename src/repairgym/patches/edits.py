"""Converts between changes and search/replace edits, the form of edit tools and of SWE-RL."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate

from repairgym.errors import PatchError
from repairgym.patches.changes import (
    REGULAR,
    SYMLINK,
    Blob,
    FileChange,
    Tree,
    check_layout,
    checked_path,
    look_up,
    missing_file,
)
from repairgym.patches.lines import LINE_STEPS, Budget, TrimmedMatcher, split_lines
from repairgym.patches.parse import normalised_text
from repairgym.thoughts import split_thoughts

# Each replacement scans the whole file. Past this many characters in all, they merge into one.
_SCAN_LIMIT = 100_000_000
_EXHAUSTIVE_CONTEXT = 8

_MAX_RESPONSE_CHARACTERS = 4 * 2**20
_MAX_SCANNED_BYTES = 512 * 2**20
"""The most that one response may scan. A file counts at each search of it, and so does its growth."""

SEARCH, DIVIDER, REPLACE = "<<<<<<< SEARCH", "=======", ">>>>>>> REPLACE"
_FENCE = "```"
_FORM = f"Fence each edit, as: `### PATH`, `{SEARCH}`, old lines, `{DIVIDER}`, new lines, `{REPLACE}`."


# Replacements of unique text, which edit tools take.


def unique_replacements(old: str, new: str) -> list[tuple[str, str]]:
    """Find pairs (before, after) that turn `old` into `new` when they are applied in order.

    At its turn, each `before` occurs exactly once, counting overlaps. It consists of whole lines: those that
    change, and as few neighbours as make it unique. It is empty only when `old` is.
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
    """Yield ever larger numbers of context lines, above and below, until they span the whole file."""
    for total in range(_EXHAUSTIVE_CONTEXT + 1):
        for below in range(total + 1):
            yield total - below, below
    size = _EXHAUSTIVE_CONTEXT
    while True:
        yield size, size
        size *= 2


# SWE-RL's single-turn form: one response that holds reasoning and search/replace edits.


def apply_edits(response: str, tree: Tree) -> tuple[FileChange, ...]:
    """Compute a response's changes to `tree`, sorted by path. Raises PatchError where SWE-RL scores -1.

    A search matches from the start of a line and replaces every occurrence. An empty one creates the file.
    """
    if len(response) > _MAX_RESPONSE_CHARACTERS:
        raise PatchError(f"The response is over {_MAX_RESPONSE_CHARACTERS:,} characters. Shorten it.")
    thoughts, answer, unclosed = split_thoughts(normalised_text(response))
    if unclosed:
        raise PatchError(f"{unclosed} was not closed, and edits inside a thought do not count.")
    if (count := sum(thought.opener == "<think>" for thought in thoughts)) > 1 or not thoughts:
        raise PatchError(f"The response has {count} <think> tags. Write exactly one <think>...</think>.")
    if not any(thought.text.strip() for thought in thoughts):
        raise PatchError("<think> is empty. Give the reasoning there.")
    budget = Budget(_MAX_SCANNED_BYTES)
    files: dict[str, _EditedFile] = {}
    for path, body in _read_edits(_between_tags(answer, "solution")):
        if path not in files:
            files[path] = _EditedFile(path, look_up(path, tree), budget)
        if files[path].data is None and body[: _divisions(body, path)[0]] not in ([], [""]):
            raise missing_file(path, tree)
        files[path].edit(body)
    if not files:
        raise PatchError(f"<solution> holds no edit. {_FORM}")
    every_change = (files[path].change() for path in sorted(files))
    changes = tuple(change for change in every_change if change.old != change.new)
    if not changes:
        raise PatchError("The edits undo each other. Leave at least one change.")
    check_layout(changes, tree)
    return changes


def write_edits(changes: Iterable[FileChange]) -> str:
    """Write a whole response that `apply_edits` turns into exactly these changes.

    Raises PatchError for what the form cannot express: deletions, modes, symlinks and binary files.
    """
    real = sorted((change for change in changes if change.old != change.new), key=lambda change: change.path)
    if not real:
        raise PatchError("There is no change to write as an edit. Give at least one.")
    blocks = []
    for change in real:
        file_blocks = [
            f"{_FENCE}\n### {change.path}\n{SEARCH}\n{search}\n{DIVIDER}\n{replacement}{REPLACE}\n{_FENCE}\n"
            for search, replacement in _edits_for(change)
        ]
        # Text that imitates the form's own markers cannot be escaped, so a replay has to detect it.
        try:
            replayed = apply_edits(_response(file_blocks), {change.path: change.old} if change.old else {})
        except PatchError as error:
            raise _inexpressible(change, f"its edits do not replay ({error})") from None
        if replayed != (change,):
            raise _inexpressible(change, "its line ends, encoding or marker-like lines would be altered")
        blocks += file_blocks
    return _response(blocks)


def _response(blocks: list[str]) -> str:
    return (
        "<think>\nThese edits replay a known change.\n</think>\n<solution>\n"
        + "".join(blocks)
        + "</solution>"
    )


def _between_tags(response: str, name: str) -> str:
    opening, closing = f"<{name}>", f"</{name}>"
    for tag in (opening, closing):
        if (count := response.count(tag)) != 1:
            raise PatchError(f"The response has {count} {tag} tags. Write exactly one {opening}...{closing}.")
    return response.partition(closing)[0].partition(opening)[2]


def _read_edits(solution: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each edit's path, and its lines between the outer markers."""
    lines = ["", *solution.split("\n"), ""]
    at = 0
    while at < len(lines):
        if lines[at] == SEARCH:
            start = at
            while at < len(lines) and not (lines[at] == REPLACE and lines[at + 1].startswith(_FENCE)):
                at += 1
            # Skipping a malformed edit would apply the others without it.
            if at == len(lines) or not lines[start - 1].startswith("### ") or _FENCE not in lines[start - 2]:
                raise PatchError(f"An edit lacks its path, its fence or its last marker. {_FORM}")
            body = lines[start + 1 : at]
            if SEARCH in body and REPLACE in body:
                raise PatchError(f"Two edits share one fence. {_FORM}")
            yield checked_path(lines[start - 1][4:].strip()), body
        at += 1


def _divisions(body: list[str], path: str) -> list[int]:
    divisions = [index for index, line in enumerate(body) if line == DIVIDER]
    if not divisions:
        raise PatchError(f"An edit of {path!r} has no `{DIVIDER}` line. {_FORM}")
    return divisions


def text_encoding(data: bytes) -> str:
    """Name the encoding in which a file is edited: UTF-8, or else Latin-1, which can decode any byte."""
    try:
        data.isascii() or data.decode()
    except UnicodeDecodeError:
        return "latin-1"
    return "utf-8"


def _uses_crlf(data: bytes) -> bool:
    return 0 < data.count(b"\n") == data.count(b"\r\n")


class _EditedFile:
    """Holds a file while it is being edited. The edits take on its encoding and line ends."""

    def __init__(self, path: str, original: Blob | None, budget: Budget) -> None:
        if original and original.mode == SYMLINK:
            raise PatchError(f"{path!r} is a symlink. Edit the file that it points to.")
        self.path, self.original, self.budget = path, original, budget
        self.data = original.data if original else None
        self.encoding = text_encoding(self.data or b"")
        self.crlf = _uses_crlf(self.data or b"")

    def change(self) -> FileChange:
        new = Blob(self.data or b"", self.original.mode if self.original else REGULAR)
        return FileChange(self.path, self.original, new)

    def edit(self, body: list[str]) -> None:
        convert = self.crlf and not any(line.endswith("\r") for line in body)
        newline = "\r\n" if convert else "\n"
        division, *later_divisions = _divisions(body, self.path)
        # With a newline in front, every line's start can be searched for.
        data = b"\n" + (self.data or b"")
        # A heading's underline looks like the divider. It is not one if the file has it at that place.
        for later in later_divisions:
            if not self.count(data, self.encode(newline.join(body[:later]))):
                break
            division = later
        new_lines = body[division + 1 :]
        search, replacement = self.encode(newline.join(body[:division])), self.encode(newline.join(new_lines))

        if not search:
            if self.data:
                raise PatchError(
                    f"An empty search creates a file, but {self.path!r} exists. Quote its lines."
                )
            self.data = replacement + b"\n" if new_lines else b""
            return
        if search == replacement:
            raise PatchError(f"An edit of {self.path!r} changes nothing. Remove it, or change its new lines.")
        count = self.count(data, search)
        if not count:
            raise PatchError(
                f"The search {newline.join(body[:division])[:120]!r} is not in {self.path!r}. "
                "Copy it exactly, from the start of a line."
            )
        self.spend(count * len(replacement))
        if not new_lines:
            # No lines at all, unlike one empty line, takes the matched lines' ends away too.
            data = re.sub(b"\n" + re.escape(search) + b"\r?(?=\n)", b"", data)
        self.data = data.replace(b"\n" + search, b"\n" + replacement)[1:]

    def count(self, data: bytes, search: bytes) -> int:
        self.spend(len(data) + 64 * len(search))
        return data.count(b"\n" + search)

    def encode(self, text: str) -> bytes:
        try:
            return text.encode(self.encoding, errors="surrogateescape")
        except UnicodeEncodeError as error:
            character = text[error.start]
            raise PatchError(f"{self.path!r} is Latin-1, which has no {character!r}. Escape it.") from None

    def spend(self, size: int) -> None:
        if not self.budget.spend(size):
            raise PatchError(
                f"The edits of {self.path!r} are too many or too large. Use fewer, smaller ones."
            )


def _edits_for(change: FileChange) -> Iterator[tuple[str, str]]:
    """Yield each edit's search text, and its replacement lines with their line ends."""
    old, new = change.old or Blob(b""), change.new
    if new is None:
        raise _inexpressible(change, "it is deleted")
    if new.mode != old.mode or new.mode == SYMLINK:
        raise _inexpressible(change, "it is a symlink, or its mode changes")
    encoding = text_encoding(old.data)
    if b"\0" in old.data + new.data or (encoding == "utf-8" and text_encoding(new.data) != "utf-8"):
        raise _inexpressible(change, "it is binary, or stops being UTF-8")
    text, wanted = old.data.decode(encoding), new.data.decode(encoding)
    if _uses_crlf(old.data) and _uses_crlf(new.data) and "\r\r\n" not in text + wanted:
        text, wanted = text.replace("\r\n", "\n"), wanted.replace("\r\n", "\n")

    if not text:
        # A created file ends in a newline; a second edit takes that away where it is unwanted.
        text = wanted if not wanted or wanted.endswith("\n") else wanted + "\n"
        yield "", text
    for before, after in unique_replacements(text, wanted):
        # The newline before a marker belongs to neither side, so one that counts shows as an empty line.
        if before.endswith("\n") and after.endswith("\n") and occurs_once(before[:-1], text):
            yield before[:-1], after
        else:
            yield before, after + "\n"
        text = text.replace(before, after)


def _inexpressible(change: FileChange, reason: str) -> PatchError:
    return PatchError(
        f"The change to {change.path!r} cannot be written as edits: {reason}. Use a diff for it."
    )
