"""Ranks candidates, with no access to their verdicts.

Each verifier in turn narrows down those that are still tied. One such verifier is a vote, in which patches
that make the same code count as one.
"""

import hashlib
import itertools
import math
import posixpath
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from repairgym.errors import PatchError
from repairgym.files import content_key
from repairgym.harness.problem import Problem
from repairgym.inference.verifiers.interface import Candidate, Scores, Verifier, VerifierResult, run_verifier
from repairgym.languages.syntax import parse
from repairgym.patches.changes import Blob, FileChange

_FEWEST_SHORTLISTED = 3
_MOST_SUBSETS = 256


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
    """Hash the code that `patch` makes. The result is "" if it changes no code or does not apply."""
    try:
        changes = problem.source_changes(patch)
    except PatchError:
        return ""
    made = {
        change.path: new
        for change in changes
        if not _is_scratch(change, changes, problem.problem_statement)
        and (new := _code_digest(change.path, change.new)) != _code_digest(change.path, change.old)
    }
    return content_key(made) if made else ""


def _is_scratch(change: FileChange, changes: Sequence[FileChange], statement: str) -> bool:
    """Tell whether a file is like reproduce.py: new, at the root, and named by no edit nor the issue."""
    # Go compiles every file of a folder, named or not.
    if change.old or "/" in change.path or change.path.endswith(".go"):
        return False
    name = posixpath.splitext(change.path)[0]
    edited = [other.new.data for other in changes if other.old and other.new]
    is_asked_for = change.path in statement or f"import {name}" in statement or f"from {name}" in statement
    return not (is_asked_for or any(name.encode(errors="replace") in text for text in edited))


@lru_cache(maxsize=256)
def _code_digest(path: str, blob: Blob | None) -> tuple[int, str] | None:
    if blob is None:
        return None
    digest = hashlib.sha256()
    for piece in _syntax_tokens(path, blob.data):
        digest.update(b"%d:%s" % (len(piece), piece))
    return blob.mode, digest.hexdigest()


def _syntax_tokens(path: str, source: bytes) -> Iterator[bytes]:
    """Yield a file's syntax tree without comments, or its non-blank lines if it has no grammar."""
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


@dataclass(frozen=True)
class Stage:
    verifier: Verifier
    shortlist: bool = False
    """Keep the better half, and at least three, where other stages keep only the best."""
    finalists_only: bool = False
    """Ask only about those still in the running, because the cost grows with each pair."""


@dataclass(frozen=True)
class RankedCandidate:
    form: str
    """The patch's `normal_form`, which is empty if it has a flaw."""
    flaw: str
    is_void: bool
    """The patch is empty, or does not apply."""
    count: int


@dataclass(frozen=True)
class Round:
    """One verifier's part in a ranking.

    Its fields, like a ranking's, are keys in `select`'s stored journal.
    """

    verifier: str
    shortlist: bool
    is_vote: bool
    asked: tuple[int, ...]
    """The candidates that `opinion` is about."""
    opinion: VerifierResult
    is_repeat: bool = False
    """The verifier's result is that of an earlier round, used again."""


@dataclass(frozen=True)
class Ranking:
    entrants: tuple[RankedCandidate, ...]
    rounds: tuple[Round, ...] = ()
    """There are none if all the candidates that change code make the same code."""
    best: int = 0

    @property
    def opinions(self) -> list[tuple[str, tuple[int, ...], VerifierResult]]:
        return [(x.verifier, x.asked, x.opinion) for x in self.rounds if not x.is_repeat]

    @property
    def errors(self) -> list[Exception]:
        return [opinion.error for _, _, opinion in self.opinions if opinion.error]

    @property
    def tied(self) -> list[int]:
        """The candidates that no stage told apart from `best`, itself included."""
        return self.finalists(range(len(self.entrants)))

    def finalists(self, subset: Sequence[int]) -> list[int]:
        """Return who would be left if `subset` were all the candidates. Abstentions count for nothing."""
        entrants = self.entrants
        left = [x for x in subset if not entrants[x].flaw] or [x for x in subset if not entrants[x].is_void]
        for each in self.rounds:
            said = dict(zip(each.asked, each.opinion.scores, strict=True))
            if each.is_vote:
                votes = shares([entrants[x].form for x in left], [entrants[x].count for x in left])
                said = dict(zip(left, votes, strict=True))
            scores = {x: score for x in left if (score := said.get(x)) is not None}
            places = max(_FEWEST_SHORTLISTED, len(left) // 2) if each.shortlist else 1
            lowest = min(sorted(scores.values(), reverse=True)[:places], default=0.0)
            left = [x for x in left if scores.get(x, lowest) >= lowest]
        return left or list(subset)

    def chances(self, k: int) -> list[float]:
        """Compute how likely each candidate is to be chosen from `k` that are drawn at random."""
        everyone = range(len(self.entrants))
        subsets: Sequence[Sequence[int]]
        if math.comb(len(everyone), k) <= _MOST_SUBSETS:
            subsets = list(itertools.combinations(everyone, k))
        else:
            draw = random.Random(content_key([x.form for x in self.entrants], k))
            subsets = [draw.sample(everyone, k) for _ in range(_MOST_SUBSETS)]
        chances = [0.0] * len(everyone)
        for left in map(self.finalists, subsets):
            for index in left:
                chances[index] += 1 / len(left) / len(subsets)
        return chances


def rank(
    problem: Problem, candidates: Sequence[Candidate], stages: Sequence[Stage], seed: int = 0
) -> Ranking:
    """Rank the candidates.

    Verifiers are asked only about patches that change code, and only if those differ.
    """
    ranking = Ranking(tuple(_entrant(problem, candidate) for candidate in candidates))
    sound = tuple(index for index, entrant in enumerate(ranking.entrants) if entrant.form)
    earlier: dict[int, Round] = {}
    for stage in stages:
        asked = tuple(ranking.tied) if stage.finalists_only else sound
        if len({ranking.entrants[index].form for index in asked}) < 2:
            continue
        verifier = stage.verifier
        if same := earlier.get(id(verifier)):
            this = replace(same, shortlist=stage.shortlist, is_repeat=True)
        else:
            opinion = run_verifier(verifier, problem, [candidates[index] for index in asked])
            is_vote = isinstance(verifier, VoteVerifier)
            this = earlier[id(verifier)] = Round(verifier.name, stage.shortlist, is_vote, asked, opinion)
        ranking = replace(ranking, rounds=(*ranking.rounds, this))
    return replace(ranking, best=_break_tie(ranking.tied, candidates, (seed, problem.instance_id)))


def _entrant(problem: Problem, candidate: Candidate) -> RankedCandidate:
    try:
        if not problem.changes(candidate.patch):
            return RankedCandidate("", "The patch is empty.", True, candidate.count)
    except PatchError as error:
        return RankedCandidate("", f"The patch does not apply: {error}", True, candidate.count)
    form = normal_form(problem, candidate.patch)
    flaw = "" if form else "The patch changes only comments, layout, tests or scratch files."
    return RankedCandidate(form, flaw, False, candidate.count)


def _break_tie(tied: Sequence[int], candidates: Sequence[Candidate], seed: object) -> int:
    """Draw a winner. Each candidate has the same chance, and their order does not change the patch."""
    copies = Counter[str]()
    lots = {}
    for index in tied:
        patch = candidates[index].patch
        copies[patch] += 1
        lots[index] = content_key(seed, patch, copies[patch])
    return min(tied, key=lots.__getitem__)
