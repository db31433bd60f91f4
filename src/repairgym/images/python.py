"""Builds a Python project: infers a recipe, builds its layers, checks the image, mends, and repeats."""

import datetime
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple, get_args

from repairgym.errors import BuildError, UnknownPackage
from repairgym.images.base import base_layers, conda_layer, locked_toolchain, toolchain_layers
from repairgym.images.bytecode import SnapshotCompiler
from repairgym.images.lockfile import Dependencies, Lock, is_network_fault, names_paths
from repairgym.images.snapshot import Snapshot
from repairgym.images.steps import (
    TOOLS,
    Builder,
    Step,
    StepFailed,
    copy_in,
    image_of,
    stand_in_history,
    start_history,
)
from repairgym.languages.python import commands, mending, test_files
from repairgym.languages.python.mending import Mender, Stage
from repairgym.languages.python.recipe import Inferred, Mends, Repository, shared_lock_date, tag_for
from repairgym.languages.python.requirements import requirement_name
from repairgym.languages.registry import runner_for
from repairgym.languages.rust.language import LEFT_OUT as RUST_LEFT_OUT, Rust
from repairgym.patches.changes import digests
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.store.layers import Image, Layer
from repairgym.task import Recipe

log = logging.getLogger(__name__)
_MAX_TRIES = 8
_SAMPLED_TEST_FILES = 8
_CHECK_SECONDS = 300


class Built(NamedTuple):
    image: Image
    recipe: Recipe
    """The complete, locked recipe."""
    problem: str
    """Why the check expects no test to run, or an empty string."""
    own_day: datetime.date | None = None
    """The commit's day, if the dependencies were locked as of an earlier one."""


def build_python(builder: Builder, snapshot: Snapshot, given: Recipe, needed: Collection[str] = ()) -> Built:
    """Build with mended recipes until the check finds nothing that a rule can mend, or the budget is spent.

    The last image without a problem is kept. Failing that the fullest one is, since a project that cannot
    be imported may be the very bug. `needed` names further packages of the repository to install.
    """
    repository = Repository(snapshot.files, needed)
    build, mends = _PythonBuild(builder, snapshot, repository, given), Mends()
    inferred, tried = repository.infer(given, snapshot.date), []
    images: list[Built] = []
    failures: list[tuple[Stage, Recipe, BuildError]] = []
    while True:
        tried.append(inferred.recipe)
        mender = Mender(repository, inferred, mends)
        try:
            built, findings = build.run(inferred)
        except BuildError as error:
            output = error.output if isinstance(error, StepFailed) else ""
            # Mending a failure that is not the recipe's fault would leave a poorer image in the store.
            if (
                is_network_fault(error)
                if isinstance(error, StepFailed)
                else not isinstance(error, UnknownPackage)
            ):
                raise
            failures.append((build.stage, inferred.recipe, error))
            proposals = mender.after_failure(build.stage, output)
        else:
            copies = repository.locked_from_index(built.recipe.dependencies or ())
            if copies and given.install is None:
                log.info("Trying again with the repository's own %s", ", ".join(sorted(copies)))
                return build_python(builder, snapshot, given, {*needed, *copies})
            images.append(built)
            proposals = mender.after_check(findings)
        candidates = ((x, repository.infer(given, snapshot.date, x)) for x in proposals if x != mends)
        following = next((pair for pair in candidates if pair[1].recipe not in tried), None)
        if not following or len(tried) == _MAX_TRIES:
            break
        mends, inferred = following
        log.info("Trying again with %s", _difference(tried[-1], inferred.recipe))
    if working := [x for x in images if not x.problem]:
        return working[-1]
    is_inferred = given.date is None and given.dependencies is None and given.install is None
    if is_inferred and build.lock_date(inferred.python) < snapshot.date:
        log.info("Trying again with the dependencies of the commit's own day")
        return build_python(builder, snapshot, given.model_copy(update={"date": snapshot.date}), needed)
    if images:
        return max(images, key=lambda x: len(x.recipe.dependencies or ()))
    _, recipe, failure = max(reversed(failures), key=lambda x: get_args(Stage).index(x[0]))
    fields = recipe.model_dump_json(include={"toolchain", "dependencies", "install"})
    raise BuildError(
        f"{failure}\nStart from this recipe, which got furthest of {len(tried)}, or let a model mend it with "
        f"`repairgym build --policy`:\n{fields}"
    ) from failure


def _difference(old: Recipe, new: Recipe) -> str:
    before, after = ({*(x.toolchain or ()), *(x.dependencies or ())} for x in (old, new))
    changes = [*sorted(after - before), *(f"no {x}" for x in sorted(before - after))]
    return ", ".join(changes + ["another way to install"] * (old.install != new.install))


class _Installed(NamedTuple):
    """A snapshot layer, which later tries keep unless what it was made from changes."""

    layer: Layer
    install: tuple[str, ...]
    built_with: frozenset[str]
    """The pins of the required packages, against which extensions may have been compiled."""


class _PythonBuild:
    """Makes the layers of an image from the bottom up, and checks it, for one recipe after another."""

    def __init__(self, builder: Builder, snapshot: Snapshot, repository: Repository, given: Recipe) -> None:
        self._builder, self._snapshot, self._repository, self._given = builder, snapshot, repository, given
        self._date = given.date or snapshot.date
        self._tag = tag_for(repository.main, snapshot.version) if snapshot.version else None
        self._base = base_layers(builder)
        self._tools = conda_layer(builder, "tools", commands.BUILD_TOOLS, TOOLS).layer
        self._dependencies: Dependencies | None = None
        self._installed: _Installed | None = None
        self.stage: Stage = "toolchain"

    def run(self, inferred: Inferred) -> tuple[Built, mending.Findings]:
        recipe, install = inferred.recipe, inferred.recipe.install or ()
        self.stage = "toolchain"
        toolchain, versions = self._toolchain(recipe.toolchain or ())
        if not self._dependencies or self._dependencies.toolchain != toolchain:
            # Given dependencies are not mended, so another commit's lock would have to be exactly right.
            origin = self._snapshot.origin if self._given.dependencies is None else ""
            self._dependencies = Dependencies(
                self._builder, self._repository, toolchain, self._with_tools, origin
            )
            self._installed = None
        self.stage, dependencies = "dependencies", self._dependencies
        with ExitStack() as sandboxes:

            @cache
            def for_locking() -> Step:
                step = sandboxes.enter_context(self._builder.step(self._with_tools(toolchain)))
                self._copy_snapshot(step, whole=names_paths(recipe.dependencies or ()))
                return step

            shared_date = self.lock_date(inferred.python)
            lock = dependencies.install(inferred, self._date, shared_date, for_locking)
        self.stage, lower, kept = "install", [*toolchain, *dependencies.layers], self._installed
        if not (kept and kept.install == install and kept.built_with <= set(lock.pins)):
            required = set(map(requirement_name, inferred.required))
            built_with = frozenset(x for x in lock.pins if lock.leading_to(requirement_name(x)) & required)
            self._installed = kept = _Installed(self._snapshot_layer(lower, recipe), install, built_with)
        image = image_of([*lower, kept.layer], commands.ENV)
        findings = self._check(image, inferred, lock, dependencies.uninstallable)
        locked = recipe.model_copy(update={"toolchain": versions, "dependencies": lock.pins})
        own_day = self._date if dependencies.date < self._date and lock.pins != recipe.dependencies else None
        return Built(image, locked, findings.problem, own_day), findings

    def lock_date(self, python: str) -> datetime.date:
        """Choose the day to lock as of. A lock file's versions may be as late as the commit."""
        is_exact = self._given.date or self._repository.preferred_versions
        return self._date if is_exact else shared_lock_date(self._date, python)

    def _with_tools(self, layers: Iterable[Layer]) -> Image:
        return image_of([*layers, self._tools], commands.ENV)

    def _layer(
        self, role: str, lower: Sequence[Layer], inputs: object, work: Callable[[Step], None]
    ) -> Layer:
        key = ([layer.digest for layer in lower], inputs)
        return self._builder.build_layer(role, key, self._with_tools(lower), work)

    def _toolchain(self, specs: tuple[str, ...]) -> tuple[list[Layer], tuple[str, ...]]:
        """Build the toolchain's layers. Rust's, shared with Rust images, lies below the interpreter's."""
        cargo = tuple(x for x in specs if requirement_name(x) == "rust")
        interpreter, compilers = toolchain_layers(self._builder, tuple(x for x in specs if x not in cargo))
        own = [*toolchain_layers(self._builder, cargo, RUST_LEFT_OUT)[0], *interpreter]
        layers = [*self._base, *(record.layer for record in own)]
        script = "ldconfig" + commands.prepare_toolchain()
        advice = "Correct `toolchain` in the task's `recipe`."
        layers.append(
            self._layer(
                "bytecode", layers, script, lambda x: x.run("Compiling the toolchain", script, {}, advice)
            )
        )
        return layers + [record.layer for record in compilers], locked_toolchain(specs, (*own, *compilers))

    def _snapshot_layer(self, lower: Sequence[Layer], recipe: Recipe) -> Layer:
        files, install = self._snapshot.files, recipe.install or ()
        env = commands.install_env(self._date, self._snapshot.version)
        has_rust = "rust" in map(requirement_name, recipe.toolchain or ())

        toolchain = [layer for layer in lower if layer.role != "dependencies"]
        compiler = SnapshotCompiler(self._builder.store, self._snapshot.origin, toolchain, files)

        def work(step: Step) -> None:
            online = step.settings_for(Rust()) if has_rust else {}
            self._copy_snapshot(step, whole=True)
            for command in install:
                advice = "Set `install` or `dependencies` in the task's `recipe`."
                doing = "Installing the project" if "\n" in command else f"Running `{command}`"
                step.run(doing, command, env | online, advice)
            step.mask_logins()
            compiler.compile(step)
            start_history(step, files, {}, self._tag)

        # Keyed by the files, not by their source's name, so that every way of naming them shares the layer.
        layer = self._layer("snapshot", lower, (digests(files), install, env), work)
        compiler.offer(layer)
        return layer

    def _copy_snapshot(self, step: Step, *, whole: bool) -> None:
        """Copy the snapshot into the sandbox. Unless a build backend runs, uv needs only its settings."""
        files = self._snapshot.files
        copy_in(step, files if whole else {x: files[x] for x in ("pyproject.toml", "uv.toml") if x in files})
        if whole and self._tag:
            stand_in_history(step, self._tag)

    def _check(
        self, image: Image, inferred: Inferred, lock: Lock, uninstallable: Mapping[str, str]
    ) -> mending.Findings:
        """Look at the image as an episode will: offline, and without the build's tools."""
        log.info("Checking the image")
        repository, recipe, files = self._repository, inferred.recipe, self._snapshot.files
        installed = set(map(requirement_name, lock.pins)) & set(map(requirement_name, inferred.against_skips))
        optional = [x for x, line in repository.imports.wanted.items() if requirement_name(line) in installed]
        sample = repository.imports.sample_of_tests(test_files.test_files(files), _SAMPLED_TEST_FILES)
        collecting = runner_for(recipe, files).collecting(RUN_DIR, sample)
        with self._builder.step(image, network=False) as step:

            def run(command: str) -> tuple[int, str]:
                result = step.sandbox.run(command, timeout=_CHECK_SECONDS, max_output=2_000_000)
                return 0 if result.stopped_by == "time" else result.exit_code, result.output

            def import_errors(modules: Collection[str], root: str) -> dict[str, str]:
                """Import the modules. One failure can spoil the next import, so each is confirmed alone."""
                found = (
                    mending.import_errors(run(mending.import_command(modules))[1], root) if modules else {}
                )
                if len(modules) < 2:
                    return found
                return {x: error for module in found for x, error in import_errors([module], root).items()}

            errors = import_errors(repository.modules if recipe.install else (), REPO_ROOT)
            broken = import_errors(optional, "/")
            for name, data in collecting.inputs.items() if collecting else ():
                step.sandbox.write(f"{RUN_DIR}/{name}", data)
            status, collection = run(collecting.command) if collecting else (0, "")
            metadata = run(mending.METADATA_COMMAND)[1]
            copies = (
                set(map(requirement_name, run(mending.FROM_INDEX_COMMAND)[1].split())) & repository.own_names
            )
        if status:
            log.info("Collecting tests ended with status %d: %s", status, collection[-1000:])
        for module, error in broken.items():
            log.info("%s cannot be imported: %s", module, error[-300:])
        unmet = mending.unmet_requirements(metadata, lock.pins, inferred.python)
        return mending.Findings(
            errors,
            broken,
            collection,
            mending.collects(status, collection),
            *unmet,
            uninstallable,
            sorted(copies),
        )
