"""The layers that hold a Python project's locked dependencies, over all the tries of one build."""

import datetime
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from repairgym.images.locking import Lock, Locker
from repairgym.images.steps import Builder, Step, StepFailed, StepRecord
from repairgym.images.toolchains import toolchain_layers
from repairgym.languages.interface import COMPILERS
from repairgym.languages.python import commands
from repairgym.languages.python.recipe import Inferred, Repository
from repairgym.languages.python.requirements import requirement_name
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.store.image import Image, Layer

log = logging.getLogger(__name__)


class Dependencies:
    """Belongs to one toolchain. The first recipe gets a layer, and each later one a layer of differences."""

    def __init__(
        self,
        builder: Builder,
        repository: Repository,
        toolchain: Sequence[Layer],
        with_tools: Callable[[Sequence[Layer]], Image],
    ) -> None:
        self._builder, self._repository, self._with_tools = builder, repository, with_tools
        self.toolchain = toolchain
        self.layers: list[Layer] = []
        self.uninstallable: dict[str, str] = {}
        """The installer's output for each optional requirement that has been left out."""
        self._pins: tuple[str, ...] = ()
        self._late: dict[str, datetime.date] = {}
        self._after_failure: dict[str, Step] = {}

    def install(self, inferred: Inferred, date: datetime.date, bench: Step) -> Lock:
        """Lock in `bench`, which holds the snapshot, and add the layer that makes the image match."""
        own_names = self._repository.own_names
        required = [*inferred.required, *([] if "pip" in own_names else ["pip"])]
        optional = [x for x in inferred.optional if x not in self.uninstallable]
        pinned = set(map(requirement_name, self._pins))
        preferred = sorted(self._pins)
        preferred += [x for x in self._repository.preferred_versions if requirement_name(x) not in pinned]
        # Earlier pins hold the versions of the project's own day already.
        day = max(date, commands.RUNNER_DATE) if self._pins else date
        locker = Locker(bench, own_names, day, preferred, inferred.guessed, self._late)
        with ExitStack() as sandboxes:
            sandboxes.callback(self._after_failure.clear)
            lock, left_out = locker.lock_what_installs(
                required, optional, lambda lock: self._add_layer(locker, lock, sandboxes)
            )
        self._pins = lock.pins
        self.uninstallable |= left_out
        if listed := [x for x in left_out if x not in (*inferred.against_skips, *inferred.guessed)]:
            log.warning(
                "These test requirements cannot be installed, and are left out: %s.", ", ".join(listed)
            )
        return lock

    def _add_layer(self, locker: Locker, lock: Lock, sandboxes: ExitStack) -> None:
        new, gone = [x for x in lock.pins if x not in self._pins], sorted(set(self._pins) - set(lock.pins))
        if not (new or gone):
            return
        names = sorted(set(map(requirement_name, gone)) - set(map(requirement_name, new)))
        unbundling = commands.unbundle_from_pip(f"{REPO_ROOT}/{x}" for x in self._repository.modules.values())
        script = locker.install_command(new) + commands.uninstall(names) + unbundling
        lower = [*self.toolchain, *self.layers]

        def make() -> StepRecord:
            lacks_compilers = lock.has_sources and all(x.role != "compilers" for x in lower)
            borrowed = toolchain_layers(self._builder, COMPILERS)[1] if lacks_compilers else []
            image = self._with_tools([*lower, *(record.layer for record in borrowed)])
            step = self._run(image, script + commands.compile_packages(), sandboxes)
            step.mask_logins({})
            return StepRecord(layer=self._builder.capture("dependencies", step, image))

        self.layers.append(self._builder.once(([x.digest for x in lower], new, gone, unbundling), make).layer)

    def _run(self, image: Image, script: str, sandboxes: ExitStack) -> Step:
        """A sandbox in which the install failed serves again, so that nothing is fetched or built twice."""
        step = self._after_failure.pop(image.id, None) or sandboxes.enter_context(self._builder.step(image))
        advice = "Correct `toolchain` or `dependencies` in the task's `recipe`."
        try:
            step.run("Installing dependencies", script, commands.build_env(), advice)
        except StepFailed as error:
            if commands.installed_nothing(error.output):
                self._after_failure[image.id] = step
            raise
        return step
