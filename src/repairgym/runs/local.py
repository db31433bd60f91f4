"""Jobs on threads of this process. The work happens in sandboxes, so threads are enough."""

import os
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

from repairgym.errors import RepairGymError, SetupError

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_on_threads(
    job: Callable[[Item], Result], items: Sequence[Item], workers: int | None
) -> Generator[tuple[Item, Result | RepairGymError], None, None]:
    waiting, taking = iter(range(len(items))), threading.Lock()
    finished = queue.SimpleQueue[tuple[Item, Result | RepairGymError] | BaseException]()
    stop = threading.Event()

    def attempt(item: Item) -> Result | RepairGymError:
        try:
            return job(item)
        except SetupError:
            raise
        except RepairGymError as error:
            return error

    def work() -> None:
        try:
            while not stop.is_set():
                with taking:
                    index = next(waiting, None)
                if index is None:
                    return
                item = items[index]
                finished.put((item, attempt(item)))
        except BaseException as error:  # noqa: BLE001 - handed to the caller's thread.
            finished.put(error)

    try:
        # Daemons, so that Ctrl-C does not wait for a long build; sandboxes end with the process.
        for _ in range(min(workers or os.cpu_count() or 1, len(items))):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(len(items)):
            if isinstance(result := _next_from(finished), BaseException):
                raise result
            yield result
    finally:
        stop.set()


def wait_for(future: Future[Result]) -> Result:
    """Wakes often, for the reason that `_next_from` gives."""
    while not future.done():
        wait([future], timeout=0.05)
    return future.result()


def _next_from(finished: queue.SimpleQueue[Item]) -> Item:
    """The kernel may give Ctrl-C to another thread, and then this one only notices it on waking."""
    while True:
        with suppress(queue.Empty):
            return finished.get(timeout=0.05)
