"""Turns the candidates of `mine` and `synth` into a task file, and counts what became of each.

Outcomes are counted in the order of the items, whichever job ends first. So the task file and the funnel
are the same for any number of workers, and whether or not the run was resumed.
"""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from repairgym.datasets.outputs import Output, digest_of, other_job
from repairgym.datasets.tasks import load_tasks, write_tasks
from repairgym.errors import InputError, RepairGymError
from repairgym.files import content_key
from repairgym.runs.driver import Driver
from repairgym.runs.journal import (
    Journal,
    beside,
    check_json_lines,
    claim_journal,
    journal_file,
    read_entries,
)
from repairgym.sandbox.protocol import Backend
from repairgym.task import Task
from repairgym.versions import FORMAT_VERSION, FormatVersion

ERROR, DUPLICATE = "error", "duplicate"
"""The two stages that every pipeline has after its own."""
TIMEOUT = "timeout"
"""The stage of a candidate that was stopped at its time limit. A higher limit tries it again."""

log = logging.getLogger(__name__)


class Outcome(BaseModel):
    """What became of one candidate: a task, or the stage at which it was rejected."""

    model_config = ConfigDict(frozen=True)

    candidate: str
    task: Task | None = None
    stage: str = ""
    reason: str = ""
    """A few words that many candidates share. The funnel counts by them."""
    detail: str = ""
    """What is particular to this candidate, such as a log."""
    held: Task | None = None
    """A validated fix that has no statement fit for training. It goes into a file of its own."""

    @classmethod
    def kept(cls, task: Task) -> Self:
        return cls(candidate=task.instance_id, task=task)

    @classmethod
    def rejected(cls, candidate: str, stage: str, reason: str, detail: str = "") -> Self:
        text = detail.encode(errors="backslashreplace").decode()
        return cls(candidate=candidate, stage=stage, reason=reason, detail=text)

    @classmethod
    def of_error(cls, candidate: str, error: Exception) -> Self:
        return cls.rejected(candidate, ERROR, type(error).__name__, str(error))


class Funnel(BaseModel):
    """Counts the candidates, those rejected at each stage with the reasons, and those that became tasks."""

    repairgym_format: FormatVersion = FORMAT_VERSION
    candidates: int = 0
    fell: dict[str, dict[str, int]] = {}
    """The numbers of rejected candidates by stage, in the order of the stages, and then by reason."""
    tasks: int = 0

    @property
    def errors(self) -> int:
        """The number of candidates that met a failure of ours. The same call tries them again."""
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


class _JournalIndex:
    """Finds a finished job's outcomes by its key. Only the offsets of the journal's lines are in memory."""

    def __init__(self, journal: Journal, timeout: float = 0) -> None:
        self._journal, self._timeout = journal, timeout
        self._offsets: dict[str, int] = {}
        self._settled: set[str] = set()
        self.settings: set[str] = set()
        """The keys of the settings under which earlier runs wrote."""
        for offset, entry in journal.entries():
            with suppress(ValueError, TypeError, KeyError):  # It is damaged, so its job runs again.
                self._note(entry["key"], _outcomes(entry), offset, entry.get("timeout", 0))
                self.settings.add(entry["settings"])

    def is_settled(self, key: str) -> bool:
        """Say whether the job has finished with no failure of ours, or has had all the time that it may."""
        return key in self._settled

    def of(self, key: str) -> list[Outcome]:
        return _outcomes(self._journal.read(self._offsets[key]))

    def add(self, key: str, settings: str, outcomes: Sequence[Outcome]) -> None:
        rows = [outcome.model_dump(exclude_unset=True) for outcome in outcomes]
        entry: dict[str, object] = {"outcomes": rows, "key": key, "settings": settings}
        if any(outcome.stage == TIMEOUT for outcome in outcomes):
            entry["timeout"] = self._timeout
        self._note(key, outcomes, self._journal.add(entry), self._timeout)

    def _note(self, key: str, outcomes: Sequence[Outcome], offset: int, timeout: float) -> None:
        self._offsets[key] = offset
        stages = {outcome.stage for outcome in outcomes}
        if ERROR in stages or (TIMEOUT in stages and timeout < self._timeout):
            self._settled.discard(key)
        else:
            self._settled.add(key)


def _outcomes(entry: dict[str, Any]) -> list[Outcome]:
    return [Outcome.model_validate(row) for row in entry["outcomes"]]


class Item(Protocol):
    """The input of one job: a candidate, or a batch of them."""

    @property
    def key(self) -> str:
        """A short name. Under the same settings, the same name must mean the same work."""


AnyItem = TypeVar("AnyItem", bound=Item)


class TaskPipeline:
    """Runs the jobs that make tasks. Use it in a `with`, whose end writes the task file even after an error.

    `settings` is whatever else decides a job's outcomes, as JSON-like values. `on_result` sees each outcome
    as it is counted, and may raise to end the run. Tasks with the same `identity` are duplicates.
    Jobs start their sandboxes on the pipeline's `backend`, so that none is left after the `with`.
    `timeout` is the time limit that the jobs keep to: one that ran out of a shorter time is tried again.

    A task file that would lose tasks is refused: one that was made with other settings than these or the
    `earlier` ones, under which earlier releases did the same job, or that has more tasks than `limit`, or one
    that this run no longer `wants`.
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
        earlier: Sequence[object] = (),
        wants: Callable[[Task], bool] = lambda _: True,
        inputs: Iterable[object] = (),
        overwrite: bool = False,
    ) -> None:
        if limit is not None and not (isinstance(limit, int) and limit > 0):
            raise InputError(f"The limit is {limit!r}. Give 1 or more, or leave it out to make every task.")
        inputs = list(inputs)
        self._driver = Driver(workers, executor, backend)
        self.out = Path(os.path.expanduser(out))
        check_json_lines(self.out)
        alike = [*earlier, settings]
        self.output = Output(
            self.out,
            alike[0],
            inputs=inputs,
            overwrite=overwrite,
            is_own=lambda: _is_written(self.out, alike),
        )
        claim_journal(self.output, journal_file(self.out), "outcomes")
        held = held_file(self.out)
        self._held_output = Output(
            held,
            alike[0],
            inputs=inputs,
            overwrite=overwrite,
            is_own=lambda: _is_written(self.out, alike, held),
        )
        if self.output.has_earlier(self.out):
            tasks = load_tasks(self.out)
            if len(tasks) > (limit or len(tasks)) or not all(map(wants, tasks)):
                raise other_job(self.out, "a higher --limit or another period")
        self.funnel = Funnel(fell={stage: {} for stage in (*stages, TIMEOUT, DUPLICATE, ERROR)})
        self._settings, self.limit, self._on_result = content_key(settings), limit, on_result
        self.workers, self.executor, self._identity = workers, executor, identity
        self._timeout = timeout
        self._tasks: dict[str, tuple[str, int]] = {}
        """For each task, the key of its job and its position among that job's outcomes."""
        self._held: dict[str, tuple[str, int]] = {}
        self.backend = self._driver.backend
        self._may_start = threading.Event()

    def __enter__(self) -> Self:
        self._journal = Journal(journal_file(self.out))
        try:
            self._known = _JournalIndex(self._journal, self._timeout)
        except BaseException:
            self._journal.close()
            raise
        if self._settings in self._known.settings:
            log.info("Resuming from %s", self._journal.path)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with closing(self._journal), self._driver:
            if kind is None or self._tasks or self._held:
                self._write()
        if kind is None:  # Someone who interrupts will not wait for a model's answer.
            self._driver.join()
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
        self._driver.workers = self.workers
        finished = self._driver.run(
            job, list(pending.values()), record=self._record, around=self._when_needed, affinity=affinity
        )
        with closing(finished):
            try:
                for item, _ in finished:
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

    def _record(self, item: Item, result: Sequence[Outcome] | RepairGymError) -> None:
        outcomes = [Outcome.of_error(item.key, result)] if isinstance(result, RepairGymError) else result
        self._known.add(self._key(item), self._settings, outcomes)

    def _when_needed(self, job: Callable[[AnyItem], Sequence[Outcome]], item: AnyItem) -> Sequence[Outcome]:
        """Hold a job back while a task that may reach the limit waits to be counted."""
        while not (self._driver.stopped.is_set() or self._may_start.wait(0.05)):
            pass
        outcomes = job(item)
        if self.limit and any(outcome.task for outcome in outcomes):
            self._may_start.clear()
        return outcomes

    def _write(self) -> None:
        files = [(self.output, self._tasks)]
        if self._held or self._held_output.path.exists():
            files.append((self._held_output, self._held))
        for output, places in files:
            with output.replacing() as [partial]:
                write_tasks(self._rows(places.values()), partial)
                digest = digest_of(partial)
            # With this, a copy of the task file and its journal resumes too.
            if not self._known.is_settled(digest):
                self._known.add(digest, self._settings, ())

    def _key(self, item: Item) -> str:
        return content_key(self._settings, item.key)

    def _count(self, key: str) -> None:
        for index, outcome in enumerate(self._known.of(key)):
            if self.enough:
                return
            task = outcome.task or outcome.held
            name = content_key(self._identity(task)) if task else ""
            if name in self._tasks or (outcome.held and name in self._held):
                outcome = Outcome.rejected(outcome.candidate, DUPLICATE, "the same as an earlier task")
            elif task:
                (self._tasks if outcome.task else self._held)[name] = (key, index)
            self.funnel.count(outcome)
            if self._on_result:
                self._on_result(outcome)

    def _rows(self, places: Iterable[tuple[str, int]]) -> Iterator[Task]:
        latest, outcomes = "", []
        for key, index in places:
            if key != latest:
                latest, outcomes = key, self._known.of(key)
            if task := outcomes[index].task or outcomes[index].held:
                yield task


def held_file(out: Path) -> Path:
    return beside(out, "held.jsonl")


def _is_written(out: Path, settings: Iterable[object], file: Path | None = None) -> bool:
    """Tell whether the journal has the digest of `file` or `out`, from a run with one of these settings."""
    digest, keys = digest_of(file or out), list(map(content_key, settings))
    return any(
        x.get("key") == digest and x.get("settings") in keys for _, x in read_entries(journal_file(out))
    )
