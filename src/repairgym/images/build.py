"""Builds an image from a source and a recipe: system, guest, toolchain, locked dependencies and snapshot.

The project's own code runs only inside sandboxes, and no layer below the snapshot holds any of it.
"""

import datetime
import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache

from repairgym.errors import BuildError, InputError, PatchError
from repairgym.files import content_key
from repairgym.images import base, git
from repairgym.images.base import base_layers, locked_toolchain, toolchain_layers
from repairgym.images.built import BuiltImage, withhold
from repairgym.images.git import apply_to_checkout, read_submodules
from repairgym.images.python import Built, build_python
from repairgym.images.snapshot import Snapshot, blob_of, bytecode_source, hidden_among
from repairgym.images.steps import Builder, Step, copy_in, image_of, start_history
from repairgym.images.variants import variant_of
from repairgym.languages.interface import Language
from repairgym.languages.registry import language_of, runner_for
from repairgym.patches.changes import Blob, digests
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT, Backend
from repairgym.store import programs
from repairgym.store.home import Store
from repairgym.store.layers import MTIME, Image
from repairgym.task import Recipe, Task

log = logging.getLogger(__name__)

# Files get the times that they will have in the layer, so that git's index agrees with it.
_TIDY = f"""
find . -name .git -prune -exec rm -rf {{}} +
find . -newermt 2000-01-03 -exec touch -h -d @{MTIME} {{}} +"""

_INFERENCE_VERSION = 3
"""Part of every image's key. Raising it rebuilds all stored images, so do that only if they grade wrongly."""


def _given_recipe(task: Task) -> Recipe:
    return (task.recipe or Recipe()).model_copy(update={"test_args": None, "rebuild": None, "services": None})


def image_key(task: Task, revision: str) -> str:
    # Without defaults, so that a field that a release adds leaves the stored images in use.
    recipe = _given_recipe(task).model_dump(mode="json", exclude_defaults=True)
    inputs = (revision, recipe, task.bug_patch, task.hidden_paths)
    return content_key(_INFERENCE_VERSION, programs.architecture(), base.configured_base_image(), inputs)


def without_edits(task: Task) -> Task:
    """Drop the task's bug and hidden paths, to get the build that all bugs in its snapshot share."""
    return task.model_copy(update={"bug_patch": "", "hidden_paths": ()})


def build_image(task: Task, backend: str | Backend) -> BuiltImage:
    """Build the task's image, unless the store has it. A stored image needs no network and no backend."""
    from_pypi, revision = task.location.startswith("pypi:"), revision_of(task)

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
            language = language_of(given, snapshot.files)  # Ask before any telltale file is hidden.
            has_submodules = ".gitmodules" in snapshot.files and not from_pypi
            inner, absent = read_submodules(task.location, revision) if has_submodules else ({}, [])
            snapshot = replace(snapshot, files={**inner, **snapshot.files})
            snapshot, hidden = _as_the_agent_sees_it(snapshot, task)
            if absent and language.needs_submodules:
                raise BuildError("\n".join(absent))
            try:
                if not language.has_build_plan:
                    made = build_python(builder, snapshot, given)
                else:
                    made = Built(*_build_by_plan(builder, snapshot, given, language), problem="")
            except BuildError as error:
                error.args = ("\n".join([str(error), *absent]),)
                raise
            return BuiltImage(
                image=made.image,
                source=source,
                recipe=made.recipe,
                withheld=withhold(builder.store, hidden),
                problem=made.problem,
                own_day=made.own_day,
                absent_submodules=tuple(absent),
            )

    key, store = image_key(task, revision), Store.current()
    if _has_more_submodules(store.get("images", key, BuiltImage), task.location, revision):
        with suppress(OSError):  # The store may be read-only.
            store.record_file("images", key).unlink()
    built = store.once("images", key, BuiltImage, make, lambda built: built.stored_layers)
    for warning in filter(None, (*built.absent_submodules, built.problem)):
        _warn_once(f"{built.source}: {warning}")
    return built


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    """Log a warning only once, since thousands of injected bugs may share one build."""
    log.warning("%s", message)


def keep_as_image_of(task: Task, built: BuiltImage) -> None:
    """Store an image that another recipe built as the task's own."""
    Store.current().put("images", image_key(task, revision_of(task)), built)


def read_snapshot(task: Task, backend: str | Backend) -> Snapshot:
    """Read the task's files, with nothing built."""
    if not task.location.startswith("pypi:"):
        return git.read_commit(task.location, task.base_commit)
    with builder_on(backend) as builder:
        return read_release(builder, task.location)


def revision_of(task: Task) -> str:
    return (
        task.location if task.location.startswith("pypi:") else git.commit_id(task.location, task.base_commit)
    )


def _has_more_submodules(built: BuiltImage | None, location: str, revision: str) -> bool:
    """Tell whether the user has since fetched a submodule that the stored image lacks."""
    if not (built and built.absent_submodules) or git.is_remote(location):
        return False
    with suppress(BuildError):  # A stored image does not need its clone.
        return len(read_submodules(location, revision)[1]) < len(built.absent_submodules)
    return False


def _as_the_agent_sees_it(snapshot: Snapshot, task: Task) -> tuple[Snapshot, dict[str, Blob]]:
    """Put the bug in and take the hidden files out, before any build step can keep a copy."""
    try:
        changes = apply_to_checkout(task.bug_patch, snapshot.files).changes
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
            for tag in builder.step_images:
                unload(tag)


def _build_by_plan(
    builder: Builder, snapshot: Snapshot, given: Recipe, language: Language
) -> tuple[Image, Recipe]:
    """Follow the language's `BuildPlan`: add the toolchain, the dependencies and the compiled snapshot."""
    files = snapshot.files
    recipe = language.infer_recipe(given, files, snapshot.date)
    runner_for(recipe, files)  # It may refuse the recipe.
    plan, specs = language.build_plan(recipe, files), recipe.toolchain or ()
    own, compilers = toolchain_layers(builder, specs, plan.left_out)
    layers = [*base_layers(builder), *(record.layer for record in (*compilers, *own))]
    offline = dict(image_of(layers, plan.env).env)
    install, products = recipe.install or (), language.build_products

    def add_layer(role: str, inputs: object, work: Callable[[Step], None]) -> None:
        image, aged = image_of(layers, plan.env), plan.aged_caches
        layers.append(builder.build_layer(role, (role, image.id, inputs, aged), image, work, aged))

    def prepare(step: Step) -> None:
        advice = "Correct `toolchain` in the task's `recipe`."
        step.run("Preparing the toolchain", plan.prepare, offline, advice)

    def fetch(step: Step) -> None:
        advice = (
            "Check that the package registry can be reached, or set a mirror (docs/reference/languages.md)."
        )
        copy_in(step, manifests)
        step.run("Fetching dependencies", plan.fetch, offline | step.settings_for(language), advice)
        step.mask_logins()
        # The snapshot layer brings its own.
        step.run("Removing the manifests", shlex.join(["rm", "-f", "--", *manifests]))

    def install_snapshot(step: Step) -> None:
        online = offline | step.settings_for(language)
        copy_in(step, files)
        for command in install:
            advice = "Set `install` or `toolchain` in the task's `recipe`, or check the network."
            step.run(f"Running `{command}`", command, online, advice)
        step.sandbox.write(f"{RUN_DIR}/warm.sh", plan.warm.encode(errors="surrogateescape"))
        step.run("Compiling the snapshot", f"bash {RUN_DIR}/warm.sh || true{_TIDY}", offline)
        step.mask_logins()
        start_history(step, files, {}, products=products)

    if plan.prepare:
        add_layer("prepared", plan.prepare, prepare)
    if plan.fetch:
        manifests = {path: files[path] for path in plan.manifests}
        add_layer("dependencies", (digests(manifests), plan.fetch), fetch)
    add_layer("snapshot", (digests(files), install, plan.warm, products), install_snapshot)
    locked = recipe.model_copy(update={"toolchain": locked_toolchain(specs, (*own, *compilers))})
    return image_of(layers, plan.env), locked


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
    date = release.uploaded or datetime.datetime.fromtimestamp(newest, datetime.UTC).date()
    return Snapshot(files, date, None, source.partition("==")[0])
