"""Implements `rollout`, which plays many episodes at once and saves each, so that a run can resume."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from repairgym.agents.config import OPERATIONAL, ConfigSource, EpisodeConfig, RolloutConfig, cause_of
from repairgym.agents.loop import make_env, play_episode, summary_of_tests
from repairgym.agents.policy import Policy
from repairgym.agents.specs import PolicySource
from repairgym.datasets.runs import (
    Run,
    append_episode,
    clear_rollout,
    fill_in_tasks,
    load_run,
    lock_folder,
    passes_before,
    read_manifest,
    resume_rollout,
)
from repairgym.datasets.sources import without_implied_image
from repairgym.datasets.tasks import TaskList, TaskSource, blank_statements, load_tasks, with_statements
from repairgym.errors import RepairGymError, SetupError
from repairgym.harness.grading.grader import RULES_VERSION, grade
from repairgym.harness.prepare import image_affinity_key, prepare, task_key
from repairgym.images.published import is_image_cached
from repairgym.inference.pipelines import load_agent
from repairgym.inference.search import Searcher, check_search
from repairgym.runs.driver import Driver, Progress, Tally, retrying
from repairgym.runs.threads import LoopThread, run_blocking
from repairgym.task import Task
from repairgym.trajectory import Trajectory, Turn

_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 30.0

logger = logging.getLogger(__name__)


_Episode = tuple[str, int]
"""A task's id and a sample."""


class EpisodeResult(NamedTuple):
    trajectory: Trajectory
    task: Task | None = None
    """The task with its reference fix, where the row only pointed to it."""


def rollout(
    tasks: TaskSource,
    policy: PolicySource,
    *,
    samples: int | None = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    config: ConfigSource = None,
    overwrite: bool = False,
    on_result: Callable[[Trajectory], object] | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    **settings: Any,
) -> Run:
    """Play each task `samples` times (once by default).

    `config` is a mapping or a TOML file; keywords override it. With `out`, episodes are saved as they end,
    and the same call, or one with more `samples`, plays only those that are missing or ended in `error`.
    `overwrite` removes the run that `out` holds, and starts anew.
    `on_result` gets each episode that this call plays, one at a time, once it is saved.
    Tasks with an empty statement are left out, and a warning gives their number.
    With `search`, each episode is the path that one search chose, and holds its tree.
    """
    loaded = RolloutConfig.load(config, samples=samples, workers=workers, **settings)
    plan = _plan(tasks, policy, loaded, None if overwrite else out)
    return run_blocking(_play_all(plan, out, overwrite, on_result, on_progress, closes_policy=True))


async def arollout(
    tasks: TaskSource,
    policy: PolicySource,
    *,
    samples: int | None = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    config: ConfigSource = None,
    overwrite: bool = False,
    on_result: Callable[[Trajectory], object] | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    **settings: Any,
) -> Run:
    """Run `rollout` on the caller's event loop. Cancelling it closes every env."""
    loaded = RolloutConfig.load(config, samples=samples, workers=workers, **settings)
    plan = await asyncio.to_thread(_plan, tasks, policy, loaded, None if overwrite else out)
    # The caller's own policy may be serving other rollouts on this loop.
    return await _play_all(
        plan, out, overwrite, on_result, on_progress, closes_policy=plan.policy is not policy
    )


def fingerprint_tasks(tasks: Sequence[Task]) -> dict[str, str]:
    """Hash each task for a run folder, leaving out an image that the rest of its row implies."""
    return {task.instance_id: task_key(without_implied_image(task))[:16] for task in tasks}


@dataclass(frozen=True)
class _Plan:
    given: TaskList
    """All the tasks that the run is identified by, those without a statement included."""
    tasks: TaskList
    source: PolicySource
    config: RolloutConfig
    driver: Driver
    policy: Policy | None
    """It is None if only Ray's nodes load the model."""
    searcher: Searcher | None
    """It is None if no search is set, or if only Ray's nodes load the verifier."""
    described: dict[str, Any]


def _plan(
    task_source: TaskSource,
    source: PolicySource,
    config: RolloutConfig,
    resumed: str | os.PathLike[str] | None,
) -> _Plan:
    """Load the tasks, the search and the policy, so that bad input is refused before any work."""
    config = config.as_begun([read_manifest(Path(resumed).expanduser())] if resumed else ())
    driver = Driver(config.workers, config.executor)
    # A shard may be empty, and that is no mistake.
    given = TaskList() if task_source == () else load_tasks(task_source)
    tasks = with_statements(given)
    check_search(config, tasks)
    if tasks:
        make_env(tasks[0], config).close()
    searcher = None if _is_for_nodes(config.verifier, config) else Searcher.load(config)
    policy = None if _is_for_nodes(source, config) else load_agent(source, tasks, config)
    name = policy.name if policy else source
    described = {"policy": name, **config.describe(), "tasks": fingerprint_tasks(given)}
    return _Plan(given, tasks, source, config, driver, policy, searcher, described)


def _is_for_nodes(spec: object, config: RolloutConfig) -> bool:
    """Say whether `spec` loads a model's weights, and only a cluster will use them."""
    kinds = spec.split(":")[:-1] if isinstance(spec, str) else []
    return config.executor != "local" and kinds[:1] != ["python"] and bool({"hf", "value"} & set(kinds))


async def _play_all(
    plan: _Plan,
    out: str | os.PathLike[str] | None,
    overwrite: bool,
    on_result: Callable[[Trajectory], object] | None,
    on_progress: Callable[[Progress], object] | None,
    closes_policy: bool,
) -> Run:
    wanted = [(name, sample) for name in plan.tasks.ids for sample in range(plan.config.samples)]
    tasks, driver, policy = plan.tasks, plan.driver, plan.policy
    in_memory: dict[_Episode, Trajectory] = {}
    filled: dict[str, Task] = {}
    with ExitStack() as stack:
        folder = None if out is None else stack.enter_context(lock_folder(out))
        if folder and overwrite:
            clear_rollout(folder, [plan.given])
        graded = await _resume(folder, plan) if folder else {}
        tally = Tally(len(wanted), len(graded), sum(x == "resolved" for x in graded.values()), on_progress)
        # One thread, so that lines are written in turn and no episode waits for the disk.
        writer = stack.enter_context(ThreadPoolExecutor(1, "repairgym-writer"))

        async def record(played: EpisodeResult) -> None:
            trajectory = played.trajectory
            task = None if trajectory.instance_id in filled else played.task
            if task:
                filled[task.instance_id] = task
            if folder:
                await asyncio.shield(asyncio.wrap_future(writer.submit(_save, folder, trajectory, task)))
            else:
                in_memory[trajectory.instance_id, trajectory.sample] = trajectory
            tally.add(trajectory.outcome)
            if on_result:
                on_result(trajectory)

        def count(turn: Turn) -> None:
            tally.add_tokens(turn.sampled_tokens)

        async def record_from_node(episode: _Episode, played: EpisodeResult | RepairGymError) -> None:
            if isinstance(played, RepairGymError):
                task = tasks.by_id(episode[0])
                played = EpisodeResult(_error_episode(task, episode[1], plan.described["policy"], played))
            tally.add_tokens((played.trajectory.search or played.trajectory).sampled_tokens)
            await record(played)

        pending = [episode for episode in wanted if episode not in graded]
        try:
            if driver.is_local:
                assert policy
                episodes = (
                    play_with_retries(tasks.by_id(name), n, policy, plan.config, count, plan.searcher)
                    for name, n in pending
                )
                await driver.run_coroutines(episodes, record)
            else:
                results = driver.run(
                    NodePlayer(tasks, plan.source, plan.config),
                    pending,
                    is_cached=lambda episode: is_image_cached(tasks.by_id(episode[0])),
                    affinity=lambda episode: image_affinity_key(tasks.by_id(episode[0])),
                )
                await driver.record_all(results, record_from_node)
        finally:
            if closes_policy and policy:
                await policy.aclose()
            if plan.searcher:
                await asyncio.to_thread(plan.searcher.close)
        if folder:
            return await asyncio.to_thread(load_run, folder)
    played = TaskList(filled.get(task.instance_id, task) for task in tasks) if filled else tasks
    return Run(plan.described, None, [in_memory[episode] for episode in wanted], played)


async def _resume(folder: Path, plan: _Plan) -> dict[_Episode, str]:
    """Prepare the folder, and give the outcomes of the episodes that need not be played again."""
    graded = resume_rollout(folder, plan.described, plan.given, may_change=OPERATIONAL)
    if "resolved" in graded.values() and plan.config.env.startswith("repairgym/"):
        graded |= await asyncio.to_thread(_recheck_passes, folder, plan.given, plan.config)
    return {key: outcome for key, outcome in graded.items() if key[0] not in blank_statements(plan.given)}


def _save(folder: Path, trajectory: Trajectory, filled: Task | None) -> None:
    if filled:
        fill_in_tasks(folder, filled)
    append_episode(folder, trajectory)


def _recheck_passes(folder: Path, tasks: TaskList, config: EpisodeConfig) -> dict[_Episode, str]:
    """Grade again the passes from earlier rules, record them, and give their outcomes by task and sample."""
    options = config.env_arguments()
    options = {x: options[x] for x in ("backend", "reward", "limits", "cache", "full_suite") if x in options}
    outcomes: dict[_Episode, str] = {}
    for episode in passes_before(folder, RULES_VERSION):
        if (task := tasks.by_id(episode.instance_id)).harbor:  # Its rules are its own script.
            continue
        verdict = grade(task, episode.patch, **options)
        update: dict[str, object] = {"rules_version": RULES_VERSION}
        if not verdict.resolved:
            names = ("outcome", "reward", "reward_terms", "reason", "tampering")
            update |= {name: getattr(verdict, name) for name in names} | summary_of_tests(verdict, task)
        append_episode(folder, episode.model_copy(update=update))
        outcomes[episode.instance_id, episode.sample] = verdict.outcome
    return outcomes


async def play_with_retries(
    task: Task,
    sample: int,
    policy: Policy,
    config: EpisodeConfig,
    on_turn: Callable[[Turn], object] | None = None,
    searcher: Searcher | None = None,
) -> EpisodeResult:
    """Play one episode, and start it again after a retryable error.

    Only `SetupError` is raised, since every episode would meet it. Any other failure is an `error` episode.
    """
    failures = 0

    def is_retryable(error: BaseException) -> bool:
        nonlocal failures
        failures += 1
        logger.debug("%s, sample %d: attempt %d failed", task.instance_id, sample, failures, exc_info=error)
        return isinstance(error, RepairGymError) and error.retryable

    retried = retrying(is_retryable, config.retries + 1, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
    if task.harbor and not config.episode_timeout:
        config = config.model_copy(update={"episode_timeout": task.harbor.agent_timeout})
    play = searcher.play if searcher else play_episode
    if config.harness:
        from repairgym.agents.harnesses.episode import play_with_harness  # It loads an HTTP server.

        play = play_with_harness
    try:
        trajectory = await retried(play)(task, sample, policy, config, on_turn)
        filled = None
        if task.release_fix and task.patch is None:
            filled = (await asyncio.to_thread(prepare, task, config.backend or "auto")).task
        return EpisodeResult(trajectory.model_copy(update={"attempts": failures + 1}), filled)
    except SetupError:
        raise
    # Whatever a user's policy or reward raises, the other episodes go on.
    except (Exception, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and _is_cancelled():
            raise
        known = {"policy_version": policy.version, "is_reference": policy.is_reference}
        lost = _error_episode(task, sample, policy.name, error)
        return EpisodeResult(lost.model_copy(update={"attempts": max(failures, 1), **known}))


def _is_cancelled() -> bool:
    """Say whether this asyncio task was cancelled, and not just something that a policy awaited."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _error_episode(task: Task, sample: int, policy: str, error: BaseException) -> Trajectory:
    return Trajectory(
        instance_id=task.instance_id,
        repo=task.project,
        sample=sample,
        policy=policy,
        outcome="error",
        error=cause_of(error),
    )


class NodePlayer:
    """Plays episodes on a Ray node, where they share one policy, one verifier and one event loop."""

    _starting = threading.Lock()

    def __init__(self, tasks: TaskList, policy: PolicySource, config: EpisodeConfig) -> None:
        self._tasks, self._source, self._config = tasks, policy, config
        self._started: tuple[Policy, Searcher | None, LoopThread] | None = None

    def __call__(self, episode: _Episode) -> EpisodeResult:
        policy, searcher, loop = self._start()
        task = self._tasks.by_id(episode[0])
        return loop.run(play_with_retries(task, episode[1], policy, self._config, searcher=searcher))

    def _start(self) -> tuple[Policy, Searcher | None, LoopThread]:
        with self._starting:
            if not self._started:
                try:
                    policy = load_agent(self._source, self._tasks, self._config)
                except RepairGymError as error:
                    raise SetupError(f"The policy does not load on the node. {error}") from error
                try:
                    searcher = Searcher.load(self._config)
                except RepairGymError as error:
                    raise SetupError(f"The search does not load on the node. {error}") from error
                self._started = policy, searcher, LoopThread()
            return self._started
