"""Jobs on threads of this process. The work happens in sandboxes, so threads are enough."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from repairgym.errors import InputError, RepairGymError, SetupError

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_jobs(
    job: Callable[[Item], Result], items: Sequence[Item], workers: int | None
) -> Iterator[tuple[Item, Result | RepairGymError]]:
    """Each item with its result or error, as they finish. One item's failure cancels nothing.

    A `SetupError` would meet every item, so it is raised. When the caller stops, no further job starts.
    """
    if workers is not None and not (isinstance(workers, int) and workers > 0):
        raise InputError(f"workers is {workers!r}. Give a whole number of at least 1.")
    waiting = queue.SimpleQueue[Item]()
    finished = queue.SimpleQueue[tuple[Item, Result | Exception]]()
    stop = threading.Event()
    for item in items:
        waiting.put(item)

    def work() -> None:
        while not stop.is_set():
            try:
                item = waiting.get_nowait()
            except queue.Empty:
                return
            try:
                finished.put((item, job(item)))
            except Exception as error:  # noqa: BLE001 - handed to the caller's thread.
                finished.put((item, error))

    # Daemons, so that Ctrl-C does not wait for a long build; sandboxes end with the process.
    for _ in range(min(workers or os.cpu_count() or 1, len(items))):
        threading.Thread(target=work, daemon=True).start()
    try:
        for _ in items:
            item, result = finished.get()
            if isinstance(result, Exception) and (
                isinstance(result, SetupError) or not isinstance(result, RepairGymError)
            ):
                raise result
            yield item, result
    finally:
        stop.set()
