"""One step of GRPO: sample groups, compare each episode with its group, follow the clipped gradient."""

import logging
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import HFPolicy
from repairgym.agents.rollouts import rollout
from repairgym.errors import RepairGymError
from repairgym.rl.config import TrainConfig
from repairgym.rl.losses import clipped_loss, group_advantages, is_flat
from repairgym.rl.metrics import StepMetrics
from repairgym.rl.scoring import check_agreement, make_batch, trained_logprobs
from repairgym.task import Task
from repairgym.trajectory import TokenSequence, Trajectory

Example = tuple[TokenSequence, float]
"""Tokens to train on, and their episode's advantage."""

logger = logging.getLogger(__name__)


class Update(NamedTuple):
    loss: float = 0.0
    grad_norm: float = 0.0
    logprob_gap: float | None = None


def grpo_step(
    step: int,
    tasks: Sequence[Task],
    policy: HFPolicy,
    optimizer: torch.optim.Optimizer,
    config: TrainConfig,
    out: Path,
) -> StepMetrics:
    """The model that samples is the one trained, so no weights are sent. Episodes are saved in `out`."""
    started = time.perf_counter()
    policy.version = step - 1
    settings = {name: getattr(config, name) for name in EpisodeConfig.model_fields}
    settings["seed"] = hash((config.seed, step))
    batch = tasks_for_step(tasks, step, config)
    episodes = list(
        rollout(batch, policy, samples=config.group_size, out=out, config=settings, on_result=_log)
    )
    sampled = time.perf_counter()

    graded = [episode for episode in episodes if episode.reward is not None]
    if not config.trust_logs and (forgeable := {x.instance_id for x in graded if x.log_only}):
        logger.warning("Left out, since only a log could grade them: %s.", ", ".join(sorted(forgeable)))
        graded = [episode for episode in graded if episode.instance_id not in forgeable]
    groups = [[episode for episode in graded if episode.instance_id == task.instance_id] for task in batch]
    examples = [example for group in groups for example in group_examples(group, config)]
    # Dividing by a constant, not by each episode's length, gives every token the same weight (Dr. GRPO).
    normalizer = len(graded) * policy.max_context
    result = update(policy.model, optimizer, examples, normalizer, config) if examples else Update()

    terms = defaultdict(list)
    for episode in graded:
        for name, value in episode.reward_terms.items():
            terms[name].append(value)
    return StepMetrics(
        step=step,
        updated=bool(examples),
        **result._asdict(),
        reward=fmean(episode.reward or 0.0 for episode in graded) if graded else None,
        reward_terms={name: fmean(values) for name, values in terms.items()},
        solve_rate=fmean(episode.resolved for episode in graded) if graded else None,
        episodes=len(episodes),
        errors=len(episodes) - len(graded),
        truncated=sum(episode.truncated for episode in graded),
        groups=len(groups),
        flat_groups=sum(is_flat(_rewards(group, config)) for group in groups),
        sampled_tokens=sum(episode.sampled_tokens for episode in graded),
        trained_tokens=sum(sum(sequence.loss_mask) for sequence, _ in examples),
        rollout_seconds=sampled - started,
        update_seconds=time.perf_counter() - sampled,
    )


def tasks_for_step(tasks: Sequence[Task], step: int, config: TrainConfig) -> list[Task]:
    """Each epoch is a new shuffle. It depends only on the seed, so a resumed run has nothing to restore."""
    size = min(config.tasks_per_step, len(tasks))
    epoch, index = divmod(step - 1, len(tasks) // size)
    shuffled = random.Random(f"{config.seed}/{epoch}").sample(range(len(tasks)), len(tasks))
    return [tasks[at] for at in shuffled[index * size : (index + 1) * size]]


def group_examples(group: Sequence[Trajectory], config: TrainConfig) -> list[Example]:
    """What there is to learn from one task's graded episodes."""
    advantages = group_advantages(_rewards(group, config), config.advantage).tolist()
    return [
        (sequence, advantage)
        for episode, advantage in zip(group, advantages, strict=True)
        if advantage != 0 and not (config.mask_truncated and episode.truncated)
        for sequence in episode.tokens
    ]


def update(
    model: Any,
    optimizer: torch.optim.Optimizer,
    examples: Sequence[Example],
    normalizer: int,
    config: TrainConfig,
) -> Update:
    """Train on examples that the model's present weights sampled. Loss and norm are means over the passes."""
    size = config.micro_batch_size
    batches = [make_batch(examples[at : at + size], model.device) for at in range(0, len(examples), size)]
    total_loss, total_norm, logprob_gap = 0.0, 0.0, None
    for _ in range(config.updates_per_step):
        gaps = []
        for batch in batches:
            logprobs_N = trained_logprobs(model, batch, config.temperature)
            losses_N = clipped_loss(
                logprobs_N,
                batch.sampled_logprobs_N,
                batch.advantages_N,
                clip_low=config.clip_low,
                clip_high=config.clip_high,
            )
            loss = losses_N.sum() / normalizer
            torch.autograd.backward(loss)
            total_loss += loss.item()
            gaps.append(logprobs_N.detach() - batch.sampled_logprobs_N)
        if logprob_gap is None:
            logprob_gap = check_agreement(torch.cat(gaps), model.dtype)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        if not norm.isfinite():
            raise RepairGymError("The gradient is not finite, so no update was made. Lower `learning_rate`.")
        total_norm += norm.item()
        optimizer.step()
        optimizer.zero_grad()
    return Update(total_loss / config.updates_per_step, total_norm / config.updates_per_step, logprob_gap)


def _log(episode: Trajectory) -> None:
    detail = episode.error or f"{episode.outcome}, {episode.sampled_tokens} tokens"
    logger.info("%s, sample %d: %s", episode.instance_id, episode.sample, detail)


def _rewards(group: Sequence[Trajectory], config: TrainConfig) -> torch.Tensor:
    rewards = [(episode.reward or 0.0) - config.length_penalty * episode.sampled_tokens for episode in group]
    return torch.tensor(rewards, dtype=torch.float64)
