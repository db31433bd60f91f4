"""Grading a file of predictions, and the report on it."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from repairgym.datasets.predictions import PredictionSource, load_predictions
from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.errors import InputError, RepairGymError
from repairgym.executors.local import run_jobs
from repairgym.files import write_atomically
from repairgym.harness.grading import Grader
from repairgym.harness.prepare import prepare, require_tests
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.task import Task
from repairgym.verdict import Verdict


def evaluate(
    tasks: TaskSource,
    predictions: PredictionSource,
    *,
    out: str | os.PathLike[str] | None = None,
    backend: str | Backend = "auto",
    workers: int | None = None,
    limits: Limits | None = None,
    on_result: Callable[[Task, Verdict | RepairGymError | None], object] | None = None,
) -> dict[str, Any]:
    """Grade one patch a task; the predictions `"gold"` are the reference fixes.

    Returns SWE-bench's report, which also goes to `out`/report.json beside `verdicts.jsonl`. Test results
    are cached by content, so calling again resumes. `on_result` gets None for a task with no prediction.
    """
    selected, grader = load_tasks(tasks), Grader(backend, None, limits or Limits(), cache=True)
    patches = (
        None
        if predictions == "gold"
        else {x.instance_id: x.patch for x in load_predictions(predictions).values()}
    )
    submitted = {task.instance_id for task in selected if patches is None or task.instance_id in patches}
    if selected and not submitted:
        raise InputError(
            f"No prediction is for one of these tasks, whose ids look like {selected[0].instance_id!r}. "
            "Check that both files belong to the same set."
        )
    for task in selected:
        if task.instance_id in submitted:
            require_tests(task)
    if folder := None if out is None else Path(out).expanduser():
        _write(folder, {})  # Refused before any work.

    def grade_one(task: Task) -> Verdict | None:
        if task.instance_id not in submitted:
            return None
        if patches is not None and not patches[task.instance_id].strip():
            return Verdict(
                task.instance_id, "empty_patch", "", "The patch is empty."
            )  # Nothing to build for.
        prepared = prepare(task, backend)
        return grader.grade(
            prepared, (prepared.task.patch or "") if patches is None else patches[task.instance_id]
        )

    results: dict[str, Verdict | RepairGymError] = {}
    for task, result in run_jobs(grade_one, selected, workers):
        if result is not None:
            results[task.instance_id] = result
        if on_result:
            on_result(task, result)
    report = _report(selected, results)
    if folder:
        rows = (json.dumps(_row(name, results[name])) + "\n" for name in sorted(results))
        _write(folder, {"verdicts.jsonl": "".join(rows), "report.json": json.dumps(report, indent=2) + "\n"})
    return report


def _write(folder: Path, files: Mapping[str, str]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for name, text in files.items():
            write_atomically(folder / name, text)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot write a report here ({error.strerror}). Give another --out."
        ) from None


def _report(tasks: Sequence[Task], results: Mapping[str, Verdict | RepairGymError]) -> dict[str, Any]:
    outcomes = {name: x.outcome if isinstance(x, Verdict) else "error" for name, x in results.items()}

    def having(*wanted: str) -> list[str]:
        return sorted(name for name, outcome in outcomes.items() if outcome in wanted)

    # A patch that fails to apply or hangs is unresolved, where SWE-bench counts an error: errors are ours.
    unresolved = ("unresolved", "patch_failed", "timeout")
    ids = {
        "submitted": sorted(results),
        "completed": having("resolved", *unresolved),
        "resolved": having("resolved"),
        "unresolved": having(*unresolved),
        "empty_patch": having("empty_patch"),
        "error": having("error"),
    }
    return {
        "total_instances": len(tasks),
        **{f"{kind}_instances": len(names) for kind, names in ids.items()},
        **{f"{kind}_ids": names for kind, names in ids.items()},
        "incomplete_ids": sorted(task.instance_id for task in tasks if task.instance_id not in results),
        "schema_version": 2,
    }


def _row(instance_id: str, result: Verdict | RepairGymError) -> dict[str, Any]:
    if isinstance(result, Verdict):
        return {"repairgym_format": 1, **asdict(result)}
    return {"repairgym_format": 1, "instance_id": instance_id, "outcome": "error", "reason": str(result)}
