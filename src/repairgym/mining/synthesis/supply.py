"""Supplies training with injected bugs: new ones as they are needed, and combinations of chosen ones."""

import logging
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate, combinations, islice
from pathlib import Path

from repairgym.datasets.tasks import TaskList, load_tasks
from repairgym.errors import BuildError, InputError, PatchError, RepairGymError
from repairgym.files import content_key
from repairgym.languages.mutation import Mutation
from repairgym.mining.source import Releases, Repository
from repairgym.mining.statements import Writer
from repairgym.mining.synthesis.batches import COMBINED, Bug, Caught, Combination, pair_up
from repairgym.mining.synthesis.survey import SuiteCoverage
from repairgym.mining.synthesis.synth import inject_bugs, surveyed_job
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import Tree
from repairgym.runs.driver import Driver
from repairgym.sandbox.protocol import Backend
from repairgym.task import Task

log = logging.getLogger(__name__)

MOST_BUGS = 4
"""The most bugs in one task. Its statement has to show each."""
_LEAST_MADE, _COMBINATIONS_A_JOB = 16, 4


def snapshot_of(task: Task) -> Task | None:
    """Give the project of a task as `synth` starts from it, or None if the task names only an image."""
    task = task.without_login()
    if release := re.match(r"pypi:.*==([^#]+)", task.location):
        return Releases(task.project, (release[1],), (task.location,)).snapshot_task(task.recipe)
    if task.base_commit and (task.source or task.repo):
        return Repository(task.location, task.project, task.base_commit).snapshot_task(task.recipe)
    return None


def project_snapshots(tasks: Iterable[Task]) -> list[Task]:
    """Give one snapshot for each project of these tasks: that of its first task."""
    found: dict[str, Task] = {}
    for task in tasks:
        if task.project not in found and (snapshot := snapshot_of(task)):
            found[task.project] = snapshot
    return list(found.values())


@dataclass(frozen=True)
class BugSupply:
    """Makes tasks with `synth`, whose files in `folder` let a later supply go on where this one stopped."""

    folder: Path
    kinds: Sequence[str]
    seed: int
    backend: str | Backend
    workers: int
    executor: str

    def tasks_of(self, snapshot: Task) -> Iterator[Task]:
        """Yield a project's tasks, always in one order. More are made only when the last has been taken.

        A project that does not build, or has no place for a bug, is reported and yields none.
        """
        out, taken, is_last = self._file(snapshot), set[str](), False
        while True:
            made = load_tasks(out) if out.exists() and out.stat().st_size else TaskList()
            yield from made.only(name for name in made.ids if name not in taken)
            if is_last:
                return
            taken.update(made.ids)
            limit = len(made) + max(_LEAST_MADE, len(made) // 2)
            log.info("Putting bugs into %s, which has given %d so far", snapshot.repo, len(made))
            options = {"backend": self.backend, "workers": self.workers, "executor": self.executor}
            try:
                self.folder.mkdir(exist_ok=True)
                funnel = inject_bugs(
                    snapshot, out, self.kinds, self.seed, Writer(), limit=limit, overwrite=True, **options
                )
            except (BuildError, InputError) as error:
                log.warning("%s gives no further tasks. %s", snapshot.repo, error)
                return
            if is_last := funnel.tasks < limit:
                lost = f" {funnel.errors} met an error." if funnel.errors else ""
                log.info("All %d bugs in %s have been tried.%s", funnel.candidates, snapshot.repo, lost)

    def combine(self, groups: Sequence[Sequence[Task]], most: int) -> dict[tuple[str, ...], Task | None]:
        """Join up to `most` pairs of groups, each of which holds tasks with one bug that `synth` made.

        For the ids in each pair, give the task that has all their bugs, or None if that was rejected.
        """
        by_snapshot = defaultdict[Task, list[Sequence[Task]]](list)
        for group in groups:
            if snapshot := snapshot_of(group[0]):
                by_snapshot[snapshot].append(group)
        joined: dict[tuple[str, ...], Task | None] = {}
        for snapshot, own in by_snapshot.items():
            if len(own) > 1 and len(joined) < most:
                try:
                    joined |= self._combine_in(snapshot, own, most - len(joined))
                except (BuildError, InputError, PatchError) as error:
                    log.warning("The bugs in %s cannot be combined. %s", snapshot.repo, error)
                    joined[tuple(task.instance_id for group in own for task in group)] = None
        return joined

    def _combine_in(
        self, snapshot: Task, groups: Sequence[Sequence[Task]], most: int
    ) -> dict[tuple[str, ...], Task | None]:
        self.folder.mkdir(exist_ok=True)
        with Driver(self.workers, self.executor, self.backend) as driver:
            files, job = surveyed_job(snapshot, driver.backend, self._file(snapshot), (), self.seed, Writer())
            caught = [tuple(_caught(task, files, job.survey) for task in group) for group in groups]
            names = {
                bug.bug.id: task.instance_id
                for group, bugs in zip(groups, caught, strict=True)
                for task, bug in zip(group, bugs, strict=True)
            }
            chosen = list(islice(pair_up(caught, job.survey, _can_join), most))
            jobs = [
                chosen[at : at + _COMBINATIONS_A_JOB] for at in range(0, len(chosen), _COMBINATIONS_A_JOB)
            ]

            def ids(bugs: Combination) -> tuple[str, ...]:
                return tuple(names[x.bug.id] for x in bugs)

            joined: dict[tuple[str, ...], Task | None] = dict.fromkeys(map(ids, chosen))
            for tried, outcomes in driver.run(job.try_combinations, jobs):
                if isinstance(outcomes, RepairGymError):
                    log.warning("Combining bugs in %s failed. %s", snapshot.repo, outcomes)
                    continue
                for bugs, outcome in zip(tried, outcomes, strict=True):
                    if outcome.task:
                        joined[ids(bugs)] = outcome.task.model_copy(update={"combined_from": list(ids(bugs))})
        return joined

    def _file(self, snapshot: Task) -> Path:
        key = content_key(snapshot.model_dump_json(exclude_unset=True), self.kinds, self.seed)
        return self.folder / f"{re.sub(r'[^A-Za-z0-9_-]', '-', snapshot.repo)[-60:]}-{key[:12]}.jsonl"


def _can_join(bugs: Combination) -> bool:
    parts = [part for x in bugs for part in x.bug.parts]
    return len(bugs) <= MOST_BUGS and all(
        x.path != y.path or x.end < y.start or y.end < x.start for x, y in combinations(parts, 2)
    )


def _caught(task: Task, files: Tree, survey: SuiteCoverage) -> Caught:
    """Read a task's bug back from its row. `test_patch` returns the tests that `bug_patch` removes."""
    buggy = {x.path: x.new for x in apply_patch(task.bug_patch, files).changes if x.new}
    buggy |= {x.path: x.new for x in apply_patch(task.test_patch, ChainMap(buggy, files)).changes if x.new}  # type: ignore[arg-type]
    parts = []
    for path in sorted(buggy.keys() & survey.lines.keys()):
        old, new = files[path].data.splitlines(keepends=True), buggy[path].data.splitlines(keepends=True)
        offsets = [0, *accumulate(map(len, old))]
        for tag, start, end, new_start, new_end in SequenceMatcher(None, old, new, False).get_opcodes():
            if tag != "equal":
                # Coverage knows a statement by its first line.
                line = max((x for x in survey.lines[path] if x <= end), default=end)
                text = b"".join(new[new_start:new_end])
                parts.append(Mutation(path, offsets[start], offsets[end], text, COMBINED, "", line, line))
    if not parts:
        raise InputError(f"{task.instance_id} changes no code that the tests run.")
    failed = sum(1 << at for at, test in enumerate(survey.tests) if test.id in task.fail_to_pass)
    return Caught(Bug.of(files, *parts), failed)
