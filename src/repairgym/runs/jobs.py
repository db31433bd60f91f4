"""Runs many jobs at once, on this process's threads or on a Ray cluster."""

from collections.abc import Callable, Generator, Hashable, Sequence

from repairgym.errors import InputError, RepairGymError, require_extra
from repairgym.runs.local import Item, Result, run_on_threads


def check_workers(workers: int | None) -> None:
    if workers is not None and not (isinstance(workers, int) and workers > 0):
        raise InputError(f"workers is {workers!r}. Give a whole number of at least 1.")


def check_executor(executor: str) -> None:
    match str(executor).split(":", 1):
        case ["local"]:
            return None
        case ["ray", *address] if address != [""]:
            return require_extra("ray", f"The executor {executor}")
    raise InputError(f"There is no executor {executor!r}. Give local, ray or ray:ADDRESS.")


def run_jobs(
    job: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int | None,
    executor: str = "local",
    is_cached: Callable[[Item], bool] | None = None,
    affinity: Callable[[Item], Hashable] | None = None,
    is_stopped: Callable[[], bool] = lambda: False,
) -> Generator[tuple[Item, Result | RepairGymError], None, None]:
    """Yield each item with its result or error, as they finish. One item's failure cancels no other.

    A `SetupError` would meet every item, so it is raised. When the caller stops, no further job starts.
    An item is only read when its turn comes, so `items` may be far larger than memory.

    On Ray, `workers` counts for each node, and a node gets one copy of `job` that its threads share.
    A job may then run twice, and must give all that it found in its result: nodes share no files.
    A node is asked `is_cached(item)`, and gets first the items for which it says yes. Items of equal
    `affinity` need the same image, so they stay together. `is_stopped` ends a wait for the cluster.
    """
    check_workers(workers)
    check_executor(executor)
    if executor == "local":
        return run_on_threads(job, items, workers)
    from repairgym.runs.cluster import run_on_cluster

    address = executor.partition(":")[2] or None
    return run_on_cluster(job, items, workers, address, is_cached, affinity, is_stopped)
