"""Collects rollouts for the trainer, and verifies them before they are trained on."""

import asyncio
import logging
import math
import random
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import torch

from repairgym.agents.chat import Transcriber
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import HFPolicy
from repairgym.agents.policy import Policy
from repairgym.agents.replay import play_again
from repairgym.datasets.exports.selection import prompt_of
from repairgym.datasets.tasks import TaskList
from repairgym.errors import RepairGymError
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.scoring import logprobs
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.weights import AdapterServer, ModelCopy, NodePolicy, Weights, adapter_path
from repairgym.rollouts import arollout, rollout
from repairgym.runs.driver import run_jobs
from repairgym.runs.threads import wait_for
from repairgym.trajectory import Trajectory

_T = TypeVar("_T")
# One token may be off by this many tolerances, since rounding moves it far more than it moves the mean.
_WORST_TOKEN = 30

logger = logging.getLogger(__name__)


class Rejection(Enum):
    """Why an episode is not trusted. The metrics count it under its name, in lower case."""

    STALE = "its weights are older than `max_staleness` allows"
    CHECKSUM = "it names other weights than those that were sent"
    LOG_ONLY = "only a log could grade it, and `trust_logs` is not set"
    TOKENS = "its token ids do not say what its messages say"
    LOGPROBS = "the weights give its tokens other log-probabilities"
    PROMPT = "the task has another prompt"
    ENDING = "its actions end it at another turn, or for another reason"
    PATCH = "its actions give another patch"
    REWARD = "its patch earns another reward"
    UNCHECKED = "it could not be replayed"


@dataclass
class Round:
    """The episodes of one rollout, with the tasks, settings and weights that the workers were given."""

    episodes: list[Trajectory]
    tasks: TaskList
    config: EpisodeConfig
    policy: str
    version: int
    weights: Weights | None = None
    """None where the model in training played."""
    rejected: Counter[str] = field(default_factory=Counter)
    spot_checked: int = 0

    def screen(self, oldest: int, trust_logs: bool) -> None:
        """Apply the checks that cost nothing. `oldest` is the earliest version of the weights to accept."""
        for at, episode in enumerate(self.episodes):
            if episode.reward is None:
                continue
            if episode.policy_version < oldest:
                self.reject(at, Rejection.STALE)
            elif (episode.policy, episode.policy_version) != (self.policy, self.version):
                self.reject(at, Rejection.CHECKSUM)
            elif episode.log_only and not trust_logs:
                self.reject(at, Rejection.LOG_ONLY)

    def reject(self, at: int, reason: Rejection) -> None:
        """Turn the episode at that index into an `error`, which has no reward and is not trained on."""
        code = reason.name.lower()
        update = {"outcome": "error", "reward": None, "error": f"Rejected ({code}): {reason.value}."}
        self.episodes[at] = self.episodes[at].model_copy(update=update)
        self.rejected[code] += 1
        _log(self.episodes[at])


class RolloutCollector(Protocol):
    """Plays episodes for the trainer. Every process calls `publish`, `submit` and `wait`, in one order."""

    def publish(self, version: int) -> None:
        """Sample with the engine's present weights from now on."""

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        """Start a job, which may call `play` and `verify`. Jobs run one at a time, in order."""

    def wait(self, future: Future[_T]) -> _T:
        """Return a job's result, in every process."""

    def play(self, tasks: TaskList, samples: int, **settings: Any) -> Round:
        """Play each task `samples` times, with the newest published weights."""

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
    if config.base_url:
        return ServerCollector(engine, model, config, max_context, folder / ".adapters")
    if config.executor != "local":
        return ClusterCollector(engine, model, config, max_context)
    return BackgroundCollector(engine, model, config, max_context)


class LiveCollector:
    """Samples with the model in training, between updates. Each process plays a share of the tasks."""

    def __init__(self, engine: Engine, model: str, config: TrainConfig, max_context: int) -> None:
        self._engine, self._name, self._config, self._max_context = engine, f"hf:{model}", config, max_context
        self._version = -1

    def publish(self, version: int) -> None:
        self._version = version

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        future.set_result(job())
        return future

    def wait(self, future: Future[_T]) -> _T:
        return future.result()

    def play(self, tasks: TaskList, samples: int, **settings: Any) -> Round:
        engine, processes = self._engine, self._engine.processes
        config = self._config.for_episodes(max_context=self._max_context, **settings)
        policy = HFPolicy(engine.sampling_model(), engine.tokenizer, config, name=self._name)
        policy.version = self._version
        own = tasks[processes.rank :: processes.count]
        played = list(rollout(own, policy, samples=samples, config=config, on_result=_log)) if own else []
        order = {name: at for at, name in enumerate(tasks.ids)}
        episodes = sorted(chain(*processes.gather(played)), key=lambda episode: order[episode.instance_id])
        return Round(episodes, tasks, config, self._name, self._version)

    def verify(self, played: Round, oldest: int) -> None:
        played.screen(oldest, self._config.trust_logs)

    def close(self) -> None:
        pass


class BackgroundCollector:
    """Samples with a copy of the model, on a thread of the main process, so that updates can go on."""

    def __init__(self, engine: Engine, model: str, config: TrainConfig, max_context: int) -> None:
        self._engine, self._model, self._config, self._max_context = engine, model, config, max_context
        self._weights: Weights | None = None
        self._thread = ThreadPoolExecutor(1, "repairgym-sampler")
        self._closing = threading.Event()
        # The dtype is fixed here, since a node would otherwise choose it by its own device.
        self._settings = EngineSettings(
            **{name: getattr(config, name) for name in EngineSettings.model_fields}
            | {"dtype": config.dtype_on(engine.processes.device.type)}
        )

    def publish(self, version: int) -> None:
        if not self._weights or self._weights.version != version:
            self._weights = self._snapshot(version)

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        return self._thread.submit(job) if self._engine.processes.is_main else Future()

    def wait(self, future: Future[_T]) -> _T:
        processes = self._engine.processes
        return cast("_T", processes.broadcast(wait_for(future) if processes.is_main else None))

    def play(self, tasks: TaskList, samples: int, **settings: Any) -> Round:
        weights, config = self._weights, self._config.for_episodes(max_context=self._max_context, **settings)
        assert weights, "No weights were published."
        policy = self._policy(weights, config)
        playing = arollout(tasks, policy, samples=samples, config=config, on_result=_log)
        episodes = list(asyncio.run(self._until_closed(playing, policy)))
        return Round(episodes, tasks, config, weights.label(self._model), weights.version, weights)

    def verify(self, played: Round, oldest: int) -> None:
        played.screen(oldest, self._config.trust_logs)
        if played.weights and self._config.spot_check:
            model, tolerance = self._copy.load_weights(played.weights), self._engine.tolerance
            SpotCheck(played, model, self._copy.tokenizer, tolerance).run(self._config.spot_check)

    def close(self) -> None:
        self._closing.set()
        self._thread.shutdown(cancel_futures=True)

    def _snapshot(self, version: int) -> Weights:
        return Weights.of(self._engine, version, self._max_context)

    def _policy(self, weights: Weights, config: EpisodeConfig) -> Policy:
        model = self._copy.load_weights(weights)
        policy = HFPolicy(model, self._copy.tokenizer, config, name=weights.label(self._model))
        policy.version = weights.version
        return policy

    @cached_property
    def _copy(self) -> ModelCopy:
        return ModelCopy(self._model, self._settings, self._engine.processes.device)

    async def _until_closed(self, work: Coroutine[Any, Any, _T], policy: Policy) -> _T:
        playing = asyncio.create_task(work)
        try:
            while not (playing.done() or self._closing.is_set()):
                await asyncio.wait([playing], timeout=0.1)
            playing.cancel()
            return await playing
        finally:
            await policy.aclose()


class ClusterCollector(BackgroundCollector):
    """Samples on a cluster's nodes, each of which loads the model."""

    def _policy(self, weights: Weights, config: EpisodeConfig) -> Policy:
        return NodePolicy(self._model, self._settings, weights, config, self._engine.tokenizer)


class ServerCollector(BackgroundCollector):
    """Samples with a vLLM server, which reads each version as a LoRA adapter from the folder `adapters`."""

    def __init__(
        self, engine: Engine, model: str, config: TrainConfig, max_context: int, adapters: Path
    ) -> None:
        super().__init__(engine, model, config, max_context)
        self._adapters, is_main = adapters, engine.processes.is_main
        self._server = AdapterServer(adapters, model, engine.tokenizer, config) if is_main else None

    def close(self) -> None:
        super().close()
        if self._server:
            self._server.close()

    def _snapshot(self, version: int) -> Weights:
        self._engine.export_adapter(adapter_path(self._adapters, version))
        return super()._snapshot(version)

    def _policy(self, weights: Weights, config: EpisodeConfig) -> Policy:
        assert self._server, "Only the main process plays."
        return self._server.policy(weights, config)


class SpotCheck:
    """Scores, replays and grades a round's episodes again. `model` holds the weights that played them."""

    def __init__(self, played: Round, model: Any, tokenizer: Any, tolerance: float) -> None:
        self._round, self._config, self._model, self._tolerance = played, played.config, model, tolerance
        self._transcriber = Transcriber(tokenizer, played.config)

    def run(self, share: float) -> None:
        """Check a random share of the graded episodes, and all the others too if one of those fails."""
        graded = [at for at, episode in enumerate(self._round.episodes) if episode.reward is not None]
        # Workers know the seed, and must not know which episodes will be checked.
        random.SystemRandom().shuffle(graded)
        count = math.ceil(share * len(graded))
        if self._reject_faulty(graded[:count]):
            self._reject_faulty(graded[count:])

    def _reject_faulty(self, chosen: Sequence[int]) -> bool:
        """Check the episodes at these indices, and return whether any was rejected."""
        episodes = self._round.episodes
        faults = {at: self._fault_in_tokens(episodes[at]) for at in chosen}
        rest = [at for at in chosen if not faults[at]]
        replays = run_jobs(lambda at: self._fault_in_replay(episodes[at]), rest, self._config.workers)
        with closing(replays):
            faults |= {at: Rejection.UNCHECKED if isinstance(x, RepairGymError) else x for at, x in replays}
        for at, fault in faults.items():
            if fault:
                self._round.reject(at, fault)
        self._round.spot_checked += len(chosen)
        return any(faults.values())

    def _fault_in_tokens(self, episode: Trajectory) -> Rejection | None:
        """Check the token ids, which are trained on, against the replayed messages and the weights."""
        vocabulary = self._model.get_input_embeddings().weight.shape[0]
        counted = sum(sum(sequence.loss_mask) for sequence in episode.tokens)
        if not (
            episode.tokens
            and all(0 <= token < vocabulary for sequence in episode.tokens for token in sequence.ids)
            and counted == episode.sampled_tokens
            and self._transcriber.agrees(episode)
            and self._transcriber.agrees_on_actions(episode)
            # A stop string also ends a reply without a stop token.
            and ("stop" in self._config.extra_body or self._transcriber.agrees_on_cuts(episode))
        ):
            return Rejection.TOKENS
        claimed = [
            value
            for sequence in episode.tokens
            for value, is_sampled in zip(sequence.logprobs, sequence.loss_mask, strict=True)
            if is_sampled
        ]
        actual_N = torch.cat(logprobs(self._model, episode.tokens, self._config.temperature)).cpu()
        gaps_N = (actual_N - torch.tensor(claimed)).abs()
        is_close = gaps_N.mean() <= self._tolerance and gaps_N.max() <= _WORST_TOKEN * self._tolerance
        return None if is_close else Rejection.LOGPROBS

    def _fault_in_replay(self, episode: Trajectory) -> Rejection | None:
        """Replay and grade the episode. Observations are not compared, as clocks and paths in them vary."""
        again = play_again(episode, self._round.tasks.by_id(episode.instance_id), self._config)
        if prompt_of(again) != prompt_of(episode):
            return Rejection.PROMPT
        if not self._ends_alike(episode, again):
            return Rejection.ENDING
        if again.patch != episode.patch:
            return Rejection.PATCH
        rewards = [{**x.reward_terms, "": x.reward or 0.0} for x in (episode, again)]
        # The embedding term differs in its last digits between processors.
        is_close = rewards[0].keys() == rewards[1].keys() and all(
            math.isclose(value, rewards[1][name], abs_tol=1e-4) for name, value in rewards[0].items()
        )
        is_same = is_close and (again.outcome, again.log_only) == (episode.outcome, episode.log_only)
        return None if is_same else Rejection.REWARD

    def _ends_alike(self, episode: Trajectory, again: Trajectory) -> bool:
        """Compare the endings: `truncated` masks the loss, and replies after the end would be rewarded."""
        if [x["role"] for x in again.messages] != [x["role"] for x in episode.messages]:
            return False
        # A replay has no budget and no context, and says `context_full` when it runs out of replies.
        if episode.truncated and self._has_met_its_limit(episode):
            return again.stop_reason in ("context_full", "idle")
        ending = again.stop_reason, again.truncated
        return again.stop_reason != "context_full" and ending == (episode.stop_reason, episode.truncated)

    def _has_met_its_limit(self, episode: Trajectory) -> bool:
        config = self._config
        match episode.stop_reason:
            case "max_episode_tokens":
                return episode.sampled_tokens == config.max_episode_tokens
            case "episode_timeout":
                return config.episode_timeout is not None
            case "context_full":  # A server's context may be shorter than the trainer's.
                return bool(config.base_url) or len(self._transcriber.prompt(episode)) >= config.max_context
        return False


def _log(episode: Trajectory) -> None:
    if episode.error:
        logger.warning("%s, sample %d: %s", episode.instance_id, episode.sample, episode.error)
    else:
        logger.info(
            "%s, sample %d: %s, %d tokens",
            *(episode.instance_id, episode.sample, episode.outcome, episode.sampled_tokens),
        )
