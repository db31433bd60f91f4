"""Which of the workers' episodes to believe. One that is not believed becomes an `error`, with no reward."""

import logging
import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import torch

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.loop import make_env
from repairgym.agents.replay import replay_episode
from repairgym.datasets.task_list import TaskList
from repairgym.errors import RepairGymError
from repairgym.executors.jobs import run_jobs
from repairgym.rl.engine.scoring import logprobs
from repairgym.rl.transcripts import Transcriber
from repairgym.trajectory import Trajectory

REASONS = {
    "stale": "its weights are older than `max_staleness` allows",
    "checksum": "it names other weights than those that were sent",
    "log_only": "only a log could grade it, and `trust_logs` is not set",
    "tokens": "its token ids do not say what its messages say",
    "logprobs": "the weights give its tokens other log-probabilities",
    "prompt": "the task has another prompt",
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
        task = self._tasks.by_id(episode.instance_id)
        again = replay_episode(episode, task, self._config)
        with make_env(task, self._config) as env:
            system_prompt = env.get_wrapper_attr("system_prompt")
        if again.first_difference == 0 or episode.messages[0]["content"] != system_prompt:
            return "prompt"
        if not again.patch_matches:
            return "patch"
        return None if again.reward_matches else "reward"
