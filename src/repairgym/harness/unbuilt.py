"""A similarity-only task, ready to play from its row alone: with no clone, image or sandbox."""

from dataclasses import dataclass

from repairgym.errors import InputError, PatchError
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import Blob, FileChange, Tree
from repairgym.task import Task


@dataclass(frozen=True)
class UnbuiltTask:
    task: Task
    baseline: Tree
    """The task's `context_files`."""
    reference: tuple[FileChange, ...]


def unbuilt(task: Task) -> UnbuiltTask:
    files = {file.path: Blob(file.text.encode(errors="replace")) for file in task.context_files}
    try:
        return UnbuiltTask(task, files, apply_patch(task.patch or "", files).changes)
    except PatchError as error:
        raise InputError(f"{task.instance_id}: `patch` does not apply to `context_files`. {error}") from error
