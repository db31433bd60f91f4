"""Collects rollouts for the trainer: in its own process, on a cluster, or from a vLLM server."""

import asyncio
import gc
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from itertools import chain, product
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import torch

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import HFPolicy
from repairgym.agents.models import base_model_name
from repairgym.agents.policy import Policy
from repairgym.datasets.tasks import TaskList
from repairgym.rl.checkpoints import VLLM_LOG
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.verification import Round, SpotCheck, log_episode
from repairgym.rl.vllm_server import (
    ManagedServer,
    WeightSync,
    rounded_copy,
    serving_options,
    version_path,
    would_round_the_base,
)
from repairgym.rl.weights import ModelCopy, NodePolicy, Weights
from repairgym.rollouts import arollout, play_with_retries, rollout
from repairgym.runs.threads import LoopThread
from repairgym.task import Task
from repairgym.trajectory import Trajectory

_T = TypeVar("_T")
OnStart = Callable[[int], object] | None


class RolloutCollector(Protocol):
    """Plays episodes for the trainer. Every process calls `publish`, `submit` and `receive`, in one order."""

    streams: bool
    """Whether jobs run at the same time and share the workers. Otherwise they run in order."""

    def publish(self, version: int) -> None:
        """Sample with the engine's present weights from now on."""

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        """Start a job, which may call `play` and `verify`."""

    def receive(self, wait: Callable[[], _T]) -> _T:
        """Call `wait` where the jobs run, and return its result in every process."""

    def play(self, tasks: TaskList, samples: int, on_start: OnStart = None, **settings: Any) -> Round:
        """Play each task `samples` times, with the weights that are newest when a worker is free.

        `on_start` gets their version, before any later one is published.
        """

    def verify(self, played: Round, oldest: int) -> None:
        """Reject the episodes that cannot be trusted, among them those of a version before `oldest`."""

    def close(self) -> None:
        """Cancel the jobs that are left."""


def open_collector(
    engine: Engine, model: str, config: TrainConfig, max_context: int, folder: Path
) -> RolloutCollector:
    """Choose where episodes are sampled. A run that plays none contacts no server."""
    if config.samples_live or not config.plays:
        return LiveCollector(engine, model, config, max_context)
    if config.uses_vllm:
        return ServerCollector(engine, model, config, max_context, folder)
    if config.executor != "local":
        return ClusterCollector(engine, model, config, max_context)
    return BackgroundCollector(engine, model, config, max_context)


class LiveCollector:
    """Samples with the model in training, between updates. Each process plays a share of the tasks."""

    streams = False

    def __init__(self, engine: Engine, model: str, config: TrainConfig, max_context: int) -> None:
        self._engine, self._name, self._config, self._max_context = engine, f"hf:{model}", config, max_context
        self._version = -1

    def publish(self, version: int) -> None:
        self._version = version

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        future.set_result(job())
        return future

    def receive(self, wait: Callable[[], _T]) -> _T:
        return wait()

    def play(self, tasks: TaskList, samples: int, on_start: OnStart = None, **settings: Any) -> Round:
        engine, processes = self._engine, self._engine.processes
        if on_start:
            on_start(self._version)
        config = self._config.for_episodes(max_context=self._max_context, **settings)
        policy = HFPolicy(engine.sampling_model(), engine.tokenizer, config, name=self._name)
        policy.version = self._version
        own = tasks[processes.rank :: processes.count]
        played = (
            list(rollout(own, policy, samples=samples, config=config, on_result=log_episode)) if own else []
        )
        order = {name: at for at, name in enumerate(tasks.ids)}
        episodes = sorted(chain(*processes.gather(played)), key=lambda episode: order[episode.instance_id])
        return Round(episodes, tasks, config, self._name, self._version)

    def verify(self, played: Round, oldest: int) -> None:
        played.screen(oldest, self._config.trust_logs)

    def close(self) -> None:
        pass


class BackgroundCollector:
    """Samples with a copy of the model, on threads of the main process, so that updates can go on.

    Rounds get the workers in the order in which they ask, and the next begins as soon as a worker is free.
    """

    _holds_several_versions = True

    def __init__(self, engine: Engine, model: str, config: TrainConfig, max_context: int) -> None:
        self._engine, self._model, self._config, self._max_context = engine, model, config, max_context
        # Streaming lets timing decide which tasks are played, so a run that repeats exactly does without.
        self.streams = config.executor == "local" and bool(config.uses_vllm or config.max_staleness)
        jobs = config.tasks_per_step * (config.max_staleness + 1) + 1 if self.streams else 1
        self._jobs, self._loop = ThreadPoolExecutor(jobs, "repairgym-sampler"), LoopThread()
        self._closing, self._publishing, self._checking = (
            threading.Event(),
            threading.Lock(),
            threading.Lock(),
        )
        self._next_round, self._free_workers = asyncio.Lock(), asyncio.Semaphore(config.workers)
        self._weights: Weights | None = None
        self._policies: dict[tuple[int, float], Policy] = {}
        """By version and temperature. Rounds that share a policy share its batch and its connections."""
        self._rounds = Counter[int]()
        """How many rounds are under way with each version."""
        self._round_ended = asyncio.Event()
        self._copy: ModelCopy | None = None
        self._loading = threading.Lock()
        # The dtype is fixed here, since a node would otherwise choose it by its own device.
        self._settings = EngineSettings(
            **{name: getattr(config, name) for name in EngineSettings.model_fields}
            | {"dtype": config.dtype_on(engine.processes.device.type)}
        )

    def publish(self, version: int) -> None:
        if not self._weights or self._weights.version != version:
            weights = self._snapshot(version)
            with self._publishing:
                self._weights = weights

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        return self._jobs.submit(job) if self._engine.processes.is_main else Future()

    def receive(self, wait: Callable[[], _T]) -> _T:
        processes = self._engine.processes
        return cast("_T", processes.broadcast(wait() if processes.is_main else None))

    def play(self, tasks: TaskList, samples: int, on_start: OnStart = None, **settings: Any) -> Round:
        config = self._config.for_episodes(max_context=self._max_context, **settings)
        return self._loop.run(self._until_closed(self._play(tasks, samples, config, on_start)))

    def verify(self, played: Round, oldest: int) -> None:
        played.screen(oldest, self._config.trust_logs)
        if played.weights and self._config.spot_check:
            with self._checking:
                if self._closing.is_set():
                    raise CancelledError
                copy = self._model_copy()
                check = SpotCheck(
                    played, copy.load_weights(played.weights), copy.tokenizer, self._engine.tolerance
                )
                check.run(self._config.spot_check)

    def close(self) -> None:
        self._closing.set()
        self._jobs.shutdown(cancel_futures=True)
        self._loop.close()

    def _snapshot(self, version: int) -> Weights:
        return Weights.of(self._engine, version, self._max_context)

    def _new_policy(self, weights: Weights, config: EpisodeConfig, oldest: int) -> Policy:
        """Make a policy with these weights. No version before `oldest` is in use any more."""
        copy = self._model_copy()
        policy = HFPolicy(copy.load_weights(weights), copy.tokenizer, config, name=weights.label(self._model))
        policy.version = weights.version
        return policy

    def _model_copy(self) -> ModelCopy:
        with self._loading:
            self._copy = self._copy or ModelCopy(self._model, self._settings, self._engine.processes.device)
            return self._copy

    async def _play(self, tasks: TaskList, samples: int, config: EpisodeConfig, on_start: OnStart) -> Round:
        async with AsyncExitStack() as stack:
            async with self._next_round:
                async with self._free_workers:
                    weights = await self._take_weights(on_start)
                stack.push_async_callback(self._release, weights.version)
                policy = await self._policy(weights, config)
                started: list[asyncio.Task[Trajectory]] = []
                stack.push_async_callback(_cancel, started)
                for task, sample in product(tasks, range(samples)) if config.executor == "local" else ():
                    await self._free_workers.acquire()
                    if any(x.done() and x.exception() for x in started[-config.workers :]):
                        self._free_workers.release()
                        break
                    started.append(asyncio.create_task(_play_one(task, sample, policy, config)))
                    started[-1].add_done_callback(lambda _: self._free_workers.release())
            if config.executor == "local":
                episodes = await asyncio.gather(*started)
            else:
                episodes = list(
                    await arollout(tasks, policy, samples=samples, config=config, on_result=log_episode)
                )
        return Round(episodes, tasks, config, weights.label(self._model), weights.version, weights)

    async def _take_weights(self, on_start: OnStart) -> Weights:
        """Choose the newest weights. If they must replace others, wait for the rounds that use those."""
        while True:
            with self._publishing:
                assert self._weights, "No weights were published."
                if self._holds_several_versions or set(self._rounds) <= {self._weights.version}:
                    self._rounds[self._weights.version] += 1
                    if on_start:
                        on_start(self._weights.version)
                    return self._weights
            self._round_ended.clear()
            await self._round_ended.wait()

    async def _policy(self, weights: Weights, config: EpisodeConfig) -> Policy:
        if (key := (weights.version, config.temperature)) not in self._policies:
            self._policies = {key: x for key, x in self._policies.items() if key[0] in self._rounds}
            policy = await asyncio.to_thread(self._new_policy, weights, config, min(self._rounds))
            self._policies[key] = policy
        return self._policies[key]

    async def _release(self, version: int) -> None:
        self._rounds -= Counter([version])
        self._round_ended.set()
        if version not in self._rounds:
            await asyncio.gather(*(x.aclose() for key, x in self._policies.items() if key[0] == version))

    async def _until_closed(self, work: Coroutine[Any, Any, _T]) -> _T:
        playing = asyncio.create_task(work)
        while not (playing.done() or self._closing.is_set()):
            await asyncio.wait([playing], timeout=0.1)
        playing.cancel()
        return await playing


async def _play_one(task: Task, sample: int, policy: Policy, config: EpisodeConfig) -> Trajectory:
    episode = (await play_with_retries(task, sample, policy, config)).trajectory
    log_episode(episode)
    return episode


async def _cancel(episodes: Sequence[asyncio.Task[Trajectory]]) -> None:
    """Cancel the episodes that are still under way, and wait until their envs are closed."""
    for episode in episodes:
        episode.cancel()
    await asyncio.gather(*episodes, return_exceptions=True)


class ClusterCollector(BackgroundCollector):
    """Samples on a cluster's nodes, each of which loads the model."""

    def _new_policy(self, weights: Weights, config: EpisodeConfig, oldest: int) -> Policy:
        return NodePolicy(self._model, self._settings, weights, config, self._engine.tokenizer)


class ServerCollector(BackgroundCollector):
    """Samples with a vLLM server: the one at `base_url`, or else one that it starts and stops."""

    def __init__(self, engine: Engine, model: str, config: TrainConfig, max_context: int, out: Path) -> None:
        self._folder, self._holds_several_versions = out / ".adapters", engine.is_lora
        self._managed: ManagedServer | None = None
        if config.starts_vllm:
            _free_cached_memory(engine)
        with ExitStack() as stack:
            if engine.processes.is_main and config.starts_vllm:
                served, device_type = base_model_name(model), engine.processes.device.type
                options = serving_options(config, config.dtype_on(device_type), max_context)
                if would_round_the_base(model, config, device_type):
                    options["served_model_name"] = served
                    served = stack.enter_context(rounded_copy(served, out / ".served"))
                self._managed = ManagedServer(served, options, config.vllm_gpus, out / VLLM_LOG)
                stack.callback(self._managed.close)
            if engine.processes.is_main:
                self._sync = WeightSync(self._folder, model, engine.tokenizer, config, self._managed)
                stack.callback(self._sync.close)
            if self._managed:
                self._managed.sleep()
            super().__init__(engine, model, config, max_context)
            self._stack = stack.pop_all()

    def publish(self, version: int) -> None:
        super().publish(version)
        if self._config.vllm_options.get("enable_sleep_mode"):
            _free_cached_memory(self._engine)
        if self._managed:
            self._managed.wake()

    def receive(self, wait: Callable[[], _T]) -> _T:
        def wait_and_sleep() -> _T:
            if not self._managed:
                return wait()
            with self._managed.watched():
                result = wait()
            self._managed.sleep()
            return result

        return super().receive(wait_and_sleep)

    def close(self) -> None:
        with self._stack:
            super().close()

    def _snapshot(self, version: int) -> Weights:
        export = self._engine.export_adapter if self._engine.is_lora else self._engine.export
        export(version_path(self._folder, version))
        return super()._snapshot(version)

    def _new_policy(self, weights: Weights, config: EpisodeConfig, oldest: int) -> Policy:
        policy = self._sync.policy(weights, config)
        self._sync.drop_before(oldest)
        return policy


def _free_cached_memory(engine: Engine) -> None:
    """Give back what torch has cached on the GPUs, for a server that is about to start or wake."""
    gc.collect()
    torch.cuda.empty_cache()
    engine.processes.wait()
