import math

import pytest
import torch

from repairgym.rl.engine.settings import LossSettings
from repairgym.rl.losses import (
    PolicyLoss,
    Scored,
    Totals,
    clipped_loss,
    group_advantages,
    is_flat,
    kl_divergence,
)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("leave-one-out", [1, -1 / 3, -1 / 3, -1 / 3]), ("standardized", [1.5, -0.5, -0.5, -0.5])],
)
def test_advantages_have_the_published_values(kind, expected):
    assert group_advantages(torch.tensor([1.0, 0, 0, 0]), kind).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["leave-one-out", "standardized"])
@pytest.mark.parametrize("rewards", [[], [1.0], [0.1] * 3, [0.3, 0.1 + 0.2]])
def test_a_flat_group_has_no_advantage(kind, rewards):
    group = torch.tensor(rewards, dtype=torch.float64)
    assert is_flat(group)
    assert group_advantages(group, kind).tolist() == [0] * len(rewards)


@pytest.mark.parametrize(
    ("log_ratio", "advantage", "max_ratio", "loss", "gradient"),
    [
        (0.0, 1.0, math.inf, -1.0, -1.0),
        (math.log(1.25), 1.0, math.inf, -1.25, -1.25),
        (math.log(2), 1.0, math.inf, -1.28, 0.0),
        (math.log(0.5), 1.0, math.inf, -0.5, -0.5),
        (math.log(0.5), -1.0, math.inf, 0.8, 0.0),
        (math.log(10), -1.0, math.inf, 10.0, 10.0),
        (math.log(2), -1.0, 4, 2.0, 2.0),
        (math.log(10), -1.0, 4, 4.0, 0.0),
        (200.0, 1.0, math.inf, -1.28, 0.0),
        (200.0, -1.0, 4, 4.0, 0.0),
    ],
)
def test_the_ratio_is_clipped_only_where_it_has_gone_far_enough(
    log_ratio, advantage, max_ratio, loss, gradient
):
    logprobs = torch.tensor([log_ratio - 300], dtype=torch.float64).float().requires_grad_()
    bounds = {"clip_low": 0.2, "clip_high": 0.28, "max_ratio": max_ratio}
    value, clipped = clipped_loss(logprobs + 300, torch.tensor([advantage]), **bounds)
    value.backward()
    assert (value.item(), logprobs.grad.item()) == pytest.approx((loss, gradient), rel=1e-4)
    assert clipped.item() == (gradient == 0)


def test_the_kl_term_averages_to_the_divergence():
    policy, reference = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    terms = kl_divergence(policy.log(), reference.log())
    assert terms[2] == pytest.approx(4 - math.log(4) - 1)
    assert (policy * terms).sum() == pytest.approx((policy * (policy / reference).log()).sum())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (-3 + 1) / (2 * 10)),
        ({"normalization": "token"}, (-3 + 1) / 4),
        ({"normalization": "episode"}, 0.0),
        ({"normalization": "episode", "kl_coef": 0.04}, 0.04 * (math.e - 2)),
    ],
)
def test_normalizations_of_a_good_long_episode_and_a_bad_short_one(settings, expected):
    logprobs = torch.full((4,), -2.0)
    reference = logprobs + 1 if "kl_coef" in settings else None
    advantages, sizes = torch.tensor([1.0, 1, 1, -1]), torch.tensor([3.0, 3, 3, 1])
    scored = Scored(
        logprobs, logprobs, logprobs, reference, advantages, sizes, [3, 1], [(0, 0, 0), (0, 1, 0)]
    )
    loss = PolicyLoss(LossSettings(**settings), temperature=1.0, max_length=10)
    assert loss(scored, Totals(episodes=2, tokens=4))[0].item() == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("objective", ["clip", "gspo", "cispo"])
@pytest.mark.parametrize("advantage", [1.0, -1.0])
def test_a_token_far_from_the_sampler_or_the_old_policy_has_a_bounded_gradient(objective, advantage):
    def gradient(old, sampled):
        logprobs, ones = torch.tensor([-1.0], requires_grad=True), torch.ones(1)
        scored = Scored(logprobs, old * ones, sampled * ones, None, advantage * ones, ones, [1], [(0, 0, 0)])
        loss = PolicyLoss(LossSettings(objective=objective), temperature=1.0, max_length=1)
        return abs(torch.autograd.grad(loss(scored, Totals(1, 1))[0], logprobs)[0].item())

    assert gradient(-1, -7) == 2
    assert gradient(-1, -1.4) == pytest.approx(math.exp(0.4))
    assert gradient(-7, -7) == (4 if objective == "cispo" else 0)
