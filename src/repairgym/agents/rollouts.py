"""Many episodes at once, with retries and resume."""

import asyncio
import logging
import os
import traceback
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, TypeVar

from repairgym.agents.config import OPERATIONAL, ConfigSource, RolloutConfig
from repairgym.agents.loop import make_env, play_episode
from repairgym.agents.policy import Policy
from repairgym.agents.specs import PolicySource, load_policy
from repairgym.datasets.runs import Run, append_episode, load_run, lock_folder, resume_rollout
from repairgym.datasets.task_list import TaskList
from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.errors import RepairGymError
from repairgym.files import content_key
from repairgym.task import Task
from repairgym.trajectory import Trajectory

_T = TypeVar("_T")
_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 30.0

logger = logging.getLogger(__name__)


def rollout(
    tasks: TaskSource,
    policy: PolicySource,
    *,
    samples: int | None = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    config: ConfigSource = None,
    on_result: Callable[[Trajectory], object] | None = None,
    **settings: Any,
) -> Run:
    """Play each task `samples` times (once by default).

    `config` is a `RolloutConfig`, a mapping or a TOML file; keywords override it. With `out`, episodes are
    saved as they end, and the same call plays only those that are missing or ended in `error`.
    `on_result` gets each episode that this call plays, one at a time, once it is saved.
    """
    plan = _prepare(tasks, policy, RolloutConfig.load(config, samples=samples, workers=workers, **settings))
    return _run_blocking(_play_all(*plan, out, on_result))


async def arollout(
    tasks: TaskSource,
    policy: PolicySource,
    *,
    samples: int | None = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    config: ConfigSource = None,
    on_result: Callable[[Trajectory], object] | None = None,
    **settings: Any,
) -> Run:
    """`rollout` on the caller's event loop. Cancelling it closes every env."""
    loaded = RolloutConfig.load(config, samples=samples, workers=workers, **settings)
    plan = await asyncio.to_thread(_prepare, tasks, policy, loaded)
    return await _play_all(*plan, out, on_result)


def fingerprint_tasks(tasks: Sequence[Task]) -> dict[str, str]:
    """What a run folder remembers of its tasks."""
    return {
        task.instance_id: content_key(task.model_dump(mode="json", exclude_defaults=True, fallback=str))[:16]
        for task in tasks
    }


def _prepare(
    source: TaskSource, policy: PolicySource, config: RolloutConfig
) -> tuple[Sequence[Task], Policy, RolloutConfig]:
    """Find bad input before any work, the cheapest first."""
    # A shard may be empty, and that is no mistake.
    tasks = () if source == () else load_tasks(source)
    if tasks:
        make_env(tasks[0], config).close()
    return tasks, load_policy(policy, tasks, config), config


async def _play_all(
    tasks: Sequence[Task],
    policy: Policy,
    config: RolloutConfig,
    out: str | os.PathLike[str] | None,
    on_result: Callable[[Trajectory], object] | None,
) -> Run:
    described = {"policy": policy.name, **config.describe(), "tasks": fingerprint_tasks(tasks)}
    wanted = [(task, sample) for task in tasks for sample in range(config.samples)]
    in_memory: dict[tuple[str, int], Trajectory] = {}
    with ExitStack() as stack:
        folder = None if out is None else stack.enter_context(lock_folder(out))
        graded = resume_rollout(folder, described, tasks, may_change=OPERATIONAL) if folder else set()
        queue = (job for job in wanted if (job[0].instance_id, job[1]) not in graded)

        async def work() -> None:
            for task, sample in queue:
                trajectory = await _play_with_retries(task, sample, policy, config)
                if folder:
                    append_episode(folder, trajectory)
                else:
                    in_memory[task.instance_id, sample] = trajectory
                if on_result:
                    on_result(trajectory)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(config.workers, len(wanted))):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from failures.exceptions[0].__cause__
        if folder:
            return load_run(folder)
    return Run(
        described, None, [in_memory[task.instance_id, sample] for task, sample in wanted], TaskList(tasks)
    )


async def _play_with_retries(task: Task, sample: int, policy: Policy, config: RolloutConfig) -> Trajectory:
    attempts, pause = 0, _FIRST_RETRY_SECONDS
    while True:
        attempts += 1
        try:
            trajectory = await play_episode(task, sample, policy, config)
            return trajectory.model_copy(update={"attempts": attempts})
        except Exception as error:  # Whatever a user's policy or reward raises, the other episodes go on.
            logger.debug(
                "%s, sample %d: attempt %d failed", task.instance_id, sample, attempts, exc_info=True
            )
            if attempts > config.retries or not (isinstance(error, RepairGymError) and error.retryable):
                return Trajectory(
                    instance_id=task.instance_id,
                    sample=sample,
                    policy=policy.name,
                    policy_version=policy.version,
                    is_reference=policy.is_reference,
                    outcome="error",
                    error=_explain(error),
                    attempts=attempts,
                )
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_RETRY_SECONDS)


def _explain(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, RepairGymError):
        return text
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return f"{text} (at {origin.filename}, line {origin.lineno})"


def _run_blocking(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Like `asyncio.run`, but on a thread of its own.

    So it works in a notebook, whose loop is already running, and an interrupt cannot land in the
    middle of a write: it cancels the work, waits for the clean-up, and is raised again.
    """
    started: Future[asyncio.Task[_T]] = Future()

    async def main() -> _T:
        task = asyncio.create_task(coroutine)
        started.set_result(task)
        return await task

    with ThreadPoolExecutor(1, "repairgym-rollout") as thread:
        finished = thread.submit(asyncio.run, main())
        try:
            # The kernel may give Ctrl-C to another thread, and then this one only notices it on waking.
            while not finished.done():
                wait([finished], timeout=0.05)
            return finished.result()
        finally:
            if not (task := started.result()).done():
                task.get_loop().call_soon_threadsafe(task.cancel)
