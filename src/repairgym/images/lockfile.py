"""Locks a Python recipe's requirements to exact versions, and installs them as layers.

Commits close in time ask for the same lock, so what is found for one is stored for the others: the lock, its
layer, the wheels that had to be compiled, and the failures that made it leave optional requirements out.
"""

import datetime
import logging
import posixpath
import re
import stat
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from pydantic import BaseModel

from repairgym.files import content_key
from repairgym.images import network
from repairgym.images.base import toolchain_layers
from repairgym.images.steps import Builder, Step, StepFailed, StepRecord
from repairgym.languages.interface import COMPILERS
from repairgym.languages.python import commands
from repairgym.languages.python.recipe import Inferred, Repository
from repairgym.languages.python.requirements import packaging_files, requirement_name
from repairgym.patches.changes import digests
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.store.home import Store
from repairgym.store.layers import Image, Layer, Member

log = logging.getLogger(__name__)

_OUTPUT = f"{RUN_DIR}/lock.txt"
_ADVICE = "Set `dependencies`, `date` or `toolchain` in the task's `recipe`."
_INSTALL_ADVICE = "Correct `toolchain` or `dependencies` in the task's `recipe`."
_NO_WHEEL = re.compile(r"Wheels\s+are\s+required\s+for\s+`([\w.-]+)")
_DOES_NOT_BUILD = re.compile(r"Failed\s+to\s+(?:download\s+and\s+)?(?:build|install:?)\s+`?([\w.-]+)")
_OUTDATED_SCRIPT = re.compile(r"\b(Attribute|Import|Syntax|Type)Error: ")
"""A setup.py that fails in this way was written for older build tools than uv can drive."""
_TIME_TO_FIX_SETUP = datetime.timedelta(days=365)
_NETWORK_FAULT = re.compile(r"Request failed after|error sending request|HTTP status server error")
_NO_SOLUTION = re.compile(r"No\s+solution\s+found")
_TOO_EARLY = re.compile(r"was\s+filtered\s+by\s+`exclude-newer")
_UV_SETTINGS = re.compile(r"(?m)^\[*(tool\.)?uv\b")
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
    without_wheels: tuple[str, ...]
    """The pins for which the index has only source."""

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

    def needs_of(self, pin: str) -> list[str]:
        """Give the pins that a package needs directly."""
        return [x for x, names in self.needed_by.items() if requirement_name(pin) in names]

    def narrowed_to(self, names: Collection[str]) -> "Lock":
        """Keep the pins that `names` need. Fewer requirements allow the same versions, so uv is not asked."""
        kept = {x: y for x, y in self.needed_by.items() if self.leading_to(requirement_name(x)) & set(names)}
        return self.model_copy(update={"needed_by": kept})


class _Failure(BaseModel):
    """A failure of uv's that a build went on from."""

    output: str
    late: dict[str, datetime.date]


class _TooEarly(Exception):
    """The requirements ask for a release that is later than the shared lock."""


_Made = TypeVar("_Made")


@dataclass(frozen=True)
class _Locker:
    """Locks requirements with uv, in a sandbox that holds the snapshot and is thrown away afterwards."""

    image: Image
    step: Callable[[], Step]
    """Gives that sandbox, and starts it at the first call."""
    has_uv_settings: bool
    packaging: Callable[[Sequence[str]], str | None]
    """Gives a key for all that decides what these paths of the snapshot require, if that is known."""
    own_names: Collection[str]
    """The repository's packages. An installed copy, old or new, must not stand beside them."""
    date: datetime.date
    is_shared: bool
    """Whether `date` is earlier than the commit's own."""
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
        self, required: Sequence[str], optional: Sequence[str], install: Callable[[Lock, Sequence[str]], None]
    ) -> tuple[Lock, dict[str, str]]:
        """Lock and `install`, leaving out each optional requirement that fails. Return those and why."""
        left_out: dict[str, str] = {}
        keep_to_date = self.date < self.latest
        lock: Lock | None = None
        while True:
            kept = [x for x in optional if x not in left_out]
            try:
                install(lock := lock or self._lock(required, kept, keep_to_date), kept)
                return lock, left_out
            except StepFailed as error:
                _raise_network_fault(error)
                if self.is_shared and _TOO_EARLY.search(error.output):
                    raise _TooEarly from error
                blamed = _culprits(error.output, kept, lock)
                if not blamed and lock and keep_to_date:
                    # Releases from before our oldest interpreter may not build for it.
                    lock, keep_to_date = None, False
                    continue
                if not (blamed := blamed or ([] if lock else self._first_to_fail(required, kept))):
                    raise
                log.info("Leaving out %s. %s", ", ".join(blamed), error)
                left_out |= dict.fromkeys(blamed, error.output)
                wanted = [*required, *(x for x in kept if x not in blamed)]
                lock = (
                    lock.narrowed_to({*_names(wanted), *self.own_names})
                    if lock and not names_paths(wanted)
                    else None
                )

    def install_command(self, pins: Sequence[str]) -> str:
        return commands.install_locked(pins, self.latest, self.late)

    def unless_known_to_fail(
        self, inputs: object, can_go_on: Callable[[str], object], make: Callable[[], _Made]
    ) -> _Made:
        """Call `make`, or repeat its stored failure. `can_go_on` judges uv's output.

        A failure that ends the build is not stored, so that another try is a real one.
        """
        store, key = Store.current(), content_key(network.package_index(), inputs)
        if (known := store.get("failures", key, _Failure)) and can_go_on(known.output):
            self.late.update(known.late)
            error = StepFailed(f"It failed in an earlier build:\n{known.output[-4500:]}")
            error.output = known.output
            raise error
        try:
            return make()
        except StepFailed as error:
            if can_go_on(error.output) and not is_network_fault(error):
                store.put("failures", key, _Failure(output=error.output, late=self.late))
            raise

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
        """Lock once. Nearby commits share the stored result, unless any file may have a say in it."""
        wanted = [*required, *optional]

        def make() -> Lock:
            self.step().sandbox.write(_OUTPUT, "\n".join(self.preferred).encode())
            if keep_to_date:
                self._prefer_project_date(required, optional)
            self._resolve(wanted, self.latest)
            found = commands.locked_dependencies(self.step().sandbox.read(_OUTPUT).decode(errors="replace"))
            others = {x: via for x, via in found.items() if requirement_name(x) not in self.own_names}
            return Lock(needed_by=others, late=self.late, without_wheels=self._without_wheels(others))

        paths = [x for x in wanted if names_paths([x])]
        if (packaging := self.packaging(paths) if paths else "") is None or self.has_uv_settings:
            return make()
        inputs = (wanted, packaging, keep_to_date, str(self.date), str(self.late), sorted(self.own_names))
        key = content_key(self.image.id, network.package_index(), inputs, self.preferred, self.guessed)

        def can_go_on(output: str) -> object:
            is_known = _NO_SOLUTION.search(output) or _DOES_NOT_BUILD.search(output)
            return optional and is_known and "file://" not in output  # The fault may be this commit's alone.

        found = Store.current().once(
            "resolutions", key, Lock, lambda: self.unless_known_to_fail(key, can_go_on, make)
        )
        self.late.update(found.late)
        return found

    def _without_wheels(self, pins: Iterable[str]) -> tuple[str, ...]:
        """Find the pins that have no wheel. uv names one at a time."""
        rest, found = {requirement_name(x): x for x in pins if not _is_address(x)}, list[str]()
        while rest:
            trial = f"{self.install_command(list(rest.values()))} --dry-run --only-binary :all:"
            try:
                self.step().run("Looking for wheels", trial, commands.build_env())
                break
            except StepFailed as error:
                _raise_network_fault(error)
                if not (named := _names(_NO_WHEEL.findall(error.output)) & rest.keys()):
                    break  # The install will say what is wrong.
                found += map(rest.pop, sorted(named))
        return tuple(found)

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
            self.step().run("Locking dependencies", script, commands.build_env(), _ADVICE)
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


def _is_address(pin: str) -> bool:
    return "://" in pin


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
        origin: str,
    ) -> None:
        """Snapshots of one `origin` share the locks for which their own build backend had to be asked."""
        self._builder, self._repository, self._with_tools = builder, repository, with_tools
        self.toolchain, self._origin = toolchain, origin
        self.layers: list[Layer] = []
        self.uninstallable: dict[str, str] = {}
        """The installer's output for each optional requirement that has been left out."""
        self._pins: tuple[str, ...] = ()
        self._late: dict[str, datetime.date] = {}
        self._needs_own_date = False
        self.date = datetime.date.max
        """The day as of which the latest lock was made."""

    def install(
        self, inferred: Inferred, date: datetime.date, shared_date: datetime.date, step: Callable[[], Step]
    ) -> Lock:
        """Lock as of `shared_date`, or as of `date` if that is too early, and add the layer that matches.

        `step` gives a sandbox that holds the snapshot. It is not called where the store has the answers.
        """
        own_names, root = self._repository.own_names, self._repository.root
        required = [*inferred.required, *([] if "pip" in own_names else ["pip"])]
        optional = [x for x in inferred.optional if x not in self.uninstallable]
        pinned = set(map(requirement_name, self._pins))
        preferred = sorted(self._pins)
        preferred += [x for x in self._repository.preferred_versions if requirement_name(x) not in pinned]
        has_uv_settings = "uv.toml" in root.files or bool(_UV_SETTINGS.search(root.text("pyproject.toml")))

        def lock_as_of(day: datetime.date) -> tuple[Lock, dict[str, str]]:
            self.date = day
            locker = _Locker(
                self._with_tools(self.toolchain),
                step,
                has_uv_settings,
                self._packaging_of,
                own_names,
                # Earlier pins hold the versions of the project's own day already.
                max(day, commands.RUNNER_DATE) if self._pins else day,
                day < date,
                preferred,
                inferred.guessed,
                self._late,
            )
            return locker.lock_what_installs(required, optional, partial(self._add_layer, locker))

        try:
            lock, left_out = lock_as_of(date if self._needs_own_date else shared_date)
        except _TooEarly:
            log.info("Locking as of %s, since the requirements ask for releases after %s", date, shared_date)
            self._needs_own_date = True
            lock, left_out = lock_as_of(date)
        self._pins = lock.pins
        self.uninstallable |= left_out
        if listed := [x for x in left_out if x not in (*inferred.against_skips, *inferred.guessed)]:
            log.warning(
                "These test requirements cannot be installed, and are left out: %s.", ", ".join(listed)
            )
        return lock

    def _packaging_of(self, paths: Sequence[str]) -> str | None:
        """Hash the files that say what the repository's packages require, if `paths` names only those.

        A setup.py may read any other file too. The check then finds the requirement that the lock lacks.
        """
        packages = self._repository.packages
        if not self._origin or {x.partition("[")[0] for x in paths} - {x.path for x in packages}:
            return None
        return content_key(self._origin, [digests(packaging_files(project)) for project in packages])

    def _add_layer(self, locker: _Locker, lock: Lock, optional: Sequence[str]) -> None:
        new, gone = [x for x in lock.pins if x not in self._pins], sorted(set(self._pins) - set(lock.pins))
        if not (new or gone):
            return
        names = sorted(set(map(requirement_name, gone)) - set(map(requirement_name, new)))
        unbundling = commands.unbundle(f"{REPO_ROOT}/{x}" for x in self._repository.modules.values())
        script = f"{locker.install_command(new)} --find-links {commands.WHEELS}"
        script += commands.uninstall(names) + unbundling + commands.compile_packages()
        lower = [*self.toolchain, *self.layers]

        def can_go_on(output: str) -> object:
            return _culprits(output, optional, lock)

        def make() -> StepRecord:
            wheels = [self._wheel(locker, lock, x, can_go_on) for x in lock.without_wheels if x in new]
            image = self._with_compilers(lower) if any(map(_is_address, new)) else self._with_tools(lower)
            with self._builder.step(image) as step:
                for wheel in (x for layer in wheels for x in self._builder.store.members(layer)):
                    step.sandbox.write(f"{commands.WHEELS}/{wheel.path}", wheel.read())
                install = f"mkdir -p {commands.WHEELS}\n{script}"
                step.run("Installing dependencies", install, commands.build_env(), _INSTALL_ADVICE)
                step.mask_logins()
                return StepRecord(layer=self._builder.capture("dependencies", step, image))

        inputs = ([x.digest for x in lower], new, gone, unbundling)
        made = self._builder.once(inputs, lambda: locker.unless_known_to_fail(inputs, can_go_on, make))
        self.layers.append(made.layer)

    def _wheel(self, locker: _Locker, lock: Lock, pin: str, can_go_on: Callable[[str], object]) -> Layer:
        """Compile a package once, for all locks that have it and the same versions of what it needs.

        It is built alone, so no project and no other package can alter what others will install. A failure
        may be due to the day's build tools, and so holds for that day only.
        """

        def make() -> StepRecord:
            script = commands.build_wheel(pin, locker.latest, locker.late)
            with self._builder.step(self._with_compilers(self.toolchain)) as step:
                step.run(f"Compiling {pin}", script, commands.build_env(), _INSTALL_ADVICE)
                files = [x for x in step.sandbox.changes(commands.WHEELS) if stat.S_ISREG(x.mode)]
            wheels = (Member(posixpath.basename(x.path), x.mode, x.data) for x in files)
            return StepRecord(layer=self._builder.store.add_layer("wheel", wheels))

        inputs = (
            "wheel",
            [x.digest for x in self.toolchain],
            network.package_index(),
            pin,
            lock.needs_of(pin),
        )
        dated = (inputs, str(locker.latest), str(locker.late))
        return self._builder.once(inputs, lambda: locker.unless_known_to_fail(dated, can_go_on, make)).layer

    def _with_compilers(self, layers: Sequence[Layer]) -> Image:
        """Lend the compilers to a step, unless the toolchain has them."""
        has_them = any(x.role == "compilers" for x in layers)
        borrowed = [] if has_them else toolchain_layers(self._builder, COMPILERS)[1]
        return self._with_tools([*layers, *(record.layer for record in borrowed)])
