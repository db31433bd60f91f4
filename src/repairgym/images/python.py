"""The layers of a Python project: interpreter, bytecode, locked dependencies, snapshot."""

from collections.abc import Callable

from repairgym.errors import BuildError
from repairgym.images.history import commit_snapshot, stand_in_history
from repairgym.images.locking import Locker, lacks_compiler
from repairgym.images.snapshot import Snapshot
from repairgym.images.steps import TOOLS, Builder, Step, StepRecord, copy_in, image_of
from repairgym.images.toolchains import base_layers, conda_layer, locked_toolchain, toolchain_layers
from repairgym.languages.interface import COMPILERS
from repairgym.languages.python import commands
from repairgym.languages.python.project import Project
from repairgym.languages.python.recipe import Inferred, infer_recipe
from repairgym.languages.python.versions import tag_for
from repairgym.patches.changes import digests
from repairgym.store.image import Image
from repairgym.task import Recipe


def build_python(builder: Builder, snapshot: Snapshot, given: Recipe) -> tuple[Image, Recipe]:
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
        interpreter, compilers = toolchain_layers(self._builder, specs)
        self._layers += [record.layer for record in interpreter]
        script = "ldconfig" + commands.prepare_toolchain()
        advice = "Correct `toolchain` in the task's `recipe`."
        self._add("bytecode", script, lambda step: step.run("Compiling the toolchain", script, {}, advice))
        self._layers += [record.layer for record in compilers]
        return locked_toolchain(specs, (*interpreter, *compilers))

    def _add_dependencies(self, can_add_compiler: bool) -> tuple[str, ...]:
        wanted, optional = self._inferred.recipe.dependencies or (), self._inferred.optional
        with self._builder.step(self._workbench) as bench:
            self._set_out(bench)
            locker = Locker(bench, self._project.name, self._date)

            def add(locked: tuple[str, ...]) -> tuple[str, ...]:
                script = locker.install_command(locked) + commands.compile_packages()
                advice = "Correct `toolchain` or `dependencies` in the task's `recipe`."

                def work(step: Step) -> None:
                    step.run("Installing dependencies", script, commands.build_env(), advice)
                    step.mask_logins({})

                self._add("dependencies", locked, work)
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
            step.mask_logins({})
            commit_snapshot(step, files, self._tag)

        # Keyed by the files, not by their source's name, so that every way of naming them shares the layer.
        self._add("snapshot", (digests(files), install, env), work)

    def _set_out(self, step: Step) -> None:
        copy_in(step, self._snapshot.files)
        if self._tag:
            stand_in_history(step, self._tag)
