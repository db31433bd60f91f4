"""Simulates how often the interval of `compare` covers the true difference, and its test rejects.

Run it as `python -m benchmarks.comparison`. It needs no sandbox.
"""

from fractions import Fraction

import numpy as np

from repairgym.harness.evaluation.comparison import paired_difference

TRIALS = 2000
POOLS = {
    "equal": [(0, 0)] * 4 + [(0.2, 0.2), (0.5, 0.5), (0.9, 0.9)],
    "equal on average": [(0, 0)] * 4 + [(0.1, 0.9), (0.5, 0.1), (0.9, 0.5)],
    "B better": [(0, 0)] * 4 + [(0.1, 0.6), (0.5, 0.8), (0.9, 0.8)],
}
"""Tasks are drawn from a pool, in which each has a chance of being resolved by A and one by B."""


def simulate(pool: list[tuple[float, float]], tasks: int, samples: tuple[int, int]) -> tuple[float, float]:
    """Give the share of trials in which the interval covers the truth, and in which p is below 0.05."""
    rng, truth = np.random.default_rng(0), np.mean([b - a for a, b in pool])
    covered = rejected = 0
    for _ in range(TRIALS):
        resolved = rng.binomial(samples, rng.choice(pool, tasks)).tolist()
        found = paired_difference(
            [Fraction(b * samples[0] - a * samples[1], samples[0] * samples[1]) for a, b in resolved]
        )
        assert found
        covered += found["low"] <= truth <= found["high"]
        rejected += found["p_value"] < 0.05
    return covered / TRIALS, rejected / TRIALS


if __name__ == "__main__":
    print("tasks, samples of A and B: coverage and rejections for", ", ".join(POOLS))
    for count in (10, 40, 150):
        for each in ((1, 1), (4, 4), (1, 8)):
            cells = ("{:.1%} {:.1%}".format(*simulate(pool, count, each)) for pool in POOLS.values())
            print(count, each, *cells, sep=" | ", flush=True)
