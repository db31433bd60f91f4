"""The comparison as tables."""

import numpy as np

from benchmarks.learning.report import as_markdown

Z = 1.96


def interval(resolved):
    """Compute Wilson's 95% interval. `resolved` has a row a seed; seeds share tasks, so do not narrow it."""
    rate, tasks = np.mean(resolved), len(resolved[0])
    spread = Z * np.sqrt(rate * (1 - rate) / tasks + (Z / tasks / 2) ** 2)
    return (rate + Z**2 / tasks / 2 + np.array([-spread, spread])) / (1 + Z**2 / tasks)


def tuning(tried):
    rows = [(method, *(f"{own[x]:.0%}" if x in own else "" for x in (1, 2))) for method, own in tried.items()]
    return as_markdown(("right on the training tasks", "first try", "second try"), rows)


def results(seeds):
    """Tokens are means over the seeds. Those at test time are for one task."""
    rows = []
    for name in seeds[0]:
        runs = [seed[name] for seed in seeds]
        resolved, tasks = [run["resolved"] for run in runs], len(runs[0]["resolved"])
        low, high = 100 * interval(resolved)
        is_policy = "trained" in runs[0] and not runs[0]["oracle"]
        rows.append(
            (
                name,
                f"{np.mean(resolved):.1%}",
                f"{low:.0f} to {high:.0f}",
                ", ".join(f"{100 * np.mean(each):.0f}" for each in resolved),
                f"{np.mean([run['oracle'] for run in runs]):.1%}" if runs[0]["oracle"] else "",
                _mean(run["trained"]["sampled_tokens"] for run in runs) if "trained" in runs[0] else "",
                _mean(run["trained"]["trained_tokens"] for run in runs) if is_policy else "",
                _mean(run["sampled_tokens"] / tasks for run in runs),
                _mean(run["verifier_tokens"] / tasks for run in runs),
            )
        )
    scores = ("resolved", "95% interval", "by seed", "oracle")
    tokens = ("sampled to train", "trained", "sampled a task", "verifier reads a task")
    runs = [run for seed in seeds for run in seed.values()]
    errors = sum(run["trained"]["errors"] for run in runs if "trained" in run)
    abstained = sum(run["abstained"] for run in runs)
    notes = f"{errors} training episodes failed, and verifiers abstained {abstained} times."
    return f"{as_markdown(('method', *scores, *tokens), rows)}\n\n{notes}"


def _mean(counts):
    return f"{np.mean(list(counts)):,.0f}"
