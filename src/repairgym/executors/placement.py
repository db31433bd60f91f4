"""Which node gets which item. An image is costly to make, so items go where theirs is."""

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field


@dataclass
class _Node:
    slots: int
    asked: int = 0
    """How many of the groups it has answered for."""
    own: deque[int] = field(default_factory=deque)
    """The groups that it holds and that may have items left."""
    backlog: int = 0
    """How many items wait in those."""


class Placement:
    """Items are numbered in the order given. Those of equal kin form a group, which needs one image."""

    def __init__(self, kins: Iterable[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self._group_of = [numbers.setdefault(kin, len(numbers)) for kin in kins]
        self._waiting = [deque[int]() for _ in numbers]
        for index, group in enumerate(self._group_of):
            self._waiting[group].append(index)
        self._firsts = [waiting[0] for waiting in self._waiting]
        self._holders: list[list[_Node]] = [[] for _ in numbers]
        self._nodes: dict[str, _Node] = {}
        self._next_unheld = 0

    def add_node(self, name: str, slots: int) -> None:
        self._nodes[name] = _Node(slots)

    def remove_node(self, name: str) -> None:
        node = self._nodes.pop(name)
        self._holders = [[each for each in holders if each is not node] for holders in self._holders]
        self._next_unheld = 0

    def questions(self, name: str, most: int) -> list[int]:
        """An item of each of the next groups that the node has not answered for."""
        asked = self._nodes[name].asked
        return self._firsts[asked : asked + most]

    def answer(self, name: str, answers: Iterable[bool]) -> None:
        node = self._nodes[name]
        for is_held in answers:
            if is_held:
                self._hold(node, node.asked)
            node.asked += 1

    def take(self, name: str, only_own: bool = False) -> int | None:
        """The node's next item, or None if it had better wait."""
        node = self._nodes[name]
        if (group := self._own_group(node)) is None:
            if only_own or node.asked < len(self._firsts):
                return None
            if (group := self._unheld_group()) is None and (group := self._crowded_group()) is None:
                return None
            self._hold(node, group)
        for holder in self._holders[group]:
            holder.backlog -= 1
        return self._waiting[group].popleft()

    def put_back(self, index: int) -> None:
        group = self._group_of[index]
        self._waiting[group].appendleft(index)
        self._next_unheld = min(self._next_unheld, group)
        for holder in self._holders[group]:
            holder.backlog += 1
            holder.own.appendleft(group)

    def _hold(self, node: _Node, group: int) -> None:
        self._holders[group].append(node)
        node.own.append(group)
        node.backlog += len(self._waiting[group])

    def _own_group(self, node: _Node) -> int | None:
        while node.own and not self._waiting[node.own[0]]:
            node.own.popleft()
        return node.own[0] if node.own else None

    def _unheld_group(self) -> int | None:
        """The first that every node has denied having."""
        while (group := self._next_unheld) < min(node.asked for node in self._nodes.values()):
            if self._waiting[group] and not self._holders[group]:
                return group
            self._next_unheld += 1
        return None

    def _crowded_group(self) -> int | None:
        """The last of the busiest node, if its work would wait there for more than one round."""
        busiest = max(self._nodes.values(), key=lambda node: node.backlog / node.slots)
        if busiest.backlog <= busiest.slots:
            return None
        while not self._waiting[busiest.own[-1]]:
            busiest.own.pop()
        return busiest.own[-1]
