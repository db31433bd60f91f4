"""Jobs on a Ray cluster: one process a node, whose threads share the job and the node's sandboxes."""

import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, Generic

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from repairgym.errors import InputError, RepairGymError, SandboxError, SetupError
from repairgym.executors.local import Item, Result
from repairgym.executors.placement import Placement
from repairgym.executors.ray import connect
from repairgym.store.exiting import tidy_up

_QUESTIONS_AT_ONCE = 128
_MOST_LOSSES = 3
"""An item that was running each time a process died may be the cause."""
_SURVEY_SECONDS = 1.0
_LEAVING_TIMEOUT = 10.0
_PATIENCE_SECONDS = 300.0
"""For a cluster that has no node left to get one."""

logger = logging.getLogger(__name__)


def run_on_cluster(
    job: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int | None,
    address: str | None,
    is_at_home: Callable[[Item], bool] | None,
    kin: Callable[[Item], Hashable] | None,
    is_stopped: Callable[[], bool],
) -> Generator[tuple[Item, Result | RepairGymError], None, None]:
    if not items:
        return
    try:
        work = cloudpickle.dumps((job, is_at_home))  # type: ignore[no-untyped-call]
    except Exception as error:
        raise InputError(
            f"This work cannot be sent to Ray's nodes ({error}). Give the policy as a SPEC and the backend "
            "by name, or objects that can be pickled."
        ) from error
    connect(address)
    placement = Placement(map(kin, items) if kin else range(len(items)))
    dispatcher = _Dispatcher[Item, Result](ray.put(work), items, workers, placement, bool(is_at_home))
    try:
        while dispatcher.left and not is_stopped():
            yield from dispatcher.advance()
    finally:
        dispatcher.stop()


class _Worker:
    """Runs on a node."""

    def start(self, work: bytes, release: str, folder: str) -> list[bool]:
        if (own := version("repairgym")) != release:
            raise SetupError(f"It has repairgym {own}. Install {release} there.")
        with suppress(OSError):  # Where it exists, relative paths mean what the user meant.
            os.chdir(folder)
        self._job, self._is_at_home = cloudpickle.loads(work)
        return []

    def holds(self, items: Sequence[object]) -> list[bool]:
        return [self._is_at_home(item) for item in items]

    def run(self, item: object) -> object:
        try:
            return self._job(item)
        except RepairGymError as error:
            return error

    def leave(self) -> None:
        tidy_up()


@dataclass
class _Node:
    id: str
    name: str
    slots: int
    actor: Any
    question: Any
    """The call, to start or about items, whose answer is awaited."""
    running: dict[Any, int] = field(default_factory=dict)


def _dismiss(nodes: Sequence[_Node]) -> None:
    """A killed worker runs no exit handler. One that is still busy leaves its scratch to the node's next."""
    with suppress(RayError):
        if leaving := [node.actor.leave.remote() for node in nodes if not node.running]:
            ray.wait(leaving, num_returns=len(leaving), timeout=_LEAVING_TIMEOUT)
    for node in nodes:
        with suppress(RayError):
            ray.kill(node.actor)


class _Dispatcher(Generic[Item, Result]):
    def __init__(
        self, work: Any, items: Sequence[Item], workers: int | None, placement: Placement, asks: bool
    ) -> None:
        self.left = len(items)
        self._work, self._items, self._workers = work, items, workers
        self._placement, self._asks = placement, asks
        self._nodes: dict[str, _Node] = {}
        self._unfit: dict[str, SetupError] = {}
        self._losses = Counter[int]()
        self._failed_starts = Counter[str]()
        self._surveyed, self._last_staffed = float("-inf"), time.monotonic()

    def advance(self) -> Iterator[tuple[Item, Result | RepairGymError]]:
        """Fill free slots, and give what ends within a moment."""
        if not self._nodes or time.monotonic() - self._surveyed > _SURVEY_SECONDS:
            self._survey()
        for only_own, node in itertools.product((True, False), self._nodes.values()):
            while node.id not in self._unfit and len(node.running) < node.slots:
                if (index := self._placement.take(node.id, only_own)) is None:
                    break
                node.running[node.actor.run.remote(self._items[index])] = index
        calls = {x: node for node in self._nodes.values() for x in (node.question, *node.running) if x}
        if not (calls and ray.wait(list(calls), timeout=0.1)[0]):
            return
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
            if self._nodes.get(calls[call].id) is calls[call]:
                for index, result in self._collect(calls[call], call):
                    self.left -= 1
                    yield self._items[index], result

    def stop(self) -> None:
        _dismiss(list(self._nodes.values()))

    def _survey(self) -> None:
        """Put a worker on each node that has CPUs, also on one that joins later."""
        self._surveyed = time.monotonic()
        alive = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]  # type: ignore[no-untyped-call]
        for node in alive:
            if node["NodeID"] not in self._nodes.keys() | self._unfit.keys():
                slots = self._workers or max(1, int(node["Resources"]["CPU"]))
                self._staff(node["NodeID"], node["NodeManagerHostname"], slots)
        if self._nodes:
            self._last_staffed = self._surveyed
        elif alive:
            raise self._unfit[alive[0]["NodeID"]]
        elif self._surveyed - self._last_staffed > _PATIENCE_SECONDS:
            raise SetupError("The Ray cluster has no node with a CPU. Add one, and run again to resume.")
        else:
            time.sleep(_SURVEY_SECONDS)

    def _staff(self, node_id: str, name: str, slots: int) -> None:
        # It reserves no CPU: its threads mostly wait for sandboxes and model servers.
        here = NodeAffinitySchedulingStrategy(node_id, soft=False)
        options: Any = {"num_cpus": 0, "max_concurrency": slots + 1, "scheduling_strategy": here}
        actor: Any = ray.remote(_Worker).options(**options).remote()
        started = actor.start.remote(self._work, version("repairgym"), os.getcwd())
        self._nodes[node_id] = _Node(node_id, name, slots, actor, started)
        self._placement.add_node(node_id, slots)

    def _collect(self, node: _Node, call: Any) -> list[tuple[int, Result | RepairGymError]]:
        try:
            answer = ray.get(call)
        except RayTaskError as error:
            if call != node.question:
                raise
            answer = SetupError(f"The node {node.name} cannot do this work. {error.cause}")
        except RayError as error:
            return self._lose(node, error)

        index = node.running.pop(call, None)
        if index is None:
            node.question = None
        ended = []
        if isinstance(answer, SetupError):
            self._rule_out(node, answer)
            if index is not None:
                self._placement.put_back(index)
        elif index is not None:
            ended.append((index, answer))
        elif node.id not in self._unfit:
            self._ask(node, answer)
        if node.id in self._unfit and not node.running:
            _dismiss([self._nodes.pop(node.id)])
        return ended

    def _ask(self, node: _Node, answers: list[bool]) -> None:
        self._placement.answer(node.id, answers)
        if not self._asks:
            self._placement.answer(
                node.id, [False] * len(self._placement.questions(node.id, len(self._items)))
            )
        elif indexes := self._placement.questions(node.id, _QUESTIONS_AT_ONCE):
            node.question = node.actor.holds.remote([self._items[index] for index in indexes])

    def _rule_out(self, node: _Node, error: SetupError) -> None:
        """What runs there may finish. The error is raised only once no other node is left."""
        if node.id not in self._unfit:
            self._unfit[node.id] = error
            self._placement.remove_node(node.id)
            if self._nodes.keys() - self._unfit.keys():
                logger.warning("The node %s gets no more work. %s", node.name, error)

    def _lose(self, node: _Node, error: RayError) -> list[tuple[int, Result | RepairGymError]]:
        cause = str(error).strip().splitlines()[-1]
        self._failed_starts[node.id] += not node.running
        if self._failed_starts[node.id] >= _MOST_LOSSES:
            advice = "Install the same Python and repairgym there"
            self._rule_out(node, SetupError(f"No worker starts on {node.name}. {advice}. {cause}"))
        if node.id not in self._unfit:
            self._placement.remove_node(node.id)
        ray.kill(self._nodes.pop(node.id).actor)
        ended: list[tuple[int, Result | RepairGymError]] = []
        if node.running:
            logger.warning(
                "Lost the node %s, with %d jobs that will run again.", node.name, len(node.running)
            )
        for index in sorted(node.running.values(), reverse=True):
            self._losses[index] += 1
            if self._losses[index] < _MOST_LOSSES:
                self._placement.put_back(index)
            else:
                ended.append((index, SandboxError(f"Its node was lost {_MOST_LOSSES} times. {cause}")))
        return ended
