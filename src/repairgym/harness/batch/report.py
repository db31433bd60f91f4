"""The report on a plan: SWE-bench's keys, then rates, and whatever deserves a second look.

It holds no time, path or order of work, so the same verdicts always give the same report.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from repairgym.harness.batch.plan import Plan, Sample
from repairgym.harness.batch.rates import CONFIDENCE, Rate, pass_at_k
from repairgym.harness.batch.results import Result, Results
from repairgym.versions import FORMAT_VERSION

# SWE-bench counts a patch that does not apply, or hangs, as an error. Here errors are ours alone.
_UNRESOLVED = ("unresolved", "patch_failed", "timeout")
_NO_VERDICT = ("error", "pending")


@dataclass(frozen=True, slots=True)
class Row:
    """One prediction, and what is known of it so far."""

    instance_id: str
    sample: Sample
    result: Result | None
    strict: Result | None

    @property
    def outcome(self) -> str:
        return self.result.outcome if self.result else "pending"

    @property
    def label(self) -> dict[str, Any]:
        return {"instance_id": self.instance_id, "sample": self.sample.number}


def read_rows(plan: Plan, results: Results) -> list[Row]:
    return [
        Row(name, sample, results.get(sample.key), results.get(x) if (x := sample.strict_key) else None)
        for name in sorted(plan.tasks)
        for sample in plan.tasks[name].samples
    ]


def make_report(plan: Plan, rows: Sequence[Row]) -> dict[str, Any]:
    first = {row.instance_id: row for row in reversed(rows)}
    outcomes = {name: first[name].outcome if name in first else "missing" for name in sorted(plan.tasks)}
    reasons = {name: x.reason for name in outcomes if name in first and (x := first[name].result)}
    by_repository = defaultdict[str, list[str]](list)
    for name, outcome in outcomes.items():
        by_repository[plan.tasks[name].repo].append(outcome)
    unfinished = any(not row.result or (row.sample.strict_key and not row.strict) for row in rows)
    graded = [(row, row.result) for row in rows if row.result]
    return {
        **_official(outcomes, reasons),
        "repairgym_format": FORMAT_VERSION,
        **asdict(plan.settings),
        "partial": unfinished or bool(plan.other_shards),
        "other_shard_instances": len(plan.other_shards),
        "pending_ids": sorted({row.instance_id for row in rows if not row.result}),
        "unmatched_ids": list(plan.unmatched_ids),
        "outcomes": dict(sorted(Counter(row.outcome for row in rows).items())),
        "confidence": CONFIDENCE,
        "resolve_rate": _resolve_rate(outcomes.values()),
        "resolve_rate_of_all": _bounds(outcomes.values()),
        "pass_at_k": dict(_pass_at_each_k(rows)),
        "by_repository": {repo: _summary(by_repository[repo]) for repo in sorted(by_repository)},
        "security": _security({name: x for name in outcomes if name in first and (x := first[name].result)}),
        "errors": [row.label | {"reason": x.reason} for row, x in graded if x.outcome == "error"],
        "rule_differences": list(_differences(rows, plan.settings.rules)),
        "dropped_edits": [
            row.label | {"paths": list(x.dropped_edits)} for row, x in graded if x.dropped_edits
        ],
        "tampering": [row.label | {"reason": x.tampering} for row, x in graded if x.tampering],
        "mended": [row.label | {"slips": list(x.mended)} for row, x in graded if x.mended],
        "log_only": [row.label | {"outcome": x.outcome} for row, x in graded if x.log_only],
    }


def _official(outcomes: dict[str, str], reasons: dict[str, str]) -> dict[str, Any]:
    def having(*wanted: str) -> list[str]:
        return [name for name, outcome in outcomes.items() if outcome in wanted]

    ids = {
        "submitted": having("resolved", *_UNRESOLVED, "empty_patch", *_NO_VERDICT),
        "completed": having("resolved", *_UNRESOLVED),
        "resolved": having("resolved"),
        "unresolved": having(*_UNRESOLVED),
        "infra_failure": having("error"),
        "ambiguous_failure": [],  # Grading settles whose fault a failure is, by running the reference fix.
        "empty_patch": having("empty_patch"),
        "error": having("error"),
    }
    return {
        "total_instances": len(outcomes),
        **{f"{kind}_instances": len(names) for kind, names in ids.items()},
        **{f"{kind}_ids": names for kind, names in ids.items()},
        "incomplete_ids": having("missing", "pending"),
        "failure_reasons": {name: reasons[name] for name in having(*_UNRESOLVED, "empty_patch", "error")},
        "schema_version": 2,
        # No sandbox outlives its run, and images are kept on purpose. These are for scripts that read them.
        "unstopped_instances": 0,
        "unstopped_containers": [],
        "unremoved_images": [],
    }


def _resolve_rate(outcomes: Collection[str]) -> Rate | None:
    return pass_at_k([(1, int(x == "resolved")) for x in outcomes if x not in ("missing", *_NO_VERDICT)], 1)


def _bounds(outcomes: Collection[str]) -> dict[str, float] | None:
    """A leaderboard's figure, if every task without a verdict failed, and if every one were resolved."""
    if not outcomes:
        return None
    count = Counter(outcomes)
    at_most = count["resolved"] + count["error"] + count["pending"]
    return {
        "at_least": round(count["resolved"] / len(outcomes), 6),
        "at_most": round(at_most / len(outcomes), 6),
    }


def _summary(outcomes: Collection[str]) -> dict[str, Any]:
    count = Counter(outcomes)
    return {
        "total": len(outcomes),
        "submitted": len(outcomes) - count["missing"],
        "resolved": count["resolved"],
        "unresolved": sum(count[outcome] for outcome in _UNRESOLVED),
        "empty_patch": count["empty_patch"],
        "error": count["error"],
        "resolve_rate": _resolve_rate(outcomes),
    }


def _security(results: Mapping[str, Result]) -> dict[str, Any] | None:
    """The two parts, over the tasks that have security tests and a verdict."""
    marked = {name: (bool(x.functional), x.security) for name, x in results.items() if x.security is not None}
    if not marked:
        return None
    return {
        "functional_rate": pass_at_k([(1, int(functional)) for functional, _ in marked.values()], 1),
        "security_rate": pass_at_k([(1, int(security)) for _, security in marked.values()], 1),
        "resolve_rate": _resolve_rate([results[name].outcome for name in marked]),
        "only_functional_ids": [name for name, parts in marked.items() if parts == (True, False)],
        "only_security_ids": [name for name, parts in marked.items() if parts == (False, True)],
    }


def _pass_at_each_k(rows: Sequence[Row]) -> Iterator[tuple[str, Rate | None]]:
    samples = Counter(row.instance_id for row in rows if row.outcome not in _NO_VERDICT)
    resolved = Counter(row.instance_id for row in rows if row.outcome == "resolved")
    tallies = [(count, resolved[name]) for name, count in samples.items()]
    for k in range(1, max(samples.values(), default=0) + 1):
        yield str(k), pass_at_k(tallies, k)


def _differences(rows: Sequence[Row], rules: str) -> Iterator[dict[str, Any]]:
    for row in rows:
        official, strict = row.result, row.strict
        if official and strict and official.outcome not in ("error", strict.outcome):
            reason = strict.reason or f"Under the {rules} rules: {official.reason}"
            if strict.dropped_edits:
                reason += f" The strict rules dropped its edits to {', '.join(strict.dropped_edits)}."
            yield row.label | {rules: official.outcome, "strict": strict.outcome, "reason": reason}
