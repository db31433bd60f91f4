"""Runs blocking calls from async code, and async code from blocking calls."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, Self, TypeVar

from repairgym.runs.local import wait_for

_P = ParamSpec("_P")
_T = TypeVar("_T")


class EpisodeThread:
    """Runs an episode's blocking calls in order, so that no episode waits for another."""

    def __init__(self, on_exit: Callable[[], object]) -> None:
        self._on_exit = on_exit
        self._thread = ThreadPoolExecutor(1, "repairgym-episode")

    async def run(self, function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await asyncio.wrap_future(self.start(function, *args, **kwargs))

    def start(self, function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        def call() -> _T:
            try:
                return function(*args, **kwargs)
            except StopIteration as error:  # asyncio cannot deliver this one, and would wait for ever.
                raise RuntimeError("StopIteration was raised").with_traceback(error.__traceback__) from None

        return self._thread.submit(call)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # Queued behind any call that a cancelled episode left running, and never cancelled itself.
        exited = asyncio.wrap_future(self._thread.submit(self._on_exit))
        self._thread.shutdown(wait=False)
        try:
            await asyncio.shield(exited)
        except asyncio.CancelledError:
            await asyncio.wait([exited])  # Whoever cancels expects the env to be closed on return.
            raise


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
        """Stop the loop, and cancel whatever is still running on it."""
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()


def run_blocking(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine as `asyncio.run` does, but on a thread of its own.

    That works in a notebook, whose loop is already running. It also keeps an interrupt from landing in the
    middle of a write: the work is cancelled and cleaned up, and then the interrupt is raised again.
    """
    started: Future[asyncio.Task[_T]] = Future()

    async def main() -> _T:
        task = asyncio.create_task(coroutine)
        started.set_result(task)
        return await task

    with ThreadPoolExecutor(1, "repairgym-rollout") as thread:
        finished = thread.submit(asyncio.run, main())
        try:
            return wait_for(finished)
        finally:
            if not (task := started.result()).done():
                task.get_loop().call_soon_threadsafe(task.cancel)
