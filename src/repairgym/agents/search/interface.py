"""What a search strategy sees, and how it asks for more.

A strategy is a generator, so it holds nothing of the machinery that serves it: from a `Search` no
reference leads to the task, the policy, the environment or a verdict.
"""

import copy
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from repairgym.agents.verifiers.consulting import Opinion, consult
from repairgym.agents.verifiers.interface import Candidate, Verifier
from repairgym.agents.verifiers.ranking import Stage, rank
from repairgym.agents.verifiers.vote import VoteVerifier
from repairgym.errors import InputError
from repairgym.harness.problem import Problem
from repairgym.trajectory import Message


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
    """From the last `Search.score` of this node."""
    children: list["Node"] = field(default_factory=list, repr=False)

    def candidate(self) -> Candidate:
        messages: list[Message] = []
        node: Node | None = self
        while node:
            messages[:0], node = node.messages, node.parent
        return Candidate(
            self.patch, messages=copy.deepcopy(messages), finished=self.finished, count=self.count
        )


Opinions: TypeAlias = list[tuple[Sequence[Node], Opinion]]
"""All that the verifier has said in one search, each with the nodes that it is about."""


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
    _opinions: Opinions = field(repr=False)
    """Its maker's list, to which it adds."""
    finished: list[Node] = field(default_factory=list, repr=False)
    """The nodes at which an episode has ended so far."""

    def score(self, nodes: Sequence[Node]) -> list[float | None]:
        """The verifier's scores from 0 to 1, with None where it abstains or fails."""
        distinct = list(dict.fromkeys(nodes))
        opinion = consult(self._verifier, self.problem, [node.candidate() for node in distinct])
        self._note(distinct, opinion)
        return [node.score for node in nodes]

    def best(self, nodes: Sequence[Node]) -> Node:
        """As `select` chooses: of those that change code, the highest score, and then the commonest patch."""
        if not nodes:
            raise InputError("Search.best was given no node. Give at least one, or return None.")
        stages = [Stage(self._verifier), Stage(VoteVerifier())]
        ranking = rank(self.problem, [node.candidate() for node in nodes], stages, self._seed)
        for _, asked, opinion in ranking.opinions[:1]:
            self._note([nodes[index] for index in asked], opinion)
        alike = (nodes[x] for x in ranking.tied if nodes[x].patch == nodes[ranking.best].patch)
        return min(alike, key=lambda node: node.depth)

    def _note(self, nodes: Sequence[Node], opinion: Opinion) -> None:
        self._opinions.append((nodes, opinion))
        for node, score in zip(nodes, opinion.scores, strict=True):
            node.score = score


Steps: TypeAlias = Generator[Sequence[Node], list[Node], Node | None]
Strategy: TypeAlias = Callable[[Search], Steps]
"""Yields unfinished nodes, and is sent the node that one sampled reply made of each, in order.

Naming a node twice samples two replies there. Nodes beyond the budget are left out, and a yield that
samples nothing ends the search. It may return its choice; otherwise that is the `best` finished node.
"""
