"""A backend that another thread can stop, with every sandbox that it has started."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from repairgym.errors import RepairGymError
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend, Limits, Sandbox
from repairgym.store.layers import Image

_PATIENCE = 30
"""Seconds to wait for sandboxes that are half started."""


class Stopped(RepairGymError):
    """Not a `SandboxError`, so nothing tries again."""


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
        """Only at first use, so that a run with nothing to test needs no backend."""
        return get_backend(self._backend)

    def check(self) -> None:
        """Raises after `stop`. What a sandbox did from then on says nothing of the patch in it."""
        if self._stopped:
            raise Stopped("The evaluation was stopped.")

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
            raise Stopped("The evaluation was stopped.")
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
            self._changed.wait_for(lambda: not self._starting, _PATIENCE)
