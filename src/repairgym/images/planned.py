"""The layers of a project whose language gives a `BuildPlan`: toolchain, dependencies, warm snapshot."""

import shlex
from collections.abc import Callable

from repairgym.images.history import start_history
from repairgym.images.snapshot import Snapshot
from repairgym.images.steps import CA_FILE, Builder, Step, StepRecord, copy_in, image_of
from repairgym.images.toolchains import base_layers, locked_toolchain, toolchain_layers
from repairgym.languages.interface import BuildPlan, Language
from repairgym.languages.registry import runner_for
from repairgym.patches.changes import Tree, digests
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.store.image import Image, Layer
from repairgym.store.layers import MTIME
from repairgym.task import Recipe

# git's index must hold the times that the layer will.
_TIDY = f"""
find . -name .git -prune -exec rm -rf {{}} +
find . -newermt 2000-01-03 -exec touch -h -d @{MTIME} {{}} +"""


def build_by_plan(
    builder: Builder, snapshot: Snapshot, given: Recipe, language: Language
) -> tuple[Image, Recipe]:
    recipe = language.infer_recipe(given, snapshot.files, snapshot.date)
    runner_for(recipe, snapshot.files)  # It may refuse the recipe.
    plan, specs = language.build_plan(recipe, snapshot.files), recipe.toolchain or ()
    own, compilers = toolchain_layers(builder, specs, plan.left_out)
    build = _Build(builder, language, plan, [*base_layers(builder), *(x.layer for x in (*compilers, *own))])
    if plan.prepare:
        build.prepare()
    if plan.fetch:
        build.fetch({path: snapshot.files[path] for path in plan.manifests})
    build.add_snapshot(snapshot.files, recipe)
    return build.image, recipe.model_copy(update={"toolchain": locked_toolchain(specs, (*own, *compilers))})


class _Build:
    def __init__(self, builder: Builder, language: Language, plan: BuildPlan, layers: list[Layer]) -> None:
        self._builder, self._language, self._plan, self._layers = builder, language, plan, layers
        self._offline = dict(self.image.env)
        self._online = self._offline | language.network_env(CA_FILE)

    @property
    def image(self) -> Image:
        return image_of(self._layers, self._plan.env)

    def prepare(self) -> None:
        script, advice = self._plan.prepare, "Correct `toolchain` in the task's `recipe`."
        self._add(
            "prepared", script, lambda x: x.run("Preparing the toolchain", script, self._offline, advice)
        )

    def fetch(self, manifests: Tree) -> None:
        advice = (
            "Check that the package registry can be reached, or set a mirror (docs/reference/languages.md)."
        )

        def work(step: Step) -> None:
            copy_in(step, manifests)
            step.run("Fetching dependencies", self._plan.fetch, self._online, advice)
            step.mask_logins(self._online)
            # The snapshot brings its own.
            step.run("Removing the manifests", shlex.join(["rm", "-f", "--", *manifests]))

        self._add("dependencies", (digests(manifests), self._plan.fetch), work)

    def add_snapshot(self, files: Tree, recipe: Recipe) -> None:
        install, warm, products = recipe.install or (), self._plan.warm, self._language.build_products

        def work(step: Step) -> None:
            copy_in(step, files)
            for command in install:
                advice = "Set `install` or `toolchain` in the task's `recipe`, or check the network."
                step.run(f"Running `{command}`", command, self._online, advice)
            step.sandbox.write(f"{RUN_DIR}/warm.sh", warm.encode(errors="surrogateescape"))
            step.run("Compiling the snapshot", f"bash {RUN_DIR}/warm.sh || true{_TIDY}", self._offline)
            step.mask_logins(self._online)
            start_history(step, files, {}, products=products)

        self._add("snapshot", (digests(files), install, warm, products), work)

    def _add(self, role: str, inputs: object, work: Callable[[Step], None]) -> None:
        image, aged = self.image, self._plan.aged_caches

        def make() -> StepRecord:
            with self._builder.step(image) as step:
                work(step)
                return StepRecord(layer=self._builder.capture(role, step, image, aged))

        self._layers.append(self._builder.once((role, image.id, inputs, aged), make).layer)
