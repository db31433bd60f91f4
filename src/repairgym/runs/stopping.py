"""Wraps a backend so that another thread can stop it, with every sandbox that it has started."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from repairgym.errors import RepairGymError
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend, Limits, Sandbox
from repairgym.store.layers import Image

_START_TIMEOUT_SECONDS = 30
"""How long `stop` waits for sandboxes that are still starting."""


class Stopped(RepairGymError):
    """The backend was stopped. This is not a `SandboxError`, so nothing tries again."""


class StoppableBackend:
    def __init__(self, backend: str | Backend) -> None:
        self._backend = backend
        self._changed = threading.Condition()
        self._starting = 0
        self._started = weakref.WeakValueDictionary[int, Sandbox]()
        self._stopped = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.set_up(), name)

    def set_up(self) -> Backend:
        """Give the wrapped backend. It is set up at first use, so a run with nothing to test needs none."""
        return get_backend(self._backend)

    def check(self) -> None:
        """Raise `Stopped` after `stop`, since a closed sandbox says nothing about the patch in it."""
        if self._stopped:
            raise Stopped("The run was stopped.")

    def start(self, image: Image, limits: Limits, *, network: bool = False) -> Sandbox:
        with self._changed:
            self.check()
            self._starting += 1
        try:
            sandbox = self.set_up().start(image, limits, network=network)
            with self._changed:
                if not self._stopped:
                    self._started[id(sandbox)] = sandbox
                    return sandbox
            sandbox.close()
            raise Stopped("The run was stopped.")
        finally:
            with self._changed:
                self._starting -= 1
                self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            started = list(self._started.values())
        with ThreadPoolExecutor() as threads:
            for sandbox in started:
                threads.submit(sandbox.close)
        with self._changed:
            self._changed.wait_for(lambda: not self._starting, _START_TIMEOUT_SECONDS)
