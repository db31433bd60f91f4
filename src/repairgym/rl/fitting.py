"""Runs a `synth` stage, which rates new tasks with the current policy and keeps those that it can learn from.

A step of the stage draws a few candidates, plays each several times, and adds one line to the stage's
journal. All else follows from those lines, so a resumed stage goes on as if it had never stopped.
"""

import logging
import math
import os
import posixpath
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from repairgym.datasets.exports.selection import Benchmarks, repository_name
from repairgym.datasets.runs import MANIFEST, Run, lock_folder, save_config
from repairgym.datasets.tasks import TaskList, TaskSource, load_tasks, write_tasks
from repairgym.errors import PatchError, RepairGymError
from repairgym.mining.difficulty import rate_tasks
from repairgym.mining.synthesis.batches import COMBINED
from repairgym.mining.synthesis.supply import BugSupply
from repairgym.mining.synthesis.synth import checked_kinds
from repairgym.patches.parse import parse_patch
from repairgym.rl.checkpoints import BUGS, FITTED_TASKS, RATINGS, SYNTH_FILES, TrainingFolder
from repairgym.rl.collection import RolloutCollector
from repairgym.rl.config import MAY_CHANGE, SynthConfig, TrainConfig
from repairgym.rl.engine.processes import Processes
from repairgym.rl.metrics import StepMetrics, summarize, timed
from repairgym.rl.plan import Stage
from repairgym.rollouts import fingerprint_tasks
from repairgym.runs.journal import Journal, read_entries
from repairgym.runs.threads import wait_for
from repairgym.task import Task
from repairgym.trajectory import Trajectory

_T = TypeVar("_T")
Fit = Literal["kept", "too_easy", "too_hard"]

_CHOOSING = ("source", "kinds", "keep", "max_rated", "resolve_rates")
"""These settings change no rating, so a stage may go on with other values."""
_RATED_FOR_EACH_KEPT = 10
_MOST_FAILED_STEPS = 3
_UNRATED = dict.fromkeys(("resolve_rate", "rated_episodes", "rated_policy"))

logger = logging.getLogger(__name__)


class RatingStep(BaseModel):
    """One line of a stage's journal."""

    metrics: StepMetrics
    rated: list[Task]
    left_out: list[str]
    """The ids of the candidates that must not be trained on."""
    paired: list[str]
    """The ids of the tasks that were too easy, and were tried in a combination."""


def read_ratings(folder: Path) -> list[RatingStep]:
    """Read a stage's journal. A damaged line is left out, so that its tasks are rated again."""
    steps = []
    for _, entry in read_entries(folder / RATINGS):
        with suppress(ValidationError):
            steps.append(RatingStep.model_validate(entry))
    return steps


class HeldOut:
    """Recognizes the held-out tasks, and any injected bug whose fix writes a line that one of theirs does."""

    def __init__(self, sources: Iterable[TaskSource]) -> None:
        loaded = [load_tasks(source) for source in sources]
        self._benchmarks = Benchmarks(loaded)
        self._lines = {line for tasks in loaded for task in tasks for line in _written_lines(task)}

    def overlap(self, task: Task) -> bool:
        if self._benchmarks.has_id(task.instance_id) or self._benchmarks.overlap(task):
            return True
        return bool(task.bug_patch) and not self._lines.isdisjoint(_written_lines(task))


def _written_lines(task: Task) -> Iterator[tuple[str, str, str]]:
    """Yield each line that a task's fix adds, without its spacing, and with its project and file name."""
    with suppress(PatchError):
        for file in parse_patch(task.patch or "").files:
            for hunk in file.hunks:
                old, new = (Counter("".join(x.split()) for x in side) for side in (hunk.old, hunk.new))
                for line in filter(None, new - old):
                    yield repository_name(task.project), posixpath.basename(file.new_name), line


def _parts_of(task: Task) -> list[str]:
    """List the ids of the tasks whose bugs this one combines, or else its own."""
    return getattr(task, "combined_from", None) or [task.instance_id]


def _in_turn(streams: Iterable[Iterator[_T]]) -> Iterator[_T]:
    """Take one item of each stream in turn, and ask none for an item before that is needed."""
    waiting = deque(streams)
    while waiting:
        with suppress(StopIteration):
            yield next(stream := waiting.popleft())
            waiting.append(stream)


class SynthStage:
    """Runs one `synth` stage. All processes play, and the main one chooses the candidates and writes."""

    def __init__(
        self, stage: Stage, config: SynthConfig, stages: Sequence[Stage], out: Path, processes: Processes
    ) -> None:
        self._stage, self._config, self._stages, self._processes = stage, config, stages, processes
        self._folder = TrainingFolder(out / stage.name)
        own = [out / x.name for x in stages if isinstance(x.config, SynthConfig)]
        self._earlier_folders = own[: own.index(self._folder.path)]
        kinds = checked_kinds(config.kinds, None)
        self._combines = COMBINED in kinds
        # Bugs are combined only once they have proved too easy. All rounds share the bugs that were made.
        single, backend = [kind for kind in kinds if kind != COMBINED], config.backend or "auto"
        self._supply = BugSupply(own[0] / BUGS, single, config.seed, backend, config.workers, config.executor)
        self._steps: list[RatingStep] = []
        self._failed: list[Trajectory] = []
        """An episode of each task that this call could not rate. The next call tries those tasks again."""
        self._paired_in_vain: set[str] = set()
        """The tasks whose combination this call could not rate. The next call combines them again."""

    def run(
        self,
        start_collector: Callable[[TrainConfig], RolloutCollector],
        report: Callable[[StepMetrics], object],
    ) -> None:
        """Rate candidates until enough fit, and write those. The model is loaded at the first need."""
        config, is_main, collector, failed_steps = self._config, self._processes.is_main, None, 0
        config.check()
        with ExitStack() as stack:
            journal = self._open(stack) if is_main else None
            while True:
                seconds: dict[str, float] = {}
                with timed(seconds, "synth"):
                    drawn = self._draw() if is_main else None
                    number, candidates = self._processes.broadcast(
                        (self._next_number(), TaskList(drawn.rated) if drawn else None)
                    )
                if candidates is None:
                    break
                episodes: list[Trajectory] = []
                if candidates:
                    collector = collector or stack.enter_context(closing(start_collector(config)))
                    with timed(seconds, "rollout"):
                        episodes = self._play(collector, candidates, number)
                if journal and drawn:
                    step = self._rate(drawn, episodes, number, seconds)
                    self._record(journal, step, candidates, episodes)
                    report(step.metrics)
                    failed_steps = failed_steps + 1 if candidates and not step.rated else 0
                    if failed_steps == _MOST_FAILED_STEPS:
                        raise self._all_failed()
            if is_main:
                self._finish()

    def _open(self, stack: ExitStack) -> Journal:
        """Lock the folder, refuse ratings that were made in another way, and read the steps so far."""
        path, config = stack.enter_context(lock_folder(self._folder.path)), self._config
        stack.callback(self._folder.log.close)
        self._steps = read_ratings(path)
        is_foreign = not (path / MANIFEST).exists() and (
            self._folder.holds_files() or any(os.path.lexists(path / name) for name in SYNTH_FILES)
        )
        described = {"model": self._stage.model, "method": "synth", "samples": config.rating_episodes}
        described |= config.for_episodes().describe() | config.model_dump(mode="json", include={*_CHOOSING})
        has_results = is_foreign or bool(self._rated())
        save_config(path, "train", described, has_results=has_results, may_change=(*MAY_CHANGE, *_CHOOSING))
        self._folder.keep_steps([step.metrics for step in self._steps])
        return stack.enter_context(closing(Journal(path / RATINGS)))

    def _next_number(self) -> int:
        return self._steps[-1].metrics.step + 1 if self._steps else 1

    def _rated(self, fit: Fit | None = None) -> list[Task]:
        return [task for step in self._steps for task in step.rated if fit in (None, self._fit(task))]

    def _kept(self) -> list[Task]:
        """List the tasks that fit. Some may have been rated before `held_out` came to hold them."""
        return [task for task in self._rated("kept") if not self._held_out.overlap(task)]

    def _fit(self, task: Task) -> Fit:
        rate, (low, high) = task.resolve_rate or 0.0, self._config.wanted_rates
        return "too_hard" if rate < low else "too_easy" if rate > high else "kept"

    def _budget_left(self) -> int:
        most = self._config.max_rated or _RATED_FOR_EACH_KEPT * self._config.keep
        return most - len(self._rated()) - len(self._failed)

    # Choosing the candidates.

    @cached_property
    def _last_rated(self) -> dict[str, int]:
        """Number the tasks that earlier stages rated, by the time of their latest rating."""
        tasks = (task for x in self._earlier_folders for step in read_ratings(x) for task in step.rated)
        return {task.instance_id: at for at, task in enumerate(tasks)}

    @cached_property
    def _held_out(self) -> HeldOut:
        """The held-out tasks of every stage, since later ones start from what is learned here."""
        sources = (x.config.held_out for x in self._stages if isinstance(x.config, TrainConfig))
        return HeldOut({id(source): source for source in sources if source is not None}.values())

    @cached_property
    def _candidates(self) -> Iterator[Task]:
        """The tasks that no earlier stage rated, and then the others, since the policy has changed."""
        data, generator = self._stage.data, random.Random(f"{self._config.seed}/{self._stage.name}")
        if isinstance(data, TaskList):
            sound = [task.instance_id for task in data if not task.hardcodable]
            if len(sound) < len(data):
                logger.warning("Leaving out %d tasks that are marked `hardcodable`.", len(data) - len(sound))
            streams = [iter(data.only(generator.sample(sound, len(sound))))]
        else:
            streams = [self._supply.tasks_of(snapshot) for snapshot in generator.sample(data, len(data))]

        def in_order() -> Iterator[Task]:
            again: list[Task] = []

            def new_ones(stream: Iterator[Task]) -> Iterator[Task]:
                for task in stream:
                    if task.instance_id in self._last_rated:
                        again.append(task)
                    else:
                        yield task

            yield from _in_turn(map(new_ones, streams))
            yield from sorted(again, key=lambda task: self._last_rated[task.instance_id])

        return in_order()

    def _draw(self) -> RatingStep | None:
        """Begin a step with its candidates, which have no rate yet. Give None if the stage is over."""
        config = self._config
        if len(self._kept()) >= config.keep or self._budget_left() <= 0:
            return None
        count = max(config.tasks_per_step, math.ceil(config.workers / config.rating_episodes))
        count = min(count, self._budget_left())
        known = {task.instance_id for task in self._rated()} | {x.instance_id for x in self._failed}
        known.update(name for step in self._steps for name in step.left_out)
        paired, combined = self._combine(count) if self._combines else ([], [])
        chosen: list[Task] = []
        left_out = []
        for stream in (combined, self._candidates):
            remaining = iter(stream)
            while len(chosen) < count and (task := next(remaining, None)):
                if task.instance_id in known:
                    continue
                known.add(task.instance_id)
                if self._held_out.overlap(task):
                    left_out.append(task.instance_id)
                else:
                    chosen.append(task.model_copy(update=_UNRATED))
        if not (chosen or left_out or paired):
            return None
        return RatingStep(metrics=StepMetrics(step=0), rated=chosen, left_out=left_out, paired=paired)

    def _combine(self, most: int) -> tuple[list[str], list[Task]]:
        """Combine the injected bugs that are too easy, each once. Give their ids, and the new tasks."""
        rated = {task.instance_id: task for task in self._rated()}
        paired = {name for step in self._steps for name in step.paired} | self._paired_in_vain
        groups: dict[str, list[Task]] = {}
        for task in self._rated("too_easy"):
            parts = [rated.get(name) for name in _parts_of(task)]
            single = [x for x in parts if x and getattr(x, "bug_kind", None) not in (None, COMBINED)]
            if len(single) == len(parts) and task.instance_id not in paired:
                groups[task.instance_id] = single
        joined = self._supply.combine(list(groups.values()), most)
        used = {name for names in joined for name in names}
        tried = [name for name, group in groups.items() if group[0].instance_id in used]
        return tried, [task for task in joined.values() if task]

    # Rating them.

    def _play(self, collector: RolloutCollector, tasks: TaskList, number: int) -> list[Trajectory]:
        seed = random.Random(f"{self._config.seed}/{self._stage.name}/{number}").getrandbits(31)

        def play() -> list[Trajectory]:
            played = collector.play(tasks, self._config.rating_episodes, seed=seed)
            collector.verify(played, oldest=0)
            return played.episodes

        collector.publish(0)
        return collector.receive(partial(wait_for, collector.submit(play)))

    def _rate(
        self, drawn: RatingStep, episodes: Sequence[Trajectory], number: int, seconds: dict[str, float]
    ) -> RatingStep:
        """Complete a step. One graded episode cannot tell a task that fits, so a rate takes two."""
        graded = Counter(x.instance_id for x in episodes if x.outcome != "error")
        ratable = [task for task in drawn.rated if graded[task.instance_id] > 1]
        rated = list(rate_tasks(ratable, Run({}, None, episodes))) if ratable else []
        failed = {x.instance_id: x for x in episodes if x.outcome == "error" and graded[x.instance_id] < 2}
        self._failed += failed.values()
        unrated = {name for task in drawn.rated if task.instance_id in failed for name in _parts_of(task)}
        self._paired_in_vain |= {x.instance_id for x in self._rated("too_easy") if _parts_of(x)[0] in unrated}
        paired = [name for name in drawn.paired if name not in self._paired_in_vain]
        counts = {
            "rated": len(rated),
            "new": sum(task.instance_id not in self._last_rated for task in rated),
            "combined": sum(hasattr(task, "combined_from") for task in rated),
            **dict.fromkeys(("kept", "too_easy", "too_hard"), 0) | Counter(map(self._fit, rated)),
            "failed": len(failed),
            "held_out": len(drawn.left_out),
        }
        metrics = StepMetrics(step=number, tasks=counts, seconds=seconds, **summarize(episodes))
        return drawn.model_copy(update={"metrics": metrics, "rated": rated, "paired": paired})

    def _record(
        self, journal: Journal, step: RatingStep, played: TaskList, episodes: Sequence[Trajectory]
    ) -> None:
        if self._config.save_episodes and episodes:
            described = {"policy": episodes[0].policy, **self._config.for_episodes().describe()}
            described["tasks"] = fingerprint_tasks(played)
            self._folder.save_episodes("rollouts", step.metrics.step, episodes, played, described)
        public = step.model_copy(update={"rated": [task.without_login() for task in step.rated]})
        journal.add(public.model_dump(exclude_unset=True))
        self._steps.append(public)
        self._folder.log.append(step.metrics)

    def _finish(self) -> None:
        """Write the tasks that fit, and say what they cost. Without any, the next stage cannot run."""
        name, config, rows = self._stage.name, self._config, [step.metrics for step in self._steps]
        kept, easy, hard = self._kept(), len(self._rated("too_easy")), len(self._rated("too_hard"))
        totals = sum((Counter(row.tasks) for row in rows), Counter[str]())
        totals["held_out"] += len(self._rated("kept")) - len(kept)
        summary = (
            f"Of {len(self._rated())} tasks rated ({totals['new']} new, {totals['combined']} combined), "
            f"{len(kept)} fit, {easy} are too easy and {hard} too hard. {totals['held_out']} more overlap "
            f"held-out tasks. That took {sum(x.episodes for x in rows):,} episodes and "
            f"{sum(x.sampled_tokens for x in rows):,} sampled tokens."
        )
        more = "Raise `max_rated`" if self._budget_left() <= 0 else "Give more projects or tasks"
        if not kept and self._failed and not (easy or hard):
            raise self._all_failed()
        if not kept:
            advice = (
                " To train the policy further first, as with `sft`, also move this stage's folder away."
                if hard > easy
                else ""
            )
            raise RepairGymError(
                f"No task of the stage {name} fits {self._stage.model}. {summary} {more}, and run the same "
                f"command; the ratings are kept. To end the run with that model, remove the rounds and "
                f"stages from here on.{advice}"
            )
        write_tasks(kept, self._folder.path / FITTED_TASKS)
        logger.info("%s: %s", name, summary)
        if len(kept) < config.keep:
            logger.warning(
                "%s: going on with %d of the %d tasks wanted. %s.", name, len(kept), config.keep, more
            )

    def _all_failed(self) -> RepairGymError:
        return RepairGymError(
            f"The episodes of the stage {self._stage.name} fail, so it cannot rate its tasks. The same "
            f"command tries them again. The last: {self._failed[-1].error}"
        )
