"""pass@k and its confidence interval. The resolve rate is pass@1 with one sample a task."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import NormalDist
from typing import TypedDict

CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


class Rate(TypedDict):
    value: float
    low: float
    high: float
    tasks: int


def pass_at_k(tallies: Iterable[tuple[int, int]], k: int) -> Rate | None:
    """From each task's (samples, resolved samples). Tasks with fewer than `k` samples are left out.

    A task's estimate is the chance that `k` of its samples, drawn without replacement, hold a resolved one.
    """
    estimates = [
        (1 - math.comb(samples - resolved, k) / math.comb(samples, k), tasks)
        for (samples, resolved), tasks in Counter(tallies).items()
        if samples >= k
    ]
    if not estimates:
        return None
    # Agresti and Coull's interval, for any values from 0 to 1: the normal one, after z²/2 failures and as
    # many successes are added. Those keep it honest for few tasks, and where every task scores the same.
    padded = [*estimates, (0.0, _Z**2 / 2), (1.0, _Z**2 / 2)]
    centre = _mean(padded)
    variance = _mean([((value - centre) ** 2, weight) for value, weight in padded])
    count = sum(tasks for _, tasks in estimates)
    margin = _Z * math.sqrt(variance / (count + _Z**2))
    value, low, high = _mean(estimates), max(centre - margin, 0.0), min(centre + margin, 1.0)
    return Rate(value=round(value, 6), low=round(low, 6), high=round(high, 6), tasks=count)


def _mean(weighted: Sequence[tuple[float, float]]) -> float:
    """`fsum` is exact, so the order of the tasks plays no part."""
    return math.fsum(value * weight for value, weight in weighted) / math.fsum(x for _, x in weighted)
