"""Run folders.

`run.json` says what the folder holds and with which settings. In a rollout's folder `episodes.jsonl`
only grows: a line counts once it is whole, and replaces earlier lines of the same episode.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from repairgym.datasets.rows import Row
from repairgym.datasets.sources import anchored
from repairgym.datasets.tasks import TaskList, load_tasks, write_tasks
from repairgym.errors import InputError, RepairGymError
from repairgym.files import write_atomically
from repairgym.task import Task
from repairgym.trajectory import Trajectory
from repairgym.versions import FORMAT_VERSION, FormatVersion, parse_stored, versioned

MANIFEST = "run.json"
EPISODES = "episodes.jsonl"
TASKS = "run-tasks.jsonl"
"""Not `tasks.jsonl`, which is what a user's own file in that folder would be called."""
_LOGIN = re.compile(r"(?i)(?<=://)(?<!ssh://)[^/]*@|(?<=ssh://)[^/]*:[^/]*@")
"""In an address. A user's name for SSH is no secret, and the address needs it."""


@dataclass(frozen=True)
class Run:
    """A rollout's trajectories, by task and then by sample. Those in a folder are read as they are needed."""

    config: Mapping[str, Any] = field(repr=False)
    path: Path | None
    _episodes: Sequence[Trajectory | int] = field(repr=False)
    """Each episode, or where its line starts."""
    _tasks: TaskList | None = field(default=None, repr=False)

    @cached_property
    def tasks(self) -> TaskList:
        """The tasks that were played, with their reference fixes."""
        if self.path and (self.path / TASKS).exists() and self.config.get("tasks"):
            return load_tasks(self.path / TASKS)
        return self._tasks or TaskList()

    def __len__(self) -> int:
        return len(self._episodes)

    def __iter__(self) -> Iterator[Trajectory]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Trajectory:
        episode = self._episodes[index]
        if isinstance(episode, Trajectory):
            return episode
        assert self.path
        with open(self.path / EPISODES, "rb") as file:
            file.seek(episode)
            return _parse_episode(file.readline(), file.name)


def load_run(path: str | os.PathLike[str]) -> Run:
    """The episodes that `rollout` has recorded in a folder so far."""
    folder = Path(path).expanduser().absolute()
    manifest = read_manifest(folder)
    if manifest is None:
        raise InputError(f"{path}: there is no run here. Give the --out folder of `repairgym rollout`.")
    if manifest["kind"] != "rollout":
        raise InputError(
            f"{path}: this is a {manifest['kind']} run. Give the --out folder of `repairgym rollout`."
        )
    offsets = {(episode.instance_id, episode.sample): offset for offset, episode in _scan(folder)}
    rank = {instance_id: index for index, instance_id in enumerate(manifest["config"].get("tasks", ()))}
    order = sorted(offsets, key=lambda key: (rank.get(key[0], len(rank)), key))
    return Run(manifest["config"], folder, [offsets[key] for key in order])


def resume_rollout(
    folder: Path, config: Mapping[str, Any], tasks: Sequence[Task], *, may_change: Sequence[str]
) -> dict[tuple[str, int], str]:
    """Ready a locked folder. Gives, by task and sample, the outcomes that need no further try."""
    is_foreign = (folder / EPISODES).exists() and not (folder / MANIFEST).exists()
    episodes = () if is_foreign else _scan(folder)
    graded = {
        (each.instance_id, each.sample): each.outcome for _, each in episodes if each.outcome != "error"
    }
    saved = (read_manifest(folder) or {}).get("config", {})
    if config.get("samples", 0) > saved.get("samples", 0):  # No sample depends on how many follow it.
        may_change = [*may_change, "samples"]
    save_config(folder, "rollout", config, has_results=is_foreign or bool(graded), may_change=may_change)
    if not graded:
        # Errors alone do not bind a folder to the settings that may have caused them.
        (folder / EPISODES).unlink(missing_ok=True)
    if not (graded and (folder / TASKS).exists()):
        write_tasks(map(_as_stored, tasks), folder / TASKS)
    return graded


def passes_before(folder: Path, rules_version: int) -> Run:
    """Give the resolved episodes that were graded under earlier rules."""
    latest = {(episode.instance_id, episode.sample): (offset, episode) for offset, episode in _scan(folder)}
    stale = [at for at, x in latest.values() if x.outcome == "resolved" and x.rules_version < rules_version]
    return Run({}, folder, stale)


def fill_in_tasks(folder: Path, filled: Task) -> None:
    """Put a task with its reference fix in place of the row that only pointed to it."""
    stored, filled = load_tasks(folder / TASKS), _as_stored(filled)
    write_tasks((filled if x.instance_id == filled.instance_id else x for x in stored), folder / TASKS)


def _as_stored(task: Task) -> Task:
    """A run folder is moved and handed on, so a path in it is absolute and an address has no login."""
    if task.source and _LOGIN.search(task.source):
        return task.model_copy(update={"source": _LOGIN.sub("", task.source)})
    return anchored(task, Path.cwd())


def append_episode(folder: Path, trajectory: Trajectory) -> None:
    """Record an episode durably. The caller has locked the folder."""
    line = json.dumps(trajectory.model_dump(), separators=(",", ":")).encode() + b"\n"
    with _explaining_disk_errors(folder / EPISODES), open(folder / EPISODES, "a+b") as file:
        _end_last_line(file)
        file.write(line)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _explaining_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RepairGymError(f"{path}: {error.strerror}. Put that right and run again to resume.") from error


@contextmanager
def lock_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Create the folder and keep other runs out of it. The lock ends with its process."""
    folder = Path(path).expanduser().absolute()
    lock = FileLock(folder / ".lock", thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{path}: another run is writing here. Wait for it, or give another --out."
        ) from None
    except OSError as error:
        raise InputError(f"{path}: cannot write a run here ({error.strerror}). Give another --out.") from None
    try:
        yield folder
    finally:
        lock.release()


def save_config(
    folder: Path, kind: str, config: Mapping[str, Any], *, has_results: bool, may_change: Sequence[str]
) -> None:
    """Record a locked folder's settings, refusing any that its results were not made with."""
    config = _portable(config, folder)
    manifest = read_manifest(folder)
    if manifest is None and has_results:
        raise InputError(f"{folder}: there are results here but no {MANIFEST}. Give another --out.")
    if manifest and manifest["kind"] != kind:
        raise InputError(f"{folder}: this folder holds a {manifest['kind']} run. Give another --out.")
    if manifest and "full_suite" in config:  # Format 1 runs may lack it, and then ran without.
        manifest["config"].setdefault("full_suite", None)
    if manifest and has_results:
        saved = manifest["config"]
        changes = [
            "the tasks differ" if key == "tasks" else f"`{key}` was {saved[key]!r} and is now {value!r}"
            for key, value in config.items()
            if key in saved and key not in may_change and saved[key] != value
        ]
        if changes:
            raise InputError(
                f"{folder}: this run was started with other settings: {'; '.join(changes)}. "
                f"Resume with the settings in {MANIFEST}, or give another --out."
            )
    if (current := versioned({"kind": kind, "config": config})) != manifest:
        with _explaining_disk_errors(folder / MANIFEST):
            write_atomically(folder / MANIFEST, json.dumps(current, indent=2) + "\n")


def _portable(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Stages name each other's models. Relative to the staged run's folder, those names survive a move."""
    text = json.dumps(config)
    for parent in reversed(folder.parents[:2]):
        if (parent / MANIFEST).exists():
            text = text.replace(json.dumps(f"{parent}/")[1:-1], "")
    return dict(json.loads(text))


def read_manifest(folder: Path) -> dict[str, Any] | None:
    path = folder / MANIFEST
    try:
        manifest = parse_stored(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Restore it, or give another folder.") from None
    match manifest:
        case {"repairgym_format": _, "kind": str(), "config": dict()}:
            return dict(manifest)
    raise InputError(f"{path}: repairgym did not write this file. Give another folder.")


class _Heading(BaseModel):
    """Enough of an episode to place it. Reading no more makes a scan many times faster."""

    repairgym_format: FormatVersion = FORMAT_VERSION
    instance_id: str
    sample: int = 0
    outcome: str
    rules_version: int = 0


def _scan(folder: Path) -> Iterator[tuple[int, _Heading | Trajectory]]:
    path, offset = folder / EPISODES, 0
    if not path.exists():
        return
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip() and not _is_torn(line):
                try:
                    yield offset, _Heading.model_validate_json(line)
                except ValidationError:  # Damage, or only a lone surrogate, which this parser refuses.
                    yield offset, _parse_episode(line, f"{path}, line {number}")
            offset += len(line)


def _parse_episode(line: bytes, place: str) -> Trajectory:
    try:
        fields = parse_stored(line, place)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        if b"}\r{" in line:
            raise InputError(f"{place}: its lines end in carriage returns. Save it with Unix line ends.")
        raise InputError(f"{place}: this line is damaged. Remove it; resuming the run plays it again.")
    try:
        return Trajectory.model_validate(fields)
    except ValidationError as error:
        raise Row(place, fields).invalid(error) from None


def _is_torn(line: bytes) -> bool:
    """A writer is still at it, or was killed. An editor that drops the last newline leaves whole JSON."""
    if line.endswith(b"\n") or b"\r" in line:  # No writer of ours puts out a carriage return.
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


def _end_last_line(file: BinaryIO) -> None:
    """Cut it off if it is torn, and otherwise give it the newline that it lacks."""
    size = end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - 4096))
        kept = file.read(end - start).rfind(b"\n") + 1
        end = start + kept
        if kept:
            break
    if end < size:
        file.seek(end)
        if _is_torn(file.read()):
            file.truncate(end)
        else:
            file.write(b"\n")
