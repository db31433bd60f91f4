"""From a source and a recipe to an image: system, guest, toolchain, locked dependencies, snapshot.

The project's own code runs only inside sandboxes, and no layer below the snapshot holds any of it.
"""

import datetime
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

from repairgym.errors import BuildError, InputError, PatchError
from repairgym.files import content_key
from repairgym.images import base, git
from repairgym.images.built import BuiltImage, withhold
from repairgym.images.history import commit_snapshot, stand_in_history
from repairgym.images.locking import Locker, lacks_compiler
from repairgym.images.snapshot import Snapshot, as_entries, blob_of, bytecode_source, hidden_among
from repairgym.images.steps import TOOLCHAIN, TOOLS, Builder, Step, StepRecord, image_of
from repairgym.images.variants import variant_of
from repairgym.languages.python import commands, extensions
from repairgym.languages.python.extensions import COMPILERS
from repairgym.languages.python.project import Project
from repairgym.languages.python.recipe import Inferred, infer_recipe
from repairgym.languages.python.versions import tag_for
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import EXECUTABLE, Blob, digests
from repairgym.patches.paths import checked_path
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT, Backend
from repairgym.store import conda
from repairgym.store.home import Store
from repairgym.store.image import Image, Layer
from repairgym.store.layers import MTIME, Member, members_of
from repairgym.task import Recipe, Task

_INFERENCE = 3
"""Part of every image's key. Raise it when the same files could get another recipe."""
_UNWANTED_IN_TOOLCHAIN = re.compile(
    r"conda-meta|CACHEDIR\.TAG|(share/)?(man|doc|info)|(.*/)?__pycache__|lib/python[\d.]+/(test|idlelib)"
    # Its wheels hold copies of other projects, from after the date of any task.
    r"|lib/python[\d.]+/ensurepip/_bundled|lib/python[\d.]+/site-packages/.+"
    r"|.*/sysroot/usr/(share|s?bin|lib(64)?/(locale|gconv))|.*/lib(a|hwa|l|t|ub)san\..*|bin/.*lto-dump"
)


def _given_recipe(task: Task) -> Recipe:
    return (task.recipe or Recipe()).model_copy(update={"test_args": None, "rebuild": None})


def image_key(task: Task, revision: str) -> str:
    inputs = (revision, _given_recipe(task).model_dump_json(), task.bug_patch, task.hidden_paths)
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
            snapshot, hidden = _as_the_agent_sees_it(snapshot, task)
            image, recipe = _build(builder, snapshot, _given_recipe(task))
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


def base_layers(builder: Builder) -> list[Layer]:
    add = builder.store.add_layer
    system = builder.once(
        ("system", base.configured_base_image(), base.SUITE, base.PACKAGES),
        lambda: StepRecord(layer=add("system", base.system_members())),
    )
    return [system.layer, base.guest_layer(builder)]


def conda_layer(
    builder: Builder, role: str, specs: tuple[str, ...], prefix: str, scripts: Mapping[str, str] | None = None
) -> StepRecord:
    """`scripts` go on the path, by name."""

    def make() -> StepRecord:
        with conda.installed(specs, prefix) as (folder, packages):
            members = members_of(
                folder, prefix[1:], lambda path: bool(_UNWANTED_IN_TOOLCHAIN.fullmatch(path))
            )
            added = [
                Member(f"usr/local/bin/{x}", EXECUTABLE, text.encode()) for x, text in (scripts or {}).items()
            ]
            return StepRecord(layer=builder.store.add_layer(role, chain(members, added)), packages=packages)

    return builder.once((role, specs, scripts) if scripts else (role, specs), make)


def _build(builder: Builder, snapshot: Snapshot, given: Recipe) -> tuple[Image, Recipe]:
    project = Project(snapshot.files)
    inferred = infer_recipe(given, project, snapshot.date)
    toolchain = inferred.recipe.toolchain or ()
    can_add_compiler = given.toolchain is None and COMPILERS[0] not in toolchain
    try:
        return _Build(builder, snapshot, project, inferred).run(toolchain, can_add_compiler)
    except BuildError as error:
        if not (can_add_compiler and lacks_compiler(error)):
            raise
    return _Build(builder, snapshot, project, inferred).run((*toolchain, *COMPILERS), False)


def _package(spec: str) -> str:
    return re.split(r"[^\w.-]", spec)[0]


class _Build:
    """The layers of one image, from the bottom up."""

    def __init__(self, builder: Builder, snapshot: Snapshot, project: Project, inferred: Inferred) -> None:
        self._builder, self._snapshot, self._project, self._inferred = builder, snapshot, project, inferred
        self._date = inferred.recipe.date or snapshot.date
        self._tag = tag_for(project, snapshot.version) if snapshot.version else None
        self._layers = base_layers(builder)
        self._tools = conda_layer(builder, "tools", commands.BUILD_TOOLS, TOOLS).layer

    def run(self, toolchain: tuple[str, ...], can_add_compiler: bool) -> tuple[Image, Recipe]:
        versions = self._add_toolchain(toolchain)
        locked = self._add_dependencies(can_add_compiler)
        self._add_snapshot()
        recipe = self._inferred.recipe.model_copy(update={"toolchain": versions, "dependencies": locked})
        return image_of(self._layers, commands.ENV), recipe

    @property
    def _workbench(self) -> Image:
        return image_of([*self._layers, self._tools], commands.ENV)

    def _add(self, role: str, inputs: object, work: Callable[[Step], None]) -> None:
        def make() -> StepRecord:
            with self._builder.step(self._workbench) as step:
                work(step)
                return StepRecord(layer=self._builder.capture(role, step, self._workbench))

        self._layers.append(self._builder.once(([x.digest for x in self._layers], inputs), make).layer)

    def _add_toolchain(self, specs: tuple[str, ...]) -> tuple[str, ...]:
        """Compilers are large, so they have a layer of their own that every interpreter shares."""
        compilers = tuple(spec for spec in specs if _package(spec) in map(_package, COMPILERS))
        rest = tuple(spec for spec in specs if spec not in compilers)
        records = [conda_layer(self._builder, "toolchain", rest, TOOLCHAIN)]
        self._layers.append(records[0].layer)
        script = "ldconfig" + commands.prepare_toolchain()
        advice = "Correct `toolchain` in the task's `recipe`."
        self._add("bytecode", script, lambda step: step.run("Compiling the toolchain", script, {}, advice))
        if compilers:
            packages, scripts = (*compilers, *extensions.HEADERS), extensions.launchers()
            records.append(conda_layer(self._builder, "compilers", packages, extensions.PREFIX, scripts))
            self._layers.append(records[1].layer)
        chosen = set(map(_package, specs))
        return tuple(x for record in records for x in record.packages if _package(x) in chosen)

    def _add_dependencies(self, can_add_compiler: bool) -> tuple[str, ...]:
        wanted, optional = self._inferred.recipe.dependencies or (), self._inferred.optional
        with self._builder.step(self._workbench) as bench:
            self._set_out(bench)
            locker = Locker(bench, self._project.name, self._date)

            def add(locked: tuple[str, ...]) -> tuple[str, ...]:
                script = locker.install_command(locked) + commands.compile_packages()
                advice = "Correct `toolchain` or `dependencies` in the task's `recipe`."
                self._add(
                    "dependencies",
                    locked,
                    lambda step: step.run("Installing dependencies", script, commands.build_env(), advice),
                )
                return locked

            try:
                return add(locker.lock(wanted))
            except BuildError as error:
                has_alternative = optional or self._date < locker.latest
                if not has_alternative or (can_add_compiler and lacks_compiler(error)):
                    raise
            return add(locker.lock_what_installs(wanted, optional, can_add_compiler=can_add_compiler))

    def _add_snapshot(self) -> None:
        files, install = self._snapshot.files, self._inferred.recipe.install or ()
        env = commands.install_env(self._date, self._snapshot.version)

        def work(step: Step) -> None:
            self._set_out(step)
            for command in install:
                advice = "Set `install` or `dependencies` in the task's `recipe`."
                step.run(f"Running `{command}`", command, env, advice)
            commit_snapshot(step, files, self._tag)

        # Keyed by the files, not by their source's name, so that every way of naming them shares the layer.
        self._add("snapshot", (digests(files), install, env), work)

    def _set_out(self, step: Step) -> None:
        _copy_in(step, self._snapshot)
        if self._tag:
            stand_in_history(step, self._tag)


def _copy_in(step: Step, snapshot: Snapshot) -> None:
    try:
        files = [(checked_path(path), blob) for path, blob in snapshot.files.items()]
    except PatchError as error:
        raise BuildError(f"The snapshot cannot be used. {error}") from error
    step.sandbox.apply(as_entries(files, MTIME))
