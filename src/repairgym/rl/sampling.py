"""Where episodes come from: the model in training, a copy of it here or on Ray, or a vLLM server."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import HFPolicy
from repairgym.agents.policy import Policy
from repairgym.agents.rollouts import arollout, rollout
from repairgym.datasets.task_list import TaskList
from repairgym.executors.local import wait_for
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.scoring import TOLERANCE
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.screening import SpotCheck, screen
from repairgym.rl.weights import ModelCopy, Weights
from repairgym.rl.workers import NodePolicy
from repairgym.trajectory import Trajectory

if TYPE_CHECKING:
    from repairgym.rl.server import AdapterServer

_T = TypeVar("_T")

logger = logging.getLogger(__name__)


class Sampler:
    """With the live model, every process plays a share of the tasks, between updates.

    Otherwise the main process plays on a thread of its own, with the newest weights that were published.
    """

    def __init__(
        self, engine: Engine, model: str, config: TrainConfig, folder: Path, max_context: int
    ) -> None:
        self.max_context = max_context
        self._engine, self._model, self._config = engine, model, config
        self._adapters = folder / ".adapters"
        self._version = -1
        self._weights: Weights | None = None
        self._copy: ModelCopy | None = None
        self._server: AdapterServer | None = None
        self._thread = ThreadPoolExecutor(1, "repairgym-sampler")
        self._closing = threading.Event()
        # A node would otherwise choose its dtype by its own device.
        self._settings = EngineSettings(
            **{name: getattr(config, name) for name in EngineSettings.model_fields}
            | {"dtype": config.dtype_on(engine.processes.device.type)}
        )
        if config.base_url and config.plays and engine.processes.is_main:
            from repairgym.rl import server

            self._server = server.AdapterServer(self._adapters, model, engine.tokenizer, config)

    def publish(self, version: int) -> None:
        """Have the engine's present weights play from now on. Every process must call this."""
        if version != self._version and not self._config.samples_live:
            if self._config.base_url:
                from repairgym.rl.server import adapter_path

                self._engine.export_adapter(adapter_path(self._adapters, version))
            self._weights = Weights.of(self._engine, version, self.max_context)
        self._version = version

    def start(self, job: Callable[[], _T]) -> Callable[[], _T]:
        """Order a job that plays. Gives a function that waits for its result, for every process to call."""
        if self._config.samples_live:
            return job
        processes = self._engine.processes
        future = self._thread.submit(job) if processes.is_main else None
        return lambda: processes.broadcast(wait_for(future) if future else None)  # type: ignore[return-value]

    def play(self, tasks: TaskList, samples: int, **changes: Any) -> list[Trajectory]:
        return self._play(tasks, samples, self._weights, self._episode_config(**changes))

    def play_checked(
        self, tasks: TaskList, *, samples: int, seed: int, oldest: int
    ) -> tuple[list[Trajectory], int]:
        """Episodes to train on, and how many were spot-checked. None comes from a version before `oldest`."""
        weights, config = self._weights, self._episode_config(seed=seed)
        label, version = (weights.label(self._model), weights.version) if weights else self._live_name()
        episodes = [
            screen(x, label=label, version=version, oldest=oldest, trust_logs=self._config.trust_logs)
            for x in self._play(tasks, samples, weights, config)
        ]
        if not (weights and self._config.spot_check):
            return episodes, 0
        copy = self._own_copy()
        check = SpotCheck(copy.holding(weights), copy.tokenizer, tasks, config, TOLERANCE[self._engine.dtype])
        return check.run(episodes, self._config.spot_check)

    def close(self) -> None:
        self._closing.set()
        self._thread.shutdown(cancel_futures=True)
        if self._server:
            self._server.close()

    def _play(
        self, tasks: TaskList, samples: int, weights: Weights | None, config: EpisodeConfig
    ) -> list[Trajectory]:
        if weights:
            return asyncio.run(self._play_until_closed(tasks, samples, self._policy(weights, config), config))
        engine, processes = self._engine, self._engine.processes
        name, version = self._live_name()
        policy = HFPolicy(engine.sampling_model(), engine.tokenizer, config, name=name)
        policy.version = version
        own = tasks[processes.rank :: processes.count]
        played = list(rollout(own, policy, samples=samples, config=config, on_result=_log)) if own else []
        place = {name: at for at, name in enumerate(tasks.ids)}
        everyone = (episode for share in processes.gather(played) for episode in share)
        return sorted(everyone, key=lambda episode: place[episode.instance_id])

    async def _play_until_closed(
        self, tasks: TaskList, samples: int, policy: Policy, config: EpisodeConfig
    ) -> list[Trajectory]:
        playing = asyncio.create_task(arollout(tasks, policy, samples=samples, config=config, on_result=_log))
        try:
            while not (playing.done() or self._closing.is_set()):
                await asyncio.wait([playing], timeout=0.1)
            playing.cancel()
            return list(await playing)
        finally:
            await policy.aclose()

    def _policy(self, weights: Weights, config: EpisodeConfig) -> Policy:
        if self._server:
            return self._server.policy(weights, config)
        if config.executor != "local":
            return NodePolicy(self._model, self._settings, weights, config)
        copy = self._own_copy()
        policy = HFPolicy(copy.holding(weights), copy.tokenizer, config, name=weights.label(self._model))
        policy.version = weights.version
        return policy

    def _own_copy(self) -> ModelCopy:
        self._copy = self._copy or ModelCopy(self._model, self._settings, self._engine.processes.device)
        return self._copy

    def _live_name(self) -> tuple[str, int]:
        return f"hf:{self._model}", self._version

    def _episode_config(self, **changes: Any) -> EpisodeConfig:
        return self._config.for_episodes(max_context=self.max_context, **changes)


def _log(episode: Trajectory) -> None:
    if episode.error:
        logger.warning("%s, sample %d: %s", episode.instance_id, episode.sample, episode.error)
    else:
        logger.info(
            "%s, sample %d: %s, %d tokens",
            *(episode.instance_id, episode.sample, episode.outcome, episode.sampled_tokens),
        )
