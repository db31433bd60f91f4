"""From a source and a recipe to an image: system, guest, toolchain, locked dependencies, snapshot.

The project's own code runs only inside sandboxes, and no layer below the snapshot holds any of it.
"""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from repairgym.errors import BuildError, InputError, PatchError
from repairgym.files import content_key
from repairgym.images import base, git
from repairgym.images.built import BuiltImage, withhold
from repairgym.images.planned import build_by_plan
from repairgym.images.python import build_python
from repairgym.images.snapshot import Snapshot, blob_of, bytecode_source, hidden_among
from repairgym.images.steps import Builder, image_of
from repairgym.images.submodules import read_submodules
from repairgym.images.toolchains import base_layers
from repairgym.images.variants import variant_of
from repairgym.languages.registry import PYTHON, language_of
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import Blob
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT, Backend
from repairgym.store import conda
from repairgym.store.home import Store
from repairgym.task import Recipe, Task

_INFERENCE = 3
"""Part of every image's key. Raise it when the same files could get another recipe."""


def _given_recipe(task: Task) -> Recipe:
    return (task.recipe or Recipe()).model_copy(update={"test_args": None, "rebuild": None})


def image_key(task: Task, revision: str) -> str:
    # Without defaults, so that a field that a release adds leaves the stored images in use.
    recipe = _given_recipe(task).model_dump(mode="json", exclude_defaults=True)
    inputs = (revision, recipe, task.bug_patch, task.hidden_paths)
    return content_key(_INFERENCE, conda.architecture(), base.configured_base_image(), inputs)


def without_edits(task: Task) -> Task:
    """A task on the build that this one shares with all other bugs in its snapshot."""
    return task.model_copy(update={"bug_patch": "", "hidden_paths": ()})


def build_image(task: Task, backend: str | Backend) -> BuiltImage:
    """The task's image, built unless the store has it. A stored image needs no network and no backend."""
    from_pypi = task.location.startswith("pypi:")
    revision = task.location if from_pypi else git.commit_id(task.location, task.base_commit)

    def make() -> BuiltImage:
        if task.bug_patch or task.hidden_paths:
            plain = without_edits(task if from_pypi else task.model_copy(update={"base_commit": revision}))
            if variant := variant_of(build_image(plain, backend), task):
                return variant
        with builder_on(backend) as builder:
            if from_pypi:
                snapshot, source = read_release(builder, task.location), task.location.partition("#")[0]
            else:
                snapshot, source = (
                    git.read_commit(task.location, revision),
                    f"{task.repo or 'git'}@{revision[:12]}",
                )
            given = _given_recipe(task)
            language = language_of(given, snapshot.files)  # The files that tell it may be hidden next.
            snapshot, hidden = _as_the_agent_sees_it(snapshot, task)
            if language is PYTHON:
                image, recipe = build_python(builder, snapshot, given)
            else:
                if language.needs_submodules and ".gitmodules" in snapshot.files and not from_pypi:
                    inner = read_submodules(task.location, revision)
                    snapshot = replace(snapshot, files={**inner, **snapshot.files})
                image, recipe = build_by_plan(builder, snapshot, given, language)
            withheld = withhold(builder.store, hidden)
            return BuiltImage(image=image, source=source, recipe=recipe, withheld=withheld)

    key = image_key(task, revision)
    return Store.current().once("images", key, BuiltImage, make, lambda built: built.stored_layers)


def _as_the_agent_sees_it(snapshot: Snapshot, task: Task) -> tuple[Snapshot, dict[str, Blob]]:
    """With the bug put in and the hidden files taken out, before anything can keep a copy."""
    try:
        changes = apply_patch(task.bug_patch, snapshot.files).changes
    except PatchError as error:
        raise InputError(f"`bug_patch` does not apply to the snapshot. {error}") from error
    edits = {change.path: change.new for change in changes}
    files = {path: blob for path, blob in {**snapshot.files, **edits}.items() if blob}
    hidden = {path: files.pop(path) for path in hidden_among(files, task.hidden_paths)}
    # Some releases ship bytecode.
    touched = edits.keys() | hidden.keys()
    seen = {path: blob for path, blob in files.items() if bytecode_source(path) not in touched}
    return replace(snapshot, files=seen), {f"{REPO_ROOT}/{path}": blob for path, blob in hidden.items()}


@contextmanager
def builder_on(backend: str | Backend) -> Iterator[Builder]:
    builder = Builder(Store.current(), get_backend(backend))
    try:
        yield builder
    finally:
        if unload := getattr(builder.backend, "unload", None):
            for tag in builder.scaffolding:
                unload(tag)


def read_release(builder: Builder, source: str) -> Snapshot:
    from repairgym.images import pypi

    release = pypi.download(source)
    with builder.step(image_of(base_layers(builder)), network=False) as step:
        archive = f"{RUN_DIR}/release"
        step.sandbox.write(archive, release.archive)
        unpack = f"unzip -q {archive}" if release.filename.endswith(".zip") else f"tar -xf {archive}"
        step.run(f"Unpacking {release.filename}", f"{unpack}\nchmod -R u+rwX .")
        entries = step.sandbox.changes(REPO_ROOT)
    found = {e.path.split("/", 3)[-1]: (blob_of(e.mode, e.data), e) for e in entries if e.path.count("/") > 2}
    files = {path: blob for path, (blob, _) in found.items() if blob and ".git" not in path.split("/")}
    if not files:
        raise BuildError(f"{release.filename} holds no project folder. Use the project's git URL instead.")
    newest = max(found[path][1].mtime_ns for path in files) / 1e9
    return Snapshot(
        files, release.uploaded or datetime.datetime.fromtimestamp(newest, datetime.UTC).date(), None
    )
