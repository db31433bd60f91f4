"""`mine`: tasks from the real fixes in a git history, or between source releases."""

import datetime
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial

from repairgym.agents.specs import PolicySource
from repairgym.errors import InputError, SetupError
from repairgym.harness.grading import RULES_VERSION
from repairgym.mining.factory import Factory
from repairgym.mining.fixes import BUILD, FILTER, STAGES, changed_lines
from repairgym.mining.funnel import ERROR, Funnel, Outcome
from repairgym.mining.history import MineCommit, commits_to_mine, language_at_head
from repairgym.mining.proving import Prover
from repairgym.mining.recipes import RecipeSource, read_recipe, unbuildable
from repairgym.mining.releases import mine_releases, pairs_to_mine
from repairgym.mining.source import Repository, read_source
from repairgym.mining.statements import Writer
from repairgym.sandbox.backends import check_backend
from repairgym.sandbox.protocol import Backend
from repairgym.task import Task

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
    policy: PolicySource | None = None,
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
    given = read_recipe(recipe)
    writer = Writer(issues=issues, policy=policy, base_url=base_url)
    found = read_source(source)
    place = found.location if isinstance(found, Repository) else "pypi"
    building = given and given.model_dump(mode="json", exclude_defaults=True)
    inputs = (place, found.repo, building, writer.describe(), tests)
    builds = _Builds(on_result)
    factory = Factory(
        out,
        settings=("mine", _MINING_VERSION, RULES_VERSION, inputs),
        stages=STAGES,
        limit=limit,
        backend=backend,
        workers=workers,
        executor=executor,
        on_result=builds.watch,
        identity=_identity,
    )
    prover = Prover(factory.backend, writer)
    if isinstance(found, Repository):
        needs_tests = tests and policy is None
        language = language_at_head(found, given)
        job = MineCommit(found, given, language, prover, needs_tests, similarity_only=not tests)
        commits = commits_to_mine(found, language, first, last, needs_tests)
        snapshots = {commit.id: partial(job.base_task, commit) for commit in commits}
        work = partial(factory.run, job, commits)
    elif tests:
        pairs = pairs_to_mine(found, given)
        snapshots = {pair.name: partial(pair.base.model_copy) for pair in pairs}
        work = partial(mine_releases, factory, pairs, prover, (first, last))
    else:
        raise InputError("Only tests can tell a release's fixes apart. Give --no-tests a git repository.")
    with closing(writer), factory:
        try:
            work()
            builds.check(1)
        except _NothingBuilds as failed:
            outcome = failed.args[0]
            task = snapshots[outcome.candidate]()
            raise unbuildable(task, outcome.detail, factory.out, backend) from None
    return factory.funnel


class _NothingBuilds(Exception):
    """Holds the first outcome that failed."""


class _Builds:
    """Ends the run when the first candidates that need a build all fail at it, or only errors come."""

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
                f"{_MOST_FAILURES} candidates in a row met an error. Mend it, and run the same command. "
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
