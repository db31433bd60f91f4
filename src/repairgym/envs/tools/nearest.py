"""Find the lines that an edit which matched nothing probably meant, with bounded work."""

import heapq

from repairgym.envs.tools.text import TextFile

_MAX_FILE_BYTES = 2 << 20
_MAX_FILE_LINES = 30_000
_MAX_WANTED_LINES = 30
_MAX_LINE_CHARS = 200
_ANCHORS = 3
_PROBES_PER_ANCHOR = 16
_CANDIDATES_PER_ANCHOR = 12
_LEAST_LIKENESS = 0.15


def nearest_lines(file: TextFile, text: str) -> tuple[int, int] | None:
    """The first and last line of the passage most like `text`, if any is at all alike.

    The longest lines of `text` propose places; shared three-letter runs choose among those.
    """
    lines = _bare_lines(file.data[:_MAX_FILE_BYTES].decode(file.encoding, "ignore"), _MAX_FILE_LINES)
    wanted = _bare_lines(text.strip(), _MAX_WANTED_LINES)
    starts: set[int] = set()
    for anchor in heapq.nlargest(_ANCHORS, range(len(wanted)), key=lambda index: len(wanted[index])):
        runs = sorted(_runs(wanted[anchor]))
        probes = runs[:: len(runs) // _PROBES_PER_ANCHOR + 1]
        size = len(wanted[anchor])
        scores = [(sum(map(line.__contains__, probes)), -abs(len(line) - size)) for line in lines]
        best = heapq.nlargest(_CANDIDATES_PER_ANCHOR, range(len(lines)), key=scores.__getitem__)
        starts.update(max(0, index - anchor) for index in best)
    wanted_runs = _runs("\n".join(wanted))

    def likeness(start: int) -> float:
        runs = _runs("\n".join(lines[start : start + len(wanted)]))
        shared = len(runs & wanted_runs)
        # Mostly how much of `text` is there, since it may be a small part of a line.
        return shared / (len(wanted_runs) + 0.1 * (len(runs) - shared) + 1)

    start = max(sorted(starts), key=likeness)
    return (start + 1, start + len(wanted)) if likeness(start) >= _LEAST_LIKENESS else None


def _bare_lines(text: str, limit: int) -> list[str]:
    return [line.strip()[:_MAX_LINE_CHARS].lower() for line in text.split("\n", limit)[:limit]]


def _runs(text: str) -> set[str]:
    return {text[index : index + 3] for index in range(len(text) - 2)}
