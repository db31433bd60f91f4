"""Drives the resumable batches of `validate`, `eval`, `select`, `mine`, `synth` and `rollout`.

A command says what its job is, and how to recall and record a result. The driver skips what is finished,
runs the rest on threads or on Ray, and leaves no sandbox behind however the batch ends. A job repeats what
fails for a transient reason with `retrying`.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Self, TypeVar, cast

import tenacity

from repairgym.errors import InputError, RepairGymError, SetupError, require_extra
from repairgym.runs.threads import Item, Result, result_or_error, run_on_threads
from repairgym.sandbox.backends import StoppableBackend, check_backend, get_backend
from repairgym.sandbox.protocol import Backend

_Function = TypeVar("_Function", bound=Callable[..., Any])
_WINDOW_SECONDS = 30.0
_QUIET_SECONDS = 0.25
"""The least time between two reports of sampled tokens, which may come faster than anyone can read."""


class Driver:
    """Runs a batch's jobs. Use it in a `with`, whose end closes every sandbox started on `backend`."""

    def __init__(self, workers: int | None, executor: str, backend: str | Backend = "auto") -> None:
        check_workers(workers)
        check_executor(executor)
        check_backend(backend)
        self.workers, self.executor = workers, executor
        self.is_local, self.stopped = executor == "local", threading.Event()
        self._stoppable = StoppableBackend(backend)
        # Ray's workers are killed at the end, and their sandboxes end with them.
        self.backend = self._stoppable if self.is_local else backend
        self._threads: set[threading.Thread] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stoppable.stop()
        self.stopped.set()

    def join(self) -> None:
        """Wait for the jobs that were still running on this machine when the batch ended."""
        for thread in list(self._threads):
            thread.join()

    def run(
        self,
        job: Callable[[Item], Result],
        items: Sequence[Item],
        *,
        recall: Callable[[Item], Result | None] | None = None,
        record: Callable[[Item, Result | RepairGymError], object] | None = None,
        around: Callable[[Callable[[Item], Result], Item], Result] = lambda job, item: job(item),
        needs_sandbox: Callable[[Item], bool] = lambda _: False,
        is_cached: Callable[[Item], bool] | None = None,
        affinity: Callable[[Item], Hashable] | None = None,
    ) -> Generator[tuple[Item, Result | RepairGymError], None, None]:
        """Yield each item with its result or its error, as `run_jobs` does.

        Items for which `recall` finds an earlier result come first, and are not run. `record` gets each
        new result before it is yielded. If an item `needs_sandbox`, a machine that can start none raises
        one `SetupError`, and not an error for each item.

        `around(job, item)` wraps each call of the job, and always runs in this process. With Ray it is
        called once the node has answered, and the `job` that it gets only gives that answer.
        """
        if recall:
            pending = []
            for index, item in enumerate(items):
                if (earlier := recall(item)) is None:
                    pending.append(index)
                else:
                    yield item, earlier
            items = LazyItems(items.__getitem__, pending)
        backend = self.backend

        def unless_stopped(item: Item) -> Result:
            self._stoppable.check()
            result = job(item)
            self._stoppable.check()  # A job whose sandboxes were closed under it has no valid result.
            return result

        def on_thread(item: Item) -> Result:
            self._threads.add(threading.current_thread())
            return around(unless_stopped, item)

        def on_node(item: Item) -> Result:
            if needs_sandbox(item):
                get_backend(backend)
            return job(item)

        if self.is_local and any(map(needs_sandbox, items)):
            self._stoppable.set_up()
        work = on_thread if self.is_local else on_node
        finished = run_jobs(
            work, items, self.workers, self.executor, is_cached, affinity, self.stopped.is_set
        )
        with closing(finished):
            for item, result in finished:
                if not self.is_local:
                    result = result_or_error(partial(around, partial(_answer_with, result)), item)
                if record:
                    record(item, result)
                yield item, result

    async def record_all(
        self,
        results: Generator[tuple[Item, Result], None, None],
        record: Callable[[Item, Result], Awaitable[object]],
    ) -> None:
        """Await `record` for each of the `results` of `run`, without blocking the event loop."""
        with closing(results), ThreadPoolExecutor(1, "repairgym-dispatch") as thread:
            try:
                while ended := await asyncio.wrap_future(thread.submit(lambda: next(results, None))):
                    await record(*ended)
            finally:
                self.stopped.set()

    async def run_coroutines(
        self, jobs: Iterator[Awaitable[Result]], record: Callable[[Result], Awaitable[object]]
    ) -> None:
        """Await `workers` jobs at a time on this event loop, and `record` each result.

        After a `SetupError` no further job starts. It is raised once those under way have finished.
        """
        fatal: list[SetupError] = []

        async def work() -> None:
            while not fatal and (job := next(jobs, None)):
                try:
                    result = await job
                except SetupError as error:
                    fatal.append(error)
                else:
                    await record(result)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self.workers or 1):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from failures.exceptions[0].__cause__
        if fatal:
            raise fatal[0]


def _answer_with(answer: Result | RepairGymError, _: object) -> Result:
    """Stand in for a job that a node has already run."""
    if isinstance(answer, RepairGymError):
        raise answer
    return answer


class LazyItems(Sequence[Item]):
    """The items `load(key)` for each key. Each is loaded when it is read, and none is kept."""

    def __init__(self, load: Callable[[Any], Item], keys: Sequence[object]) -> None:
        self._load, self._keys = load, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: Any) -> Any:
        return self._load(self._keys[index])

    def __iter__(self) -> Iterator[Item]:
        return map(self._load, self._keys)


@dataclass(frozen=True)
class Progress:
    """What `on_progress` gets: once before any work, and then at each change.

    The counts are of episodes or predictions, and include what earlier runs in the folder have graded.
    """

    total: int
    done: int
    resolved: int
    errors: int
    tokens_per_second: float
    """The sampling rate over the last 30 seconds."""


class Tally:
    """Counts outcomes and sampled tokens, and reports them to `on_progress`."""

    def __init__(
        self, total: int, done: int, resolved: int, on_progress: Callable[[Progress], object] | None
    ) -> None:
        self._total, self._done, self._resolved, self._errors = total, done, resolved, 0
        self._on_progress = on_progress or (lambda _: None)
        self._recent = deque[tuple[float, int]]()
        self._recent_tokens = 0
        self._started = self._reported = time.monotonic()
        self._report()

    def add_tokens(self, count: int) -> None:
        self._recent.append((now := time.monotonic(), count))
        self._recent_tokens += count
        if now - self._reported > _QUIET_SECONDS:
            self._report()

    def add(self, outcome: str) -> None:
        self._done += 1
        self._resolved += outcome == "resolved"
        self._errors += outcome == "error"
        self._report()

    def _report(self) -> None:
        self._reported = now = time.monotonic()
        while self._recent and self._recent[0][0] < now - _WINDOW_SECONDS:
            self._recent_tokens -= self._recent.popleft()[1]
        rate = self._recent_tokens / max(1.0, min(_WINDOW_SECONDS, now - self._started))
        self._on_progress(Progress(self._total, self._done, self._resolved, self._errors, rate))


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


def retrying(
    is_transient: Callable[[BaseException], bool],
    tries: int,
    first_wait: float = 0,
    longest_wait: float = inf,
) -> Callable[[_Function], _Function]:
    """Give a decorator that calls a function, plain or async, up to `tries` times.

    The wait between two tries starts at `first_wait` seconds, and doubles up to `longest_wait`.
    The last error is raised as it is.
    """
    decorator = tenacity.retry(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_attempt(tries),
        wait=tenacity.wait_exponential(multiplier=first_wait, max=longest_wait),
        reraise=True,
    )
    return cast("Callable[[_Function], _Function]", decorator)
