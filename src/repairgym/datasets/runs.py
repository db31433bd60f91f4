"""Reads and writes run folders.

`run.json` says what the folder holds and with which settings. In a rollout's folder `episodes.jsonl`
only grows: a line counts once it is whole, and replaces earlier lines of the same episode.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from repairgym.datasets.outputs import OR_OVERWRITE, paths_among, refuse_inputs, remove
from repairgym.datasets.rows import Row
from repairgym.datasets.sources import anchored
from repairgym.datasets.tasks import TaskList, load_tasks, write_tasks
from repairgym.errors import InputError
from repairgym.files import write_atomically
from repairgym.store.disk import AppendLog, explaining_disk_errors, locked_for_run
from repairgym.task import Task
from repairgym.trajectory import Trajectory
from repairgym.versions import FORMAT_VERSION, FormatVersion, parse_stored, versioned

MANIFEST = "run.json"
EPISODES = "episodes.jsonl"
TASKS = "run-tasks.jsonl"
"""The name avoids `tasks.jsonl`, which a user's own file in that folder may have."""
EVALUATION_STATE = "repairgym-state"
_OWN_FILES = (EPISODES, TASKS, MANIFEST)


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
        log = AppendLog(self.path / EPISODES)
        return _parse_episode(log.line_at(episode), str(log.path))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read the episodes that `rollout` has recorded in a folder so far."""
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


def run_files(folders: Iterable[object]) -> list[Path]:
    """List what a command reads of the folders of rollouts, evaluations or training runs."""
    names = (*_OWN_FILES, EVALUATION_STATE, "verdicts.jsonl", "metrics.jsonl")
    return [folder / name for folder in paths_among(folders) for name in names]


def clear_rollout(folder: Path, inputs: Iterable[object]) -> None:
    """Remove a locked folder's run, for `--overwrite`. Other files stay."""
    refuse_inputs(files := [folder / name for name in _OWN_FILES], inputs)
    remove(files)


def resume_rollout(
    folder: Path, config: Mapping[str, Any], tasks: Sequence[Task], *, may_change: Sequence[str]
) -> dict[tuple[str, int], str]:
    """Prepare a locked folder for a rollout, and give its graded outcomes by task and sample."""
    is_foreign = not (folder / MANIFEST).exists() and any(os.path.lexists(folder / x) for x in _OWN_FILES)
    episodes = () if is_foreign else _scan(folder)
    graded = {
        (each.instance_id, each.sample): each.outcome for _, each in episodes if each.outcome != "error"
    }
    saved = (read_manifest(folder) or {}).get("config", {})
    if not graded and config.get("tasks") != saved.get("tasks"):
        refuse_inputs([folder / TASKS], [tasks])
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
    """Make a task's paths absolute and drop any login, since a run folder may be moved and shared."""
    return anchored(task.without_login(), Path.cwd())


def append_episode(folder: Path, trajectory: Trajectory) -> None:
    """Record an episode durably. The caller has locked the folder."""
    AppendLog(folder / EPISODES).append(json.dumps(trajectory.model_dump(), separators=(",", ":")))


@contextmanager
def lock_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Create the folder and keep other runs out of it. The lock ends with its process."""
    folder = Path(path).expanduser().absolute()
    with locked_for_run(folder / ".lock", path):
        yield folder


def save_config(
    folder: Path, kind: str, config: Mapping[str, Any], *, has_results: bool, may_change: Sequence[str]
) -> None:
    """Record a locked folder's settings, refusing any that its results were not made with.

    A setting that is newer than the folder is not compared, unless it is a switch or harness that is now on.
    """
    config = _portable(config, folder)
    manifest = read_manifest(folder)
    if manifest is None and has_results:
        raise InputError(f"{folder}: there are results here but no {MANIFEST}. {OR_OVERWRITE}")
    if manifest and manifest["kind"] != kind:
        raise InputError(f"{folder}: this folder holds a {manifest['kind']} run. {OR_OVERWRITE}")
    if manifest and predates_chat_formats(saved := manifest["config"]):
        # These were not choices then. They stay unrecorded, so that the next resume sets them again.
        implied = {"compact": False, "tool_calls": None if is_served_by_chat_api(saved) else "text"}
        config = config | {
            key: None for key, x in implied.items() if config.get(key, ()) == x != saved.get(key)
        }
        config.pop("template_options", None)
    if manifest and has_results:
        saved = manifest["config"]
        unbound = {
            key for key, value in config.items() if value is None or (value is True and key in may_change)
        }
        config = {key: value for key, value in config.items() if key in saved or key not in unbound}
        changes = [
            "the tasks differ" if key == "tasks" else f"`{key}` was {saved.get(key)!r} and is now {value!r}"
            for key, value in config.items()
            if key in saved or value is True or key == "harness"
            if key not in may_change and saved.get(key) != value
        ]
        if changes:
            raise InputError(
                f"{folder}: this run was started with other settings: {'; '.join(changes)}. "
                f"Resume with the settings in {MANIFEST}, or give another --out. --overwrite starts anew."
            )
    if (current := versioned({"kind": kind, "config": config})) != manifest:
        with explaining_disk_errors(folder / MANIFEST):
            write_atomically(folder / MANIFEST, json.dumps(current, indent=2) + "\n")


def predates_chat_formats(saved: Mapping[str, Any]) -> bool:
    """Whether a run's settings are from a release in which only `openai:` made native calls."""
    return "tool_calls" in saved and "template_options" not in saved


def is_served_by_chat_api(saved: Mapping[str, Any]) -> bool:
    return str(saved.get("policy")).startswith("openai:")


def _portable(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths by which stages name each other's models relative, so that the run can be moved."""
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
    """The few fields of an episode that a scan needs. Reading no others makes it many times faster."""

    repairgym_format: FormatVersion = FORMAT_VERSION
    instance_id: str
    sample: int = 0
    outcome: str
    rules_version: int = 0


def _scan(folder: Path) -> Iterator[tuple[int, _Heading | Trajectory]]:
    log = AppendLog(folder / EPISODES)
    for number, offset, line in log.lines():
        try:
            yield offset, _Heading.model_validate_json(line)
        except ValidationError:  # The line is damaged, or has a lone surrogate, which this parser refuses.
            yield offset, _parse_episode(line, f"{log.path}, line {number}")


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
