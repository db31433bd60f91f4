"""Choosing which commits to build first when only a few tasks are wanted. A build is the dearest step."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from repairgym.errors import RepairGymError
from repairgym.mining.commits import Commit
from repairgym.mining.fixes import changed_lines
from repairgym.patches.changes import FileChange
from repairgym.patches.diff import write_diff

_MOST_READ, _MOST_RANKED = 400, 12
_LONG_TESTS = 60_000
_FIX = re.compile(
    r"\b((bug|hot)?fix(e[sd])?|bug|regression|crash|incorrect(ly)?|wrong|handle|prevent)\b", re.I
)
_CHORE = re.compile(
    r"\b(refactor\w*|clean ?up|typos?|typing|type hints?|annotations?|mypy|lint\w*|ruff|style|renam\w+|revert"
    r"|bump|release|drop|ci|flaky|perf|performance|speed\w*|faster|optimi[sz]\w+|simplif\w+)\b",
    re.I,
)
_OTHER_MACHINE = re.compile(
    r"\b(windows|win32|macos|darwin|pypy|cuda|gpu|free.thread\w*|32.bit|big.endian|compat\w*|nightly|upstream"
    r"|cluster|ssl|tls|leaks?|race)\b|\b[a-z]+ ?[>=]* ?\d+\.\d+",
    re.I,
)
_CHECK = re.compile(r"assert|raises|warns|expect|require\.|check", re.I)
_MAY_BE_SKIPPED = re.compile(
    r"skip|xfail|@(\w+\.)*(requires?|needs?|only)|mark\.(?!parametrize|asyncio|anyio|filterwarnings)", re.I
)
_COMPILED = (".c", ".cc", ".cpp", ".h", ".hpp", ".pyx", ".pxd", ".pxi", ".rs")

Split = Callable[[Commit], tuple[Sequence[FileChange], Sequence[FileChange]]]
"""Gives a commit's fix and tests, or raises if the commit does not pass the filter."""


def likeliest_first(commits: Sequence[Commit], split: Split) -> list[Commit]:
    """Puts the latest commits that pass the filter in front, best first. The others keep their order."""
    scores: dict[str, int] = {}
    for commit in commits[:_MOST_READ]:
        with suppress(RepairGymError):
            scores[commit.id] = _promise(commit.message, *split(commit))
        if len(scores) == _MOST_RANKED:
            break
    return sorted(commits, key=lambda commit: (commit.id not in scores, -scores.get(commit.id, 0)))


def _promise(message: str, fix: Sequence[FileChange], tests: Sequence[FileChange]) -> int:
    """Scores how likely it is that the tests fail without the fix, pass with it, and are quick to run."""
    lines = changed_lines(write_diff(tests))
    added, removed = ([x for x in lines if x[0] == sign] for sign in "+-")
    # A merge's own subject only names its branch.
    subject = " ".join(re.sub(r"\AMerge .*\s*", "", message).split("\n")[:1])
    files = [change.new.data for change in tests if change.new]
    signs = (
        (3, any(map(_CHECK.search, added))),
        (2, len(added) > 2 * len(removed)),
        (2, _FIX.search(subject)),
        (-3, _CHORE.search(subject)),
        (-2, _OTHER_MACHINE.search(subject)),
        (-2, any(map(_MAY_BE_SKIPPED.search, added))),
        (-1, any(re.search(rb"(?m)^(\w+ = )?pytest\.importorskip|^pytestmark", data) for data in files)),
        (-2, any(change.path.endswith(_COMPILED) for change in fix)),  # Each run with the fix compiles.
        (-1, len(files) > 2),
        (-1, sum(map(len, files)) > _LONG_TESTS),
    )
    return sum(weight for weight, is_present in signs if is_present)
