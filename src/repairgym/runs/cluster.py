"""Runs jobs on a Ray cluster, with one process on each node, and sends a job where its image already is."""

import itertools
import logging
import os
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, Generic
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray import cloudpickle
from ray._private import ray_constants
from ray._private.node import Node
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from repairgym.errors import InputError, RepairGymError, SandboxError, SetupError
from repairgym.runs.threads import Item, Result, wait_for
from repairgym.store.processes import tidy_up, usable_cpus

_OBJECT_STORE_BYTES = 1_000_000_000
"""Only tasks, results and weights pass through Ray's store, which by default takes a third of the memory."""
_QUESTIONS_AT_ONCE = 128
_MOST_LOSSES = 3
"""How often a job may lose its node. An item that was running each time may be the cause."""
_NODE_POLL_SECONDS = 1.0
_LEAVING_TIMEOUT = 10.0
_NODE_WAIT_SECONDS = 300.0
"""How long to wait for a node when the cluster has none left."""

logger = logging.getLogger(__name__)
_connecting = threading.Lock()
_address: str | None = None


# Placing items on nodes.


@dataclass
class _NodeLoad:
    slots: int
    asked: int = 0
    """The number of groups for which the node has said whether it has the image."""
    own: deque[int] = field(default_factory=deque)
    """The groups whose image it has, and that may have items left."""
    backlog: int = 0
    """The number of items that wait in those groups."""


class Placement:
    """Decides which node gets which item. An image is costly to make, so items go where theirs is.

    Items are numbered in the order given. Those of equal affinity form a group, which needs one image.
    """

    def __init__(self, affinities: Iterable[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self._group_of = [numbers.setdefault(affinity, len(numbers)) for affinity in affinities]
        self._waiting = [deque[int]() for _ in numbers]
        for index, group in enumerate(self._group_of):
            self._waiting[group].append(index)
        self._firsts = [waiting[0] for waiting in self._waiting]
        self._holders: list[list[_NodeLoad]] = [[] for _ in numbers]
        self._nodes: dict[str, _NodeLoad] = {}
        self._next_unheld = 0

    def add_node(self, name: str, slots: int) -> None:
        self._nodes[name] = _NodeLoad(slots)

    def remove_node(self, name: str) -> None:
        node = self._nodes.pop(name)
        self._holders = [[each for each in holders if each is not node] for holders in self._holders]
        self._next_unheld = 0

    def questions(self, name: str, most: int) -> list[int]:
        """Give one item from each of the next groups whose image the node has not been asked about."""
        asked = self._nodes[name].asked
        return self._firsts[asked : asked + most]

    def answer(self, name: str, answers: Iterable[bool]) -> None:
        node = self._nodes[name]
        for is_held in answers:
            if is_held:
                self._hold(node, node.asked)
            node.asked += 1

    def take(self, name: str, only_own: bool = False) -> int | None:
        """Give the node's next item, or None if the node should wait."""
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

    def _hold(self, node: _NodeLoad, group: int) -> None:
        self._holders[group].append(node)
        node.own.append(group)
        node.backlog += len(self._waiting[group])

    def _own_group(self, node: _NodeLoad) -> int | None:
        while node.own and not self._waiting[node.own[0]]:
            node.own.popleft()
        return node.own[0] if node.own else None

    def _unheld_group(self) -> int | None:
        """Find the first group with items left whose image no node has."""
        while (group := self._next_unheld) < min(node.asked for node in self._nodes.values()):
            if self._waiting[group] and not self._holders[group]:
                return group
            self._next_unheld += 1
        return None

    def _crowded_group(self) -> int | None:
        """Find the busiest node's last group, if its items would wait there for more than one round."""
        busiest = max(self._nodes.values(), key=lambda node: node.backlog / node.slots)
        if busiest.backlog <= busiest.slots:
            return None
        while not self._waiting[busiest.own[-1]]:
            busiest.own.pop()
        return busiest.own[-1]


# Reaching a Ray cluster, or starting one on this machine.


def connect(address: str | None = None) -> None:
    """Join the cluster at `address`; without one, the one this process is in, RAY_ADDRESS, or a new one."""
    global _address
    with _connecting:
        if ray.is_initialized():
            if address not in (None, "auto", _address, ray.get_runtime_context().gcs_address):
                raise InputError(
                    f"This process is in another Ray cluster than {address}. Call ray.shutdown() first."
                )
            return
        _address = address or os.environ.get("RAY_ADDRESS") or "local"
        _on_lasting_thread(_start if _address == "local" else _join, _address)


@contextmanager
def starting_privately() -> Iterator[None]:
    """Make the nodes that start in this block listen on loopback, and contact no other host."""
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Without a dashboard this server only gathers usage statistics. Even with those off, it asks the
    # metadata services of three clouds which one it runs in, and no setting prevents that.
    with patch.object(Node, "start_api_server"):
        yield


def _start(address: str) -> None:
    with starting_privately():
        _init(
            address, num_cpus=usable_cpus(), include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES
        )


def _join(address: str) -> None:
    if address != "auto":
        _require_listener(address)
    _init(address)


def _require_listener(address: str) -> None:
    """Raise if nothing listens at `address`, where Ray itself would keep trying for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(f"{address!r} is no Ray address. Write HOST:PORT, as `ray start --head` prints it.")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise SetupError(
            f"No Ray cluster answers at {address} ({error}). Run `ray start --head` there, "
            "or give `--executor ray` to use this machine."
        ) from None


def _init(address: str, **options: Any) -> None:
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:
        raise SetupError(
            f"Ray did not start: {error} Check `ray status`, or use `--executor local`."
        ) from error


def _on_lasting_thread(start: Callable[[str], None], address: str) -> None:
    """Call `start` on a thread that never ends.

    Ray's processes die with the thread that starts them, and on the main thread Ray takes over SIGTERM.
    """
    started = Future[None]()

    def run() -> None:
        try:
            start(address)
        except BaseException as error:  # noqa: BLE001 - handed to the caller's thread.
            started.set_exception(error)
        else:
            started.set_result(None)
            threading.Event().wait()

    threading.Thread(target=run, name="repairgym-ray", daemon=True).start()
    wait_for(started)


# Running jobs. A node has one process, whose threads share the job and the node's sandboxes.


def run_on_cluster(
    job: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int | None,
    address: str | None,
    is_cached: Callable[[Item], bool] | None,
    affinity: Callable[[Item], Hashable] | None,
    is_stopped: Callable[[], bool],
) -> Generator[tuple[Item, Result | RepairGymError], None, None]:
    if not items:
        return
    try:
        work = cloudpickle.dumps((job, is_cached))  # type: ignore[no-untyped-call]
    except Exception as error:
        raise InputError(
            f"This work cannot be sent to Ray's nodes ({error}). Give the policy as a SPEC and the backend "
            "by name, or objects that can be pickled."
        ) from error
    connect(address)
    placement = Placement(map(affinity, items) if affinity else range(len(items)))
    dispatcher = _Dispatcher[Item, Result](ray.put(work), items, workers, placement, bool(is_cached))
    try:
        while dispatcher.left and not is_stopped():
            yield from dispatcher.advance()
    finally:
        dispatcher.stop()


class _Worker:
    """The actor that runs jobs on one node."""

    def start(self, work: bytes, release: str, folder: str) -> list[bool]:
        if (own := version("repairgym")) != release:
            raise SetupError(f"It has repairgym {own}. Install {release} there.")
        with suppress(OSError):  # Where it exists, relative paths mean what the user meant.
            os.chdir(folder)
        self._job, self._is_cached = cloudpickle.loads(work)
        return []

    def are_cached(self, items: Sequence[object]) -> list[bool]:
        return [self._is_cached(item) for item in items]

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
    """The pending call to `start` or `are_cached`, if any."""
    running: dict[Any, int] = field(default_factory=dict)


def _stop_workers(nodes: Sequence[_Node]) -> None:
    """Have idle workers clean up, since a killed one runs no exit handler, and then kill them all.

    A busy worker's scratch folder is removed by the next worker on its node.
    """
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
        self._unusable: dict[str, SetupError] = {}
        self._losses = Counter[int]()
        self._failed_starts = Counter[str]()
        self._last_looked, self._last_had_worker = float("-inf"), time.monotonic()

    def advance(self) -> Iterator[tuple[Item, Result | RepairGymError]]:
        """Fill free slots, and yield the jobs that end within a moment."""
        if not self._nodes or time.monotonic() - self._last_looked > _NODE_POLL_SECONDS:
            self._find_nodes()
        for only_own, node in itertools.product((True, False), self._nodes.values()):
            while node.id not in self._unusable and len(node.running) < node.slots:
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
        _stop_workers(list(self._nodes.values()))

    def _find_nodes(self) -> None:
        """Put a worker on each node that has CPUs, also on one that joins later."""
        self._last_looked = time.monotonic()
        alive = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]  # type: ignore[no-untyped-call]
        for node in alive:
            if node["NodeID"] not in self._nodes.keys() | self._unusable.keys():
                slots = self._workers or max(1, int(node["Resources"]["CPU"]))
                self._start_worker(node["NodeID"], node["NodeManagerHostname"], slots)
        if self._nodes:
            self._last_had_worker = self._last_looked
        elif alive:
            raise self._unusable[alive[0]["NodeID"]]
        elif self._last_looked - self._last_had_worker > _NODE_WAIT_SECONDS:
            raise SetupError("The Ray cluster has no node with a CPU. Add one, and run again to resume.")
        else:
            time.sleep(_NODE_POLL_SECONDS)

    def _start_worker(self, node_id: str, name: str, slots: int) -> None:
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
        elif node.id not in self._unusable:
            self._ask(node, answer)
        if node.id in self._unusable and not node.running:
            _stop_workers([self._nodes.pop(node.id)])
        return ended

    def _ask(self, node: _Node, answers: list[bool]) -> None:
        self._placement.answer(node.id, answers)
        if not self._asks:
            self._placement.answer(
                node.id, [False] * len(self._placement.questions(node.id, len(self._items)))
            )
        elif indexes := self._placement.questions(node.id, _QUESTIONS_AT_ONCE):
            node.question = node.actor.are_cached.remote([self._items[index] for index in indexes])

    def _rule_out(self, node: _Node, error: SetupError) -> None:
        """Give a node no more jobs, but let its own finish. `error` is raised once no node is left."""
        if node.id not in self._unusable:
            self._unusable[node.id] = error
            self._placement.remove_node(node.id)
            if self._nodes.keys() - self._unusable.keys():
                logger.warning("The node %s gets no more work. %s", node.name, error)

    def _lose(self, node: _Node, error: RayError) -> list[tuple[int, Result | RepairGymError]]:
        cause = str(error).strip().splitlines()[-1]
        self._failed_starts[node.id] += not node.running
        if self._failed_starts[node.id] >= _MOST_LOSSES:
            advice = "Install the same Python and repairgym there"
            self._rule_out(node, SetupError(f"No worker starts on {node.name}. {advice}. {cause}"))
        if node.id not in self._unusable:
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
