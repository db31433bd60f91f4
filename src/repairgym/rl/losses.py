"""Advantages and losses, as pure functions of tensors. G is a group's episodes, N the trained tokens."""

import torch
from torch import Tensor

from repairgym.rl.config import Advantage

# Rewards closer than this differ by rounding, which standardizing would blow up.
_SAME_REWARD = 1e-9


def is_flat(rewards_G: Tensor) -> bool:
    """No episode did better than another, so the group teaches nothing."""
    return len(rewards_G) < 2 or bool(rewards_G.max() - rewards_G.min() < _SAME_REWARD)


def group_advantages(rewards_G: Tensor, kind: Advantage) -> Tensor:
    """Each reward less the mean of the others (DeepSWE), or in standard deviations from the mean (GRPO)."""
    if is_flat(rewards_G):
        return torch.zeros_like(rewards_G)
    if kind == "standardized":
        return (rewards_G - rewards_G.mean()) / rewards_G.std()
    return rewards_G - (rewards_G.sum() - rewards_G) / (len(rewards_G) - 1)


def clipped_loss(
    logprobs_N: Tensor, sampled_logprobs_N: Tensor, advantages_N: Tensor, *, clip_low: float, clip_high: float
) -> Tensor:
    """For each token, −min(ρA, clip(ρ, 1 − low, 1 + high)A), where ρ is its probability now over then."""
    ratio_N = torch.exp(logprobs_N - sampled_logprobs_N)
    return -torch.minimum(ratio_N * advantages_N, ratio_N.clamp(1 - clip_low, 1 + clip_high) * advantages_N)
