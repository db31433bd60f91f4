"""Verifies a round of episodes before it is trained on."""

import logging
import math
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from repairgym.agents.chat import Transcriber
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.replay import play_again
from repairgym.datasets.exports.selection import prompt_of
from repairgym.datasets.tasks import TaskList
from repairgym.errors import RepairGymError
from repairgym.rl.engine.scoring import logprobs
from repairgym.rl.weights import Weights
from repairgym.runs.driver import run_jobs
from repairgym.trajectory import Trajectory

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
        log_episode(self.episodes[at])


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


def log_episode(episode: Trajectory) -> None:
    if episode.error:
        logger.warning("%s, sample %d: %s", episode.instance_id, episode.sample, episode.error)
    else:
        logger.info(
            "%s, sample %d: %s, %d tokens",
            *(episode.instance_id, episode.sample, episode.outcome, episode.sampled_tokens),
        )
