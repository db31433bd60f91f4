"""Giving up on verifiers that are at work, since one call may run tests for many minutes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from repairgym.harness.batch.stopping import StoppableBackend
from repairgym.harness.problem import Problem, on_backend, trials_of


@asynccontextmanager
async def abandonable(problem: Problem) -> AsyncIterator[Problem]:
    """A copy of `problem`. If the block is cancelled or fails, its sandboxes end and no more start."""
    backend = StoppableBackend(trials_of(problem).backend)
    try:
        yield on_backend(problem, backend)
    except BaseException:
        await asyncio.to_thread(backend.stop)
        raise
