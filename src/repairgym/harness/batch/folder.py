"""An evaluation's folder. Its state is a plan and results by key; every other file is made from those.

Several processes may share it: each result has a lock, and so has the plan with the reports.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from repairgym.errors import InputError, SetupError
from repairgym.files import replacing
from repairgym.harness.batch.names import STATE, model_name, safe_name, task_names
from repairgym.harness.batch.plan import Plan, Sample
from repairgym.harness.batch.report import Row, make_report, read_rows
from repairgym.harness.batch.results import VERDICT, Results, copy_result, read_result, remove_result
from repairgym.store.locks import locked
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
        """Refuses a folder that cannot be used, before any work."""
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
    def writing(self) -> Iterator[None]:
        """Holds the lock on everything but the results."""
        with self.explaining_disk_errors(), locked(self.root / STATE / "lock"):
            yield

    @contextmanager
    def explaining_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"Cannot write to {self.root}: {error}. Put that right, and run the same command to resume."
            ) from error

    def report_on(self, plan: Plan) -> dict[str, Any]:
        """Makes `plan` the folder's, with the other shards that are here, and updates every file."""
        with self.writing():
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
        """Puts the files of a finished result where SWE-bench has them."""
        with self.writing():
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
                with suppress(OSError):  # Not empty.
                    for folder in (place, *place.parents[:-1]):
                        (self.root / folder).rmdir()
        for row in wanted.values():
            if row.result:
                self._show(row.instance_id, row.sample)


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
