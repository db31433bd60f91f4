"""From a source and a recipe to an image: system, guest, toolchain, locked dependencies, snapshot.

The project's own code runs only inside sandboxes, and only the top layer ever holds any of it.
"""

import datetime
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from repairgym.errors import BuildError, PatchError
from repairgym.files import content_key
from repairgym.images import base, git
from repairgym.images.built import BuiltImage
from repairgym.images.history import commit_snapshot
from repairgym.images.snapshot import Snapshot, as_entries, blob_of
from repairgym.images.steps import TOOLCHAIN, TOOLS, Builder, Step, StepRecord, image_of
from repairgym.languages.python import commands
from repairgym.languages.python.recipe import complete_recipe
from repairgym.patches.changes import digests
from repairgym.patches.paths import checked_path
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT, Backend
from repairgym.store import conda
from repairgym.store.home import Store
from repairgym.store.image import Image, Layer
from repairgym.store.layers import MTIME, members_of
from repairgym.task import Recipe, Task

_UNWANTED_IN_TOOLCHAIN = re.compile(
    r"conda-meta|CACHEDIR\.TAG|(share/)?(man|doc|info)|(.*/)?__pycache__|lib/python[\d.]+/(test|idlelib)"
    # Its wheels hold copies of other projects, from after the date of any task.
    r"|lib/python[\d.]+/ensurepip/_bundled|lib/python[\d.]+/site-packages/.+"
)


def build_image(task: Task, backend: str | Backend) -> BuiltImage:
    """The task's image, built unless the store has it. A stored image needs no network and no backend."""
    given = (task.recipe or Recipe()).model_copy(update={"test_args": None})
    from_pypi = task.location.startswith("pypi:")
    revision = task.location if from_pypi else git.commit_id(task.location, task.base_commit)
    key = content_key(conda.architecture(), base.configured_base_image(), revision, given.model_dump_json())

    def make() -> BuiltImage:
        with builder_on(backend) as builder:
            if from_pypi:
                snapshot, source = read_release(builder, task.location), task.location.partition("#")[0]
            else:
                snapshot, source = (
                    git.read_commit(task.location, revision),
                    f"{task.repo or 'git'}@{revision[:12]}",
                )
            image, recipe = _build(builder, snapshot, complete_recipe(given, snapshot.files, snapshot.date))
            return BuiltImage(image=image, source=source, recipe=recipe)

    return Store.current().once("images", key, BuiltImage, make, lambda built: built.image.layers)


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


def base_layers(builder: Builder) -> list[Layer]:
    add = builder.store.add_layer
    system = builder.once(
        ("system", base.configured_base_image(), base.SUITE, base.PACKAGES),
        lambda: StepRecord(layer=add("system", base.system_members())),
    )
    guest = builder.once(
        ("guest", base.GUEST_PYTHON), lambda: StepRecord(layer=add("guest", base.guest_members()))
    )
    return [system.layer, guest.layer]


def conda_layer(builder: Builder, role: str, specs: tuple[str, ...], prefix: str) -> StepRecord:
    def make() -> StepRecord:
        with conda.installed(specs, prefix) as (folder, packages):
            members = members_of(
                folder, prefix[1:], lambda path: bool(_UNWANTED_IN_TOOLCHAIN.fullmatch(path))
            )
            return StepRecord(layer=builder.store.add_layer(role, members), packages=packages)

    return builder.once((role, specs), make)


def _build(builder: Builder, snapshot: Snapshot, recipe: Recipe) -> tuple[Image, Recipe]:
    date = recipe.date or snapshot.date
    toolchain = conda_layer(builder, "toolchain", recipe.toolchain or (), TOOLCHAIN)
    tools = conda_layer(builder, "tools", commands.BUILD_TOOLS, TOOLS).layer
    layers = [*base_layers(builder), toolchain.layer]

    def workbench() -> Image:
        return image_of([*layers, tools], commands.ENV)

    def add_layer(role: str, inputs: object, work: Callable[[Step], None]) -> None:
        def make() -> StepRecord:
            with builder.step(workbench()) as step:
                work(step)
                return StepRecord(layer=builder.capture(role, step, workbench()))

        layers.append(builder.once(([layer.digest for layer in layers], inputs), make).layer)

    def add_script_layer(role: str, doing: str, script: str, env: dict[str, str]) -> None:
        advice = "Correct `toolchain` or `dependencies` in the task's `recipe`."
        add_layer(role, script, lambda step: step.run(doing, script, env, advice))

    add_script_layer("bytecode", "Compiling the toolchain", "ldconfig" + commands.prepare_toolchain(), {})
    with builder.step(workbench()) as step:
        _copy_in(step, snapshot)
        step.run(
            "Locking dependencies",
            commands.lock(recipe.dependencies or (), f"{RUN_DIR}/lock"),
            commands.build_env(date, snapshot.version),
            "Set `dependencies`, `date` or `toolchain` in the task's `recipe`.",
        )
        locked = commands.locked_dependencies(step.sandbox.read(f"{RUN_DIR}/lock").decode(errors="replace"))
    install_env = commands.install_env(date, None)
    add_script_layer("dependencies", "Installing dependencies", commands.install_locked(locked), install_env)
    # Keyed by the files, not by their source's name, so that every way of naming them shares the layer.
    install, env = recipe.install or (), commands.install_env(date, snapshot.version)
    add_layer(
        "snapshot",
        (digests(snapshot.files), install, env),
        lambda step: _install(step, snapshot, install, env),
    )
    chosen = {re.split(r"[^\w.-]", spec)[0] for spec in recipe.toolchain or ()}
    versions = tuple(package for package in toolchain.packages if package.partition("=")[0] in chosen)
    return image_of(layers, commands.ENV), recipe.model_copy(
        update={"toolchain": versions, "dependencies": locked}
    )


def _install(step: Step, snapshot: Snapshot, install: tuple[str, ...], env: dict[str, str]) -> None:
    _copy_in(step, snapshot)
    for command in install:
        step.run(
            f"Running `{command}`", command, env, "Set `install` or `dependencies` in the task's `recipe`."
        )
    commit_snapshot(step, snapshot.files)


def _copy_in(step: Step, snapshot: Snapshot) -> None:
    try:
        files = [(checked_path(path), blob) for path, blob in snapshot.files.items()]
    except PatchError as error:
        raise BuildError(f"The snapshot cannot be used. {error}") from error
    step.sandbox.apply(as_entries(files, MTIME))
