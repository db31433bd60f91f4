"""Starts sandboxes before they are needed, and closes them after the caller has moved on.

A spare has never been used, so taking one is the same as starting one.
"""

import os
import threading
import weakref
from collections import OrderedDict, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from repairgym.errors import RepairGymError
from repairgym.sandbox.protocol import Backend, Limits, Sandbox
from repairgym.store.layers import Image
from repairgym.store.scratch import mounted_layers

_SPARES = 2
"""The spares for each image. An episode needs one sandbox to play in and one to be graded in."""
_IMAGES = 2
"""Only the images that were asked for last keep their spares."""
_CLOSING = 4


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_SPARES * _IMAGES + _CLOSING, "repairgym-pool")
        self._spares: OrderedDict[tuple[int, str, Limits], deque[Future[Sandbox]]] = OrderedDict()
        self._closing: set[Future[None]] = set()
        # Holding the backend keeps its `id`, which is part of each key, from being reused.
        self._users: weakref.WeakKeyDictionary[object, Backend] = weakref.WeakKeyDictionary()

    def take(self, backend: Backend, image: Image, limits: Limits, user: object = None) -> Sandbox:
        """Return a fresh sandbox. Once a `user` or its image comes again, spares are kept until it leaves."""
        key = (id(backend), image.id, limits)
        with self._lock:
            spare = self._spares[key].popleft() if self._spares.get(key) else None
            unwanted: list[Future[Sandbox]] = []
            if user is not None:
                # A run with one episode on each of many images would never use a spare.
                wanted = _SPARES if user in self._users or key in self._spares else 0
                self._users[user] = backend
                spares = self._spares.setdefault(key, deque())
                self._spares.move_to_end(key)
                spares += [
                    self._threads.submit(backend.start, image, limits) for _ in range(wanted - len(spares))
                ]
                if len(self._spares) > _IMAGES:
                    unwanted += self._spares.popitem(last=False)[1]
        for future in unwanted:
            self._close_later(future)
        if spare:
            with suppress(RepairGymError):  # What failed back then may work now.
                mounted = mounted_layers(sandbox := spare.result())
                if not mounted or mounted.are_current:
                    return sandbox
                self.discard(sandbox)
        return backend.start(image, limits)

    def discard(self, sandbox: Sandbox) -> None:
        ready: Future[Sandbox] = Future()
        ready.set_result(sandbox)
        self._close_later(ready)

    def leave(self, user: object) -> None:
        """Remove a user. If it is the last, close all spares and wait until nothing is running."""
        with self._lock:
            self._users.pop(user, None)
            if self._users:
                return
            unwanted = [future for spares in self._spares.values() for future in spares]
            self._spares.clear()
        for future in unwanted:
            self._close_later(future)
        wait(list(self._closing))

    def _close_later(self, future: Future[Sandbox]) -> None:
        def close() -> None:
            if not future.cancel() and not future.exception():
                future.result().close()

        # With no user, nobody would wait for it; with a backlog, the caller has to slow down.
        if not self._users or len(self._closing) >= _CLOSING:
            return close()
        closing = self._threads.submit(close)
        self._closing.add(closing)
        return closing.add_done_callback(self._closing.discard)


_pools: dict[int, Pool] = {}


def pool() -> Pool:
    """Return this process's pool. A forked child has neither its parent's threads nor its sandboxes."""
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), Pool())
