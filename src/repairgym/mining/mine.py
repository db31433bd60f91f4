"""`mine`: tasks from the real fixes in a git history, or between source releases."""

import datetime
import logging
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from repairgym.errors import InputError, RepairGymError, SetupError
from repairgym.executors.jobs import run_jobs
from repairgym.harness.grading import RULES_VERSION
from repairgym.images import git
from repairgym.mining.commits import Commit, list_commits, paths_in
from repairgym.mining.factory import Factory
from repairgym.mining.fixes import BUILD, FILTER, STAGES, Layout, changed_lines
from repairgym.mining.funnel import ERROR, Funnel, Outcome
from repairgym.mining.history import MineCommit
from repairgym.mining.proving import Prover
from repairgym.mining.recipes import RecipeSource, read_recipe, unbuildable
from repairgym.mining.releases import NO_TESTS, Group, Pair, mine_group, survey
from repairgym.mining.source import Releases, Repository, read_source
from repairgym.mining.statements import Writer
from repairgym.sandbox.backends import check_backend
from repairgym.sandbox.protocol import Backend
from repairgym.task import Recipe, Task

if TYPE_CHECKING:
    from repairgym.agents.policy import Policy

log = logging.getLogger(__name__)

_MINING_VERSION = 1
"""Part of the journal's keys. Raise it when the same candidate could have another outcome."""
_MOST_FAILURES = 10


def mine(
    source: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    limit: int | None = None,
    since: datetime.date | str | None = None,
    until: datetime.date | str | None = None,
    recipe: RecipeSource = None,
    issues: str | os.PathLike[str] | None = None,
    policy: "str | Policy | None" = None,
    base_url: str | None = None,
    tests: bool = True,
    backend: str | Backend = "auto",
    workers: int | None = None,
    executor: str = "local",
    on_result: Callable[[Outcome], object] | None = None,
) -> Funnel:
    """Write validated tasks to `out` as JSON Lines, the latest fix first. The same call resumes.

    `source` is a git repository (a path, a URL or GitHub's `owner/name`) or `pypi:NAME==OLD..NEW`.
    `since` and `until` bound `created_at`, both days included. `issues` is a GitHub export to take
    statements from; a `policy` writes the others, and tests for fixes that came without. With
    `tests=False` nothing is built, and the tasks are similarity-only.
    """
    check_backend(backend)
    first, last = _day("since", since) or datetime.date.min, _day("until", until) or datetime.date.max
    if first > last:
        raise InputError(f"since ({first}) is after until ({last}). Swap them.")
    given, prover = (
        read_recipe(recipe),
        Prover(backend, Writer(issues=issues, policy=policy, base_url=base_url)),
    )
    found = read_source(source)
    place = found.location if isinstance(found, Repository) else "pypi"
    inputs = (place, found.repo, given and given.model_dump_json(), prover.writer.describe(), tests)
    builds = _Builds(on_result)
    factory = Factory(
        out,
        settings=("mine", _MINING_VERSION, RULES_VERSION, inputs),
        stages=STAGES,
        limit=limit,
        workers=workers,
        executor=executor,
        on_result=builds.watch,
        identity=_identity,
    )
    if isinstance(found, Repository):
        job = MineCommit(
            found, given, prover, needs_tests=tests and policy is None, similarity_only=not tests
        )
        commits = _commits(found, first, last, job.needs_tests)
        snapshots = {commit.id: partial(job.base_task, commit) for commit in commits}
        work = partial(factory.run, job, commits)
    else:
        if not tests:
            raise InputError("Only tests can tell a release's fixes apart. Give --no-tests a git repository.")
        pairs = _pairs(found, given)
        snapshots = {pair.name: partial(pair.base.model_copy) for pair in pairs}
        batch = len(pairs) if limit is None else workers or os.cpu_count() or 1
        work = partial(_mine_releases, factory, pairs, prover, (first, last), batch, workers, executor)
    with factory, closing(prover.writer):
        try:
            work()
            builds.check(1)
        except _NothingBuilds as failed:
            outcome = failed.args[0]
            task = snapshots[outcome.candidate.partition(" ")[0]]()
            raise unbuildable(task, outcome.detail, factory.out, backend) from None
    return factory.funnel


class _NothingBuilds(Exception):
    pass


class _Builds:
    """Ends the run when the first candidates that need a build all fail at it, or when errors are all that come."""

    def __init__(self, on_result: Callable[[Outcome], object] | None) -> None:
        self._on_result = on_result
        self._failed: list[Outcome] = []
        self._has_built = False
        self._errors = 0

    def watch(self, outcome: Outcome) -> None:
        if self._on_result:
            self._on_result(outcome)
        if outcome.stage != FILTER:
            self._errors = self._errors + 1 if outcome.stage == ERROR else 0
        if self._errors == _MOST_FAILURES:
            raise SetupError(
                f"{_MOST_FAILURES} candidates in a row met an error. The same command resumes once it is mended. "
                f"The last was: {outcome.detail}"
            )
        self._has_built |= outcome.stage not in (FILTER, BUILD, ERROR)
        if outcome.stage == BUILD and not self._has_built:
            self._failed.append(outcome)
            self.check(_MOST_FAILURES)

    def check(self, most: int) -> None:
        if len(self._failed) >= most and not self._has_built:
            raise _NothingBuilds(self._failed[0])


def _identity(task: Task) -> object:
    """A fix that was picked onto another branch, or reverted and made again, is the same task."""
    return changed_lines(task.patch or ""), sorted(task.fail_to_pass)


def _day(name: str, value: datetime.date | str | None) -> datetime.date | None:
    if isinstance(value, datetime.datetime):
        return value.date()
    if value is None or isinstance(value, datetime.date):
        return value
    try:
        return datetime.date.fromisoformat(value)
    except (ValueError, TypeError):
        raise InputError(f"{name} is {value!r}. Give a day as YYYY-MM-DD, such as 2024-06-30.") from None


def _commits(found: Repository, first: datetime.date, last: datetime.date, needs_tests: bool) -> list[Commit]:
    with git.opened(found.location) as run:
        is_shallow = run.rev_parse("--is-shallow-repository") == "true"
        commits, layout = list_commits(run, found.head), Layout(paths_in(run, found.head))
    if is_shallow:
        said = f"{found.location} is a shallow clone, which lacks older commits. Run `git fetch --unshallow`."
        if not commits:
            raise InputError(said)
        log.warning("%s", said)
    if not layout.has_source:
        raise InputError(f"{found.location} holds no Python source. Only Python projects can be mined.")
    if not commits:
        raise InputError(f"{found.location} has only one commit, and so no fixes. Try `repairgym synth`.")
    if needs_tests and not layout.has_tests:
        raise InputError(
            f"{found.location} has no tests. Give --policy to have a model write them, "
            "or --no-tests for tasks that are graded by similarity."
        )
    if not (within := [commit for commit in commits if first <= commit.created_at.date() <= last]):
        days = [commit.created_at.date() for commit in commits]
        raise InputError(
            f"{found.location} has no commit in that period. They run from {min(days)} to {max(days)}."
        )
    return within


def _pairs(found: Releases, recipe: Recipe | None) -> list[Pair]:
    if len(found.versions) < 2:
        raise InputError(
            f"Fixes lie between releases, and that is only one. Write pypi:{found.repo}==OLD..NEW."
        )
    newer = reversed(range(1, len(found.versions)))
    return [Pair(found.snapshot_task(recipe, n - 1), found.versions[n], found.sources[n]) for n in newer]


def _mine_releases(
    factory: Factory,
    pairs: list[Pair],
    prover: Prover,
    period: tuple[datetime.date, datetime.date],
    batch: int,
    workers: int | None,
    executor: str,
) -> None:
    look = partial(survey, prover=prover, since=period[0], until=period[1])
    for start in range(0, len(pairs), batch):
        some = pairs[start : start + batch]
        surveyed = {pair.name: result for pair, result in run_jobs(look, some, workers, executor)}
        groups: list[Group] = []
        for pair in some:
            if isinstance(result := surveyed[pair.name], RepairGymError):
                result = [
                    Group(pair, fallen=Outcome.fell(pair.name, ERROR, type(result).__name__, str(result)))
                ]
            groups += result
        factory.run(partial(mine_group, prover=prover), groups, kin=lambda group: group.pair.name)
        if factory.enough:
            return
    name = pairs[0].base.repo
    if not factory.funnel.candidates:
        raise InputError(f"None of those releases of {name} is from that period. Change --since or --until.")
    if factory.funnel.fell[FILTER].get(NO_TESTS) == factory.funnel.candidates:
        raise InputError(f"Those source releases of {name} ship no tests. Mine its git repository instead.")
