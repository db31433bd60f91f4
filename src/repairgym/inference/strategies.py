"""Defines what a search strategy sees, and the built-in strategies.

A strategy is a generator, so no reference leads from it to the task, the policy, the env or a verdict. The
built-in ones spend the whole budget, but hold back enough to finish one episode.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from statistics import fmean
from typing import TypeAlias

from repairgym.errors import InputError
from repairgym.harness.problem import Problem
from repairgym.inference.verifiers.interface import Candidate, Verifier, VerifierResult, run_verifier
from repairgym.inference.verifiers.ranking import Stage, VoteVerifier, rank
from repairgym.trajectory import Message

_EXPLORATION = 2.0
_UNKNOWN = 0.5
"""The value of a node that the verifier has not scored."""


@dataclass(eq=False)
class Node:
    """The episode after one more step."""

    parent: "Node | None" = field(repr=False)
    depth: int
    messages: list[Message] = field(repr=False)
    """The reply and its observations. The root has the prompt."""
    patch: str = field(default="", repr=False)
    finished: bool = False
    failed: bool = False
    """The reply was no tool call, or a tool refused it."""
    count: int = 1
    """How often the policy has given this very reply here."""
    score: float | None = None
    """The score from the last `Search.score` of this node."""
    children: list["Node"] = field(default_factory=list, repr=False)

    def candidate(self) -> Candidate:
        messages: list[Message] = []
        node: Node | None = self
        while node:
            messages[:0], node = node.messages, node.parent
        return Candidate(
            self.patch, messages=copy.deepcopy(messages), finished=self.finished, count=self.count
        )


ScoreLog: TypeAlias = list[tuple[Sequence[Node], VerifierResult]]
"""Every result of the verifier in one search, each with the nodes that it is about."""


@dataclass(eq=False)
class Search:
    """One search under way."""

    problem: Problem
    root: Node
    width: int
    max_steps: int
    budget: int
    """How many more replies may be sampled."""
    _verifier: Verifier = field(repr=False)
    _seed: int = field(repr=False)
    _score_log: ScoreLog = field(repr=False)
    """The searcher's own list, from which it stores the scores afterwards."""
    finished: list[Node] = field(default_factory=list, repr=False)
    """The nodes at which an episode has ended so far."""

    def score(self, nodes: Sequence[Node]) -> list[float | None]:
        """Score nodes from 0 to 1 with the verifier, with None where it abstains or fails."""
        distinct = list(dict.fromkeys(nodes))
        result = run_verifier(self._verifier, self.problem, [node.candidate() for node in distinct])
        self._log_scores(distinct, result)
        return [node.score for node in nodes]

    def best(self, nodes: Sequence[Node]) -> Node:
        """Choose a node as `select` does: one that changes code, by its score and then by a vote."""
        if not nodes:
            raise InputError("Search.best was given no node. Give at least one, or return None.")
        stages = [Stage(self._verifier), Stage(VoteVerifier())]
        ranking = rank(self.problem, [node.candidate() for node in nodes], stages, self._seed)
        for _, asked, result in ranking.opinions[:1]:
            self._log_scores([nodes[index] for index in asked], result)
        alike = (nodes[x] for x in ranking.tied if nodes[x].patch == nodes[ranking.best].patch)
        return min(alike, key=lambda node: node.depth)

    def _log_scores(self, nodes: Sequence[Node], result: VerifierResult) -> None:
        self._score_log.append((nodes, result))
        for node, score in zip(nodes, result.scores, strict=True):
            node.score = score


Steps: TypeAlias = Generator[Sequence[Node], list[Node], Node | None]
Strategy: TypeAlias = Callable[[Search], Steps]
"""Yields unfinished nodes, and is sent the node that one sampled reply made of each, in order.

Naming a node twice samples two replies there. Nodes beyond the budget are left out, and a yield that
samples nothing ends the search. It may return its choice; otherwise that is the `best` finished node.
"""


def best_of_n(search: Search) -> Steps:
    """Play independent episodes, `width` at a time."""
    while _can_start_again(search):
        heads = [search.root] * _affordable(search, 0)
        while heads:
            heads = [node for node in (yield heads) if not node.finished]
    return None


def beam(search: Search) -> Steps:
    """Sample `width` replies at each depth, shared among the best √`width` nodes of the depth before."""
    kept = math.ceil(math.sqrt(search.width))
    while _can_start_again(search):
        heads = [search.root]
        while heads:
            children = Counter((yield list(islice(cycle(heads), _affordable(search, heads[0].depth)))))
            # A step that failed to run is kept only where there is no other.
            live = [node for node in children if not node.failed] or list(children)
            if len(live) > 1:
                value = dict(zip(live, _values(search, live, _UNKNOWN), strict=True))
                live.sort(key=lambda node: (value[node], children[node]), reverse=True)
            heads = [node for node in live[:kept] if not node.finished]
    return None


def mcts(search: Search) -> Steps:
    """Descend again and again from the root to an episode's end, by Q + 2√(ln N_parent / N) (rStar-Math).

    A node's own score is its first visit. The score at the end of a descent counts for each node above.
    """
    root = search.root
    returns = {root: [_UNKNOWN]}
    expanded: set[Node] = set()
    exhausted: set[Node] = set()

    def upper_bound(node: Node) -> tuple[float, int]:
        assert node.parent
        bonus = math.sqrt(math.log(len(returns[node.parent])) / len(returns[node]))
        return fmean(returns[node]) + _EXPLORATION * bonus, node.count

    while search.budget:
        path = [node := root]
        while not node.finished:
            if node not in expanded:
                expanded.add(node)
                yield from _expand(search, node)
                if new := [x for x in node.children if not (x.failed or x in returns)]:
                    scores = _values(search, new, fmean(returns[node]))
                    returns |= {child: [score] for child, score in zip(new, scores, strict=True)}
            if not (choices := [x for x in node.children if not (x.failed or x in exhausted)]):
                break
            path.append(node := max(choices, key=upper_bound))
        exhausted.add(node)
        if node is root:
            # All that was sampled has been tried, so each node may be sampled again.
            expanded, exhausted = set(), {x for x in exhausted if x.finished}
        elif node.finished or all(child.failed for child in node.children):
            for ancestor in path[:-1]:
                returns[ancestor].append(returns[node][0] if node.finished else 0.0)
    return None


STRATEGIES: dict[str, Strategy] = {"best-of-n": best_of_n, "beam": beam, "mcts": mcts}


def _values(search: Search, nodes: Sequence[Node], default: float) -> list[float]:
    """Score nodes. An abstention gets the mean of the others, so that it neither helps nor harms.

    An episode that ended with no patch gets 0, since it has fixed nothing, although it breaks no test.
    """
    asked = [node for node in nodes if node.patch or not node.finished]
    scores = dict(zip(asked, search.score(asked), strict=True))
    mean = fmean([score for score in scores.values() if score is not None] or [default])
    return [mean if (score := scores.get(node, 0.0)) is None else score for node in nodes]


def _expand(search: Search, node: Node) -> Generator[Sequence[Node], list[Node], None]:
    """Sample children of a node until one runs, or until `width` replies have all failed."""
    tried = 0
    while not tried or (tried < search.width and all(child.failed for child in node.children)):
        tried += len((yield [node] * min(_affordable(search, node.depth), search.width - tried)))


def _expected_depth(search: Search) -> float:
    return fmean(node.depth for node in search.finished) if search.finished else search.max_steps


def _affordable(search: Search, depth: int) -> int:
    """Return how many replies each depth from here on can get, if the budget is to last to the end."""
    return max(1, min(search.width, int(search.budget / max(1, _expected_depth(search) - depth))))


def _can_start_again(search: Search) -> bool:
    return search.budget >= max(1, min((node.depth for node in search.finished), default=1))
