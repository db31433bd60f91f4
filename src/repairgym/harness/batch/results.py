"""An evaluation's results: each under its key, with the files that SWE-bench writes for a task."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from repairgym.files import replacing, write_atomically
from repairgym.harness.batch.plan import Key
from repairgym.store.locks import locked
from repairgym.task import Task
from repairgym.verdict import Outcome, Verdict
from repairgym.versions import FORMAT_VERSION, FormatVersion, parse_stored, versioned

VERDICT = "verdict.json"
"""Written last and removed first, so the files beside it are whole and are its own."""
_LOG = "test_output.txt"
_FILES = ("patch.diff", "report.json", "tests.json", _LOG, "run_instance.log")


@dataclass(frozen=True, slots=True)
class Result:
    """A verdict without its bulk, or the error that stood in its way."""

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
    """A damaged result counts as absent, and is graded again."""
    try:
        return _RESULT.validate_python(parse_stored((folder / VERDICT).read_bytes(), folder / VERDICT))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None


def copy_result(source: Path, target: Path) -> None:
    if (result := read_result(source)) is None or result == read_result(target):
        return
    remove_result(target)
    for name in (*_FILES, VERDICT):
        if (source / name).exists():
            with replacing(target / name) as partial:
                try:
                    os.link(source / name, partial)
                except OSError:  # Another file system, or one without links.
                    partial.write_bytes((source / name).read_bytes())


def remove_result(folder: Path) -> None:
    for name in (VERDICT, *_FILES):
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
        """Keeps other processes from grading the same thing. Without `wait`, may raise BlockingIOError."""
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
        """As in SWE-bench there is no report.json, whose `resolved: false` would blame the patch."""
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
    # Those of the full suite, or of a set that has no such lists.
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
