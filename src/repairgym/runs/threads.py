"""Runs work on this process's threads: a batch's jobs, blocking calls from async code, and the reverse.

The work happens in sandboxes, so threads are enough.
"""

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, ParamSpec, Self, TypeVar

from repairgym.errors import RepairGymError, SetupError
from repairgym.store.processes import usable_cpus

Item = TypeVar("Item")
Result = TypeVar("Result")
_P = ParamSpec("_P")


def run_on_threads(
    job: Callable[[Item], Result], items: Sequence[Item], workers: int | None
) -> Generator[tuple[Item, Result | RepairGymError], None, None]:
    waiting, taking = iter(range(len(items))), threading.Lock()
    finished = queue.SimpleQueue[tuple[Item, Result | RepairGymError] | BaseException]()
    stop = threading.Event()

    def work() -> None:
        try:
            while not stop.is_set():
                with taking:
                    index = next(waiting, None)
                if index is None:
                    return
                item = items[index]
                finished.put((item, result_or_error(job, item)))
        except BaseException as error:  # noqa: BLE001 - handed to the caller's thread.
            finished.put(error)

    try:
        # Daemons, so that Ctrl-C does not wait for a long build; sandboxes end with the process.
        for _ in range(min(workers or usable_cpus(), len(items))):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(len(items)):
            if isinstance(result := _next_from(finished), BaseException):
                raise result
            yield result
    finally:
        stop.set()


def result_or_error(job: Callable[[Item], Result], item: Item) -> Result | RepairGymError:
    """Run one job, and give its error as a value. A `SetupError` would meet every job, so it is raised."""
    try:
        return job(item)
    except SetupError:
        raise
    except RepairGymError as error:
        return error


def wait_for(future: Future[Result]) -> Result:
    """Wait for a future, waking often so that Ctrl-C is noticed even if another thread receives it."""
    while not future.done():
        wait([future], timeout=0.05)
    return future.result()


def _next_from(finished: queue.SimpleQueue[Item]) -> Item:
    """Wait for the next item, waking often as `wait_for` does."""
    while True:
        with suppress(queue.Empty):
            return finished.get(timeout=0.05)


class EpisodeThread:
    """Runs an episode's blocking calls in order, so that no episode waits for another."""

    def __init__(self, on_exit: Callable[[], object]) -> None:
        self._on_exit = on_exit
        self._thread = ThreadPoolExecutor(1, "repairgym-episode")

    async def run(self, function: Callable[_P, Result], *args: _P.args, **kwargs: _P.kwargs) -> Result:
        return await asyncio.wrap_future(self.start(function, *args, **kwargs))

    def start(self, function: Callable[_P, Result], *args: _P.args, **kwargs: _P.kwargs) -> Future[Result]:
        def call() -> Result:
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

    def run(self, awaitable: Awaitable[Result]) -> Result:
        async def wait() -> Result:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), self._loop).result()

    def close(self) -> None:
        """Stop the loop, and cancel whatever is still running on it."""
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()


def run_blocking(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine as `asyncio.run` does, but on a thread of its own.

    That works in a notebook, whose loop is already running. It also keeps an interrupt from landing in the
    middle of a write: the work is cancelled and cleaned up, and then the interrupt is raised again.
    """
    started: Future[asyncio.Task[Result]] = Future()

    async def main() -> Result:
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
