"""The strategies alone, on trees of letters. A node's `patch` spells its path."""

import itertools
import math
import random

import pytest

from repairgym.inference.strategies import STRATEGIES, Node, Search, beam, mcts
from repairgym.inference.verifiers.specs import load_verifier


def grow(strategy, reply, score, *, depth, width, budget):
    """Gives the search, and the paths at which replies were asked for, round by round. `!` fails to run."""
    verifier = load_verifier(lambda _, candidates: [score(x.patch) for x in candidates])
    search, rounds, children = (
        Search(None, Node(None, 0, []), width, depth, budget, verifier, 0, []),
        [],
        None,
    )
    steps = strategy(search)
    while True:
        try:
            nodes = steps.send(children)[: search.budget]
        except StopIteration:
            break
        if not nodes:
            break
        rounds.append([node.patch for node in nodes])
        search.budget -= len(nodes)
        children = [child_of(search, node, node.patch + reply(node.patch)) for node in nodes]
    return search, rounds


def child_of(search, node, path):
    assert not node.finished
    for child in node.children:
        if child.patch == path:
            child.count += 1
            return child
    finished = path[-1] == "." or len(path) == search.max_steps
    node.children.append(child := Node(node, len(path), [], path, finished, failed=path[-1] == "!"))
    search.finished += [child] * finished
    return child


def in_turn(letters):
    turns = itertools.cycle(letters)
    return lambda _: next(turns)


def share_of_a(path):
    return path.count("a") / len(path)


def test_beam_shares_its_width_among_the_best_that_ran():
    def score(path):
        return 1 if "!" in path else {"a": 0.8, "b": 0.2, "c": 0.5}[path[-1]] - 0.1 * (path[0] == "c")

    _, rounds = grow(beam, in_turn("ab!c"), score, depth=3, width=4, budget=12)
    assert rounds == [[""] * 4, ["a", "c"] * 2, ["aa", "cc"] * 2]


@pytest.mark.parametrize(("gap", "explores"), [(0.48, True), (0.49, False)])
def test_mcts_selects_by_q_plus_twice_the_root_of_log_n_over_n(gap, explores):
    # After one descent, the root and `a` have 2 visits, and `b` has 1.
    assert 0.48 < 2 * (math.sqrt(math.log(2)) - math.sqrt(math.log(2) / 2)) < 0.49
    scores = {"a": 0.9, "b": 0.9 - gap}
    _, rounds = grow(mcts, in_turn("ab"), lambda path: scores[path[0]], depth=4, width=2, budget=10)
    assert [paths[0] for paths in rounds[:5]] == ["", "a", "aa", "aaa", "b" if explores else "ab"]


def test_mcts_leaves_a_branch_whose_ending_scored_badly():
    def score(path):
        return 0 if len(path) == 4 else {"a": 0.9, "b": 0.1}[path[0]]

    assert grow(mcts, in_turn("ab"), score, depth=4, width=2, budget=10)[1][4][0] == "b"


def test_mcts_prunes_steps_that_fail_however_they_score():
    search, rounds = grow(mcts, in_turn("!ab"), lambda path: float("!" in path), depth=4, width=3, budget=90)
    assert (search.budget, [path for paths in rounds for path in paths if "!" in path]) == (0, [])


def test_an_episode_that_ended_with_no_patch_is_worth_nothing():
    search = Search(None, Node(None, 0, []), 3, 2, 6, load_verifier(lambda _, some: [1] * len(some)), 0, [])
    steps = beam(search)
    next(steps)
    nodes = [Node(search.root, 1, [], finished=finished) for finished in (True, False, False)]
    assert set(steps.send(nodes)) == set(nodes[1:])


@pytest.mark.parametrize("name", ["beam", "mcts"])
def test_an_abstention_neither_helps_nor_harms(name):
    for scores, best in (({"a": None, "b": 0.2, "c": 0.3}, "c"), ({"a": None, "b": 0.7, "c": 0.9}, "c")):
        _, rounds = grow(
            STRATEGIES[name], in_turn("abc"), lambda x, s=scores: s[x[0]], depth=2, width=3, budget=6
        )
        assert rounds[1] == ([best, "a", best] if name == "beam" else [best] * 3)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_budget_that_pays_for_one_episode_finishes_one_and_is_nearly_spent(name):
    for seed in range(200):
        draw = random.Random(seed)
        depth, letters = draw.randint(1, 8), draw.choice(["a", "ab", "abc."])
        settings = {"depth": depth, "width": draw.randint(1, 6), "budget": draw.randint(depth, 60)}
        search, _ = grow(STRATEGIES[name], lambda _, d=draw, x=letters: d.choice(x), share_of_a, **settings)
        assert search.finished, seed
        assert search.budget < depth, seed


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_policy_that_always_fails_ends_with_the_budget(name):
    search, _ = grow(STRATEGIES[name], in_turn("!"), share_of_a, depth=3, width=2, budget=30)
    assert search.budget == 0
