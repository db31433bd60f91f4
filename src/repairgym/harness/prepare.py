"""Making a task ready to play and to grade: its image, its reference fix and its hidden tests."""

import logging
import threading
from collections import OrderedDict
from dataclasses import dataclass

from repairgym.errors import BuildError, InputError, PatchError
from repairgym.harness.release_fix import resolve_release_fix
from repairgym.images.baseline import Baseline, baseline_of
from repairgym.images.build import build_image
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import FileChange
from repairgym.sandbox.protocol import Backend
from repairgym.store.home import Store
from repairgym.store.image import Image
from repairgym.task import Recipe, Task

log = logging.getLogger(__name__)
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

    @property
    def test_args(self) -> tuple[str, ...]:
        return self.locked_recipe.test_args or ()


_prepared: OrderedDict[tuple[Store, Task], PreparedTask] = OrderedDict()
_lock = threading.Lock()


def prepare(task: Task, backend: str | Backend = "auto") -> PreparedTask:
    """Builds at first use; `backend` is only touched then."""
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
    if task.published_image:
        log.warning("%s: its image %s is not pulled; it is built from source.", task.instance_id, task.image)
    built = build_image(task, backend)
    baseline = baseline_of(built.image)
    test_args = (task.recipe.test_args if task.recipe else None) or ()
    if task.release_fix and task.patch is None:
        resolved = resolve_release_fix(task.release_fix, built.image, test_args, backend)
        task = task.model_copy(update=dict(resolved))

    def changes(column: str, patch: str | None) -> tuple[FileChange, ...]:
        try:
            return apply_patch(patch or "", baseline).changes
        except PatchError as error:
            raise InputError(f"`{column}` does not apply to the snapshot. {error}") from error

    recipe = built.recipe.model_copy(update={"test_args": test_args})
    reference, hidden_tests = changes("patch", task.patch), changes("test_patch", task.test_patch)
    return PreparedTask(task, built.image, recipe, baseline, reference, hidden_tests)


def require_tests(task: Task) -> None:
    if not task.fail_to_pass and not (task.release_fix and task.patch is None):
        raise InputError(
            f"{task.instance_id}: FAIL_TO_PASS is empty. List the tests that the fix makes pass."
        )
