"""Building a Python project: infer a recipe, build its layers, check the image, mend the recipe, repeat."""

import datetime
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from repairgym.errors import BuildError
from repairgym.images.history import commit_snapshot, stand_in_history
from repairgym.images.locking import Lock, Locker
from repairgym.images.snapshot import Snapshot
from repairgym.images.steps import CA_FILE, TOOLS, Builder, Step, StepFailed, StepRecord, copy_in, image_of
from repairgym.images.toolchains import base_layers, conda_layer, locked_toolchain, toolchain_layers
from repairgym.languages.interface import COMPILERS
from repairgym.languages.python import check, commands, related_tests
from repairgym.languages.python.mending import Mender, Stage
from repairgym.languages.python.recipe import Inferred, Mends, Repository
from repairgym.languages.python.requirements import requirement_name
from repairgym.languages.python.versions import tag_for
from repairgym.languages.registry import runner_for
from repairgym.languages.rust import building as rust
from repairgym.languages.rust.language import LEFT_OUT as RUST_LEFT_OUT
from repairgym.patches.changes import digests
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.store.image import Image, Layer
from repairgym.task import Recipe

log = logging.getLogger(__name__)
_MOST_TRIES = 8
_SAMPLED_TEST_FILES = 8
_CHECK_SECONDS = 300


class Built(NamedTuple):
    image: Image
    recipe: Recipe
    """Complete and locked."""
    problem: str
    """Why the check expects no test to run, or an empty string."""


def build_python(builder: Builder, snapshot: Snapshot, given: Recipe) -> Built:
    """Build with mended recipes until the check finds nothing that a rule can mend, or the budget is spent.

    Of the images that were built, the last without a problem is kept. One with a problem is better than
    none, since a project that cannot be imported may be the very bug.
    """
    repository = Repository(snapshot.files)
    build, mends = _Build(builder, snapshot, repository, given), Mends()
    inferred, tried = repository.infer(given, snapshot.date), []
    best: Built | None = None
    while True:
        tried.append(inferred.recipe)
        mender = Mender(repository, inferred, mends)
        try:
            built, findings = build.run(inferred)
        except BuildError as error:
            failure = error
            output = error.output if isinstance(error, StepFailed) else str(error)
            proposals = mender.after_failure(build.stage, output)
        else:
            best = built if not best or best.problem or not built.problem else best
            proposals = mender.after_check(findings)
        candidates = ((x, repository.infer(given, snapshot.date, x)) for x in proposals if x != mends)
        following = next((pair for pair in candidates if pair[1].recipe not in tried), None)
        if not following or len(tried) == _MOST_TRIES:
            break
        mends, inferred = following
        log.info("Trying again with %s", _difference(tried[-1], inferred.recipe))
    if best:
        return best
    recipe = inferred.recipe.model_dump_json(include={"toolchain", "dependencies", "install"})
    raise BuildError(
        f"{failure}\nStart from this recipe, the last of {len(tried)} tried, or let a model mend it with "
        f"`repairgym build --policy`:\n{recipe}"
    ) from failure


def _difference(old: Recipe, new: Recipe) -> str:
    before, after = ({*(x.toolchain or ()), *(x.dependencies or ())} for x in (old, new))
    changes = [*sorted(after - before), *(f"no {x}" for x in sorted(before - after))]
    return ", ".join(changes + ["another way to install"] * (old.install != new.install))


@dataclass(frozen=True)
class _Installed:
    """The layers of a finished try, which the next one keeps as far as it can."""

    toolchain: Sequence[Layer]
    dependencies: Sequence[Layer]
    pins: frozenset[str]
    install: tuple[str, ...]
    built_with: frozenset[str]
    """The pins of the required packages, against which extensions may have been compiled."""
    snapshot: Layer


class _Build:
    """Makes the layers of an image from the bottom up, and checks it, for one recipe after another."""

    def __init__(self, builder: Builder, snapshot: Snapshot, repository: Repository, given: Recipe) -> None:
        self._builder, self._snapshot, self._repository, self._given = builder, snapshot, repository, given
        self._date = given.date or snapshot.date
        self._tag = tag_for(repository.main, snapshot.version) if snapshot.version else None
        self._base = base_layers(builder)
        self._tools = conda_layer(builder, "tools", commands.BUILD_TOOLS, TOOLS).layer
        self._earlier: _Installed | None = None
        self._uninstallable: dict[str, str] = {}
        self._late: dict[str, datetime.date] = {}
        self.stage: Stage = "toolchain"

    def run(self, inferred: Inferred) -> tuple[Built, check.Findings]:
        recipe, install = inferred.recipe, inferred.recipe.install or ()
        self.stage = "toolchain"
        toolchain, versions = self._toolchain(recipe.toolchain or ())
        if self._earlier and self._earlier.toolchain != toolchain:
            self._earlier, self._uninstallable = None, {}
        self.stage = "dependencies"
        dependencies, lock = self._dependencies(toolchain, inferred)
        self.stage = "install"
        earlier, pins = self._earlier, frozenset(lock.pins)
        if earlier and earlier.install == install and earlier.built_with <= pins:
            self._earlier = replace(earlier, dependencies=dependencies, pins=pins)
        else:
            required = {requirement_name(x) for x in recipe.dependencies or () if x not in inferred.optional}
            built_with = frozenset(x for x in pins if lock.leading_to(requirement_name(x)) & required)
            snapshot = self._installed_snapshot([*toolchain, *dependencies], install)
            self._earlier = _Installed(toolchain, dependencies, pins, install, built_with, snapshot)
        image = image_of([*toolchain, *dependencies, self._earlier.snapshot], commands.ENV)
        findings = self._check(image, inferred, lock)
        locked = recipe.model_copy(update={"toolchain": versions, "dependencies": lock.pins})
        return Built(image, locked, findings.problem), findings

    def _workbench(self, layers: Iterable[Layer]) -> Image:
        return image_of([*layers, self._tools], commands.ENV)

    def _layer(
        self, role: str, lower: Sequence[Layer], inputs: object, work: Callable[[Step], None]
    ) -> Layer:
        def make() -> StepRecord:
            workbench = self._workbench(lower)
            with self._builder.step(workbench) as step:
                work(step)
                return StepRecord(layer=self._builder.capture(role, step, workbench))

        return self._builder.once(([x.digest for x in lower], inputs), make).layer

    def _toolchain(self, specs: tuple[str, ...]) -> tuple[list[Layer], tuple[str, ...]]:
        """Rust has the layer that Rust's own images have, below the interpreter's."""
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

    def _dependencies(self, toolchain: list[Layer], inferred: Inferred) -> tuple[list[Layer], Lock]:
        repository, earlier, layers = self._repository, self._earlier, list[Layer]()
        own_names = {project.name for project in repository.projects if project.name}
        required = [x for x in inferred.recipe.dependencies or () if x not in inferred.optional]
        required += [] if "pip" in own_names else ["pip"]
        optional = [x for x in inferred.optional if x not in self._uninstallable]
        unbundling = commands.unbundle_from_pip(f"{REPO_ROOT}/{x}" for x in repository.modules.values())

        whole = any(x.startswith((".", "-")) or "file:" in x for x in required + optional)
        with self._builder.step(self._workbench(toolchain)) as bench, ExitStack() as stack:
            self._set_out(bench, whole=whole)
            preferred = sorted(earlier.pins) if earlier else []
            pinned = set(map(requirement_name, preferred))
            preferred += [x for x in repository.preferred_versions if requirement_name(x) not in pinned]
            # Earlier pins hold the versions of the project's own day already.
            date = max(self._date, commands.RUNNER_DATE) if earlier else self._date
            locker = Locker(bench, own_names, date, preferred, inferred.guessed, self._late)
            failed: dict[str, Step] = {}

            def add_layer(lower: list[Layer], script: str, has_sources: bool) -> StepRecord:
                """A sandbox whose install failed serves again, so that nothing is fetched or built twice."""
                lacks_compilers = has_sources and all(x.role != "compilers" for x in lower)
                borrowed = toolchain_layers(self._builder, COMPILERS)[1] if lacks_compilers else []
                image = self._workbench([*lower, *(record.layer for record in borrowed)])
                step = failed.pop(image.id, None) or stack.enter_context(self._builder.step(image))
                advice = "Correct `toolchain` or `dependencies` in the task's `recipe`."
                try:
                    step.run("Installing dependencies", script, commands.build_env(), advice)
                except StepFailed as error:
                    if commands.installed_nothing(error.output):
                        failed[image.id] = step
                    raise
                step.mask_logins({})
                return StepRecord(layer=self._builder.capture("dependencies", step, image))

            def install(lock: Lock) -> None:
                """After an earlier try, a further layer holds just the difference."""
                layers[:], present = (earlier.dependencies, earlier.pins) if earlier else ((), frozenset())
                new, gone = [x for x in lock.pins if x not in present], sorted(present - set(lock.pins))
                if not (new or gone):
                    return
                names = sorted(set(map(requirement_name, gone)) - set(map(requirement_name, new)))
                script = locker.install_command(new) + commands.uninstall(names) + unbundling
                script, lower = script + commands.compile_packages(), [*toolchain, *layers]
                key = ([x.digest for x in lower], new, gone, unbundling)
                record = self._builder.once(key, lambda: add_layer(lower, script, lock.has_sources))
                layers.append(record.layer)

            lock, left_out = locker.lock_what_installs(required, optional, install)
        self._uninstallable |= left_out
        if listed := [x for x in left_out if x not in (*inferred.against_skips, *inferred.guessed)]:
            log.warning(
                "These test requirements cannot be installed, and are left out: %s.", ", ".join(listed)
            )
        return layers, lock

    def _installed_snapshot(self, lower: Sequence[Layer], install: tuple[str, ...]) -> Layer:
        files, env = self._snapshot.files, commands.install_env(self._date, self._snapshot.version)
        online = rust.network_env(CA_FILE)

        def work(step: Step) -> None:
            self._set_out(step, whole=True)
            for command in install:
                advice = "Set `install` or `dependencies` in the task's `recipe`."
                doing = "Installing the project" if "\n" in command else f"Running `{command}`"
                step.run(doing, command, env | online, advice)
            step.mask_logins(online)
            commit_snapshot(step, files, self._tag)

        # Keyed by the files, not by their source's name, so that every way of naming them shares the layer.
        return self._layer("snapshot", lower, (digests(files), install, env), work)

    def _set_out(self, step: Step, *, whole: bool) -> None:
        """Unless a build backend is to run, uv only needs its own settings."""
        files = self._snapshot.files
        copy_in(step, files if whole else {x: files[x] for x in ("pyproject.toml", "uv.toml") if x in files})
        if whole and self._tag:
            stand_in_history(step, self._tag)

    def _check(self, image: Image, inferred: Inferred, lock: Lock) -> check.Findings:
        """Look at the image as an episode will: offline, and without the build's tools."""
        log.info("Checking the image")
        repository, recipe, files = self._repository, inferred.recipe, self._snapshot.files
        installed = set(map(requirement_name, lock.pins)) & set(map(requirement_name, inferred.against_skips))
        optional = [x for x, line in repository.imports.wanted.items() if requirement_name(line) in installed]
        sample = repository.imports.sample_of_tests(related_tests.test_files(files), _SAMPLED_TEST_FILES)
        collecting = check.collecting(runner_for(recipe, files), RUN_DIR, sample)
        with self._builder.step(image, network=False) as step:

            def run(command: str) -> tuple[int, str]:
                result = step.sandbox.run(command, timeout=_CHECK_SECONDS, max_output=2_000_000)
                return 0 if result.stopped_by == "time" else result.exit_code, result.output

            def import_errors(modules: Collection[str], root: str) -> dict[str, str]:
                """One module's failure can spoil the next one's import, so each is confirmed alone."""
                found = check.import_errors(run(check.import_command(modules))[1], root) if modules else {}
                if len(modules) < 2:
                    return found
                return {x: error for module in found for x, error in import_errors([module], root).items()}

            errors = import_errors(repository.modules if recipe.install else (), REPO_ROOT)
            broken = import_errors(optional, "/")
            for name, data in collecting.inputs.items() if collecting else ():
                step.sandbox.write(f"{RUN_DIR}/{name}", data)
            status, collection = run(collecting.command) if collecting else (0, "")
            metadata = run(check.METADATA_COMMAND)[1]
        if status:
            log.info("Collecting tests ended with status %d: %s", status, collection[-1000:])
        for module, error in broken.items():
            log.info("%s cannot be imported: %s", module, error[-300:])
        unmet = check.unmet_requirements(metadata, lock.pins, inferred.python)
        return check.Findings(
            errors, broken, collection, check.collects(status, collection), *unmet, self._uninstallable
        )
