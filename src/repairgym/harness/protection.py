"""Decides which of a patch's edits are graded. Tests, hooks and runner settings come from the task."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from repairgym.errors import PatchError
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.test_inputs import TestInputs
from repairgym.harness.testing.running import Files
from repairgym.languages.interface import Language
from repairgym.languages.syntax import has_grammar
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import SYMLINK, Blob, FileChange
from repairgym.patches.diff import write_diff


@dataclass(frozen=True)
class GradedFiles:
    """The files to put into a fresh sandbox for grading. None deletes a file."""

    with_tests: dict[str, Blob | None]
    for_script: dict[str, Blob | None]
    """The same files without `test_patch`, which an eval script applies itself."""
    dropped: tuple[str, ...]
    """The paths whose edits were left out."""
    given: tuple[str, ...] = ()
    """The paths that come from the task."""
    after_script: dict[str, Blob] = field(default_factory=dict)
    """Controls, which replace the hidden tests that an eval script has applied."""

    @property
    def guarded(self) -> tuple[str, ...]:
        """The task's files whose content gives an answer away: its data, and in a control its code too."""
        there = (path for path in self.given if self.with_tests.get(path))
        return tuple(dict.fromkeys(x for x in there if self.after_script or not has_grammar(x)))


@dataclass(frozen=True, eq=False)
class EditRule:
    """Tells a patch's edits to source from its edits to tests, hooks and runner settings.

    Grading knows the listed tests and the reference fix. At test time the same rule works without them.
    """

    inputs: TestInputs
    listed_files: Collection[str] = ()
    reference: Files = field(default_factory=dict)

    def belongs_to_task(self, path: str) -> bool:
        """Tell whether the file is graded as the task has it, whatever a patch does to it."""
        language = self.inputs.language
        if language.is_hook(path):
            return True
        if path in self.reference:  # What the fix edits is source, unless it plainly belongs to the tests.
            return (path in self.listed_files and language.is_test(path)) or self.inputs.is_golden(path)
        return path in self.listed_files or self.inputs.holds(path)

    def graded(self, changes: Sequence[FileChange], given: Collection[str] = ()) -> dict[str, Blob | None]:
        """Give the files of those `changes` that count. Tests inside them are as the task has them.

        `given` are the paths that the task itself will write.
        """
        language, reference = self.inputs.language, self.reference
        needed = (*given, *self.listed_files)
        folders = {path[:at] for path in needed for at, x in enumerate(path) if x == "/"}

        def is_graded(change: FileChange) -> bool:
            path = change.path
            if path in given or any(path.startswith(f"{name}/") for name in given):
                return False
            if path in reference and reference[path] == change.new:
                return True
            if self.belongs_to_task(path) or (path in folders and change.new):
                return False
            if language.holds_runner_settings(path):
                versions = (change.old, reference.get(path, change.old))
                allowed = [_settings(language, path, blob) for blob in versions]
                return _settings(language, path, change.new) in allowed
            return True

        def with_own_tests(change: FileChange) -> Blob | None:
            tested = reference.get(change.path) or change.old or Blob(b"")
            return change.new and (_with_tests_of(language, change.path, change.new, tested) or change.new)

        return {change.path: with_own_tests(change) for change in changes if is_graded(change)}


def files_to_grade(prepared: PreparedTask, changes: Sequence[FileChange]) -> GradedFiles:
    """Join the `changes` that count with the task's hidden tests and their support."""
    language, reference = prepared.language, {change.path: change.new for change in prepared.reference}
    rule = EditRule(prepared.test_inputs, prepared.listed_files, reference)
    # Hooks that came with the fix support its tests, unless they are all there is to the fix.
    hooks = {path: blob for path, blob in reference.items() if rule.belongs_to_task(path)}
    support = {**prepared.withheld, **(hooks if len(hooks) < len(reference) else {})}
    given = support | {change.path: change.new for change in prepared.hidden_tests}
    graded = rule.graded(changes, given)
    # Where hidden tests go into a source file, they go into the agent's version of it.
    edited = {change.path: change.new for change in changes if not rule.belongs_to_task(change.path)}
    merged = {
        hidden.path: blob
        for hidden in prepared.hidden_tests
        if (blob := _merged(language, hidden, edited.get(hidden.path)))
        and _steers_as_given(language, hidden, blob, reference.get(hidden.path))
    }
    files = graded | given | merged
    files |= _registrations(prepared, files, given)
    kept = graded.keys() | merged.keys()
    dropped = tuple(c.path for c in changes if c.path not in kept and files.get(c.path, c.old) != c.new)
    return GradedFiles(files, graded | support | {path: edited[path] for path in merged}, dropped, (*given,))


def _steers_as_given(language: Language, hidden: FileChange, merged: Blob, fixed: Blob | None) -> bool:
    """Tell whether the runner settings in `merged` are the hidden tests', alone or with the fix."""
    if not language.holds_runner_settings(hidden.path):
        return True
    allowed = (hidden.new, _merged(language, hidden, fixed) or hidden.new)
    return _settings(language, hidden.path, merged) in [_settings(language, hidden.path, x) for x in allowed]


def _registrations(prepared: PreparedTask, files: Files, given: Files) -> dict[str, Blob]:
    """Give the build files with the fix's lines that name a new hidden test, which no agent could know."""
    language, found = prepared.language, {}
    new_tests = [change.path for change in prepared.hidden_tests if not change.old]
    for fix in prepared.reference:
        if fix.path in given or not (fix.old and fix.new and new_tests):
            continue
        data = language.with_registered(fix.path, fix.old.data, fix.new.data, new_tests)
        if data == fix.old.data:
            continue
        own, registered = files.get(fix.path), Blob(data, fix.old.mode)
        if _settings(language, fix.path, own) != _settings(language, fix.path, fix.new):
            found[fix.path] = _merged(language, FileChange(fix.path, fix.old, registered), own) or registered
    return found


def _with_tests_of(language: Language, path: str, edited: Blob, tested: Blob) -> Blob | None:
    if SYMLINK in (edited.mode, tested.mode):
        return None
    data = language.with_tests_of(path, edited.data, tested.data)
    return None if data is None else Blob(data, edited.mode)


def _merged(language: Language, hidden: FileChange, edited: Blob | None) -> Blob | None:
    """Put the hidden tests' change into the patch's version of the same file, if it fits."""
    if edited and hidden.new and (blob := _with_tests_of(language, hidden.path, edited, hidden.new)):
        return blob
    if not (hidden.old and edited):
        return None
    try:
        [change] = apply_patch(write_diff([hidden]), {hidden.path: edited}).changes
    except PatchError:
        return None
    return change.new


def _settings(language: Language, path: str, blob: Blob | None) -> object:
    if blob and blob.mode == SYMLINK:  # It could lead to settings anywhere.
        return blob
    return language.runner_settings(path, blob.data if blob else b"")
