"""Making a task ready to play and to grade: its image, its reference fix and its hidden tests."""

import threading
from collections import ChainMap, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from repairgym.errors import BuildError, InputError, PatchError
from repairgym.harness.release_fix import resolve_release_fix
from repairgym.harness.test_inputs import TestInputs
from repairgym.harness.testing.services import commands_before_tests
from repairgym.images.attributes import Attributes, apply_to_checkout
from repairgym.images.baseline import Baseline, baseline_of
from repairgym.images.build import build_image
from repairgym.images.built import BuiltImage, withheld_files
from repairgym.images.published import import_image
from repairgym.languages.interface import Language
from repairgym.languages.registry import language_of, runner_for
from repairgym.languages.runner import Edited, TestRunner
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import SYMLINK, Blob, FileChange, Tree
from repairgym.patches.diff import write_diff
from repairgym.sandbox.protocol import REPO_ROOT, Backend
from repairgym.store.home import Store
from repairgym.store.image import Image
from repairgym.task import Recipe, Task

_REMEMBERED = 256


@dataclass(frozen=True, eq=False)
class PreparedTask:
    task: Task
    """With its patches and test lists filled in."""
    image: Image
    locked_recipe: Recipe
    baseline: Baseline
    reference: tuple[FileChange, ...]
    hidden_tests: tuple[FileChange, ...]
    """From `test_patch`, the `hidden_paths` that lie in the repository, and tests inside the fix's files."""
    withheld: Mapping[str, Blob]
    """The task's `hidden_paths`. Those outside the repository are absolute."""

    @property
    def test_args(self) -> tuple[str, ...]:
        return self.locked_recipe.test_args or ()

    @property
    def rebuild(self) -> tuple[str, ...]:
        """The commands that run before any tests: the recipe's `rebuild`, and then its `services`."""
        return commands_before_tests(self.locked_recipe)

    @cached_property
    def language(self) -> Language:
        return language_of(self.locked_recipe, self.baseline)

    @cached_property
    def runner(self) -> TestRunner:
        """It knows the snapshot, and nothing that is hidden."""
        return runner_for(self.locked_recipe, self.baseline)

    @cached_property
    def hidden_files(self) -> dict[str, Blob]:
        return {change.path: change.new for change in self.hidden_tests if change.new}

    @cached_property
    def listed_files(self) -> frozenset[str]:
        """The files that hold the listed tests."""
        names = self.task.fail_to_pass + self.task.pass_to_pass
        return frozenset(self.runner.protected_files(names, self.hidden_files))

    @cached_property
    def test_inputs(self) -> TestInputs:
        tests = {
            x: self.baseline[x] for x in sorted(self.listed_files) if x in self.baseline
        } | self.hidden_files
        fixed = [change.path for change in self.reference]
        return TestInputs(self.language, self.baseline, tests, self.hidden_files, fixed)

    @property
    def files_with_tests(self) -> Tree:
        return ChainMap(self.hidden_files, self.baseline)  # type: ignore[arg-type]


_prepared: OrderedDict[tuple[Store, Task], PreparedTask] = OrderedDict()
_lock = threading.Lock()


def prepare(task: Task, backend: str | Backend = "auto") -> PreparedTask:
    """Builds at first use; `backend` is only touched then."""
    _require_image(task)
    key = (Store.current(), task)
    if not (prepared := _prepared.get(key)):
        try:
            prepared = _prepare(task, backend)
        except (BuildError, InputError) as error:
            raise type(error)(f"{task.instance_id}: {error}") from error
        with _lock:
            _prepared[key] = prepared
            if len(_prepared) > _REMEMBERED:
                _prepared.popitem(last=False)
    return prepared


def _prepare(task: Task, backend: str | Backend) -> PreparedTask:
    built = (import_image if task.published_image else build_image)(task, backend)
    baseline, withheld = baseline_of(built.image), _withheld(task, built)
    # These play no part in the image, which other tasks may share.
    own = (task.recipe or Recipe()).model_dump(
        include={"test_args", "rebuild", "services"}, exclude_none=True
    )
    # Named, so that no episode has to find it again. The files that tell it may be hidden.
    language = language_of(built.recipe, Edited(baseline, {x: y for x, y in withheld.items() if x[0] != "/"}))
    recipe = built.recipe.model_copy(update={**own, "language": language.name})
    if task.release_fix and task.patch is None:
        resolved = resolve_release_fix(task.release_fix, built.image, recipe.test_args or (), backend)
        task = task.model_copy(update=dict(resolved))
        if stray := task.stray_marks:
            raise InputError(
                f"`security_tests` has {stray[0]}, which `release_fix` does not give. Correct it."
            )

    attributes = Attributes(baseline)

    def changes(column: str, patch: str | None) -> tuple[FileChange, ...]:
        try:
            found = apply_to_checkout(patch or "", baseline).changes
        except PatchError as error:
            raise InputError(f"`{column}` does not apply to the snapshot. {error}") from error
        # A patch holds a new file as git stores it, and tests expect it as git checks it out.
        return tuple(
            replace(x, new=attributes.checked_out(x.path, x.new)) if x.new and not x.old else x for x in found
        )

    hidden = {x: FileChange(x, baseline.get(x), blob) for x, blob in withheld.items() if x[0] != "/"}
    hidden |= {change.path: change for change in changes("test_patch", task.test_patch)}
    reference = changes("patch", task.patch)
    hidden |= {x.path: tests for x in reference if (tests := _tests_inside(language, x, hidden.get(x.path)))}
    return PreparedTask(task, built.image, recipe, baseline, reference, tuple(hidden.values()), withheld)


def _tests_inside(language: Language, fix: FileChange, hidden: FileChange | None) -> FileChange | None:
    """Published sets part fix from tests by file, so tests inside a source file come with the fix."""
    if not fix.new or fix.new.mode == SYMLINK or language.is_test(fix.path):
        return None
    old = fix.old.data if fix.old else b""
    tested = language.with_tests_of(fix.path, old, fix.new.data)
    if tested is None or tested == old:
        return None
    if hidden:
        try:
            [both] = apply_patch(write_diff([hidden]), {fix.path: fix.new}).changes
        except PatchError:
            return None
        if not (hidden.new and both.new):
            return None
        tested = language.with_tests_of(fix.path, hidden.new.data, both.new.data)
    return None if tested is None else FileChange(fix.path, fix.old, Blob(tested, fix.new.mode))


def _withheld(task: Task, built: BuiltImage) -> dict[str, Blob]:
    files = {
        x.removeprefix(f"{REPO_ROOT}/"): blob for x, blob in withheld_files(Store.current(), built).items()
    }
    if task.expected_results:  # R2E-Gym keeps its tests outside the repository, and runs them inside.
        files |= {path[1:]: blob for path, blob in files.items() if path.startswith("/r2e_tests/")}
    return files


def _require_image(task: Task) -> None:
    if task.similarity_only:
        raise InputError(
            f"{task.instance_id}: this task is similarity-only: it has no tests and no image. "
            "Play it in repairgym/Patch-v0."
        )


def require_tests(task: Task) -> None:
    _require_image(task)
    if not (task.fail_to_pass or task.expected_results or (task.release_fix and task.patch is None)):
        raise InputError(
            f"{task.instance_id}: FAIL_TO_PASS is empty. Run `repairgym validate` to fill it in."
        )
    if task.fail_to_pass and (stray := task.stray_marks):
        raise InputError(
            f"{task.instance_id}: `security_tests` has {stray[0]}, which no test list has. "
            "Run `repairgym validate` to complete the lists."
        )
