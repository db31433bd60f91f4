"""Turns episodes and graded predictions into the page's rows, details and summary."""

import json
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from repairgym.conversation import in_sequence
from repairgym.datasets.audits import Findings
from repairgym.datasets.trees import step_values
from repairgym.harness.evaluation.plan import Sample
from repairgym.harness.evaluation.report import CONFIDENCE, Results, pass_at_k
from repairgym.trajectory import Exchange, SearchTree, Trajectory

_NOTE_CHARS = 200
_LOG_CHARS = 20_000
_TESTS = 200


@dataclass(frozen=True)
class ListRow:
    """What the list and the summary show of an episode. None means not recorded, and never counts as 0."""

    task: str
    repo: str
    sample: int
    outcome: str
    note: str
    """The start of the error, or of the reason for the verdict."""
    similarity: float | None
    log_only: bool
    tampered: bool = False
    script_only: bool = False
    is_reference: bool = False
    reward: float | None = None
    stop: str | None = None
    turns: int | None = None
    tokens: int | None = None
    """The sampled tokens; for a search, those of its whole tree."""
    prompt_tokens: int | None = None
    seconds: float | None = None
    timings: dict[str, float] = field(default_factory=dict)
    calls: dict[str, int] = field(default_factory=dict)


Entry = tuple[ListRow, dict[str, Any]]


def from_trajectory(episode: Trajectory) -> Entry:
    episode = in_sequence(episode)
    exchanges, tree = list(episode.exchanges()), episode.search
    prompt_tokens = tree.prompt_tokens if tree else sum(turn.prompt_tokens for turn in episode.turns)
    row = ListRow(
        task=episode.instance_id,
        repo=episode.repo,
        sample=episode.sample,
        outcome=episode.outcome,
        note=(episode.error or episode.harness_output or episode.reason)[:_NOTE_CHARS],
        similarity=None if episode.script_only else episode.similarity,
        log_only=episode.log_only,
        tampered=bool(episode.tampering),
        script_only=episode.script_only,
        is_reference=episode.is_reference,
        reward=episode.reward,
        stop=episode.stop_reason,
        turns=len(exchanges) if episode.messages else None,
        tokens=(tree or episode).sampled_tokens or None,
        prompt_tokens=prompt_tokens or None,
        seconds=sum(episode.timings.values()) if episode.timings else None,
        timings=episode.timings,
        calls=dict(Counter(str(call.get("name")) for turn in episode.turns for call in turn.calls)),
    )
    prompt_length = len(episode.messages) - sum(1 + len(each.observations) for each in exchanges)
    detail = episode.model_dump(exclude={"messages", "turns", "tokens", "tools", "search"})
    detail["prompt"] = episode.messages[:prompt_length]
    detail["turns"] = list(map(_turn, exchanges))
    detail["search"] = tree and _tree(tree)
    return row, detail


def _turn(exchange: Exchange) -> dict[str, Any]:
    return exchange.turn.model_dump() | {"reply": exchange.reply, "observations": exchange.observations}


def _tree(tree: SearchTree) -> dict[str, Any]:
    values = step_values(tree.nodes)
    nodes = [
        node.model_dump(include={"parent", "patch", "count", "failed", "score", "ending"})
        | {"turn": node.turn and _turn(node.exchange), "value": values.get(index, [None])[0]}
        for index, node in enumerate(tree.nodes)
    ]
    return tree.model_dump(exclude={"nodes"}) | {"any_resolved": tree.any_resolved, "nodes": nodes}


def from_result(task: str, repo: str, sample: Sample, results: Results) -> Entry | None:
    """Make the entry of a graded prediction, or return None if it is still to be graded."""
    if (result := results.get(sample.key)) is None:
        return None
    folder = results.folder(sample.key)
    report = json.loads(_text(folder / "report.json") or "{}").get(task, {}).get("tests_status", {})
    targets = {name for names in report.get("FAIL_TO_PASS", {}).values() for name in names}
    tests = json.loads(_text(folder / "tests.json") or "{}").get("tests", {})
    notable = [
        {"name": name, "is_target": name in targets, **test}
        for name, test in tests.items()
        if name in targets or test["status"] != "passed"
    ]
    note, tampered = result.reason[:_NOTE_CHARS], bool(result.tampering)
    row = ListRow(
        task, repo, sample.number, result.outcome, note, result.similarity, result.log_only, tampered
    )
    return row, {
        "policy": sample.model,
        "error" if result.outcome == "error" else "reason": result.reason,
        "patch": _text(folder / "patch.diff"),
        "tests": sorted(notable, key=lambda test: not test["is_target"])[:_TESTS],
        "test_counts": Counter(test["status"] for test in tests.values()),
        "log": _text(folder / "test_output.txt")[-_LOG_CHARS:],
    }


def _text(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except FileNotFoundError:
        return ""


def summarize(
    rows: Sequence[ListRow], without_tests: Container[str], findings: Mapping[str, Findings]
) -> dict[str, Any]:
    """Compute a run's figures. Errors enter no rate or mean, and tasks `without_tests` enter no rate."""
    graded = [row for row in rows if row.outcome != "error"]
    rewards = [row.reward for row in graded if row.reward is not None]
    tested = [row for row in graded if row.task not in without_tests]
    tallies = _tallies(tested)
    by_repo, by_flag = defaultdict[str, list[ListRow]](list), defaultdict[str, list[ListRow]](list)
    for row in tested:
        by_repo[row.repo].append(row)
        for flag in findings[row.task].groups if findings else ():
            by_flag[flag].append(row)
    return {
        "graded": len(graded),
        "resolved": sum(row.outcome == "resolved" for row in graded),
        "confidence": CONFIDENCE,
        "pass_at_k": [pass_at_k(tallies, k) for k in range(1, max((x for x, _ in tallies), default=0) + 1)],
        "reward": fmean(rewards) if rewards else None,
        "repos": [(repo, pass_at_k(_tallies(by_repo[repo]), 1)) for repo in sorted(by_repo)],
        "flags": [(flag, pass_at_k(_tallies(by_flag[flag]), 1)) for flag in sorted(by_flag)],
        "outcomes": Counter(row.outcome for row in rows).most_common(),
        "stops": Counter(row.stop for row in graded if row.stop).most_common(),
        "errors": Counter(row.note for row in rows if row.outcome == "error").most_common(),
        "seconds": _totals(row.timings for row in rows),
        "calls": _totals(row.calls for row in rows),
        "sampled_tokens": sum(row.tokens or 0 for row in rows),
        "prompt_tokens": sum(row.prompt_tokens or 0 for row in rows),
    }


def _tallies(graded: Sequence[ListRow]) -> list[tuple[int, int]]:
    resolved = Counter(row.task for row in graded if row.outcome == "resolved")
    return [(count, resolved[task]) for task, count in Counter(row.task for row in graded).items()]


def _totals(amounts: Iterable[Mapping[str, float]]) -> list[tuple[str, float]]:
    totals = defaultdict[str, float](float)
    for each in amounts:
        for name, amount in each.items():
            totals[name] += amount
    return sorted(totals.items(), key=lambda pair: -pair[1])
