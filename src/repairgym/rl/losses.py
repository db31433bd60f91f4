"""Computes advantages and losses as pure functions. G is a group's episodes, and N the trained tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from repairgym.rl.engine.settings import Advantage, LossSettings
from repairgym.trajectory import TokenSequence

# Rewards closer than this differ by rounding, which standardizing would blow up.
_SAME_REWARD = 1e-9
# Beyond e^30 a ratio is clipped or ruinous anyway, and an infinite one would turn a clipped 0 into NaN.
_MAX_LOG_RATIO = 30.0
_DEFAULT_MAX_RATIO = 4.0


def is_flat(rewards_G: Tensor) -> bool:
    """Whether no episode did better than another, so that the group gives no gradient."""
    return len(rewards_G) < 2 or bool(rewards_G.max() - rewards_G.min() < _SAME_REWARD)


def group_advantages(rewards_G: Tensor, kind: Advantage) -> Tensor:
    """Each reward less the mean of the others (DeepSWE), or in standard deviations from the mean (GRPO)."""
    if is_flat(rewards_G):
        return torch.zeros_like(rewards_G)
    if kind == "standardized":
        return (rewards_G - rewards_G.mean()) / rewards_G.std()
    return rewards_G - (rewards_G.sum() - rewards_G) / (len(rewards_G) - 1)


def clipped_loss(
    log_ratios_N: Tensor, advantages_N: Tensor, *, clip_low: float, clip_high: float, max_ratio: float
) -> tuple[Tensor, Tensor]:
    """For each token, −min(min(ρ, max)A, clip(ρ, 1 − low, 1 + high)A), and whether a bound acted."""
    ratio_N = torch.exp(log_ratios_N.clamp(max=_MAX_LOG_RATIO))
    bounded_N = ratio_N.clamp(max=max_ratio)
    clipped_N = ratio_N.clamp(1 - clip_low, 1 + clip_high)
    gain_N = torch.minimum(bounded_N * advantages_N, clipped_N * advantages_N)
    return -gain_N, gain_N != ratio_N * advantages_N


def cispo_loss(
    logprobs_N: Tensor, log_ratios_N: Tensor, advantages_N: Tensor, max_ratio: float
) -> tuple[Tensor, Tensor]:
    """For each token, −min(ρ, max)A ln π with no gradient through ρ, and whether the bound acted."""
    ratio_N = log_ratios_N.detach().exp()
    return -ratio_N.clamp(max=max_ratio) * advantages_N * logprobs_N, ratio_N > max_ratio


def sequence_means(values_N: Tensor, lengths: Sequence[int]) -> Tensor:
    """Replace each token's value by the mean over its sequence."""
    return torch.cat([part.mean().expand_as(part) for part in torch.split(values_N, list(lengths))])


def kl_divergence(logprobs_N: Tensor, reference_logprobs_N: Tensor) -> Tensor:
    """For each token, u − ln u − 1 with u = π_ref / π: never negative, and KL(π ‖ π_ref) on average."""
    log_u_N = (reference_logprobs_N - logprobs_N).clamp(max=_MAX_LOG_RATIO)
    return torch.expm1(log_u_N) - log_u_N


class Example(NamedTuple):
    """One episode. Without sequences it is masked: it carries no loss, yet counts as an episode."""

    sequences: Sequence[TokenSequence]
    weight: float = 1.0
    """Its advantage or its reward, or its weight in supervised training."""
    given: Sequence[float] = ()
    """A number for each of its steps or states, such as a value, for the losses that take one."""


class Totals(NamedTuple):
    """The size of a whole update, over every micro-batch and process."""

    episodes: int
    tokens: int


@dataclass(frozen=True)
class Scored:
    """The trained tokens of one micro-batch, sequence after sequence."""

    logprobs_N: Tensor
    """Under the present weights. Only this tensor has a gradient. A value model's outputs go here too."""
    old_logprobs_N: Tensor
    """As the trainer computed them before the first update on these episodes."""
    sampled_logprobs_N: Tensor
    reference_logprobs_N: Tensor | None
    weights_N: Tensor
    episode_tokens_N: Tensor
    """How many trained tokens the token's whole episode has."""
    lengths: Sequence[int]
    """The sequences' lengths, so that `logprobs_N.split(lengths)` has a tensor for each."""
    places: Sequence[tuple[int, int, int]]
    """For each sequence, the indices of its group, of its example in that group, and of itself there."""
    groups: Sequence[Sequence[Example]] = ()

    @property
    def log_ratios_N(self) -> Tensor:
        """ln(π / π_ref)."""
        assert self.reference_logprobs_N is not None
        return self.logprobs_N - self.reference_logprobs_N

    def by_example(self, values_N: Tensor) -> list[tuple[Example, Tensor]]:
        """Pair each example with its tokens' values, in the order of `groups`."""
        parts = dict(zip(self.places, torch.split(values_N, list(self.lengths)), strict=True))
        return [
            (self.groups[group][at], torch.cat([parts[place] for place in places]))
            for (group, at), places in groupby(sorted(parts), lambda place: place[:2])
        ]


class Loss:
    """A function of log-probabilities whose values over the micro-batches add up to the update's loss."""

    temperature: float = 1.0
    needs_reference: bool = False
    needs_whole_groups: bool = False
    """It compares the sequences of a group, so no micro-batch may divide one."""
    is_on_policy: bool = False
    """The sequences hold a sampler's log-probabilities."""

    def ignores(self, example: Example) -> bool:
        """Whether the example's gradient is zero, so that it is skipped. It still counts in the totals."""
        return False

    def __call__(self, scored: Scored, totals: Totals) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the micro-batch's part of the loss, and the values whose means are reported."""
        raise NotImplementedError


class PolicyLoss(Loss):
    """GRPO or one of its variants, by its settings. `max_length` serves the constant normalization.

    The ratio ρ is against the old policy, so rounding in the sampler is never clipped as if it were learning.
    A capped importance weight corrects for that rounding, and for the age of the sampler's weights.
    """

    is_on_policy = True

    def __init__(self, settings: LossSettings, *, temperature: float, max_length: int) -> None:
        self._settings, self._max_length = settings, max_length
        self.temperature = temperature
        self.needs_reference = settings.kl_coef > 0

    def ignores(self, example: Example) -> bool:
        return example.weight == 0 and not self.needs_reference

    def __call__(self, scored: Scored, totals: Totals) -> tuple[Tensor, dict[str, Tensor]]:
        settings = self._settings
        log_ratios_N, most = (
            scored.logprobs_N - scored.old_logprobs_N,
            settings.max_ratio or _DEFAULT_MAX_RATIO,
        )
        if settings.objective == "gspo":
            log_ratios_N = sequence_means(log_ratios_N, scored.lengths)
        if settings.objective == "cispo":
            losses_N, clipped_N = cispo_loss(scored.logprobs_N, log_ratios_N, scored.weights_N, most)
        else:
            bounds = {"clip_low": settings.clip_low, "clip_high": settings.clip_high, "max_ratio": most}
            losses_N, clipped_N = clipped_loss(log_ratios_N, scored.weights_N, **bounds)
        importance_N = (scored.old_logprobs_N - scored.sampled_logprobs_N).exp()
        losses_N = losses_N * importance_N.clamp(max=settings.importance_cap)
        measures = {"clip_share": clipped_N, "capped_share": importance_N > settings.importance_cap}
        if scored.reference_logprobs_N is not None:
            measures["kl"] = kl_divergence(scored.logprobs_N, scored.reference_logprobs_N)
            losses_N = losses_N + settings.kl_coef * measures["kl"]
        if settings.normalization == "episode":
            return (losses_N / scored.episode_tokens_N).sum() / totals.episodes, measures
        if settings.normalization == "token":
            return losses_N.sum() / totals.tokens, measures
        return losses_N.sum() / (totals.episodes * self._max_length), measures


class SupervisedLoss(Loss):
    """The weighted cross-entropy, as a mean over all trained tokens."""

    def ignores(self, example: Example) -> bool:
        return example.weight == 0

    def __call__(self, scored: Scored, totals: Totals) -> tuple[Tensor, dict[str, Tensor]]:
        return -(scored.weights_N * scored.logprobs_N).sum() / totals.tokens, {}
