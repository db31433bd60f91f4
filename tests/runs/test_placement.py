import random

import pytest

from repairgym.runs.cluster import Placement


def placement(kins, **held):
    """Each node has two slots, and holds the kins named."""
    placed = Placement(kins)
    for name, own in held.items():
        placed.add_node(name, 2)
        placed.answer(name, [kins[index] in own for index in placed.questions(name, 99)])
    return placed


def drain(placed, name):
    return list(iter(lambda: placed.take(name), None))


def test_a_node_takes_its_own_then_what_nobody_has_and_leaves_the_rest():
    placed = placement("xabab", a="a", b="b")
    assert drain(placed, "b") == [2, 4, 0]
    assert drain(placed, "a") == [1, 3]


def test_an_idle_node_helps_only_where_work_would_wait_for_more_than_a_round():
    assert placement("aa", a="a", b="").take("b") is None
    assert placement("aaa", a="a", b="").take("b") == 0


def test_nothing_is_called_unheld_until_every_node_has_answered():
    placed = placement("x", a="")
    placed.add_node("late", 2)
    assert placed.take("a") is placed.take("late") is None
    placed.answer("late", [True])
    assert (placed.take("a"), placed.take("late")) == (None, 0)


@pytest.mark.parametrize("seed", range(50))
def test_every_item_ends_once_however_nodes_come_and_go(seed):
    chance = random.Random(seed)
    kins = [chance.randrange(8) for _ in range(40)]
    placed, running, ended = Placement(kins), {}, []
    for step in range(5000):
        if not running or chance.random() < 0.01:
            running[str(step)] = []
            placed.add_node(str(step), 2)
        name = chance.choice(list(running))
        placed.answer(name, [chance.random() < 0.3 for _ in placed.questions(name, 3)])
        if chance.random() < 0.03:
            placed.remove_node(name)
            for index in running.pop(name):
                placed.put_back(index)
        elif running[name] and chance.random() < 0.5:
            ended.append(running[name].pop())
        elif (index := placed.take(name)) is not None:
            running[name].append(index)
    assert sorted(ended) == list(range(40))
