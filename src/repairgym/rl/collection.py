"""Collects rollouts for the trainer, and verifies those that other workers played."""

import asyncio
import logging
import math
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import HFPolicy
from repairgym.agents.policy import Policy
from repairgym.agents.replay import play_again
from repairgym.datasets.tasks import TaskList
from repairgym.errors import RepairGymError
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.scoring import TOLERANCE, logprobs
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.transcripts import Transcriber
from repairgym.rl.weights import ModelCopy, NodePolicy, Weights
from repairgym.rollouts import arollout, rollout
from repairgym.runs.jobs import run_jobs
from repairgym.runs.local import wait_for
from repairgym.trajectory import Message, Trajectory

if TYPE_CHECKING:
    from repairgym.rl.weights import AdapterServer


# Which of the workers' episodes to believe. One that is not believed becomes an `error`, with no reward.


REASONS = {
    "stale": "its weights are older than `max_staleness` allows",
    "checksum": "it names other weights than those that were sent",
    "log_only": "only a log could grade it, and `trust_logs` is not set",
    "tokens": "its token ids do not say what its messages say",
    "logprobs": "the weights give its tokens other log-probabilities",
    "prompt": "the task has another prompt",
    "ending": "its actions end it at another turn, or for another reason",
    "patch": "its actions give another patch",
    "reward": "its patch earns another reward",
    "unchecked": "it could not be replayed",
}
_REJECTED = "Rejected ({}): {}."
# Rounding moves a single token far more than it moves the mean.
_WORST_TOKEN = 30

logger = logging.getLogger(__name__)


def rejected(episode: Trajectory, reason: str) -> Trajectory:
    error = _REJECTED.format(reason, REASONS[reason])
    logger.warning("%s, sample %d: %s", episode.instance_id, episode.sample, error)
    return episode.model_copy(update={"outcome": "error", "reward": None, "error": error})


def count_rejections(episodes: Iterable[Trajectory]) -> dict[str, int]:
    reasons = {_REJECTED.format(name, text): name for name, text in REASONS.items()}
    return dict(Counter(reasons[episode.error] for episode in episodes if episode.error in reasons))


def screen(episode: Trajectory, *, label: str, version: int, oldest: int, trust_logs: bool) -> Trajectory:
    """The checks that cost nothing. `label` and `version` are of the weights that the workers were sent."""
    if episode.reward is None:
        return episode
    if episode.policy_version < oldest:
        return rejected(episode, "stale")
    if (episode.policy, episode.policy_version) != (label, version):
        return rejected(episode, "checksum")
    return rejected(episode, "log_only") if episode.log_only and not trust_logs else episode


class SpotCheck:
    """Does a worker's work again, with the weights and settings that the worker was given."""

    def __init__(
        self, model: Any, tokenizer: Any, tasks: TaskList, config: EpisodeConfig, tolerance: float
    ) -> None:
        self._model, self._tasks, self._config, self._tolerance = model, tasks, config, tolerance
        self._transcriber = Transcriber(tokenizer, rewrite_history=config.rewrite_history)

    def run(self, episodes: Sequence[Trajectory], share: float) -> tuple[list[Trajectory], int]:
        """The episodes, and how many were checked: a share of them, or all once one of those has failed."""
        graded = [at for at, episode in enumerate(episodes) if episode.reward is not None]
        # Workers know the seed, and must not know which episodes will be looked at.
        random.SystemRandom().shuffle(graded)
        count = math.ceil(share * len(graded))
        faults = self._faults(episodes, graded[:count])
        if faults:
            faults |= self._faults(episodes, graded[count:])
            count = len(graded)
        return [rejected(x, faults[at]) if at in faults else x for at, x in enumerate(episodes)], count

    def _faults(self, episodes: Sequence[Trajectory], chosen: Sequence[int]) -> dict[int, str]:
        found = {at: self._fault_in_tokens(episodes[at]) for at in chosen}
        rest = [at for at in chosen if not found[at]]
        replays = run_jobs(lambda at: self._fault_in_play(episodes[at]), rest, self._config.workers)
        with closing(replays):
            found |= {at: "unchecked" if isinstance(x, RepairGymError) else x for at, x in replays}
        return {at: fault for at, fault in found.items() if fault}

    def _fault_in_tokens(self, episode: Trajectory) -> str | None:
        """The ids are what is trained on and the messages what is replayed, so they must agree."""
        vocabulary = self._model.get_input_embeddings().weight.shape[0]
        counted = sum(sum(sequence.loss_mask) for sequence in episode.tokens)
        if not (
            episode.tokens
            and all(0 <= token < vocabulary for sequence in episode.tokens for token in sequence.ids)
            and counted == episode.sampled_tokens
            and all(turn.action is None for turn in episode.turns)
            and self._transcriber.agrees(episode)
            # A stop string also ends a reply without a stop token.
            and ("stop" in self._config.extra_body or self._transcriber.agrees_on_cuts(episode))
        ):
            return "tokens"
        claimed = [
            value
            for sequence in episode.tokens
            for value, is_sampled in zip(sequence.logprobs, sequence.loss_mask, strict=True)
            if is_sampled
        ]
        actual_N = torch.cat(logprobs(self._model, episode.tokens, self._config.temperature)).cpu()
        gaps_N = (actual_N - torch.tensor(claimed)).abs()
        is_close = gaps_N.mean() <= self._tolerance and gaps_N.max() <= _WORST_TOKEN * self._tolerance
        return None if is_close else "logprobs"

    def _fault_in_play(self, episode: Trajectory) -> str | None:
        """Later observations are not compared: clocks and paths in them differ from run to run."""
        again = play_again(episode, self._tasks.by_id(episode.instance_id), self._config)
        if _prompt(again) != _prompt(episode):
            return "prompt"
        if not self._ends_alike(episode, again):
            return "ending"
        if again.patch != episode.patch:
            return "patch"
        rewards = [{**x.reward_terms, "": x.reward or 0.0} for x in (episode, again)]
        # The embedding term differs in its last digits between processors.
        is_close = rewards[0].keys() == rewards[1].keys() and all(
            math.isclose(value, rewards[1][name], abs_tol=1e-4) for name, value in rewards[0].items()
        )
        is_same = is_close and (again.outcome, again.log_only) == (episode.outcome, episode.log_only)
        return None if is_same else "reward"

    def _ends_alike(self, episode: Trajectory, again: Trajectory) -> bool:
        """`truncated` decides whether it carries loss, and replies after its end would share its reward."""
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


def _prompt(episode: Trajectory) -> list[Message]:
    return list(takewhile(lambda message: message["role"] != "assistant", episode.messages))


# Where episodes come from: the model in training, a copy of it here or on Ray, or a vLLM server.


_T = TypeVar("_T")


class RolloutCollector:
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
            from repairgym.rl import weights as server

            self._server = server.AdapterServer(self._adapters, model, engine.tokenizer, config)

    def publish(self, version: int) -> None:
        """Have the engine's present weights play from now on. Every process must call this."""
        if version != self._version and not self._config.samples_live:
            if self._config.base_url:
                from repairgym.rl.weights import adapter_path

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

    def collect_verified(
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
