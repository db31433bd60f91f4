"""Keeps an evaluation's folder, and joins the folders of shards.

A folder's state is a plan and results by key, and every other file is made from those. Several processes
may share it: each result has a lock, and one more lock covers the plan and the reports. A result is never
removed, and a plan that another takes the place of is set aside with its reports.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from repairgym.datasets.outputs import (
    OR_OVERWRITE,
    digest_of,
    other_job,
    paths_among,
    real_path,
    refuse_inputs,
)
from repairgym.errors import InputError
from repairgym.files import content_key, replacing, write_atomically
from repairgym.harness.evaluation.plan import STATE, Entry, Plan, Sample, model_name, safe_name, task_names
from repairgym.harness.evaluation.report import (
    FILES,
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
from repairgym.store.disk import explaining_disk_errors, locked
from repairgym.versions import parse_stored, versioned

_PLAN = TypeAdapter(Plan)
_REPORT, _VERDICTS = "report.json", "verdicts.jsonl"


class Folder:
    def __init__(
        self, root: Path, run_id: str | None = None, report_dir: Path | None = None, overwrite: bool = False
    ) -> None:
        self.root, self.results = root, Results(root / STATE / "results")
        self._run_id, self._report_dir = run_id, report_dir or root
        self._overwrite = overwrite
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

    def _earlier_plans(self) -> Iterator[Plan]:
        """Yield the plans that were set aside, the latest first."""
        files = sorted(self.root.glob(f"{STATE}/earlier/*/plan.json"), key=os.path.getmtime, reverse=True)
        return filter(None, map(_read_plan, files))

    def _report_copies(self, models: Iterable[str]) -> list[Path]:
        if not self._run_id:
            return []
        return [self._report_dir / f"{model_name(x)}.{safe_name(self._run_id)}.json" for x in models]

    def _refuse_losses(self, plan: Plan, inputs: Iterable[object]) -> None:
        own, copies = [self.root / _REPORT, self.root / _VERDICTS], self._report_copies(plan.models)
        self._names = task_names([*plan.tasks, *plan.other_shards])
        wanted = {self.root / self._place(x, y) for x, entry in plan.tasks.items() for y in entry.samples}
        places, given = set(filter(os.path.lexists, wanted)), list(paths_among(inputs))
        # A result's files may be removed once it is stale, whichever plan showed it.
        inner = (x.parent for x in map(real_path, given) if real_path(self.root) in x.parent.parents)
        shown = {x for x in inner if (x / VERDICT).exists()}
        files = [place / name for place in (*places, *shown) for name in (*FILES, VERDICT)]
        refuse_inputs([*own, *copies, *files, self.root / STATE], given)
        for path in (*own, *copies, *files):
            if os.path.exists(path) and not os.path.isfile(path):
                raise InputError(f"{path}: this is not a plain file. Move it, or give another --out.")
        for path in (*places, *(self.root / x for x in (STATE, *map(model_name, plan.models)))):
            if os.path.lexists(path) and not os.path.isdir(path):
                raise InputError(f"{path}: this is not a folder. Move it, or give another --out.")
        if self._overwrite:
            return
        # The state is read after the files, since another shard may be writing its first ones.
        reports = [x for x in (*own, *islice(self.root.glob(f"*/*/{_REPORT}"), 1)) if digest_of(x)]
        stray = [x for x in files if x.exists() and not read_result(x.parent)]
        stored, foreign = _read_plan(self._plan_file), [] if (self.root / STATE).exists() else reports
        foreign += [x for x in (*own, *copies) if not _is_free_for_report(x)]
        # A kill may leave a result's files without their verdict, but only where a plan has put them.
        planned = set(map(model_name, stored.models if stored else ()))
        foreign += [x for x in stray if x.parent in places and x.parts[len(self.root.parts)] not in planned]
        if foreign:
            raise InputError(
                f"{foreign[0]}: this is a file of yours or of another run, perhaps the official harness's, "
                f"and would be lost. {OR_OVERWRITE}"
            )
        # As with the official harness, models and selections of tasks may share a run id.
        if stored and not self._run_id and (lost := plan.left_out(stored)):
            name, model = lost[0]
            whose = f" by {model}" if model else ""
            raise other_job(self.root / _REPORT, f"predictions that are not given now, as for {name}{whose}")

    def create(self, plan: Plan, inputs: Iterable[object] = ()) -> None:
        """Create the folder for a plan. One that cannot be used without a loss is refused before any work."""
        self._refuse_losses(plan, inputs)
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
            stored = same = _read_plan(self._plan_file)
            if stored and plan.other_shards and plan.left_out(stored):  # Another model shares the run id.
                same = next((x for x in self._earlier_plans() if not plan.left_out(x)), stored)
            plan = plan.with_shards_of(same)
            if stored and not _samples(stored) <= _samples(plan):
                self._set_aside()
            self._names = task_names([*plan.tasks, *plan.other_shards])
            rows = read_rows(plan, self.results)
            report = make_report(plan, rows)
            text = [json.dumps(report, indent=4)]
            _write_lines(self.root / _REPORT, text)
            for copy in self._report_copies(row.sample.model for row in rows[:1]):
                _write_lines(copy, text)
            _write_lines(self._plan_file, [json.dumps(asdict(plan))])
            _write_lines(self.root / _VERDICTS, map(self._line, rows))
            self._update_task_folders(rows)
        return report

    def _set_aside(self) -> None:
        files = [x for x in (self.root / _REPORT, self.root / _VERDICTS, self._plan_file) if x.is_file()]
        contents = {file.name: file.read_bytes() for file in files}
        folder = self.root / STATE / "earlier" / content_key(repr(contents))[:16]
        for name, data in contents.items():
            write_atomically(folder / name, data)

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
        ours = {Path(place).parts[:2] for place in wanted}
        for file in [*self.root.glob(f"*/*/sample-*/{VERDICT}"), *self.root.glob(f"*/*/{VERDICT}")]:
            place = file.parent.relative_to(self.root)
            shown, row = read_result(file.parent), wanted.get(str(place))
            if shown and row and shown.key == row.sample.key:
                if shown == row.result:
                    del wanted[str(place)]
            # Only a copy of one of this folder's own results is ours to remove, and only for its own model.
            elif (
                shown
                and (self._overwrite or place.parts[:2] in ours)
                and self.results.folder(shown.key).exists()
            ):
                remove_result(file.parent)
                with suppress(OSError):  # A folder that is not empty stays.
                    for folder in (place, *place.parents[:-1]):
                        (self.root / folder).rmdir()
        for row in wanted.values():
            if row.result:
                self._show(row.instance_id, row.sample)


def _read_plan(file: Path) -> Plan | None:
    """Read a plan. A damaged one counts as absent and is replaced, but not a later release's."""
    with suppress(OSError, ValueError):
        return _PLAN.validate_python(parse_stored(file.read_bytes(), file))
    return None


def _samples(plan: Plan) -> set[Sample]:
    return {sample for entry in plan.tasks.values() for sample in entry.samples}


def _is_free_for_report(path: Path) -> bool:
    """Tell whether a path holds nothing, or else a report or verdicts that an evaluation wrote."""
    if not (os.path.exists(path) and path.stat().st_size):
        return True
    with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        text, field = (
            (file.readline(), "folder") if path.name == _VERDICTS else (file.read(), "by_repository")
        )
        return {"repairgym_format", field} <= set(parse_stored(text, path))
    return False


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with replacing(real_path(path)) as partial, partial.open("w", encoding="utf-8") as file:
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
    target.create(merged)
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
    duplicates = max(plan.duplicate_predictions for _, plan in plans)
    return Plan(settings, tasks, absent, tuple(sorted(unmatched)), duplicates)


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
