"""Turns a `backend=` argument into a backend. Each kind is set up once for each process and store."""

import atexit
import os
import threading
from functools import cache
from pathlib import Path

from repairgym.errors import InputError, SetupError
from repairgym.sandbox.client import close_all
from repairgym.sandbox.protocol import Backend
from repairgym.store.home import Store, home_folder
from repairgym.store.layers import Image
from repairgym.store.scratch import scratch_folder

NAMES = ("auto", "native", "docker")
_setting_up = threading.RLock()


def check_backend(backend: str | Backend) -> None:
    if backend not in NAMES and not callable(getattr(backend, "start", None)):
        raise InputError(f"Unknown backend {backend!r}. Use one of {', '.join(NAMES)}, or a Backend object.")


def layer_files(image: Image) -> list[Path]:
    """List the image's layers as OCI tar files, lowest first, for a backend of your own. Only read them."""
    return list(map(Store.current().checked_file, image.layers))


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
