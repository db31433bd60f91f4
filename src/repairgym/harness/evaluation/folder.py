"""Keeps an evaluation's folder, and joins the folders of shards.

A folder's state is a plan and results by key, and every other file is made from those. Several processes
may share it: each result has a lock, and one more lock covers the plan and the reports.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from repairgym.errors import InputError
from repairgym.files import replacing
from repairgym.harness.evaluation.plan import STATE, Entry, Plan, Sample, model_name, safe_name, task_names
from repairgym.harness.evaluation.report import (
    VERDICT,
    Result,
    Results,
    Row,
    copy_result,
    make_report,
    read_result,
    read_rows,
    remove_result,
)
from repairgym.store.disk import locked
from repairgym.store.home import explaining_disk_errors
from repairgym.versions import parse_stored, versioned

_PLAN = TypeAdapter(Plan)


class Folder:
    def __init__(self, root: Path, run_id: str | None = None, report_dir: Path | None = None) -> None:
        self.root, self.results = root, Results(root / STATE / "results")
        self._run_id, self._report_dir = run_id, report_dir or root
        self._plan_file = root / STATE / "plan.json"
        self._names: dict[str, str] = {}

    def plan(self) -> Plan | None:
        try:
            return _PLAN.validate_python(parse_stored(self._plan_file.read_bytes(), self._plan_file))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise InputError(
                f"{self._plan_file}: cannot be read ({error.strerror}). Check its mode."
            ) from None
        except ValueError:
            raise InputError(
                f"{self._plan_file}: it is damaged. Delete it and run `repairgym eval` again, "
                "which keeps the verdicts."
            ) from None

    def create(self) -> None:
        """Create the folder, or refuse one that cannot be used, before any work."""
        with suppress(OSError, ValueError):  # A damaged plan is replaced, but not a later release's.
            parse_stored(self._plan_file.read_bytes(), self._plan_file)
        if any(self.root.glob("*/*/report.json")) and not (self.root / STATE).exists():
            raise InputError(
                f"{self.root}: it holds reports of another run, perhaps the official harness's, which would "
                "be overwritten. Give another --out or --run_id."
            )
        for folder, option in ((self.root, "--out"), (self._report_dir, "--report_dir")):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise InputError(
                    f"{folder}: cannot write a report here ({error.strerror}). Give another {option}."
                ) from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Hold the lock on everything but the results."""
        with explaining_disk_errors(self.root), locked(self.root / STATE / "lock"):
            yield

    def report_on(self, plan: Plan) -> dict[str, Any]:
        """Store `plan`, joined with the other shards that are here, update all files, and give the report."""
        with self._writing():
            plan = plan.with_shards_of(self.plan() if plan.other_shards else None)
            self._names = task_names([*plan.tasks, *plan.other_shards])
            rows = read_rows(plan, self.results)
            report = make_report(plan, rows)
            text = [json.dumps(report, indent=4)]
            _write_lines(self.root / "report.json", text)
            if self._run_id and rows:
                name = f"{model_name(rows[0].sample.model)}.{safe_name(self._run_id)}.json"
                _write_lines(self._report_dir / name, text)
            _write_lines(self._plan_file, [json.dumps(asdict(plan))])
            _write_lines(self.root / "verdicts.jsonl", map(self._line, rows))
            self._update_task_folders(rows)
        return report

    def show(self, instance_id: str, samples: Iterable[Sample]) -> None:
        """Copy the files of a finished result to where SWE-bench has them."""
        with self._writing():
            for sample in samples:
                self._show(instance_id, sample)

    def _show(self, instance_id: str, sample: Sample) -> None:
        copy_result(self.results.folder(sample.key), self.root / self._place(instance_id, sample))

    def _place(self, instance_id: str, sample: Sample) -> str:
        place = f"{model_name(sample.model)}/{self._names[instance_id]}"
        return f"{place}/sample-{sample.number}" if sample.number else place

    def _line(self, row: Row) -> str:
        fields = asdict(row.result) if row.result else versioned({"outcome": row.outcome})
        fields.pop("key", None)
        folder = self._place(row.instance_id, row.sample)
        return json.dumps({**row.label, "model_name_or_path": row.sample.model, **fields, "folder": folder})

    def _update_task_folders(self, rows: Iterable[Row]) -> None:
        wanted = {self._place(row.instance_id, row.sample): row for row in rows}
        for file in [*self.root.glob(f"*/*/sample-*/{VERDICT}"), *self.root.glob(f"*/*/{VERDICT}")]:
            place = file.parent.relative_to(self.root)
            shown, row = read_result(file.parent), wanted.get(str(place))
            if shown and row and shown.key == row.sample.key:
                if shown == row.result:
                    del wanted[str(place)]
            # Only a copy of one of this folder's own results is ours to remove.
            elif shown and self.results.folder(shown.key).exists():
                remove_result(file.parent)
                with suppress(OSError):  # A folder that is not empty stays.
                    for folder in (place, *place.parents[:-1]):
                        (self.root / folder).rmdir()
        for row in wanted.values():
            if row.result:
                self._show(row.instance_id, row.sample)


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def merge(sources: Sequence[Folder], target: Folder) -> Plan:
    """Copy the results to `target`, and give the plan that covers them. A conflict changes nothing."""
    plans = [(source, _plan_of(source)) for source in sources]
    merged = _merged_plan(plans)
    chosen: dict[str, tuple[Folder, Result]] = {}
    for source, plan in plans:
        for name, entry in plan.tasks.items():
            for key in {key for sample in entry.samples for key in sample.keys}:
                if (result := source.results.get(key)) is None:
                    continue
                if key not in chosen or chosen[key][1].outcome == "error":
                    chosen[key] = (source, result)
                elif result.outcome not in ("error", chosen[key][1].outcome):
                    raise InputError(
                        f"{name}: the same patch is {chosen[key][1].outcome} in {chosen[key][0].root} and "
                        f"{result.outcome} in {source.root}. Its tests may be flaky: check with "
                        "`repairgym validate`, and leave one folder out."
                    )
    target.create()
    with explaining_disk_errors(target.root):
        for key, (source, result) in chosen.items():
            with target.results.claim(key):
                if not (result.outcome == "error" and target.results.has_verdict(key)):
                    copy_result(source.results.folder(key), target.results.folder(key))
    return merged


def _plan_of(folder: Folder) -> Plan:
    if (plan := folder.plan()) is None:
        raise InputError(
            f"{folder.root}: there is no evaluation here. Give the --out folder of `repairgym eval`."
        )
    return plan


def _merged_plan(plans: Sequence[tuple[Folder, Plan]]) -> Plan:
    first, settings = plans[0][0], plans[0][1].settings
    found: dict[str, tuple[Folder, Entry]] = {}
    for source, plan in plans:
        for setting, value in asdict(plan.settings).items():
            if value != (other := asdict(settings)[setting]):
                raise InputError(
                    f"`{setting}` is {other} in {first.root} and {value} in {source.root}, so their results "
                    "cannot be mixed. Run one of them again with the other's options."
                )
        for name, entry in plan.tasks.items():
            _refuse_conflict(name, found.get(name), source, entry)
            if name not in found or entry.samples:
                found[name] = (source, entry)
    for source, plan in plans:
        for name, entry in plan.other_shards.items():
            _refuse_conflict(name, found.get(name), source, entry)
    tasks = {name: entry for name, (_, entry) in found.items()}
    absent = {name: x for _, plan in plans for name, x in plan.other_shards.items() if name not in tasks}
    unmatched = {name for _, plan in plans for name in plan.unmatched_ids} - tasks.keys() - absent.keys()
    return Plan(settings, tasks, absent, tuple(sorted(unmatched)))


def _refuse_conflict(name: str, known: tuple[Folder, Entry] | None, source: Folder, entry: Entry) -> None:
    """Refuse two folders that differ in a task's row or predictions. Having no prediction is no conflict."""
    if known is None:
        return
    folder, other = known
    if other.task_key != entry.task_key:
        what = "the task's row differs"
    elif other.samples and entry.samples and other.samples != entry.samples:
        what = "the predictions differ"
    else:
        return
    raise InputError(
        f"{name}: {what} between {folder.root} and {source.root}. Run every shard on the same tasks and "
        "predictions; what has not changed is not graded again."
    )
