"""Runs jobs on threads of this process. The work happens in sandboxes, so threads are enough."""

import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

from repairgym.errors import RepairGymError, SetupError
from repairgym.store.processes import usable_cpus

Item = TypeVar("Item")
Result = TypeVar("Result")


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
