"""Implements `view`, which writes the HTML report.

No text of a run stands in the markup. It is all in blocks of JSON, compressed and in base64, which the page
decodes when it needs them: `index` at once, an episode or a task when it is opened.
"""

import base64
import hashlib
import json
import math
import os
import re
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib.resources import files
from itertools import chain, groupby, pairwise
from pathlib import Path
from string import Template
from typing import Any, TextIO

from repairgym.datasets.audits import Findings, findings_for
from repairgym.datasets.outputs import Output, name_from
from repairgym.datasets.runs import Run, load_run, read_manifest, run_files
from repairgym.datasets.tasks import TaskList, TaskSource
from repairgym.datasets.trees import SearchTotals
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.harness.evaluation.comparison import compare, conclusion
from repairgym.harness.evaluation.folder import Folder
from repairgym.harness.evaluation.plan import safe_name
from repairgym.versions import parse_stored
from repairgym.viewer.entries import Entry, from_result, from_trajectory, summarize

_Block = tuple[str, object]
_Path = tuple[str, ...]

_SCRIPTS = (
    *("dom", "data", "charts", "summary", "training", "list"),
    *("patches", "transcript", "search", "episode", "comparison", "main"),
)
_BASELINE = "baseline-"
"""The start of the names of the baseline's blocks."""
_FIRST = ("reward", "resolve_rate", "loss", "reward_terms")
_NOT_MEASURED = ("step", "stage", "repairgym_format")
_HELD_OUT = "held_out"
_SERIES_A_CHART = 6


def view(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    audit: TaskSource | None = None,
    against: str | os.PathLike[str] | None = None,
    tasks: TaskSource | None = None,
    ids: Iterable[str] | None = None,
    allow_changed: bool = False,
) -> Path:
    """Write the page for the folder of a `rollout`, `train` or `eval`, finished or not, and return its path.

    By default that is `report.html` in the folder. `audit` is the output of an audit that came after the run.
    With `against`, the page is `against-NAME.html`: it opens on `compare(against, run)`, to which the other
    arguments go, and holds the episodes of both.
    """
    folder = Path(run).expanduser().absolute()
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{out}: a browser would not open this as a page. End the name of --out with .html.")
    if against is None and (tasks is not None or ids is not None or allow_changed):
        raise InputError("--tasks, --ids and --allow-changed are for a comparison. Give --against too.")
    index, blocks = _read(folder, audit)
    name, baseline = "report.html", None if against is None else Path(against).expanduser().absolute()
    if baseline:
        report = compare(baseline, folder, tasks=tasks, ids=ids, audit=audit, allow_changed=allow_changed)
        name = safe_name(f"against-{report['a']['name'].replace('/', '-')}") + ".html"
        # A browser would reorder an object's keys where they are numbers.
        rows = [{"task": task, **row} for task, row in report["tasks"].items()]
        index["comparison"] = report | {"tasks": rows, "conclusion": conclusion(report)}
        if report["a"]["kind"] != "report":
            baseline = baseline if baseline.is_dir() else baseline.parent
            index["baseline"], more = _read(baseline, audit, _BASELINE)
            blocks = chain(blocks, more)
    target = folder / name if out is None else Path(out).expanduser().absolute()
    output = Output(
        target,
        ("view", *(name_from(target, each) for each in (folder, baseline) if each)),
        inputs=[*run_files([folder, baseline]), audit, tasks],
        overwrite=overwrite,
        is_own=lambda: not baseline and _is_page_of(target, folder),
    )
    with output.replacing() as [partial], partial.open("w", encoding="utf-8", newline="\n") as page:
        _write(page, index, blocks, partial.parent)
    return target


def _is_page_of(page: Path, folder: Path) -> bool:
    """Tell whether a page shows a run of this folder's name, or lies in the folder and shows any."""
    with page.open("rb") as file:
        indexes = (re.match(rb'<template id="index">([^<]*)', line) for line in file)
        index = next(filter(None, indexes), None)
    try:
        name = json.loads(zlib.decompress(base64.b64decode(index[1] if index else b"")))["name"]
    except (zlib.error, KeyError, TypeError):
        return False
    return page.parent == folder or bool(name == folder.resolve().name)


def _read(
    folder: Path, audit: TaskSource | None, prefix: str = ""
) -> tuple[dict[str, Any], Iterable[_Block]]:
    """Give a folder's index and its other blocks. The index is whole once those have been read."""
    manifest = read_manifest(folder)
    name = folder.resolve().name
    if manifest and manifest["kind"] == "train":
        if audit is not None:
            raise InputError(f"{folder}: a training run's page has no episodes. Leave out --audit.")
        return {
            "kind": "train",
            "name": name,
            "config": _settings(manifest["config"]),
            **read_curves(folder),
        }, ()
    if manifest:
        run = load_run(folder)
        planned = len(run.config.get("tasks", ())) * run.config.get("samples", 1)
        index = {"kind": "rollout", "name": name, "config": _settings(run.config), "planned": planned}
        return index, _blocks(index, _episodes(run, index), run.tasks, run.tasks.ids, audit, prefix)
    evaluation = Folder(folder)
    if plan := evaluation.plan():
        samples = [(task, entry.repo, each) for task, entry in plan.tasks.items() for each in entry.samples]
        config = {
            "policy": ", ".join(sorted({sample.model for _, _, sample in samples})),
            "tasks": len(plan.tasks),
            "rules": plan.settings.rules,
            "full_suite": plan.settings.full_suite,
            "limits": vars(plan.settings.limits),
        }
        index = {"kind": "eval", "name": name, "config": config, "planned": len(samples)}
        entries = filter(None, (from_result(*x, evaluation.results) for x in samples))
        return index, _blocks(index, entries, TaskList(), plan.tasks, audit, prefix)
    raise InputError(
        f"{folder}: there is no run here. Give the --out folder of `repairgym rollout`, `train` or `eval`."
    )


def _episodes(run: Run, index: dict[str, Any]) -> Iterator[Entry]:
    """Yield the run's entries, and then add the totals of any searches to `index`."""
    totals = SearchTotals()
    for episode in run:
        totals.add(episode)
        yield from_trajectory(episode)
    if totals.searches:
        index["search"] = vars(totals) | {"warnings": list(totals.warnings())}


def _settings(config: Any) -> dict[str, Any]:
    """Replace the tasks' fingerprints, which say nothing to a reader, by their number."""
    return {
        key: len(value) if key.endswith("tasks") and isinstance(value, dict) else value
        for key, value in config.items()
    }


def _blocks(
    index: dict[str, Any],
    entries: Iterable[Entry],
    tasks: TaskList,
    ids: Collection[str],
    audit: TaskSource | None,
    prefix: str,
) -> Iterator[_Block]:
    """Yield the blocks of tasks and episodes, holding one at a time, and then add their rows to `index`."""
    rows, without_tests, findings = [], set(), findings_for(ids, tasks, audit)
    for task in tasks:
        if task.similarity_only:
            without_tests.add(task.instance_id)
        yield (
            prefix + _task_block(task.instance_id),
            {"statement": task.problem_statement, "patch": task.patch},
        )
    for number, (row, detail) in enumerate(entries):
        rows.append(row)
        yield f"{prefix}episode-{number}", detail | {"task": prefix + _task_block(row.task)}
    if findings:
        findings = {row.task: findings.get(row.task, Findings()) for row in rows}
    audited = {task: {"flags": x.groups, "caught": x.mutants_caught} for task, x in findings.items()}
    index["summary"] = summarize(rows, without_tests, findings)
    index["rows"] = [vars(row) | audited.get(row.task, {}) for row in rows]


def _task_block(instance_id: str) -> str:
    return f"task-{content_key(instance_id)}"


def _write(page: TextIO, index: dict[str, Any], blocks: Iterable[_Block], scratch: Path) -> None:
    """Write the index and the script first, so that the summary shows while the browser reads the rest."""
    style = _asset("page.css")
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    parts = {"style": style, "style_hash": _digest(style), "script": script, "script_hash": _digest(script)}
    with tempfile.TemporaryFile("w+", encoding="ascii", dir=scratch) as rest:
        rest.writelines(_element(*block) for block in blocks)
        page.write(Template(_asset("page.html")).substitute(parts, index=_element("index", index)))
        rest.seek(0)
        shutil.copyfileobj(rest, page)


def _element(name: str, value: object) -> str:
    return f'<template id="{name}">{_pack(value)}</template>\n'


def _asset(name: str) -> str:
    return files("repairgym.viewer").joinpath("assets", name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def _pack(value: object) -> str:
    try:
        text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:  # A browser's JSON has no NaN, which a model may give as an argument.
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str))
    return base64.b64encode(zlib.compress(text.encode())).decode()


def read_curves(folder: Path) -> dict[str, Any]:
    """Turn every number in `metrics.jsonl` into a chart's point: its row, and its value if that is finite."""
    steps, stages = [], []
    points = defaultdict[_Path, list[tuple[int, float | None]]](list)
    for position, row in enumerate(_rows(folder / "metrics.jsonl")):
        steps.append(row["step"])
        stages.append(row.get("stage"))
        for path, value in _numbers(row):
            points[path].append((position, value if math.isfinite(value) else None))

    charts = defaultdict[str, list[dict[str, Any]]](list)
    for path, values in sorted(points.items(), key=lambda item: item[0][0] == _HELD_OUT):
        # A held-out figure goes beside the training figure of the same name.
        held_out = path[0] == _HELD_OUT and len(path) > 1
        title, *rest = path[held_out:]
        if title not in _NOT_MEASURED:
            charts[title].append({"name": ".".join(rest), "held_out": held_out, "points": values})
    titles = sorted(charts, key=lambda title: _FIRST.index(title) if title in _FIRST else len(_FIRST))
    starts = [(next(group), stage) for stage, group in groupby(range(len(stages)), stages.__getitem__)]
    # Where each stage counts its steps anew, they are laid end to end.
    restarts = any(later < earlier for earlier, later in pairwise(steps)) or any(
        steps[start] == steps[start - 1] for start, _ in starts[1:]
    )
    return {
        "steps": list(range(1, len(steps) + 1)) if restarts else steps,
        "stages": [(start, str(stage)) for start, stage in starts if stage is not None],
        "charts": [
            {"title": title, "series": charts[title][at : at + _SERIES_A_CHART]}
            for title in titles
            for at in range(0, len(charts[title]), _SERIES_A_CHART)
        ],
    }


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    if not path.exists():
        return
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = parse_stored(line, f"{path}, line {number}")
                except ValueError:
                    if not line.strip() or not line.endswith(b"\n"):  # The trainer may be writing it now.
                        continue
                    row = None
                if not (isinstance(row, dict) and isinstance(row.get("step"), int)):
                    raise InputError(
                        f"{path}, line {number}: expected a JSON object with a `step`. Remove this line."
                    )
                yield row
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check its mode.") from None


def _numbers(row: Mapping[str, Any], above: _Path = ()) -> Iterator[tuple[_Path, float]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _numbers(value, (*above, key))
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield (*above, key), value
