"""Locks a Python recipe's requirements to exact versions, and installs them as layers.

Commits close in time ask for the same lock, so what is found for one is stored for the others: the lock, its
layer, and the failures that made it leave optional requirements out.
"""

import datetime
import logging
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TypeVar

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
        """Lock once. Nearby commits share the stored result, unless it depends on the snapshot's files."""
        wanted = [*required, *optional]

        def make() -> Lock:
            self.step().sandbox.write(_OUTPUT, "\n".join(self.preferred).encode())
            if keep_to_date:
                self._prefer_project_date(required, optional)
            self._resolve(wanted, self.latest)
            found = commands.locked_dependencies(self.step().sandbox.read(_OUTPUT).decode(errors="replace"))
            others = {x: via for x, via in found.items() if requirement_name(x) not in self.own_names}
            trial = f"{self.install_command(list(others))} --dry-run --only-binary :all:"
            try:
                self.step().run("Looking for wheels", trial, commands.build_env())
            except StepFailed:
                return Lock(needed_by=others, late=self.late, has_sources=True)
            return Lock(needed_by=others, late=self.late, has_sources=False)

        if names_paths(wanted) or self.has_uv_settings:
            return make()
        inputs = (wanted, keep_to_date, str(self.date), str(self.late), sorted(self.own_names))
        key = content_key(self.image.id, network.package_index(), inputs, self.preferred, self.guessed)

        def can_go_on(output: str) -> object:
            return optional and (_NO_SOLUTION.search(output) or _DOES_NOT_BUILD.search(output))

        found = Store.current().once(
            "resolutions", key, Lock, lambda: self.unless_known_to_fail(key, can_go_on, make)
        )
        self.late.update(found.late)
        return found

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
        self._needs_own_date = False
        self.date = datetime.date.max
        """The day as of which the latest lock was made."""
        self._after_failure: dict[str, Step] = {}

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
                own_names,
                # Earlier pins hold the versions of the project's own day already.
                max(day, commands.RUNNER_DATE) if self._pins else day,
                day < date,
                preferred,
                inferred.guessed,
                self._late,
            )
            with ExitStack() as sandboxes:
                sandboxes.callback(self._after_failure.clear)
                return locker.lock_what_installs(
                    required, optional, lambda lock, kept: self._add_layer(locker, lock, kept, sandboxes)
                )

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

    def _add_layer(self, locker: _Locker, lock: Lock, optional: Sequence[str], sandboxes: ExitStack) -> None:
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

        def can_go_on(output: str) -> object:
            return _culprits(output, optional, lock)

        inputs = ([x.digest for x in lower], new, gone, unbundling)
        made = self._builder.once(inputs, lambda: locker.unless_known_to_fail(inputs, can_go_on, make))
        self.layers.append(made.layer)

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
