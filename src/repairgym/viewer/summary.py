"""A run's figures. An error has no verdict, so it is counted apart and enters no rate or mean."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from repairgym.harness.batch.rates import CONFIDENCE, pass_at_k
from repairgym.viewer.entries import Row


def summarize(rows: Sequence[Row], without_tests: Container[str]) -> dict[str, Any]:
    """Tasks `without_tests` cannot be resolved, so they enter the mean reward but no rate."""
    graded = [row for row in rows if row.outcome != "error"]
    rewards = [row.reward for row in graded if row.reward is not None]
    tested = [row for row in graded if row.task not in without_tests]
    tallies = _tallies(tested)
    by_repo = defaultdict[str, list[Row]](list)
    for row in tested:
        by_repo[row.repo].append(row)
    return {
        "graded": len(graded),
        "resolved": sum(row.outcome == "resolved" for row in graded),
        "confidence": CONFIDENCE,
        "pass_at_k": [pass_at_k(tallies, k) for k in range(1, max((x for x, _ in tallies), default=0) + 1)],
        "reward": fmean(rewards) if rewards else None,
        "repos": [(repo, pass_at_k(_tallies(by_repo[repo]), 1)) for repo in sorted(by_repo)],
        "outcomes": Counter(row.outcome for row in rows).most_common(),
        "stops": Counter(row.stop for row in graded if row.stop).most_common(),
        "errors": Counter(row.note for row in rows if row.outcome == "error").most_common(),
        "seconds": _totals(row.timings for row in rows),
        "calls": _totals(row.calls for row in rows),
        "sampled_tokens": sum(row.tokens or 0 for row in rows),
        "prompt_tokens": sum(row.prompt_tokens or 0 for row in rows),
    }


def _tallies(graded: Sequence[Row]) -> list[tuple[int, int]]:
    resolved = Counter(row.task for row in graded if row.outcome == "resolved")
    return [(count, resolved[task]) for task, count in Counter(row.task for row in graded).items()]


def _totals(amounts: Iterable[Mapping[str, float]]) -> list[tuple[str, float]]:
    totals = defaultdict[str, float](float)
    for each in amounts:
        for name, amount in each.items():
            totals[name] += amount
    return sorted(totals.items(), key=lambda pair: -pair[1])
