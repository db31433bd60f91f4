"""Async work for callers that block, whether or not their own thread runs an event loop."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


class LoopThread:
    """An event loop on a daemon thread, so that one left open keeps no process alive."""

    def __init__(self) -> None:
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._closed = asyncio.Event()

        async def serve() -> None:
            started.set_result(asyncio.get_running_loop())
            await self._closed.wait()

        self._thread = threading.Thread(target=lambda: asyncio.run(serve()), name="repairgym-io", daemon=True)
        self._thread.start()
        self._loop = started.result()

    def run(self, awaitable: Awaitable[_T]) -> _T:
        async def wait() -> _T:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), self._loop).result()

    def close(self) -> None:
        """Cancels whatever is still running."""
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()
