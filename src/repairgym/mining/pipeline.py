"""Turns candidates into a task file, and counts what became of each."""

import hashlib
import itertools
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from repairgym.datasets.tasks import write_tasks
from repairgym.errors import InputError, RepairGymError
from repairgym.files import content_key
from repairgym.runs.jobs import check_executor, check_workers, run_jobs
from repairgym.runs.journal import Journal, Place, journal_file
from repairgym.runs.stopping import StoppableBackend
from repairgym.sandbox.protocol import Backend
from repairgym.task import Task
from repairgym.versions import FORMAT_VERSION, FormatVersion

# What became of each candidate for a task, and the counts of that.


ERROR, DUPLICATE = "error", "duplicate"
"""The two stages that every factory has after its own."""
TIMEOUT = "timeout"
"""The stage of a candidate that was stopped at its time limit. A higher limit tries it again."""


class Outcome(BaseModel):
    """One candidate: a task, or the stage at which it fell."""

    model_config = ConfigDict(frozen=True)

    candidate: str
    task: Task | None = None
    stage: str = ""
    reason: str = ""
    """A few words that many candidates share. The funnel counts by them."""
    detail: str = ""
    """What is particular to this candidate, such as a log."""

    @classmethod
    def kept(cls, task: Task) -> Self:
        return cls(candidate=task.instance_id, task=task)

    @classmethod
    def fell(cls, candidate: str, stage: str, reason: str, detail: str = "") -> Self:
        text = detail.encode(errors="backslashreplace").decode()
        return cls(candidate=candidate, stage=stage, reason=reason, detail=text)

    @classmethod
    def of_error(cls, candidate: str, error: Exception) -> Self:
        return cls.fell(candidate, ERROR, type(error).__name__, str(error))


class Funnel(BaseModel):
    """How many candidates were looked at, how many fell at each stage and why, and how many became tasks."""

    repairgym_format: FormatVersion = FORMAT_VERSION
    candidates: int = 0
    fell: dict[str, dict[str, int]] = {}
    """By stage, in the order of the stages, and then by reason."""
    tasks: int = 0

    @property
    def errors(self) -> int:
        """Candidates that met a failure of ours. The same call tries them again."""
        return sum(self.fell.get(ERROR, {}).values())

    def count(self, outcome: Outcome) -> None:
        self.candidates += 1
        if outcome.task:
            self.tasks += 1
        else:
            reasons = self.fell.setdefault(outcome.stage, {})
            reasons[outcome.reason] = reasons.get(outcome.reason, 0) + 1


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the funnel of the candidates that had finished by then."""

    def __init__(self, funnel: Funnel) -> None:
        super().__init__()
        self.funnel = funnel


# Every finished job's outcomes, as a journal has them.


class Outcomes:
    """By the job's key. Memory holds where each line is, not what it says."""

    def __init__(self, journal: Journal, timeout: float = 0) -> None:
        self._journal, self._timeout = journal, timeout
        self._places: dict[str, Place] = {}
        self._settled: set[str] = set()
        self.settings: set[str] = set()
        """The keys of the settings under which earlier runs wrote."""
        for place, entry in journal.entries():
            with suppress(ValueError, TypeError, KeyError):  # It is damaged, so its job runs again.
                self._note(entry["key"], _outcomes(entry), place, entry.get("timeout", 0))
                self.settings.add(entry["settings"])

    def is_settled(self, key: str) -> bool:
        """Whether the job has finished with no failure of ours, or has had all the time that it may."""
        return key in self._settled

    def of(self, key: str) -> list[Outcome]:
        return _outcomes(self._journal.read(self._places[key]))

    def add(self, key: str, settings: str, outcomes: Sequence[Outcome]) -> None:
        rows = [outcome.model_dump(exclude_unset=True) for outcome in outcomes]
        entry: dict[str, object] = {"outcomes": rows, "key": key, "settings": settings}
        if any(outcome.stage == TIMEOUT for outcome in outcomes):
            entry["timeout"] = self._timeout
        self._note(key, outcomes, self._journal.add(entry), self._timeout)

    def _note(self, key: str, outcomes: Sequence[Outcome], place: Place, timeout: float) -> None:
        self._places[key] = place
        stages = {outcome.stage for outcome in outcomes}
        if ERROR in stages or (TIMEOUT in stages and timeout < self._timeout):
            self._settled.discard(key)
        else:
            self._settled.add(key)


def _outcomes(entry: dict[str, Any]) -> list[Outcome]:
    return [Outcome.model_validate(row) for row in entry["outcomes"]]


# From candidates to a task file: the jobs, the journal, the limit and the funnel of `mine` and `synth`.
#
# Outcomes count in the order of the items, whichever job ends first. So the task file and the funnel are
# the same for any number of workers, and whether or not the run was resumed.


log = logging.getLogger(__name__)


class Item(Protocol):
    """The input of one job: a candidate, or a batch of them."""

    @property
    def key(self) -> str:
        """A short name. Under the same settings, the same name must mean the same work."""


AnyItem = TypeVar("AnyItem", bound=Item)


class TaskPipeline:
    """Use it in a `with`, which writes the task file at its end, even where the run is cut short.

    `settings` is whatever else decides a job's outcomes, as JSON-like values. `on_result` sees each outcome
    as it is counted, and may raise to end the run. Tasks with the same `identity` are duplicates.
    Jobs start their sandboxes on the factory's `backend`, so that none is left after the `with`.
    `timeout` is the time limit that the jobs keep to: one that ran out of a shorter time is tried again.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        *,
        settings: object,
        stages: Sequence[str],
        limit: int | None = None,
        timeout: float = 0,
        backend: str | Backend = "auto",
        workers: int | None = None,
        executor: str = "local",
        on_result: Callable[[Outcome], object] | None = None,
        identity: Callable[[Task], object] = lambda task: task.instance_id,
    ) -> None:
        if limit is not None and not (isinstance(limit, int) and limit > 0):
            raise InputError(f"The limit is {limit!r}. Give 1 or more, or leave it out to make every task.")
        check_workers(workers)
        check_executor(executor)
        self.out = _checked(Path(os.path.expanduser(out)))
        self.funnel = Funnel(fell={stage: {} for stage in (*stages, TIMEOUT, DUPLICATE, ERROR)})
        self._settings, self.limit, self._on_result = content_key(settings), limit, on_result
        self.workers, self.executor, self._identity = workers, executor, identity
        self._timeout = timeout
        self._tasks: dict[str, tuple[str, int]] = {}
        """Where the journal has each."""
        self._stoppable = StoppableBackend(backend)
        self.backend = self._stoppable if executor == "local" else backend  # Ray's workers are killed.
        self._may_start = threading.Event()
        self._closed = False
        self._threads: set[threading.Thread] = set()

    def __enter__(self) -> Self:
        self._journal = Journal(journal_file(self.out))
        try:
            self._known = Outcomes(self._journal, self._timeout)
        except BaseException:
            self._journal.close()
            raise
        if self._settings in self._known.settings:
            log.info("Resuming from %s", self._journal.path)
        elif self._known.settings:
            log.warning(
                "%s was made with other settings, and will be replaced. Those settings bring it back.",
                self.out,
            )
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with closing(self._journal):
            try:
                if kind is None or self._tasks:
                    self._write()
            finally:
                self._stoppable.stop()
                self._closed = True
        if kind is None:  # Someone who interrupts will not wait for a model's answer.
            for thread in list(self._threads):
                thread.join()
        self.funnel.fell = {
            stage: dict(sorted(reasons.items(), key=lambda each: (-each[1], each[0])))
            for stage, reasons in self.funnel.fell.items()
            if reasons
        }
        if kind is KeyboardInterrupt:
            raise Interrupted(self.funnel) from None

    @property
    def enough(self) -> bool:
        return self.funnel.tasks == self.limit

    def run(
        self,
        job: Callable[[AnyItem], Sequence[Outcome]],
        items: Sequence[AnyItem],
        affinity: Callable[[AnyItem], Hashable] | None = None,
    ) -> None:
        """Count the outcomes of each item until there are `enough` tasks. It may be called again.

        `job` and the items must be picklable. A `RepairGymError` that it raises is counted as an error,
        and the next run tries that item again. Items of one `affinity` need the same image.
        """
        waiting = deque(self._key(item) for item in items)
        pending = {key: x for key, x in zip(waiting, items, strict=True) if not self._known.is_settled(key)}

        def count_finished() -> None:
            while waiting and waiting[0] not in pending and not self.enough:
                self._count(waiting.popleft())

        count_finished()
        if self.enough or not pending:
            return
        self._may_start.set()
        work = partial(self._here, job) if self.executor == "local" else job
        with closing(
            run_jobs(work, list(pending.values()), self.workers, self.executor, affinity=affinity)
        ) as results:
            try:
                for item, result in results:
                    if isinstance(result, RepairGymError):
                        result = [Outcome.of_error(item.key, result)]
                    self._known.add(self._key(item), self._settings, result)
                    pending.pop(self._key(item), None)
                    count_finished()
                    if self.enough:
                        return
                    self._may_start.set()
            except BaseException:
                self._on_result = None
                for key in waiting:  # So that the task file loses nothing that it had.
                    if key not in pending:
                        self._count(key)
                raise

    def _here(self, job: Callable[[AnyItem], Sequence[Outcome]], item: AnyItem) -> Sequence[Outcome]:
        self._threads.add(threading.current_thread())
        while not (self._closed or self._may_start.wait(0.05)):
            pass
        self._stoppable.check()
        outcomes = job(item)
        if self.limit and any(outcome.task for outcome in outcomes):
            self._may_start.clear()  # It may reach the limit, so nothing starts until it is counted.
        return outcomes

    def _write(self) -> None:
        """The journal notes each file written. One that it does not know has been edited, and is kept."""
        if self.out.is_file() and self.out.stat().st_size and not self._known.is_settled(_digest(self.out)):
            names = (self.out.with_name(f"{self.out.name}.{number}.bak") for number in itertools.count(1))
            backup = self.out.rename(next(name for name in names if not os.path.lexists(name)))
            log.warning("%s has changed since it was written, and is kept as %s.", self.out, backup)
        write_tasks(self._kept(), self.out)
        if not self._known.is_settled(digest := _digest(self.out)):
            self._known.add(digest, self._settings, ())

    def _key(self, item: Item) -> str:
        return content_key(self._settings, item.key)

    def _count(self, key: str) -> None:
        for index, outcome in enumerate(self._known.of(key)):
            if self.enough:
                return
            if outcome.task and (name := content_key(self._identity(outcome.task))) in self._tasks:
                outcome = Outcome.fell(outcome.candidate, DUPLICATE, "the same as an earlier task")
            elif outcome.task:
                self._tasks[name] = (key, index)
            self.funnel.count(outcome)
            if self._on_result:
                self._on_result(outcome)

    def _kept(self) -> Iterator[Task]:
        latest, outcomes = "", []
        for key, index in self._tasks.values():
            if key != latest:
                latest, outcomes = key, self._known.of(key)
            if task := outcomes[index].task:
                yield task


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checked(out: Path) -> Path:
    if os.path.isdir(out) or not out.name:
        raise InputError(f"{out}: this is a folder. Give --out the name of a file, such as tasks.jsonl.")
    if out.suffix in (".json", ".parquet", ".gz"):
        raise InputError(f"{out}: tasks are written as JSON Lines. Give --out a name that ends in .jsonl.")
    if os.path.exists(out) and out.stat().st_size and not os.path.exists(journal_file(out)):
        raise InputError(
            f"{out} has no journal beside it, so its contents would be lost. Give another --out."
        )
    return out
