"""Which of a patch's edits are graded: tests, hooks and runner settings come from the task."""

from collections.abc import Sequence
from dataclasses import dataclass

from repairgym.errors import PatchError
from repairgym.harness.prepare import PreparedTask
from repairgym.languages.python import conventions
from repairgym.languages.python.test_names import files_of
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import SYMLINK, Blob, FileChange
from repairgym.patches.diff import write_diff


@dataclass(frozen=True)
class GradedFiles:
    """What to put into the fresh sandbox. None deletes a file."""

    with_tests: dict[str, Blob | None]
    for_script: dict[str, Blob | None]
    """Without `test_patch`, which an eval script applies itself."""
    dropped: tuple[str, ...]
    """The paths whose edits were left out."""


def files_to_grade(prepared: PreparedTask, changes: Sequence[FileChange]) -> GradedFiles:
    task = prepared.task
    reference = {change.path: change.new for change in prepared.reference}
    targets = [x for x in task.fail_to_pass + task.pass_to_pass if not conventions.is_doctest_in_source(x)]
    test_files = set(files_of(targets, prepared.hidden_files, prepared.baseline))

    def is_the_tasks(path: str) -> bool:
        if conventions.is_hook(path):
            return True
        if path in reference:  # What the fix edits is source, unless it is plainly a file of tests.
            return path in test_files and conventions.is_test(path)
        is_an_old_test = path in prepared.baseline and conventions.is_named_like_a_test(path)
        return path in test_files or is_an_old_test or path.startswith(prepared.test_folders)

    # Hooks that came with the fix support its tests, unless they are all there is to the fix.
    hooks = {path: blob for path, blob in reference.items() if is_the_tasks(path)}
    support = {**prepared.withheld, **(hooks if len(hooks) < len(reference) else {})}
    given = support | {change.path: change.new for change in prepared.hidden_tests}
    needed_folders = {path[:at] for path in (*given, *test_files) for at, x in enumerate(path) if x == "/"}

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
    # Where hidden tests go into a source file, they go into the agent's version of it.
    edited = {change.path: change.new for change in changes if not is_the_tasks(change.path)}
    merged = {
        hidden.path: blob
        for hidden in prepared.hidden_tests
        if not conventions.holds_runner_settings(hidden.path)
        and (blob := _merged(hidden, edited.get(hidden.path)))
    }
    files = graded | given | merged
    kept = graded.keys() | merged.keys()
    dropped = tuple(c.path for c in changes if c.path not in kept and files.get(c.path, c.old) != c.new)
    return GradedFiles(files, graded | support | {path: edited[path] for path in merged}, dropped)


def _merged(hidden: FileChange, edited: Blob | None) -> Blob | None:
    if not (hidden.old and edited):
        return None
    try:
        [change] = apply_patch(write_diff([hidden]), {hidden.path: edited}).changes
    except PatchError:
        return None
    return change.new


def _settings(path: str, blob: Blob | None) -> object:
    if blob and blob.mode == SYMLINK:  # It could lead to settings anywhere.
        return blob
    return conventions.runner_settings(path, blob.data if blob else b"")
