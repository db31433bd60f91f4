"""Writes patches that `git apply` reproduces byte for byte, binary files included, and reverses them."""

import base64
import hashlib
import re
import string
import zlib
from collections.abc import Iterable, Iterator, Sequence

from unidiff.errors import UnidiffParseError
from unidiff.patch import PatchSet

from repairgym.patches.changes import SYMLINK, Blob, FileChange, quote_name
from repairgym.patches.lines import LINE_STEPS, Budget, TrimmedMatcher, split_lines

# A line's first letter gives the number of bytes that it holds.
_LENGTH_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_BYTES_A_LINE = len(_LENGTH_LETTERS)

_REVERSED_HEADERS = {
    r'^diff --git ("?)a/(.*) ("?)b/(.*)': r"diff --git \3a/\4 \1b/\2",
    r"^index (\w+)\.\.(\w+)": r"index \2..\1",
    r"^(old mode |rename from |--- )(.*)\n(new mode |rename to |\+\+\+ )(.*)": r"\1\4\n\3\2",
    r'^--- ("?)b/': r"--- \1a/",
    r'^\+\+\+ ("?)a/': r"+++ \1b/",
    r"^@@ -(\S+) \+(\S+) @@": r"@@ -\2 +\1 @@",
}
"""The substitutions that swap the two sides in a diff's headers, in order."""


# Git's encodings of file contents: object ids, base-85 blocks and deltas.


def object_id(data: bytes, algorithm: str = "sha1") -> str:
    return hashlib.new(algorithm, b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()


def has_id(data: bytes, abbreviated_id: str) -> bool:
    algorithm = "sha256" if len(abbreviated_id) > 40 else "sha1"
    return bool(abbreviated_id) and object_id(data, algorithm).startswith(abbreviated_id)


def encode_block(data: bytes) -> str:
    packed = zlib.compress(data)
    chunks = (packed[start : start + _BYTES_A_LINE] for start in range(0, len(packed), _BYTES_A_LINE))
    return "".join(
        f"{_LENGTH_LETTERS[len(chunk) - 1]}{base64.b85encode(chunk, pad=True).decode()}\n" for chunk in chunks
    )


def decode_block(lines: Sequence[str], size: int) -> bytes:
    """Decode a base-85 block, and inflate it to no more than `size`. Raises ValueError on damage."""
    packed = b"".join(base64.b85decode(line[1:])[: _LENGTH_LETTERS.index(line[0]) + 1] for line in lines)
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(packed, size + 1)
    except zlib.error as error:
        raise ValueError(str(error)) from error
    if len(data) != size or not inflater.eof:
        raise ValueError(f"it does not hold the {size} bytes that it states")
    return data


def delta_result_size(delta: bytes) -> int:
    return _read_size(delta, _read_size(delta, 0)[1])[0]


def apply_delta(delta: bytes, base: bytes) -> bytes:
    """Apply a git delta, stopping once it passes `delta_result_size`. Raises ValueError on damage."""
    base_size, at = _read_size(delta, 0)
    size, at = _read_size(delta, at)
    if base_size != len(base):
        raise ValueError(f"it is for a file of {base_size} bytes, not {len(base)}")
    result = bytearray()
    while at < len(delta) and len(result) <= size:
        command = delta[at]
        at += 1
        if command & 0x80:
            # The low seven bits say which bytes of a 4-byte offset and a 3-byte length follow.
            fields = 0
            for bit in range(7):
                if command >> bit & 1:
                    fields |= int.from_bytes(delta[at : at + 1]) << 8 * bit
                    at += 1
            offset, length = fields & 0xFFFFFFFF, fields >> 32 or 0x10000
            if offset + length > len(base):
                raise ValueError("it copies from beyond the file's end")
            result += base[offset : offset + length]
        elif command:
            result += delta[at : at + command]
            at += command
        else:
            raise ValueError("it holds an unknown instruction")
    if at != len(delta) or len(result) != size:
        raise ValueError(f"it does not give the {size} bytes that it states")
    return bytes(result)


def _read_size(delta: bytes, start: int) -> tuple[int, int]:
    size = 0
    for index, byte in enumerate(delta[start : start + 10]):
        size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return size, start + index + 1
    raise ValueError("its header is cut short")


# Writing a patch.


def write_diff(changes: Iterable[FileChange]) -> str:
    """Write the changes as a patch in git's format, sorted by path.

    The patch is valid UTF-8 without NULs, so that it survives JSON and Parquet. A file that is not such text
    is written as a binary patch.
    """
    budget = Budget(LINE_STEPS)
    parts: list[str] = []
    for change in sorted(changes, key=lambda change: change.path.encode(errors="surrogateescape")):
        path, old, new = change.path, change.old, change.new
        if old and new and (old.mode == SYMLINK) != (new.mode == SYMLINK):
            # Git has no form for a change of type but a deletion and a creation.
            parts += _section(path, old, None, budget)
            parts += _section(path, None, new, budget)
        elif old != new:
            parts += _section(path, old, new, budget)
    return "".join(parts)


def _section(path: str, old: Blob | None, new: Blob | None, budget: Budget) -> Iterator[str]:
    old_name, new_name = quote_name(f"a/{path}"), quote_name(f"b/{path}")
    yield f"diff --git {old_name} {new_name}\n"
    kept_mode = ""
    if old and new:
        if old.mode == new.mode:
            kept_mode = f" {old.mode:o}"
        else:
            yield f"old mode {old.mode:o}\nnew mode {new.mode:o}\n"
        if old.data == new.data:
            return
    elif new:
        yield f"new file mode {new.mode:o}\n"
    elif old:
        yield f"deleted file mode {old.mode:o}\n"

    old_id, new_id = (object_id(blob.data) if blob else "0" * 40 for blob in (old, new))
    old_text, new_text = _as_text(old), _as_text(new)
    if old_text is None or new_text is None:
        data = new.data if new else b""
        yield f"index {old_id}..{new_id}{kept_mode}\n"
        yield f"GIT binary patch\nliteral {len(data)}\n{encode_block(data)}\n"
        return

    yield f"index {old_id[:10]}..{new_id[:10]}{kept_mode}\n"
    if old_text != new_text:
        name_end = "\t" if " " in path else ""
        yield f"--- {old_name + name_end if old else '/dev/null'}\n"
        yield f"+++ {new_name + name_end if new else '/dev/null'}\n"
        for header, lines in TrimmedMatcher(split_lines(old_text), split_lines(new_text), budget).hunks():
            yield header + "\n"
            for line in lines:
                yield line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"


def _as_text(blob: Blob | None) -> str | None:
    if blob is None:
        return ""
    try:
        return None if b"\0" in blob.data else blob.data.decode()
    except UnicodeDecodeError:
        return None


# Reversing a patch.


def reverse_patch(patch: str) -> str | None:
    """Write the patch that undoes `patch`, without reading the files that it applies to.

    Returns None for a malformed diff, and for a binary change or a copy, which may not hold enough to undo.
    """
    lines = split_lines(patch and patch.removesuffix("\n") + "\n")
    try:
        files = PatchSet(lines)
    except (UnidiffParseError, ValueError):
        return None
    if any(line.startswith(("GIT binary patch", "Binary files ", "copy from ")) for line in lines):
        return None
    # unidiff would respell ranges and names, and so change a task's keys. It only locates the hunks here.
    result, done = [], 0
    for hunk in (hunk for file in files for hunk in file):
        if hunk and hunk[0].diff_line_no:
            start = hunk[0].diff_line_no - 1
            result += [
                _reversed_headers(lines[done:start]),
                *_reversed_body(lines[start : start + len(hunk)]),
            ]
            done = start + len(hunk)
    return "".join([*result, _reversed_headers(lines[done:])])


def _reversed_headers(lines: Sequence[str]) -> str:
    text = "".join(lines)
    for pattern, replacement in _REVERSED_HEADERS.items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return re.sub(r"(?m)^(new|deleted)(?= file mode )", lambda x: "deleted" if x[1] == "new" else "new", text)


def _reversed_body(lines: Sequence[str]) -> Iterator[str]:
    """Swap the signs, and put removals before additions as git does: the similarity reward compares text."""
    added: list[str] = []
    for line in re.findall(r".*\n(?:\\.*\n)?", "".join(lines)):  # A `\ No newline` mark stays with its line.
        if line[0] == "-":
            added.append("+" + line[1:])
        elif line[0] == "+":
            yield "-" + line[1:]
        else:
            yield from (*added, line)
            added.clear()
    yield from added
