"""Makes a task ready to play and to grade: its identity, image, reference fix and hidden tests."""

import datetime
import json
import logging
import os
import threading
from collections import ChainMap, OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import BaseModel

from repairgym.datasets.tasks import plain_value
from repairgym.errors import BuildError, InputError, PatchError, RepairGymError
from repairgym.files import content_key
from repairgym.harness.test_inputs import TestInputs
from repairgym.harness.testing.running import Suite, SuiteJob, TestExecutor, as_script
from repairgym.harness.testing.services import commands_before_tests
from repairgym.images.build import build_image, builder_on, read_release
from repairgym.images.built import BuiltImage, withheld_files
from repairgym.images.git import FULL_COMMIT_ID, Attributes, apply_to_checkout, commit_id
from repairgym.images.published import import_image
from repairgym.images.snapshot import Baseline, baseline_of
from repairgym.languages.interface import Language
from repairgym.languages.registry import language_of, runner_for
from repairgym.languages.runner import Edited, TestRunner
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import SYMLINK, Blob, FileChange, Tree
from repairgym.patches.diff import write_diff
from repairgym.runs.driver import retrying
from repairgym.sandbox.protocol import REPO_ROOT, Backend, Limits
from repairgym.store.home import Store
from repairgym.store.layers import Image, StoreDamaged
from repairgym.task import MEASURED_COLUMNS, Recipe, ReleaseFix, Splice, Task

log = logging.getLogger(__name__)

_REMEMBERED = 256
_prepared: "OrderedDict[tuple[Store, Task], PreparedTask]" = OrderedDict()
_lock = threading.Lock()
_latest_release: dict[str, Tree] = {}
_release_lock = threading.Lock()

retrying_after_damage = retrying(lambda error: isinstance(error, StoreDamaged), tries=4)
"""Each try removes or restores the damage that it meets, and the next builds what is then missing."""


def task_key(task: Task) -> str:
    """Hash what makes two rows the same task, for everything that resumes.

    Stored folders hold this key, so it leaves out defaults: a column that a release adds changes no key.
    """
    row = task.model_dump(exclude={*MEASURED_COLUMNS, "repairgym_format"}, exclude_defaults=True)
    if task.harbor:  # The digest names its files, wherever they lie.
        del row["harbor"]["path"]
    if task.base_commit and os.path.isdir(task.location):
        with suppress(RepairGymError):  # The build says what is wrong.
            row["base_commit"] = commit_id(task.location, task.base_commit)  # A branch moves.
    # A commit's id names the same files in every clone, wherever a machine keeps it.
    if FULL_COMMIT_ID.fullmatch(row.get("base_commit", "")) and not task.location.startswith("pypi:"):
        row.pop("source", None)
    return content_key(json.loads(json.dumps(row, default=plain_value)))


def image_affinity_key(task: Task) -> tuple[str, str]:
    """Give a key that is equal for tasks whose images are the same, or differ only by a thin layer."""
    if task.harbor:
        return (task.harbor.digest, "")
    return (task.published_image, "") if task.published_image else (task.location, task.base_commit)


@dataclass(frozen=True)
class SimilarityOnlyTask:
    """A task that is ready to play from its row alone, with no clone, image or sandbox."""

    task: Task
    baseline: Tree
    """The task's `context_files`."""
    reference: tuple[FileChange, ...]


def prepare_similarity_only(task: Task) -> SimilarityOnlyTask:
    """Make a similarity-only task ready to play from its `context_files`."""
    files = {file.path: Blob(file.text.encode(errors="replace")) for file in task.context_files}
    try:
        return SimilarityOnlyTask(task, files, apply_patch(task.patch or "", files).changes)
    except PatchError as error:
        raise InputError(f"{task.instance_id}: `patch` does not apply to `context_files`. {error}") from error


@dataclass(frozen=True, eq=False)
class PreparedTask:
    """A task with its image built, and its reference fix and hidden tests applied to the snapshot."""

    task: Task
    """The task, with its patches and test lists filled in."""
    image: Image
    locked_recipe: Recipe
    baseline: Baseline
    reference: tuple[FileChange, ...]
    hidden_tests: tuple[FileChange, ...]
    """From `test_patch`, the `hidden_paths` that lie in the repository, and tests inside the fix's files."""
    withheld: Mapping[str, Blob]
    """The task's `hidden_paths`. Those outside the repository are absolute."""
    own_day: datetime.date | None = None
    """The commit's day, if it shares the lock of an earlier one."""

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
        """The project's test runner. It knows the snapshot, and nothing that is hidden."""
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


def prepare(task: Task, backend: str | Backend = "auto") -> PreparedTask:
    """Prepare a task, and remember it.

    The image is built at first use, or again if a layer is lost. Only then is `backend` touched.
    """
    _require_image(task)
    key = (store := Store.current(), task)
    prepared = _prepared.get(key)
    is_readable = prepared and all(file.exists() for file in prepared.baseline.layer_files)
    if not (prepared and is_readable and store.has_layers(prepared.image.layers)):
        try:
            prepared = _prepare(task, backend)
        except (BuildError, InputError) as error:
            raise type(error)(f"{task.instance_id}: {error}") from error
        with _lock:
            _prepared[key] = prepared
            if len(_prepared) > _REMEMBERED:
                _prepared.popitem(last=False)
    return prepared


@retrying_after_damage
def _prepare(task: Task, backend: str | Backend) -> PreparedTask:
    built = (import_image if task.published_image else build_image)(task, backend)
    baseline, withheld = baseline_of(built.image), _withheld(task, built)
    # These play no part in the image, which other tasks may share.
    own = (task.recipe or Recipe()).model_dump(
        include={"test_args", "rebuild", "services"}, exclude_none=True
    )
    # The recipe names the language, so no episode has to detect it from files that may be hidden.
    language = language_of(built.recipe, Edited(baseline, {x: y for x, y in withheld.items() if x[0] != "/"}))
    recipe = built.recipe.model_copy(update={**own, "language": language.name})
    if task.release_fix and task.patch is None:
        resolved = _resolve_release_fix(task.release_fix, built.image, recipe, backend)
        task = task.model_copy(update=dict(resolved))
        if stray := task.unlisted_security_tests:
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
    test_changes = tuple(hidden.values())
    return PreparedTask(task, built.image, recipe, baseline, reference, test_changes, withheld, built.own_day)


def with_recipe(task: Task, **fields: object) -> Task:
    """Set those fields of the task's recipe that are given a value."""
    if not (given := {name: value for name, value in fields.items() if value}):
        return task
    return task.model_copy(update={"recipe": (task.recipe or Recipe()).model_copy(update=given)})


def on_its_own_day(prepared: PreparedTask, backend: str | Backend) -> PreparedTask | None:
    """Prepare a task that does not work under a shared lock again, with the dependencies of its own day.

    Its bug or its tests may need a release from between the two days. Returns None if no version changes.
    """
    if not prepared.own_day:
        return None
    dated = prepare(with_recipe(prepared.task, date=prepared.own_day), backend)
    return dated if dated.locked_recipe.dependencies != prepared.locked_recipe.dependencies else None


def _tests_inside(language: Language, fix: FileChange, hidden: FileChange | None) -> FileChange | None:
    """Take the tests out of a source file of the fix, as a change that adds only them.

    Published sets part fix from tests by file, so tests inside a source file come with the fix.
    """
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
    if task.harbor:
        raise InputError(
            f"{task.instance_id}: this is a Harbor task, which has no repository, patches or test lists. "
            "Play it in repairgym/Repair-v0, or give it to `rollout`, `train`, `build` or `validate`."
        )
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
    if task.fail_to_pass and (stray := task.unlisted_security_tests):
        raise InputError(
            f"{task.instance_id}: `security_tests` has {stray[0]}, which no test list has. "
            "Run `repairgym validate` to complete the lists."
        )


class _ReleaseColumns(BaseModel):
    """The task's columns that a `release_fix` stands for."""

    patch: str
    test_patch: str
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]


def _resolve_release_fix(
    pointer: ReleaseFix, image: Image, recipe: Recipe, backend: str | Backend
) -> _ReleaseColumns:
    """Turn a pointer into a later release into patches, and find the test lists by running the tests."""
    args, commands = recipe.test_args or (), commands_before_tests(recipe)

    def make() -> _ReleaseColumns:
        old, new = baseline_of(image), _release_files(pointer.source, backend)
        fix, tests = _spliced(pointer.fix, old, new), _spliced(pointer.tests, old, new)
        log.info("Running the hidden tests before and after the fix")
        executor = TestExecutor(image, backend, Limits(), cache=False)
        suite = Suite(pointer.test_files, args=args, set_up=as_script(commands))
        runner, given = runner_for(recipe, old).plain(), [change.path for change in tests]
        before, after = (
            executor.run(SuiteJob({change.path: change.new for change in changes}, suite, runner, given))
            for changes in (tests, tests + fix)
        )
        passing = [name for name, result in after.tests.items() if result.passed]
        fixed = tuple(name for name in passing if not before.result_of(name).passed)
        broken = [name for name, x in before.tests.items() if x.passed and not after.result_of(name).passed]
        if len(fixed) != pointer.failing or broken:
            raise BuildError(
                f"The fix should turn {pointer.failing} tests to passing and break none, but turns "
                f"{len(fixed)} and breaks {len(broken)}. Check `release_fix`. The last run ended:\n"
                + after.ending
            )
        kept = tuple(name for name in passing if name not in fixed)
        return _ReleaseColumns(
            patch=write_diff(fix), test_patch=write_diff(tests), fail_to_pass=fixed, pass_to_pass=kept
        )

    key = content_key(pointer.model_dump(), args, *commands)
    return Store.current().once(f"results/{image.id}/fixes", key, _ReleaseColumns, make)


def _release_files(source: str, backend: str | Backend) -> Tree:
    """Read a release's files. The latest release is remembered, since its tasks come together."""
    with _release_lock:
        if source not in _latest_release:
            _latest_release.clear()
            with builder_on(backend) as builder:
                _latest_release[source] = read_release(builder, source).files
        return _latest_release[source]


def _spliced(splices: Sequence[Splice], old: Tree, new: Tree) -> list[FileChange]:
    changes = []
    for path in dict.fromkeys(splice.path for splice in splices):
        if path not in new:
            raise BuildError(f"The later release has no file {path}. Correct `release_fix`.")
        lines, later = _lines(old.get(path, Blob(b""))), _lines(new[path])
        # Splicing from the end keeps the earlier ranges where they are.
        for splice in sorted(
            (x for x in splices if x.path == path), key=lambda x: (x.old, x.new), reverse=True
        ):
            lines[slice(*splice.old)] = later[slice(*splice.new)]
        changes.append(FileChange(path, old.get(path), Blob(b"".join(lines), old.get(path, new[path]).mode)))
    return changes


def _lines(blob: Blob) -> list[bytes]:
    *whole, rest = blob.data.split(b"\n")
    return [line + b"\n" for line in whole] + ([rest] if rest else [])
