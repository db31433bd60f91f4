"""Ranking each task's candidates, in parallel. No verdict on a candidate comes into this module."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict

from pydantic import BaseModel, ConfigDict, ValidationError

from repairgym.agents.config import OPERATIONAL, EpisodeConfig
from repairgym.agents.selection.candidates import Offer
from repairgym.agents.verifiers.ranking import Ranking, Stage, rank
from repairgym.errors import RepairGymError
from repairgym.executors.jobs import run_jobs
from repairgym.files import content_key
from repairgym.harness.batch.stopping import StoppableBackend
from repairgym.harness.identity import task_key
from repairgym.harness.problem import problem_of, without_answers
from repairgym.store.journal import Journal
from repairgym.task import Task

_VERSION = 1
"""Raise it when the same candidates could be ranked otherwise."""


class _Entry(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    key: str
    ranking: Ranking


def rank_tasks(
    tasks: Sequence[Task],
    offers: Mapping[str, Sequence[Offer]],
    stages: Sequence[Stage],
    config: EpisodeConfig,
    journal: Journal,
) -> Generator[tuple[str, Ranking | RepairGymError], None, None]:
    """Each task's id and ranking, as they finish. However this ends, no sandbox is left."""
    backend = StoppableBackend(config.backend or "auto")
    usual = EpisodeConfig().describe()  # Left out, so that a setting which a release adds changes no key.
    settings = {x: y for x, y in config.describe().items() if x not in OPERATIONAL and y != usual.get(x)}
    method = [(x.verifier.name, x.shortlist, x.finalists_only) for x in stages]
    known = dict(_rankings_in(journal))

    def job(task: Task) -> tuple[str, Ranking]:
        candidates = [offer.candidate() for offer in offers[task.instance_id]]
        attempts = [(x.patch, x.messages) for x in candidates]
        key = content_key(_VERSION, task_key(without_answers(task)), attempts, method, settings)
        if key in known:
            return key, known[key]
        backend.set_up()  # A machine that can run nothing is one error, and not an abstention on each task.
        return key, rank(problem_of(task, backend, config.limits), candidates, stages, config.seed)

    try:
        with closing(run_jobs(job, tasks, config.workers)) as finished:
            for task, ended in finished:
                if isinstance(ended, RepairGymError):
                    yield task.instance_id, ended
                    continue
                key, ranking = ended
                # Where a verifier failed, the next run asks again.
                if key not in known and not any(x.opinion.failed for x in ranking.rounds):
                    journal.add({"key": key, "ranking": asdict(ranking)})
                yield task.instance_id, ranking
    finally:
        backend.stop()


def _rankings_in(journal: Journal) -> Iterator[tuple[str, Ranking]]:
    for _, fields in journal.entries():
        with suppress(ValidationError):  # It is damaged, so its task is ranked again.
            entry = _Entry.model_validate(fields)
            yield entry.key, entry.ranking
