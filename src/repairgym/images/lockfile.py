"""Locks a Python recipe's requirements to exact versions, and installs them as layers."""

import datetime
import logging
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from pydantic import BaseModel

from repairgym.files import content_key
from repairgym.images import network
from repairgym.images.base import toolchain_layers
from repairgym.images.steps import Builder, Step, StepFailed, StepRecord
from repairgym.languages.interface import COMPILERS
from repairgym.languages.python import commands
from repairgym.languages.python.recipe import Inferred, Repository
from repairgym.languages.python.requirements import requirement_name
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.store.home import Store
from repairgym.store.layers import Image, Layer

log = logging.getLogger(__name__)

_OUTPUT = f"{RUN_DIR}/lock.txt"
_ADVICE = "Set `dependencies`, `date` or `toolchain` in the task's `recipe`."
_DOES_NOT_BUILD = re.compile(r"Failed\s+to\s+(?:download\s+and\s+)?(?:build|install:?)\s+`?([\w.-]+)")
_OUTDATED_SCRIPT = re.compile(r"\b(Attribute|Import|Syntax|Type)Error: ")
"""A setup.py that fails in this way was written for older build tools than uv can drive."""
_TIME_TO_FIX_SETUP = datetime.timedelta(days=365)
_NETWORK_FAULT = re.compile(r"Request failed after|error sending request|HTTP status server error")
_RUNNER = re.compile(r"(?i)pytest|pip\b(?!-)")


def is_network_fault(error: StepFailed) -> bool:
    """Tell whether a step failed because the index did not answer uv, or because the relay refused."""
    return bool(error.refusals or _NETWORK_FAULT.search(error.output))


def _raise_network_fault(error: StepFailed) -> None:
    """Raise a transient error again. Working around it would leave a poorer image in the store for good."""
    if is_network_fault(error):
        raise error


def names_paths(requirements: Iterable[str]) -> bool:
    """Tell whether any requirement is a folder or a file of the repository."""
    return any(x.startswith((".", "-")) or "file:" in x for x in requirements)


class Lock(BaseModel):
    needed_by: dict[str, tuple[str, ...]]
    """Each exact version, with the names of the packages that need it."""
    late: dict[str, datetime.date]
    has_sources: bool
    """Whether any package has no wheel, and so may need a compiler."""

    @property
    def pins(self) -> tuple[str, ...]:
        return tuple(self.needed_by)

    def leading_to(self, name: str) -> set[str]:
        """Give `name`, and the name of each package that needs it directly or through others."""
        parents = {requirement_name(pin): names for pin, names in self.needed_by.items()}
        found = [name]
        for each in found:
            found += [x for x in parents.get(each, ()) if x not in found]
        return set(found)


@dataclass(frozen=True)
class _Locker:
    """Locks requirements with uv, in a sandbox that holds the snapshot and is thrown away afterwards."""

    step: Step
    own_names: Collection[str]
    """The repository's packages. An installed copy, old or new, must not stand beside them."""
    date: datetime.date
    preferred: Sequence[str]
    """Exact versions that are kept where they fit."""
    guessed: Sequence[str]
    """Names that may be wrong. Only a wheel from before the date will do, so none of them is built."""
    late: dict[str, datetime.date] = field(default_factory=dict)
    """Packages that the index only has from a later day, as when their old files were uploaded again."""

    @property
    def latest(self) -> datetime.date:
        return max(self.date, commands.RUNNER_DATE)

    def lock_what_installs(
        self, required: Sequence[str], optional: Sequence[str], install: Callable[[Lock], None]
    ) -> tuple[Lock, dict[str, str]]:
        """Lock and `install`, leaving out each optional requirement that fails. Return those and why."""
        left_out: dict[str, str] = {}
        keep_to_date = self.date < self.latest
        while True:
            lock, kept = None, [x for x in optional if x not in left_out]
            try:
                install(lock := self._lock(required, kept, keep_to_date))
                return lock, left_out
            except StepFailed as error:
                _raise_network_fault(error)
                blamed = _culprits(error.output, kept, lock)
                if not blamed and lock and keep_to_date:
                    keep_to_date = False  # Releases from before our oldest interpreter may not build for it.
                    continue
                if not (blamed := blamed or ([] if lock else self._first_to_fail(required, kept))):
                    raise
                log.info("Leaving out %s. %s", ", ".join(blamed), error)
                left_out |= dict.fromkeys(blamed, error.output)

    def install_command(self, pins: Sequence[str]) -> str:
        return commands.install_locked(pins, self.latest, self.late)

    def _first_to_fail(self, required: Sequence[str], optional: Sequence[str]) -> list[str]:
        """Bisect for the optional requirement that fails. Raises if the required ones fail alone."""
        self._lock(required, (), False)
        good, bad = 0, len(optional)
        while bad - good > 1:
            try:
                self._lock(required, optional[: (middle := (good + bad) // 2)], False)
                good = middle
            except StepFailed as error:
                _raise_network_fault(error)
                bad = middle
        return list(optional[good:bad])

    def _lock(self, required: Sequence[str], optional: Sequence[str], keep_to_date: bool) -> Lock:
        """Lock once. Nearby commits share the stored result, unless it depends on the snapshot's files."""
        wanted = [*required, *optional]

        def make() -> Lock:
            self.step.sandbox.write(_OUTPUT, "\n".join(self.preferred).encode())
            if keep_to_date:
                self._prefer_project_date(required, optional)
            self._resolve(wanted, self.latest)
            found = commands.locked_dependencies(self.step.sandbox.read(_OUTPUT).decode(errors="replace"))
            others = {x: via for x, via in found.items() if requirement_name(x) not in self.own_names}
            trial = f"{self.install_command(list(others))} --dry-run --only-binary :all:"
            try:
                self.step.run("Looking for wheels", trial, commands.build_env())
            except StepFailed:
                return Lock(needed_by=others, late=self.late, has_sources=True)
            return Lock(needed_by=others, late=self.late, has_sources=False)

        if names_paths(wanted) or self._configures_uv():
            return make()
        inputs = (wanted, keep_to_date, str(self.date), str(self.late), sorted(self.own_names))
        key = content_key(self.step.image.id, network.package_index(), inputs, self.preferred, self.guessed)
        found = Store.current().once("resolutions", key, Lock, make)
        self.late.update(found.late)
        return found

    def _configures_uv(self) -> bool:
        search = r"test -e uv.toml || grep -qsE '^\[*(tool\.)?uv\b' pyproject.toml"
        return not self.step.sandbox.run(search, timeout=120).exit_code

    def _prefer_project_date(self, required: Sequence[str], optional: Sequence[str]) -> None:
        """Prefer versions from the project's own date, for a project that is older than our oldest pytest."""
        own_day = [x for x in required if not _RUNNER.match(x)]
        others = [x for x in optional if not _RUNNER.match(x)]
        for requirements in filter(None, dict.fromkeys((tuple(own_day), (*own_day, *others)))):
            try:
                self._resolve(requirements, self.date)
            except StepFailed as error:
                _raise_network_fault(error)

    def _resolve(self, requirements: Sequence[str], date: datetime.date) -> None:
        guesses = _names(self.guessed)
        script = commands.lock(requirements, date, self.late, _OUTPUT, sorted(guesses))
        try:
            self.step.run("Locking dependencies", script, commands.build_env(), _ADVICE)
        except StepFailed as error:
            later = commands.only_published_later(error.output)
            if (unbuilt := _DOES_NOT_BUILD.search(error.output)) and _OUTDATED_SCRIPT.search(error.output):
                later[requirement_name(unbuilt[1])] = date + _TIME_TO_FIX_SETUP
            later = {x: day for x, day in later.items() if x not in {*guesses, *self.own_names, *self.late}}
            if date < self.latest or not later or "file://" in error.output:
                raise
            log.info("Allowing later releases of %s, since no earlier one will do", ", ".join(later))
            self.late.update(later)
            self._resolve(requirements, date)


def _names(requirements: Iterable[str]) -> set[str]:
    return set(map(requirement_name, requirements))


def _culprits(output: str, optional: Sequence[str], lock: Lock | None) -> list[str]:
    """Find the optional requirements that uv blames: for a failed install, or else for a failed lock."""
    unbuilt = _DOES_NOT_BUILD.search(output)
    if unbuilt and lock:
        names = lock.leading_to(requirement_name(re.sub(r"-\d.*", "", unbuilt[1])))
        return [x for x in optional if requirement_name(x) in names]
    if unbuilt:
        chain = "".join(re.findall(r"(?s)`[^`]+`\s+\(v[^)]*\)\s+was\s+included\s+because.*", output))
        names = _names([unbuilt[1], *re.findall(r"`([\w.-]+)", chain)])
        return [x for x in optional if requirement_name(x) in names]
    # Blame the last requirement in a conflict, since the surest ones come first.
    asked = " ".join(re.findall(r"you\s+require\s+(.*?)\s+we\s+can", output, re.DOTALL))
    names = _names(re.findall(r"(?<![\w.-])[A-Za-z][\w.-]*\w", asked))
    return [x for x in optional if requirement_name(x) in names][-1:]


class Dependencies:
    """Builds the layers of locked dependencies on one toolchain, over all the tries of one build.

    The first recipe gets a layer, and each later one a layer of differences.
    """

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

    def install(self, inferred: Inferred, date: datetime.date, step: Step) -> Lock:
        """Lock in `step`, which holds the snapshot, and add the layer that makes the image match."""
        own_names = self._repository.own_names
        required = [*inferred.required, *([] if "pip" in own_names else ["pip"])]
        optional = [x for x in inferred.optional if x not in self.uninstallable]
        pinned = set(map(requirement_name, self._pins))
        preferred = sorted(self._pins)
        preferred += [x for x in self._repository.preferred_versions if requirement_name(x) not in pinned]
        # Earlier pins hold the versions of the project's own day already.
        day = max(date, commands.RUNNER_DATE) if self._pins else date
        locker = _Locker(step, own_names, day, preferred, inferred.guessed, self._late)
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

    def _add_layer(self, locker: _Locker, lock: Lock, sandboxes: ExitStack) -> None:
        new, gone = [x for x in lock.pins if x not in self._pins], sorted(set(self._pins) - set(lock.pins))
        if not (new or gone):
            return
        names = sorted(set(map(requirement_name, gone)) - set(map(requirement_name, new)))
        unbundling = commands.unbundle(f"{REPO_ROOT}/{x}" for x in self._repository.modules.values())
        script = locker.install_command(new) + commands.uninstall(names) + unbundling
        lower = [*self.toolchain, *self.layers]

        def make() -> StepRecord:
            lacks_compilers = lock.has_sources and all(x.role != "compilers" for x in lower)
            borrowed = toolchain_layers(self._builder, COMPILERS)[1] if lacks_compilers else []
            image = self._with_tools([*lower, *(record.layer for record in borrowed)])
            step = self._run(image, script + commands.compile_packages(), sandboxes)
            step.mask_logins()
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
