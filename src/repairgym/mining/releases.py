"""A range of source releases: first each pair's groups of tests are found, and then each group is a job."""

import datetime
import os
from functools import lru_cache, partial

from repairgym.errors import InputError, RepairGymError
from repairgym.executors.jobs import run_jobs
from repairgym.mining.factory import Factory
from repairgym.mining.fixes import FILTER, Unfit
from repairgym.mining.funnel import Outcome
from repairgym.mining.proving import Prover
from repairgym.mining.reduction import NO_TESTS, Bench, Group, Pair, release_of
from repairgym.mining.source import Releases
from repairgym.task import Recipe


def pairs_to_mine(found: Releases, recipe: Recipe | None) -> list[Pair]:
    if len(found.versions) < 2:
        raise InputError(
            f"Fixes lie between releases, and that is only one. Write pypi:{found.repo}==OLD..NEW."
        )
    newer = reversed(range(1, len(found.versions)))
    return [Pair(found.snapshot_task(recipe, n - 1), found.versions[n], found.sources[n]) for n in newer]


def mine_releases(
    factory: Factory,
    pairs: list[Pair],
    prover: Prover,
    period: tuple[datetime.date, datetime.date],
) -> None:
    """With a limit, no more pairs are built ahead than keep the workers busy."""
    batch = len(pairs) if factory.limit is None else factory.workers or os.cpu_count() or 1
    look = partial(_survey, prover=prover, since=period[0], until=period[1])
    for start in range(0, len(pairs), batch):
        some = pairs[start : start + batch]
        surveyed = {
            pair.name: result for pair, result in run_jobs(look, some, factory.workers, factory.executor)
        }
        groups: list[Group] = []
        for pair in some:
            if isinstance(result := surveyed[pair.name], RepairGymError):
                result = [Group(pair, fallen=Outcome.of_error(pair.name, result))]
            groups += result
        factory.run(partial(_mine_group, prover=prover), groups, kin=lambda group: group.pair.name)
        if factory.enough:
            return
    name = pairs[0].base.repo
    if not factory.funnel.candidates:
        raise InputError(f"None of those releases of {name} is from that period. Change --since or --until.")
    if factory.funnel.fell[FILTER].get(NO_TESTS) == factory.funnel.candidates:
        raise InputError(f"Those source releases of {name} ship no tests. Mine its git repository instead.")


@lru_cache(maxsize=4)
def _bench(pair: Pair, prover: Prover) -> Bench:
    return Bench(pair, prover)


def _survey(pair: Pair, prover: Prover, since: datetime.date, until: datetime.date) -> list[Group]:
    try:
        with prover.working_on(pair.name):
            if not since <= release_of(pair.source, prover).date <= until:
                return []
            return _bench(pair, prover).groups()
    except Unfit as unfit:
        return [Group(pair, fallen=unfit.outcome(pair.name))]


def _mine_group(group: Group, prover: Prover) -> list[Outcome]:
    if group.fallen:
        return [group.fallen]
    try:
        with prover.working_on(group.key):
            return [Outcome(candidate=group.key, task=_bench(group.pair, prover).task_for(group))]
    except Unfit as unfit:
        return [unfit.outcome(group.key)]
