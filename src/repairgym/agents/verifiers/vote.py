"""A vote among candidates, in which patches that make the same code count as one."""

import hashlib
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

from repairgym.agents.verifiers.interface import Candidate, Scores, Verifier
from repairgym.errors import PatchError
from repairgym.files import content_key
from repairgym.harness.problem import Problem
from repairgym.languages.syntax import parse
from repairgym.patches.changes import Blob, FileChange


class VoteVerifier(Verifier):
    """Scores a candidate's share of the votes. One that changes no code has no vote."""

    name = "vote"

    def score(self, problem: Problem, candidates: Sequence[Candidate]) -> Scores:
        forms = {patch: normal_form(problem, patch) for patch in {x.patch for x in candidates}}
        return shares([forms[x.patch] for x in candidates], [x.count for x in candidates])


def shares(forms: Sequence[str], counts: Sequence[int]) -> list[float]:
    votes = Counter[str]()
    for form, count in zip(forms, counts, strict=True):
        votes[form] += count if form else 0
    return [votes[form] / (votes.total() or 1) for form in forms]


def normal_form(problem: Problem, patch: str) -> str:
    """A hash of the code that `patch` makes. It is empty for one that changes none, or does not apply."""
    try:
        changes = problem.source_changes(patch)
    except PatchError:
        return ""
    made = {
        change.path: new
        for change in changes
        if not _is_scratch(change, changes, problem.problem_statement)
        and (new := _essence(change.path, change.new)) != _essence(change.path, change.old)
    }
    return content_key(made) if made else ""


def _is_scratch(change: FileChange, changes: Sequence[FileChange], statement: str) -> bool:
    """Agents leave files such as reproduce.py: new, at the root, and named by no edit nor the issue."""
    # Go compiles every file of a folder, named or not.
    if change.old or "/" in change.path or change.path.endswith(".go"):
        return False
    name = posixpath.splitext(change.path)[0]
    edited = [other.new.data for other in changes if other.old and other.new]
    is_asked_for = change.path in statement or f"import {name}" in statement or f"from {name}" in statement
    return not (is_asked_for or any(name.encode(errors="replace") in text for text in edited))


@lru_cache(maxsize=256)
def _essence(path: str, blob: Blob | None) -> tuple[int, str] | None:
    if blob is None:
        return None
    digest = hashlib.sha256()
    for piece in _pieces(path, blob.data):
        digest.update(b"%d:%s" % (len(piece), piece))
    return blob.mode, digest.hexdigest()


def _pieces(path: str, source: bytes) -> Iterator[bytes]:
    """The syntax tree without comments. Where there is none, the lines that are not blank."""
    if (root := parse(path, source)) is None:
        yield from (line.rstrip() for line in source.split(b"\n") if line.strip())
        return
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if node.is_extra:
            continue
        # A string's children need not cover it, and its spaces count.
        if not node.child_count or ("string" in node.type and node.type != "concatenated_string"):
            yield b"%d %s" % (depth, source[node.start_byte : node.end_byte] if depth else b"")
        else:
            yield b"%d(%d" % (depth, node.kind_id)
            pending += [(child, depth + 1) for child in reversed(node.children)]
