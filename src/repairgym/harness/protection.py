"""Which of a patch's edits are graded: tests, hooks and runner settings come from the task."""

from collections.abc import Sequence

from repairgym.harness.prepare import PreparedTask
from repairgym.languages.python import conventions
from repairgym.languages.python.pytest_runner import file_of
from repairgym.patches.changes import SYMLINK, Blob, FileChange


def files_to_grade(
    prepared: PreparedTask, changes: Sequence[FileChange]
) -> tuple[dict[str, Blob | None], tuple[str, ...]]:
    """The files to put into the fresh sandbox (None deletes one), and the paths whose edits were dropped."""
    task = prepared.task
    reference = {change.path: change.new for change in prepared.reference}
    target_files = set(map(file_of, (*task.fail_to_pass, *task.pass_to_pass)))

    def is_the_tasks(path: str) -> bool:
        # What the fix edits is source, whatever its folder is called; and source may hold doctests.
        return conventions.is_hook(path) or (
            conventions.is_test(path) and (path not in reference or path in target_files)
        )

    given = {change.path: change.new for change in prepared.hidden_tests}
    # Hooks that came with the fix support its tests, unless they are all there is to the fix.
    if not all(map(is_the_tasks, reference)):
        given = {path: blob for path, blob in reference.items() if is_the_tasks(path)} | given
    needed_folders = {path[:at] for path in (*given, *target_files) for at, x in enumerate(path) if x == "/"}

    def is_graded(change: FileChange) -> bool:
        path = change.path
        if path in given or any(path.startswith(f"{name}/") for name in given):
            return False
        if path in reference and reference[path] == change.new:
            return True
        if is_the_tasks(path) or (path in needed_folders and change.new):
            return False
        if conventions.holds_runner_settings(path):
            allowed = [_settings(path, blob) for blob in (change.old, reference.get(path, change.old))]
            return _settings(path, change.new) in allowed
        return True

    graded = {change.path: change.new for change in changes if is_graded(change)}
    files = graded | given
    return files, tuple(c.path for c in changes if c.path not in files or files[c.path] != c.new)


def _settings(path: str, blob: Blob | None) -> object:
    if blob and blob.mode == SYMLINK:  # It could lead to settings anywhere.
        return blob
    return conventions.runner_settings(path, blob.data if blob else b"")
