"""The candidate that a thread is working on: its phase, which is logged, and its time limit."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from repairgym.errors import RepairGymError
from repairgym.harness.batch.stopping import StoppableBackend
from repairgym.mining.fixes import Unfit
from repairgym.mining.funnel import TIMEOUT
from repairgym.sandbox.protocol import Backend

log = logging.getLogger(__name__)

BUILDING = "building"


@dataclass
class _Candidate:
    name: str
    backend: StoppableBackend
    phase: str = "starting"


_current = ContextVar[_Candidate | None]("candidate", default=None)


def out_of_time(phase: str) -> str:
    return f"out of time while {phase}"


@contextmanager
def working_on(name: str, backend: str | Backend, seconds: float) -> Iterator[None]:
    """After `seconds`, closes every sandbox of `current_backend`, lets none start, and raises `Unfit`."""
    candidate, expired = _Candidate(name, StoppableBackend(backend)), threading.Event()

    def expire() -> None:
        expired.set()
        candidate.backend.stop()

    timer, token = threading.Timer(seconds, expire), _current.set(candidate)
    timer.daemon = True
    timer.start()
    try:
        yield
    except RepairGymError:
        # Whatever failed after its sandbox was closed says nothing of the candidate.
        if not expired.is_set():
            raise
    else:
        if not expired.is_set():
            return
    finally:
        _current.reset(token)
        timer.cancel()
        timer.join()
    detail = f"It was stopped after {seconds:g} seconds. A higher --timeout tries it again."
    raise Unfit(TIMEOUT, out_of_time(candidate.phase), detail)


def current_backend() -> StoppableBackend | None:
    candidate = _current.get()
    return candidate.backend if candidate else None


def enter_phase(phase: str) -> None:
    if (candidate := _current.get()) and phase != candidate.phase:
        candidate.backend.check()
        candidate.phase = phase
        log.info("%s: %s", candidate.name, phase)
