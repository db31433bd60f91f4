"""Making a run of tests once: tried again after a failure of ours, and stored by content."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from pydantic import BaseModel

from repairgym.errors import SandboxError, SetupError
from repairgym.files import content_key
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import Files
from repairgym.patches.changes import digests
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.store.home import Store
from repairgym.store.image import Image

_RUNS_VERSION = 4
"""Part of every key. Raise it when the same files could give other results."""
_ATTEMPTS = 3

MakeRun = Callable[[Backend], TestRun]


class _Stored(BaseModel):
    run: TestRun


def run_key(files: Files, inputs: object, limits: Limits) -> str:
    """`inputs` is all else that the results depend on, the image aside."""
    return content_key(_RUNS_VERSION, digests(files), inputs, asdict(limits))


def cached_run(image: Image, key: str, make: MakeRun, backend: str | Backend) -> TestRun:
    """The backend is not touched where the store has the run."""
    store, kind = Store.current(), f"results/{image.id}/runs"
    if stored := store.get(kind, key, _Stored):
        return stored.run
    run = fresh_run(make, backend)
    if run.is_repeatable:
        with suppress(SetupError):  # The store may be read-only.
            store.put(kind, key, _Stored(run=run))
    return run


def fresh_run(make: MakeRun, backend: str | Backend) -> TestRun:
    started = get_backend(backend)

    def timed() -> TestRun:
        start, run = time.monotonic(), make(started)
        run.seconds = time.monotonic() - start
        return run

    for _ in range(_ATTEMPTS - 1):
        with suppress(SandboxError):
            run = timed()
            # A kill is the patch's doing only if it repeats.
            return timed() if run.killed else run
    return timed()
