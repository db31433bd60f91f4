"""Implements `compare`, which sets two runs or evaluations side by side, task by task.

The task is the unit of every figure. Its samples are not independent, so they count once, as a mean.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from repairgym.datasets.audits import Findings, findings_for
from repairgym.datasets.sources import without_implied_image
from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.errors import InputError
from repairgym.harness.evaluation.attempts import Attempt, AttemptSource, Side, TaskAttempts, read_side
from repairgym.harness.evaluation.report import CONFIDENCE, mean_difference, mean_rate
from repairgym.harness.prepare import task_key
from repairgym.task import Task
from repairgym.versions import versioned

LEFT_OUT = {
    "only_a": "only in A",
    "only_b": "only in B",
    "changed": "with different rows under one id",
    "error": "with errors and no verdict on one side",
    "pending": "not finished on one side",
    "no_prediction": "with no prediction on one side",
}
"""Why a task is not compared. It counts under the first reason that applies."""
SMALLEST_P = 1e-12
"""Below this a p-value would be rounding error."""
_GRID = 2**16
_LEAST_STEPS = 32
_FINEST_REWARD = 10**6
_CONTENT = (
    *("problem_statement", "base_commit", "bug_patch", "patch", "test_patch"),
    *("hidden_paths", "expected_results", "context_files"),
)
_COUNTED = {
    "is_error": "Errors, which are no verdicts and enter no rate",
    "tampered": "Passes that were not believed, and that count as unresolved",
    "log_only": "Verdicts that rest on console output, which a patch could have printed",
    "script_only": "Verdicts that rest on their task's own script",
}


class _Pair(NamedTuple):
    """The graded attempts at one task."""

    instance_id: str
    repo: str
    has_tests: bool
    a: list[Attempt]
    b: list[Attempt]

    @property
    def difference(self) -> Fraction:
        return _share(self.b) - _share(self.a)


def compare(
    a: AttemptSource,
    b: AttemptSource,
    *,
    tasks: TaskSource | None = None,
    ids: Iterable[str] | None = None,
    audit: TaskSource | None = None,
    allow_changed: bool = False,
) -> dict[str, Any]:
    """Compare `b` with the baseline `a` on the tasks that both have a verdict for, and give the report.

    Each is a run, the folder of a `rollout` or an `eval`, or a report of SWE-bench's. `tasks` and `ids`
    narrow the comparison. `audit` is the output of an audit, for the figures by flag. A task whose row
    differs between the two is left out, unless `allow_changed` is set. Every difference is `b` less `a`.
    """
    given = None if tasks is None else load_tasks(tasks)
    first, second = sides = read_side(a, given), read_side(b, given)
    names = _chosen({*first.tasks, *second.tasks}, given.ids if given else None, ids)
    repos = {task.instance_id: task.project for task in given or ()}
    changes = {name: change for name in names if (change := _change_in(name, first, second))}
    pairs, left_out = [], {reason: list[str]() for reason in LEFT_OUT}
    for name in names:
        is_changed = name in changes and not allow_changed
        if reason := _reason_to_leave_out(first.tasks.get(name), second.tasks.get(name), is_changed):
            left_out[reason].append(name)
        else:
            one, other = first.tasks[name], second.tasks[name]
            repo, has_tests = one.repo or other.repo or repos.get(name, ""), one.has_tests and other.has_tests
            # A task that belongs to no repository goes by its own id.
            pairs.append(_Pair(name, "" if repo == name else repo, has_tests, one.graded, other.graded))
    notes = list(_notes(sides, pairs, left_out, changes))
    if not pairs:
        raise InputError(" ".join(["No task has a verdict on both sides.", *notes]))
    tested = [pair for pair in pairs if pair.has_tests]
    findings = findings_for([x.instance_id for x in tested], chain(first.rows, second.rows), audit)
    unshared = {*left_out["only_a"], *left_out["only_b"], *left_out["changed"]}
    shared = [(first.tasks[x], second.tasks[x]) for x in names if x not in unshared]
    difference, labels = (
        paired_difference([pair.difference for pair in tested]),
        _labels(first.path, second.path),
    )
    return versioned(
        {
            "confidence": CONFIDENCE,
            "a": _describe(first, labels[0], [(x.a, x.has_tests) for x in pairs]),
            "b": _describe(second, labels[1], [(x.b, x.has_tests) for x in pairs]),
            "difference": difference,
            "better": _better(difference),
            "difference_of_all": _bounds([(x, y) for x, y in shared if x.has_tests and y.has_tests]),
            "reward_difference": _reward_difference(sides, pairs),
            "results": dict.fromkeys(_RESULTS, 0) | Counter(map(_result, tested)),
            "won_ids": [pair.instance_id for pair in tested if pair.difference > 0],
            "lost_ids": [pair.instance_id for pair in tested if pair.difference < 0],
            "left_out": left_out,
            "by_repository": _by_group(tested, lambda pair: [pair.repo] if pair.repo else []),
            "by_audit_flag": _by_group(tested, lambda x: findings[x.instance_id].groups if findings else ()),
            "settings": _differing(first.settings, second.settings) if first.kind == second.kind else {},
            "notes": notes,
            "tasks": {pair.instance_id: _row(pair, findings.get(pair.instance_id)) for pair in pairs},
        }
    )


# Which tasks are compared.


def _chosen(known: set[str], in_set: Sequence[str] | None, ids: Iterable[str] | None) -> list[str]:
    wanted = None if ids is None else {ids} if isinstance(ids, str) else set(ids)
    if unknown := sorted((wanted or set()) - known):
        raise InputError(f"Neither side has the task {unknown[0]!r}. Correct the ids, or leave them out.")
    chosen = known.intersection(*(each for each in (in_set, wanted) if each is not None))
    if known and not chosen:
        raise InputError("Neither side has any of the chosen tasks. Check --tasks and --ids.")
    return sorted(chosen)


def _change_in(name: str, a: Side, b: Side) -> str:
    """Say how a task differs between the sides, if it does. Of an evaluation's tasks only a hash is known."""
    keys = [task.key for side in (a, b) if (task := side.tasks.get(name)) and task.key]
    if len(set(keys)) < 2:
        return ""
    rows = [side.rows.by_id(name) for side in (a, b) if name in side.row_ids]
    if len(rows) < 2:
        # The evaluation may have been given the run's own file of tasks, whose rows are filled in.
        theirs = keys[name in a.row_ids]
        is_same = any(task_key(without_implied_image(row)).startswith(theirs) for row in rows)
        return "" if is_same else "differs, perhaps only in how it is built"
    if columns := [key for key, value in _content(rows[0]).items() if value != _content(rows[1])[key]]:
        return f"differs in `{'`, `'.join(columns)}`"
    return "" if re.fullmatch("[0-9a-f]*", rows[0].base_commit) else "names a branch, which may have moved"


def _content(task: Task) -> dict[str, object]:
    """Give the columns that say what is to be done and what counts as done."""
    lists = {"FAIL_TO_PASS": set(task.fail_to_pass), "PASS_TO_PASS": set(task.pass_to_pass)}
    return (
        {key: getattr(task, key) for key in _CONTENT} | lists | {"harbor": task.harbor and task.harbor.digest}
    )


def _reason_to_leave_out(a: TaskAttempts | None, b: TaskAttempts | None, is_changed: bool) -> str | None:
    if not (a and b):
        return "only_a" if a else "only_b"
    if is_changed:
        return "changed"
    outcomes = {attempt.outcome for task in (a, b) if not task.graded for attempt in task.attempts}
    return next((reason for reason in LEFT_OUT if reason in outcomes), None)


# The statistics.


def paired_difference(differences: Sequence[Fraction], span: float = 1.0) -> dict[str, Any] | None:
    """Give the mean of each task's difference, its interval and its p-value. None exceeds `span` in size."""
    if not (found := mean_difference(float(x) / span for x in differences)):
        return None
    scaled = {key: round(found[key] * span, 6) for key in ("value", "low", "high")}
    return found | scaled | {"p_value": sign_flip_test(differences)}


def sign_flip_test(differences: Iterable[Fraction]) -> float:
    """Give the chance of a sum as far from 0, if each difference were as likely to have the other sign.

    Where every difference is 1 or −1, this is McNemar's exact test. Nothing is resampled: the distribution of
    the sum is a product of Fourier transforms, on a grid that holds the differences exactly if they allow it.
    """
    if not (counts := Counter(x for x in differences if x)):
        return 1.0
    total = sum(abs(x) * count for x, count in counts.items())
    finest = max(_GRID, _LEAST_STEPS * counts.total()) / total
    scale = min(Fraction(math.lcm(*(x.denominator for x in counts))), finest)
    steps = [(round(x * scale), count) for x, count in counts.items()]
    # The sum of the positive ones is from 0 to `most`, and its distribution is symmetric.
    most = sum(abs(step) * count for step, count in steps)
    observed = sum(step * count for step, count in steps if step > 0)
    size = 1 << most.bit_length()
    roots = np.exp(-2j * np.pi * np.arange(size) / size)
    transform = np.ones(size // 2 + 1, complex)
    sizes = Counter[int]()
    for step, count in steps:
        sizes[abs(step)] += count
    for step, count in sorted(sizes.items()):
        transform *= ((1 + roots[step * np.arange(len(transform)) % size]) / 2) ** count
    tail = np.fft.irfft(transform, size)[: min(observed, most - observed) + 1].sum()
    return max(SMALLEST_P, min(1.0, float(f"{2 * tail:.4g}")))


def _better(difference: Mapping[str, float] | None) -> str | None:
    """Name a side only if the test and the interval agree, which at the margin they need not."""
    if not difference or difference["p_value"] >= 1 - CONFIDENCE:
        return None
    return "b" if difference["low"] > 0 else "a" if difference["high"] < 0 else None


def _share(graded: Sequence[Attempt]) -> Fraction:
    return Fraction(_resolved(graded), len(graded))


def _resolved(attempts: Iterable[Attempt]) -> int:
    return sum(attempt.outcome == "resolved" for attempt in attempts)


def _bounds(shared: Sequence[tuple[TaskAttempts, TaskAttempts]]) -> dict[str, float] | None:
    """Bound the difference once all have a verdict. As on a leaderboard, no prediction is a failure."""

    def rate(task: TaskAttempts, *counted: str) -> float:
        return fmean(attempt.outcome in ("resolved", *counted) for attempt in task.attempts)

    if not shared:
        return None
    return {
        "at_least": round(fmean(rate(b) - rate(a, "error", "pending") for a, b in shared), 6),
        "at_most": round(fmean(rate(b, "error", "pending") - rate(a) for a, b in shared), 6),
        "tasks": len(shared),
    }


def _mean_reward(graded: Sequence[Attempt]) -> float | None:
    rewards = [attempt.reward for attempt in graded if attempt.reward is not None]
    return fmean(rewards) if rewards else None


def _reward_difference(sides: Sequence[Side], pairs: Sequence[_Pair]) -> dict[str, Any] | None:
    """Compare the rewards of two runs, if one definition gave them."""
    if any(x.kind != "rollout" or x.settings.get("reward") != sides[0].settings.get("reward") for x in sides):
        return None
    means = [(_mean_reward(pair.a) or 0.0, _mean_reward(pair.b) or 0.0) for pair in pairs]
    span = max(1.0, max(map(max, means)) - min(map(min, means)))
    # A float is no exact third or tenth, and the test has to see which sums are equal.
    return paired_difference([Fraction(b - a).limit_denominator(_FINEST_REWARD) for a, b in means], span)


# The report's parts.

_RESULTS = ("won", "lost", "both", "neither", "tied")


def _result(pair: _Pair) -> str:
    if not pair.has_tests:
        return "untested"
    if pair.difference:
        return "won" if pair.difference > 0 else "lost"
    return {Fraction(0): "neither", Fraction(1): "both"}.get(_share(pair.a), "tied")


def _row(pair: _Pair, findings: Findings | None) -> dict[str, Any]:
    def tally(graded: Sequence[Attempt]) -> dict[str, Any]:
        return {"resolved": _resolved(graded), "samples": len(graded), "reward": _mean_reward(graded)}

    flags = list(findings.groups if findings else ())
    return {
        "repo": pair.repo,
        "flags": flags,
        "result": _result(pair),
        "a": tally(pair.a),
        "b": tally(pair.b),
    }


def _describe(side: Side, name: str, tasks: Sequence[tuple[list[Attempt], bool]]) -> dict[str, Any]:
    """Describe one side on the compared tasks, of which each has its attempts and whether it has tests."""
    shares = [float(_share(graded)) for graded, has_tests in tasks if has_tests]
    rewards = [reward for graded, _ in tasks if (reward := _mean_reward(graded)) is not None]
    cost = {}
    for kind in tasks[0][0][0].cost:
        means = [(fmean(x.cost[kind] for x in graded), has_tests) for graded, has_tests in tasks]
        if mean := fmean(x for x, _ in means):  # What no episode counted is unknown.
            spent = math.fsum(x for x, has_tests in means if has_tests)
            each = round(spent / math.fsum(shares), 6) if any(shares) else None
            cost[kind] = {"per_episode": round(mean, 6), "per_resolved": each}
    return {
        "name": name,
        "kind": side.kind,
        "policy": side.policy,
        "episodes": sum(len(graded) for graded, _ in tasks),
        "resolve_rate": mean_rate(shares),
        "reward": round(fmean(rewards), 6) if rewards else None,
        "cost": cost,
    }


def _by_group(pairs: Sequence[_Pair], groups_of: Callable[[_Pair], Iterable[str]]) -> dict[str, Any]:
    members = defaultdict(list)
    for pair in pairs:
        for name in groups_of(pair):
            members[name].append(pair)
    return {
        name: {
            "a": round(fmean(_share(pair.a) for pair in group), 6),
            "b": round(fmean(_share(pair.b) for pair in group), 6),
            "won": sum(pair.difference > 0 for pair in group),
            "lost": sum(pair.difference < 0 for pair in group),
            "difference": mean_difference(float(pair.difference) for pair in group),
        }
        for name, group in sorted(members.items())
    }


def _differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """List the values that differ. A key that one side lacks is one that its release did not record."""
    return {key: {"a": a[key], "b": b[key]} for key in a if key in b and a[key] != b[key]}


def _labels(a: Path | None, b: Path | None) -> list[str]:
    """Name each side by as little of its path as tells it from the other, since a report may be shared."""
    one, other = (path.resolve().parts if path else ("(in memory)",) for path in (a, b))
    count = next((n for n in range(1, len(one) + 1) if one[-n:] != other[-n:]), 1)
    return [Path(*parts[-count:]).as_posix() for parts in (one, other)]


def _notes(
    sides: Sequence[Side],
    pairs: Sequence[_Pair],
    left_out: Mapping[str, list[str]],
    changes: Mapping[str, str],
) -> Iterator[str]:
    """Say what a reader must know before trusting the difference."""
    if reasons := [f"{len(names)} {LEFT_OUT[reason]}" for reason, names in left_out.items() if names]:
        yield f"Tasks left out: {'; '.join(reasons)}."
    if changed := left_out["changed"]:
        yield f"The row of {changed[0]} {changes[changed[0]]}. --allow-changed compares such tasks too."
    if count := sum(pair.instance_id in changes for pair in pairs):
        yield f"Tasks that are compared although their rows differ: {count}."
    for key, values in _differing(sides[0].grading, sides[1].grading).items():
        yield f"They were not graded alike: `{key}` is {values['a']} in A and {values['b']} in B."
    if count := sum(not pair.has_tests for pair in pairs):
        yield f"Tasks with no tests, which enter only the reward and the cost: {count}."
    considered = [*(pair.instance_id for pair in pairs), *left_out["error"], *left_out["pending"]]
    counts = {kind: list[str]() for kind in _COUNTED}
    for letter, side in zip("AB", sides, strict=True):
        attempts = [attempt for name in considered for attempt in side.tasks[name].attempts]
        if side.is_reference:
            yield f"{letter} replays the known fixes. It is not a model's work."
        if count := sum(attempt.outcome == "pending" for attempt in attempts):
            yield (
                f"{letter} is unfinished: {count} of {len(attempts)} episodes are still to come, "
                "and those that end first may not be typical."
            )
        for kind, found in counts.items():
            if count := sum(getattr(attempt, kind) for attempt in attempts):
                found.append(f"{count} in {letter}")
    yield from (f"{_COUNTED[kind]}: {', '.join(found)}." for kind, found in counts.items() if found)


def conclusion(report: Mapping[str, Any]) -> str:
    """State the result in a sentence or two."""
    if not (found := report["difference"]):
        return "These tasks have no tests, so neither side resolves any."
    side = (report["better"] or "").upper()
    text = f"{side} resolves more." if side else "These tasks do not show that either resolves more."
    bounds = report["difference_of_all"]
    if bounds["at_least"] != bounds["at_most"]:
        size = f"will be from {100 * bounds['at_least']:+.1f} to {100 * bounds['at_most']:+.1f} points"
        text += f" However the missing verdicts turn out, the difference on the shared tasks {size}."
    elif bounds["tasks"] > found["tasks"]:
        size = f"is {100 * bounds['at_least']:+.1f} points"
        text += f" On all {bounds['tasks']} shared tasks, the difference {size}."
    return text + " That counts a task with no prediction as failed." * bool(
        report["left_out"]["no_prediction"]
    )
