import math

import pytest
import torch

from repairgym.rl.losses import clipped_loss, group_advantages, is_flat


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("leave_one_out", [1, -1 / 3, -1 / 3, -1 / 3]), ("standardized", [1.5, -0.5, -0.5, -0.5])],
)
def test_advantages_have_the_published_values(kind, expected):
    assert group_advantages(torch.tensor([1.0, 0, 0, 0]), kind).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["leave_one_out", "standardized"])
@pytest.mark.parametrize("rewards", [[], [1.0], [0.1] * 3, [0.3, 0.1 + 0.2]])
def test_a_flat_group_has_no_advantage(kind, rewards):
    group = torch.tensor(rewards, dtype=torch.float64)
    assert is_flat(group)
    assert group_advantages(group, kind).tolist() == [0] * len(rewards)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.0, 1.0, -1.0, -1.0),
        (1.25, 1.0, -1.25, -1.25),
        (2.0, 1.0, -1.28, 0.0),
        (0.5, 1.0, -0.5, -0.5),
        (0.5, -1.0, 0.8, 0.0),
        (2.0, -1.0, 2.0, 2.0),
    ],
)
def test_the_ratio_is_clipped_only_where_it_has_gone_far_enough(ratio, advantage, loss, gradient):
    logprobs = torch.tensor([math.log(ratio) - 3], requires_grad=True)
    value = clipped_loss(
        logprobs, torch.tensor([-3.0]), torch.tensor([advantage]), clip_low=0.2, clip_high=0.28
    )
    value.backward()
    assert (value.item(), logprobs.grad.item()) == pytest.approx((loss, gradient), abs=1e-5)
