"""Which of the workers' episodes to believe. One that is not believed becomes an `error`, with no reward."""

import logging
import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import takewhile
from typing import Any

import torch

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.replay import play_again
from repairgym.datasets.task_list import TaskList
from repairgym.errors import RepairGymError
from repairgym.executors.jobs import run_jobs
from repairgym.rl.engine.scoring import logprobs
from repairgym.rl.transcripts import Transcriber
from repairgym.trajectory import Message, Trajectory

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
