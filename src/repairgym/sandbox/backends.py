"""Turns a `backend=` argument into a backend, and wraps one so that it can be stopped.

Each kind is set up once for each process and store.
"""

import atexit
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from repairgym.errors import InputError, RepairGymError, SetupError
from repairgym.sandbox.client import close_all
from repairgym.sandbox.protocol import Backend, Limits, Sandbox
from repairgym.store.home import Store, home_folder
from repairgym.store.layers import Image
from repairgym.store.scratch import Scratch, scratch_folder

NAMES = ("auto", "native", "docker")
_START_TIMEOUT_SECONDS = 30
"""How long `stop` waits for sandboxes that are still starting."""
_setting_up = threading.RLock()


def check_backend(backend: str | Backend) -> None:
    if backend not in NAMES and not callable(getattr(backend, "start", None)):
        raise InputError(f"Unknown backend {backend!r}. Use one of {', '.join(NAMES)}, or a Backend object.")


def layer_files(image: Image) -> list[Path]:
    """List the image's layers as OCI tar files, lowest first, for a backend of your own.

    They are a cache in the scratch space, and last for at least ten minutes. Only read them.
    """
    return [Scratch.current().tar_file(Store.current(), layer) for layer in image.layers]


def get_backend(backend: str | Backend) -> Backend:
    """Return the backend named `auto`, `native` or `docker`, ready for use. An object is returned as it is.

    Raises `SetupError` if the backend cannot work on this machine.
    """
    check_backend(backend)
    if not isinstance(backend, str):
        return backend
    with _setting_up:
        return _named(backend, os.getpid(), home_folder(), scratch_folder())


@cache
def _named(name: str, *identity: int | Path) -> Backend:
    if name == "auto":
        return _first_that_works(*identity)
    backend: Backend
    if name == "native":
        from repairgym.sandbox.native import NativeBackend

        backend = NativeBackend()
    else:
        from repairgym.sandbox.docker import DockerBackend

        backend = DockerBackend()
    # Registered after the backend's own clean-up, so that it runs before.
    atexit.register(close_all)
    return backend


def _first_that_works(*identity: int | Path) -> Backend:
    reasons = []
    for candidate in ("native", "docker"):
        try:
            return _named(candidate, *identity)
        except SetupError as error:
            reasons.append(f"  {candidate}: {error}")
    raise SetupError("\n".join(["No sandbox can run on this machine.", *reasons]))


def _unlock_after_fork() -> None:
    global _setting_up
    _setting_up = threading.RLock()


os.register_at_fork(after_in_child=_unlock_after_fork)


class Stopped(RepairGymError):
    """The backend was stopped. This is not a `SandboxError`, so nothing tries again."""


class StoppableBackend:
    """Lets another thread stop a backend, with every sandbox that it has started."""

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
