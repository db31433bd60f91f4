"""The patch that undoes a patch, without the files that it applies to."""

import re
from collections import deque
from collections.abc import Iterator

_HUNK = re.compile(r"@@ -(\d+(?:,(\d{1,18}))?) \+(\d+(?:,(\d{1,18}))?) @@")
_INDEX = re.compile(r"^index (\w+)\.\.(\w+)")
_PAIRS = {"--- ": "+++ ", "old mode ": "new mode ", "rename from ": "rename to "}
_OPPOSITES = {"new file mode ": "deleted file mode ", "deleted file mode ": "new file mode "}


def reverse_patch(patch: str) -> str | None:
    """None for a binary change or a copy, which a patch need not hold enough to undo."""
    lines = deque(line + "\n" for line in patch.removesuffix("\n").split("\n") if patch)
    result: list[str] = []
    while lines:
        line = lines.popleft()
        pair = next(((a, b) for a, b in _PAIRS.items() if line.startswith(a)), None)
        if line.startswith(("GIT binary patch", "Binary files ", "copy from ")):
            return None
        if hunk := _HUNK.match(line):
            result.append(f"@@ -{hunk[3]} +{hunk[1]} @@{line[hunk.end() :]}")
            result += _reversed_body(lines, int(hunk[2] or 1), int(hunk[4] or 1))
        elif pair and lines and lines[0].startswith(pair[1]):
            old, new = line.removeprefix(pair[0]), lines.popleft().removeprefix(pair[1])
            if pair[0] == "--- ":
                old, new = re.sub('^("?)a/', r"\1b/", old), re.sub('^("?)b/', r"\1a/", new)
            result += [pair[0] + new, pair[1] + old]
        else:
            result.append(_reversed_header(line))
    return "".join(result)


def _reversed_header(line: str) -> str:
    for start, opposite in _OPPOSITES.items():
        if line.startswith(start):
            return opposite + line.removeprefix(start)
    if names := re.fullmatch(r'diff --git ("?)a/(.*) ("?)b/(.*)\n', line):
        return f"diff --git {names[3]}a/{names[4]} {names[1]}b/{names[2]}\n"
    return _INDEX.sub(r"index \2..\1", line)


def _reversed_body(lines: deque[str], old_left: int, new_left: int) -> Iterator[str]:
    """As git writes it, with removals before additions: the similarity reward compares the text."""
    added: list[str] = []
    while lines and (old_left > 0 or new_left > 0) and lines[0][0] in " +-\r\n":
        line = lines.popleft()
        if lines and lines[0].startswith("\\"):
            line += lines.popleft()
        old_left -= line[0] != "+"
        new_left -= line[0] != "-"
        if line[0] == "-":
            added.append("+" + line[1:])
        elif line[0] == "+":
            yield "-" + line[1:]
        else:
            yield from (*added, line)
            added.clear()
    yield from added
