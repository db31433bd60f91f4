"""Implements `mine`, which makes tasks from the real fixes in a git history or between source releases."""

import datetime
import logging
import os
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from repairgym.agents.specs import PolicySource
from repairgym.datasets.tasks import load_tasks
from repairgym.errors import BuildError, InputError, SetupError
from repairgym.harness.grading.grader import RULES_VERSION
from repairgym.harness.prepare import task_key
from repairgym.mining.candidates import (
    BUILD,
    FILTER,
    REDUCTION,
    STATEMENT,
    TESTS,
    CandidateRejected,
    changed_lines,
)
from repairgym.mining.history import MineCommit, commits_to_mine, language_at_head, likeliest_first
from repairgym.mining.pipeline import ERROR, TIMEOUT, Funnel, Outcome, TaskPipeline
from repairgym.mining.releases import mine_releases, pairs_to_mine
from repairgym.mining.source import RecipeSource, Repository, read_recipe, read_source, unbuildable
from repairgym.mining.statements import Writer
from repairgym.mining.validation import SERVER_ADVICE, CandidateValidator, Reason, outcome_of
from repairgym.sandbox.backends import check_backend
from repairgym.sandbox.protocol import Backend
from repairgym.store.processes import usable_cpus
from repairgym.task import Task

log = logging.getLogger(__name__)

_MINING_VERSION = 2
"""Part of the journal's keys. Raise it when the same candidate could have another outcome."""
_MOST_FAILURES, _MOST_ALIKE, _MOST_WITHOUT_SERVER = 10, 3, 5
_LONGEST_TIMEOUT = 1_000_000


def mine(
    source: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    limit: int | None = None,
    timeout: float = 1800,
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
    overwrite: bool = False,
    on_result: Callable[[Outcome], object] | None = None,
) -> Funnel:
    """Write validated tasks to `out` as JSON Lines. The same call resumes.

    Fixes are tried from the latest backwards; with a `limit`, the likeliest of the latest come first.
    `timeout` is the seconds that one candidate may take, its build included.

    `source` is a git repository (a path, a URL or GitHub's `owner/name`) or `pypi:NAME==OLD..NEW`.
    `since` and `until` bound `created_at`, both days included. `issues` is a GitHub export to take
    statements from; a `policy` writes the others, and tests for fixes that came without. With
    `tests=False` nothing is built, and the tasks are similarity-only.

    A validated fix that gets no statement fit for training goes to `NAME.held.jsonl`. Give that file as the
    `source`, with `issues` or a `policy`, to write its statements without validating it again.
    """
    check_backend(backend)
    if not (isinstance(timeout, int | float) and 0 < timeout <= _LONGEST_TIMEOUT):
        raise InputError(f"timeout is {timeout!r}. Give seconds, above 0 and at most {_LONGEST_TIMEOUT:,}.")
    first, last = _day("since", since) or datetime.date.min, _day("until", until) or datetime.date.max
    if first > last:
        raise InputError(f"since ({first}) is after until ({last}). Swap them.")
    given = read_recipe(recipe)
    writer = Writer(issues=issues, policy=policy, base_url=base_url)
    run: dict[str, Any] = {
        "limit": limit,
        "timeout": timeout,
        "backend": backend,
        "workers": workers,
        "executor": executor,
    }
    if os.fspath(source).endswith(".jsonl") and not os.path.isdir(source):
        if since or until or recipe or not tests:
            raise InputError(
                "Held tasks are built and validated. Leave out --since, --until, --recipe and --no-tests."
            )
        return _restate(source, writer, out, [source, issues], overwrite, on_result, run)
    found = read_source(source)
    place = found.location if isinstance(found, Repository) else "pypi"
    building = given and given.model_dump(mode="json", exclude_defaults=True)
    inputs = (place, found.repo, building, writer.describe(), tests)
    failures = _FailureWatcher(on_result, has_services=bool(given and given.services))
    pipeline = TaskPipeline(
        out,
        settings=("mine", _MINING_VERSION, RULES_VERSION, inputs),
        stages=(FILTER, BUILD, TESTS, REDUCTION, STATEMENT),
        on_result=failures.watch,
        identity=_identity,
        earlier=[
            ("mine", own + 1, rules + 1, inputs)
            for own in range(_MINING_VERSION)
            for rules in range(RULES_VERSION)
        ],
        wants=lambda task: str(first) <= getattr(task, "created_at", str(first))[:10] <= str(last),
        inputs=[recipe, issues, os.path.join(place, ".git")],
        overwrite=overwrite,
        **run,
    )
    validator = CandidateValidator(pipeline.backend, writer, timeout)
    if isinstance(found, Repository):
        needs_tests = tests and policy is None
        language = language_at_head(found, given)
        job = MineCommit(found, given, language, validator, needs_tests, similarity_only=not tests)
        commits = commits_to_mine(found, language, first, last, needs_tests)
        if limit and tests:
            log.info("Looking for the likeliest fixes")
            commits = likeliest_first(commits, job.fix_and_tests)
            if workers is None and executor == "local":  # Any further build would probably be thrown away.
                pipeline.workers = min(limit, usable_cpus())
        snapshots = {commit.id: partial(job.base_task, commit) for commit in commits}
        work = partial(pipeline.run, job, commits)
    elif tests:
        pairs = pairs_to_mine(found, given)
        snapshots = {pair.name: partial(pair.base.model_copy) for pair in pairs}
        work = partial(mine_releases, pipeline, pairs, validator, (first, last))
    else:
        raise InputError("Only tests can tell a release's fixes apart. Give --no-tests a git repository.")
    with closing(writer), pipeline:
        try:
            work()
            failures.finish()
        except _GiveUp as failed:
            outcome = failed.args[0]
            if outcome.stage == TIMEOUT:
                raise BuildError(
                    f"{found.repo} does not build in {timeout:g} seconds. Raise --timeout."
                ) from None
            task = snapshots[outcome.candidate]()
            raise unbuildable(task, outcome.detail, pipeline.out, backend) from None
    return pipeline.funnel


@dataclass(frozen=True)
class _Held:
    task: Task

    @property
    def key(self) -> str:
        return f"{self.task.instance_id}-{task_key(self.task)[:16]}"


def _restate(
    source: str | os.PathLike[str],
    writer: Writer,
    out: str | os.PathLike[str],
    inputs: list[object],
    overwrite: bool,
    on_result: Callable[[Outcome], object] | None,
    run: dict[str, Any],
) -> Funnel:
    """Write statements for the tasks that an earlier run has held."""
    tasks = load_tasks(source)
    if lacking := next((x for x in tasks if not (x.patch and x.fail_to_pass) or x.bug_patch), None):
        raise InputError(
            f"{os.fspath(source)}: {lacking.instance_id} is no mined fix. Give a file from `mine`."
        )
    settings = ("restate", _MINING_VERSION, writer.describe())
    pipeline = TaskPipeline(
        out,
        settings=settings,
        stages=(BUILD, STATEMENT),
        on_result=on_result,
        inputs=inputs,
        overwrite=overwrite,
        wants=lambda task: task.instance_id in tasks.ids,
        **run,
    )
    job = partial(_restate_one, CandidateValidator(pipeline.backend, writer, run["timeout"]))
    with closing(writer), pipeline:
        pipeline.run(job, list(map(_Held, tasks)))
    return pipeline.funnel


def _restate_one(validator: CandidateValidator, held: _Held) -> list[Outcome]:
    name = held.task.instance_id
    try:
        with validator.working_on(name):
            return [outcome_of(name, validator.restate(held.task))]
    except CandidateRejected as rejection:
        return [rejection.outcome(name)]


class _GiveUp(Exception):
    """Ends the run. It holds an outcome that shows why no candidate will become a task."""


class _FailureWatcher:
    """Ends the run when the first candidates all fail to build or need a server, or only errors come."""

    def __init__(self, on_result: Callable[[Outcome], object] | None, has_services: bool) -> None:
        self._on_result, self._has_services = on_result, has_services
        self._failed_builds: list[Outcome] = []
        self._has_built = self._has_task = False
        self._errors = self._without_server = 0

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
        self._has_task |= outcome.task is not None
        if outcome.reason == Reason.NEEDS_SERVER:
            self._note_missing_server(outcome)
        if outcome.stage != BUILD and outcome.reason != Reason.BUILD_TIMED_OUT:
            self._has_built |= outcome.stage not in (FILTER, ERROR)
        elif not self._has_built:
            self._failed_builds.append(outcome)
            if sum(_cause(x) == _cause(outcome) for x in self._failed_builds) == _MOST_ALIKE:
                raise _GiveUp(outcome)
            if len(self._failed_builds) == _MOST_FAILURES:
                raise _GiveUp(self._failed_builds[0])

    def finish(self) -> None:
        failed = [outcome for outcome in self._failed_builds if outcome.stage == BUILD]
        if failed and not self._has_built:
            raise _GiveUp(failed[0])

    def _note_missing_server(self, outcome: Outcome) -> None:
        self._without_server += 1
        said = f"Its tests need a server that is not running: {outcome.detail}\n{SERVER_ADVICE}"
        if self._without_server == _MOST_WITHOUT_SERVER and not (self._has_task or self._has_services):
            raise _GiveUp(outcome.model_copy(update={"detail": said}))
        if self._without_server == 1:
            log.warning("%s", said)


def _cause(outcome: Outcome) -> tuple[str, str]:
    """Give a key that is equal for builds that failed alike.

    A failing step fails for every commit, but tests that do not start may each lack something else.
    """
    said = re.findall(r"\w+Error: .*", outcome.detail) if outcome.reason == Reason.NO_TEST_RUNS else [""]
    return outcome.reason, said[-1] if said else outcome.candidate


def _identity(task: Task) -> object:
    """Give a key that is equal for a fix and its cherry-picks, or a fix that was reverted and made again."""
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
