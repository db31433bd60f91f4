"""Stores an evaluation's results, and reports on them with SWE-bench's keys, pass@k and its interval.

A report holds no time, path or order of work, so the same verdicts always give the same report.
"""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any, Literal, TypedDict

from pydantic import TypeAdapter

from repairgym.files import replacing, write_atomically
from repairgym.harness.evaluation.plan import Key, Plan, Sample
from repairgym.store.disk import locked
from repairgym.task import Task
from repairgym.verdict import Outcome, Verdict
from repairgym.versions import FORMAT_VERSION, FormatVersion, parse_stored, versioned

CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)

VERDICT = "verdict.json"
"""This file is written last and removed first, so the files beside it are whole and belong to it."""
_LOG = "test_output.txt"
FILES = ("patch.diff", "report.json", "tests.json", _LOG, "run_instance.log")

# SWE-bench counts a patch that does not apply, or hangs, as an error. Here errors are ours alone.
_UNRESOLVED = ("unresolved", "patch_failed", "timeout")
_NO_VERDICT = ("error", "pending")


# Rates and their confidence intervals.


class Rate(TypedDict):
    value: float
    low: float
    high: float
    tasks: int


def pass_at_k(tallies: Iterable[tuple[int, int]], k: int) -> Rate | None:
    """Estimate pass@k from each task's (samples, resolved samples), leaving out those with fewer than `k`.

    A task's estimate is the chance that `k` of its samples, drawn without replacement, hold a resolved one.
    """
    return mean_rate(
        1 - math.comb(samples - resolved, k) / math.comb(samples, k)
        for samples, resolved in tallies
        if samples >= k
    )


def mean_rate(values: Iterable[float]) -> Rate | None:
    """Give the mean, with its confidence interval, of one value from 0 to 1 for each task."""
    # Agresti and Coull's interval, for any values from 0 to 1: the normal one, after z²/2 failures and as
    # many successes are added. Those keep it honest for few tasks, and where every task scores the same.
    return _interval(values, {0.0: _Z**2 / 2, 1.0: _Z**2 / 2})


def mean_difference(differences: Iterable[float]) -> Rate | None:
    """Give the mean difference of two rates on the same tasks, with its confidence interval."""
    # Agresti and Min's interval adds half a task for each of the four pairs of outcomes.
    return _interval(differences, {-1.0: 0.5, 0.0: 1.0, 1.0: 0.5})


def _interval(values: Iterable[float], padding: dict[float, float]) -> Rate | None:
    if not (estimates := list(Counter(values).items())):
        return None
    padded = [*estimates, *padding.items()]
    centre = _mean(padded)
    variance = _mean([((value - centre) ** 2, weight) for value, weight in padded])
    count = sum(tasks for _, tasks in estimates)
    margin = _Z * math.sqrt(variance / (count + sum(padding.values())))
    value, low, high = _mean(estimates), max(centre - margin, min(padding)), min(centre + margin, 1.0)
    return Rate(value=round(value, 6), low=round(low, 6), high=round(high, 6), tasks=count)


def _mean(weighted: Sequence[tuple[float, float]]) -> float:
    """Give the weighted mean. `fsum` is exact, so the order of the tasks plays no part."""
    return math.fsum(value * weight for value, weight in weighted) / math.fsum(x for _, x in weighted)


# Results, each under its key, with the files that SWE-bench writes for a task.


@dataclass(frozen=True, slots=True)
class Result:
    """A verdict without its log and test results, or the error that prevented a verdict."""

    key: Key
    outcome: Outcome | Literal["error"]
    reason: str = ""
    similarity: float | None = None
    dropped_edits: tuple[str, ...] = ()
    mended: tuple[str, ...] = ()
    log_only: bool = False
    functional: bool | None = None
    security: bool | None = None
    tampering: str = ""
    repairgym_format: FormatVersion = FORMAT_VERSION


_RESULT = TypeAdapter(Result)


def read_result(folder: Path) -> Result | None:
    """Read a result. A damaged one counts as absent, so that it is graded again."""
    try:
        return _RESULT.validate_python(parse_stored((folder / VERDICT).read_bytes(), folder / VERDICT))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None


def copy_result(source: Path, target: Path) -> None:
    if (result := read_result(source)) is None or result == read_result(target):
        return
    remove_result(target)
    for name in (*FILES, VERDICT):
        if (source / name).exists():
            with replacing(target / name) as partial:
                try:
                    os.link(source / name, partial)
                except OSError:  # Another file system, or one without links.
                    partial.write_bytes((source / name).read_bytes())


def remove_result(folder: Path) -> None:
    for name in (VERDICT, *FILES):
        (folder / name).unlink(missing_ok=True)


@dataclass(frozen=True)
class Results:
    root: Path

    def folder(self, key: str) -> Path:
        return self.root / key[:2] / key

    def get(self, key: str) -> Result | None:
        return read_result(self.folder(key))

    def has_verdict(self, key: str) -> bool:
        result = self.get(key)
        return result is not None and result.outcome != "error"

    def claim(self, key: str, *, wait: bool = True) -> AbstractContextManager[None]:
        """Lock a key so that no other process grades it. Without `wait`, this may raise BlockingIOError."""
        return locked(self.folder(key) / "lock", wait=wait)

    def save_verdict(self, key: str, task: Task, patch: str | None, verdict: Verdict) -> None:
        tests = {name: asdict(result) for name, result in verdict.tests.items()}
        files = {
            "patch.diff": patch or "",
            "report.json": json.dumps({task.instance_id: _official_report(task, patch, verdict)}, indent=4),
            "tests.json": json.dumps(versioned({"tests": tests}), indent=1),
            _LOG: verdict.log,
        }
        details = (verdict.similarity, verdict.dropped_edits, verdict.mended, verdict.log_only)
        parts = (verdict.functional, verdict.security, verdict.tampering)
        self._save(Result(key, verdict.outcome, verdict.reason, *details, *parts), files)

    def save_error(self, key: str, patch: str | None, reason: str, details: str) -> None:
        """Save an error. As in SWE-bench it gets no report.json, whose `resolved` would blame the patch."""
        self._save(Result(key, "error", reason), {"patch.diff": patch or "", "run_instance.log": details})

    def _save(self, result: Result, files: Mapping[str, str]) -> None:
        folder = self.folder(result.key)
        remove_result(folder)
        for name, text in {**files, VERDICT: json.dumps(asdict(result), indent=1)}.items():
            write_atomically(folder / name, _as_bytes(text))


def _as_bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace")


def _official_report(task: Task, patch: str | None, verdict: Verdict) -> dict[str, Any]:
    applied = verdict.outcome not in ("empty_patch", "patch_failed")
    report: dict[str, Any] = {
        "patch_is_None": patch is None,
        "patch_exists": patch is not None,
        "patch_successfully_applied": applied,
        "resolved": verdict.resolved,
        "infra_failure": False,
    }
    if applied and (verdict.resolved or verdict.tests or verdict.failing):
        report["tests_status"] = dict(_tests_status(task, verdict))
    return report


def _tests_status(task: Task, verdict: Verdict) -> Iterator[tuple[str, dict[str, list[str]]]]:
    failing, listed = set(verdict.failing), {*task.fail_to_pass, *task.pass_to_pass}
    # These come from the full suite, or from a task set that has no test lists.
    unlisted = [name for name in verdict.failing if name not in listed]
    groups = {
        "FAIL_TO_PASS": task.fail_to_pass,
        "PASS_TO_PASS": (*task.pass_to_pass, *unlisted),
        "FAIL_TO_FAIL": (),
        "PASS_TO_FAIL": (),
    }
    for group, names in groups.items():
        success, failure = ([x for x in names if (x in failing) == fails] for fails in (False, True))
        yield group, {"success": success, "failure": failure}


# The report on a plan.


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
        "duplicate_predictions": plan.duplicate_predictions,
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
    """Give the resolve rate if every task without a verdict failed, and if every one were resolved."""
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
    """Give the functional and security pass rates of the tasks that have security tests and a verdict."""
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
