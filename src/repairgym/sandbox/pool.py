"""Starts sandboxes before they are needed, and closes them after the caller has moved on.

A spare has never been used, so taking one is the same as starting one. A spare for grading may have a head
start: its test runner is already loaded, from the image's files alone.
"""

import os
import threading
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from repairgym.errors import RepairGymError
from repairgym.sandbox.protocol import Backend, HeadStart, Limits, Sandbox, StartsAhead
from repairgym.store.layers import Image
from repairgym.store.processes import usable_cpus
from repairgym.store.scratch import mounted_layers

_SPARES = 2
"""The spares of each kind for an image. A passing patch is run twice, and a search forks at once."""
_IMAGES = 2
"""Only the images that were asked for last keep their spares."""
_CLOSING = 4


@dataclass
class _Spares:
    """The spares of one image, by their head start."""

    backend: Backend
    """Holding it keeps its `id`, which is part of the key, from being reused."""
    ready: defaultdict[HeadStart | None, deque[Future[Sandbox]]] = field(
        default_factory=lambda: defaultdict(deque)
    )
    taken: Counter[HeadStart | None] = field(default_factory=Counter)

    def pop(self, head_start: HeadStart | None) -> Future[Sandbox] | None:
        spares = self.ready[head_start] or self.ready[None]
        return spares.popleft() if spares else None

    def all(self) -> list[Future[Sandbox]]:
        return [future for spares in self.ready.values() for future in spares]


def _start(backend: Backend, image: Image, limits: Limits, head_start: HeadStart | None) -> Sandbox:
    with ExitStack() as on_failure:
        on_failure.callback((sandbox := backend.start(image, limits)).close)
        if head_start and isinstance(sandbox, StartsAhead):
            sandbox.start_ahead(head_start)
        on_failure.pop_all()
    return sandbox


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(2 * _SPARES * _IMAGES + _CLOSING, "repairgym-pool")
        self._spares: OrderedDict[tuple[int, str, Limits], _Spares] = OrderedDict()
        self._closing: set[Future[None]] = set()
        self._users = weakref.WeakSet[object]()
        self._grading: set[int] = set()
        """The ids of the sandboxes that were taken for a head start, and are still in use."""

    def join(self, user: object) -> None:
        """Add a user. Spares are only kept while there is one, since the last to leave closes them."""
        with self._lock:
            self._users.add(user)

    def take(
        self,
        backend: Backend,
        image: Image,
        limits: Limits,
        user: object = None,
        head_start: HeadStart | None = None,
    ) -> Sandbox:
        """Return a fresh sandbox. Once a `user`, its image or a `head_start` comes again, spares are kept."""
        key = (id(backend), image.id, limits)
        unwanted: list[Future[Sandbox]] = []
        with self._lock:
            spare = self._spares[key].pop(head_start) if key in self._spares else None
            if user is not None or (head_start and self._users):
                spares = self._spares.setdefault(key, _Spares(backend))
                self._spares.move_to_end(key)
                ready, wanted = spares.ready[head_start], self._wanted(spares, user, head_start)
                ready += [
                    self._threads.submit(_start, backend, image, limits, head_start)
                    for _ in range(wanted - len(ready))
                ]
                spares.taken[head_start] += 1
                if user is not None:
                    self._users.add(user)
                if len(self._spares) > _IMAGES:
                    unwanted = self._spares.popitem(last=False)[1].all()
        self._close_later(unwanted)
        sandbox = (spare and self._if_sound(spare)) or backend.start(image, limits)
        if head_start:
            self._grading.add(id(sandbox))
        return sandbox

    def _wanted(self, spares: _Spares, user: object, head_start: HeadStart | None) -> int:
        """Count the spares to keep. A run with one episode on each of many images would never use one."""
        if not head_start:
            return _SPARES if user in self._users or spares.taken[None] else 0
        # A head start saves no work, so it only pays on a core that would be idle.
        return min(spares.taken[head_start], _SPARES) if len(self._grading) + 1 < usable_cpus() else 0

    def _if_sound(self, spare: Future[Sandbox]) -> Sandbox | None:
        with suppress(RepairGymError, OSError):  # What failed back then may work now.
            mounted = mounted_layers(sandbox := spare.result())
            if not mounted or mounted.are_current:
                return sandbox
            self.discard(sandbox)
        return None

    def discard(self, sandbox: Sandbox) -> None:
        self._grading.discard(id(sandbox))
        ready: Future[Sandbox] = Future()
        ready.set_result(sandbox)
        self._close_later([ready])

    def leave(self, user: object) -> None:
        """Remove a user. If it is the last, close all spares and wait until nothing is running."""
        with self._lock:
            self._users.discard(user)
            if self._users:
                return
            unwanted = [future for spares in self._spares.values() for future in spares.all()]
            self._spares.clear()
        self._close_later(unwanted)
        wait(list(self._closing))

    def _close_later(self, futures: Iterable[Future[Sandbox]]) -> None:
        for future in futures:
            # With no user, nobody would wait for it; with a backlog, the caller has to slow down.
            if not self._users or len(self._closing) >= _CLOSING:
                _close(future)
            else:
                self._closing.add(closing := self._threads.submit(_close, future))
                closing.add_done_callback(self._closing.discard)


def _close(future: Future[Sandbox]) -> None:
    if not future.cancel() and not future.exception():
        future.result().close()


_pools: dict[int, Pool] = {}


def pool() -> Pool:
    """Return this process's pool. A forked child has neither its parent's threads nor its sandboxes."""
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), Pool())
