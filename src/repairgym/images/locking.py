"""Turning a recipe's requirements into exact versions that install."""

import datetime
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import BaseModel

from repairgym.errors import BuildError
from repairgym.files import content_key
from repairgym.images import network
from repairgym.images.steps import Step
from repairgym.languages.python import commands
from repairgym.languages.python.requirements import requirement_name
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.store.home import Store

log = logging.getLogger(__name__)
_OUTPUT = f"{RUN_DIR}/lock.txt"
_ADVICE = "Set `dependencies`, `date` or `toolchain` in the task's `recipe`."
_NO_COMPILER = re.compile(
    r"(unable to execute|command|No such file or directory:) '[\w-]*(gcc|g\+\+|cc|c\+\+)'|Unknown compiler"
)


def lacks_compiler(error: BuildError) -> bool:
    return bool(_NO_COMPILER.search(str(error)))


class _Lock(BaseModel):
    locked: tuple[str, ...]
    late: dict[str, datetime.date]


@dataclass(frozen=True)
class Locker:
    """Works in a sandbox that holds the snapshot, and that is thrown away afterwards."""

    step: Step
    project: str
    """Its name."""
    date: datetime.date
    late: dict[str, datetime.date] = field(default_factory=dict)
    """Packages that the index only has from a later day, as when their old files were uploaded again."""

    @property
    def latest(self) -> datetime.date:
        return max(self.date, commands.RUNNER_DATE)

    def lock(self, requirements: Sequence[str], *, keep_to_date: bool = True) -> tuple[str, ...]:
        """Stored, unless the snapshot has a say in it: nearby commits ask the same question."""
        if any(x.startswith((".", "-")) or "file:" in x for x in requirements) or self._configures_uv():
            return self._lock(requirements, keep_to_date)

        def make() -> _Lock:
            return _Lock(locked=self._lock(requirements, keep_to_date), late=self.late)

        inputs = (list(requirements), keep_to_date, str(self.date), str(self.late), self.project)
        key = content_key(self.step.image.id, network.package_index(), inputs)
        found = Store.current().once("resolutions", key, _Lock, make)
        self.late.update(found.late)
        return found.locked

    def _configures_uv(self) -> bool:
        search = r"test -e uv.toml || grep -qsE '^\[*(tool\.)?uv\b' pyproject.toml"
        return not self.step.sandbox.run(search, timeout=120).exit_code

    def _lock(self, requirements: Sequence[str], keep_to_date: bool) -> tuple[str, ...]:
        """A project from before our oldest runner keeps its own day's versions of all that it can."""
        self.step.sandbox.write(_OUTPUT, b"")
        if keep_to_date and self.date < self.latest:
            with suppress(BuildError):
                self._resolve([x for x in requirements if not x.lower().startswith("pytest")], self.date)
        self._resolve(requirements, self.latest)
        locked = commands.locked_dependencies(self.step.sandbox.read(_OUTPUT).decode(errors="replace"))
        return tuple(line for line in locked if requirement_name(line) != self.project)

    def lock_what_installs(
        self, requirements: Sequence[str], optional: Sequence[str], *, can_add_compiler: bool
    ) -> tuple[str, ...]:
        """The slow way, for when the whole list has failed: each optional requirement is tried in turn."""
        kept = [x for x in requirements if x not in optional]
        locked, pending = self._tried(kept), [list(optional)] if optional else []
        while pending:
            group = pending.pop()
            try:
                locked = self._tried(kept + group)
                kept += group
            except BuildError as error:
                if can_add_compiler and lacks_compiler(error):
                    raise
                if len(group) > 1:
                    pending += [group[len(group) // 2 :], group[: len(group) // 2]]
                else:
                    log.warning("The test requirement %s cannot be installed, and is left out.", group[0])
                    log.info("%s", error)
        return locked

    def install_command(self, locked: Sequence[str]) -> str:
        return commands.install_locked(locked, self.latest, self.late)

    def _resolve(self, requirements: Sequence[str], date: datetime.date) -> None:
        script = commands.lock(requirements, date, self.late, _OUTPUT)
        try:
            self.step.run("Locking dependencies", script, commands.build_env(), _ADVICE)
        except BuildError as error:
            later = commands.only_published_later(str(error))
            if date < self.latest or later.keys() <= self.late.keys():
                raise
            log.info("Allowing later releases of %s, since there are no earlier ones", ", ".join(later))
            self.late.update(later)
            self._resolve(requirements, date)

    def _tried(self, requirements: Sequence[str]) -> tuple[str, ...]:
        try:
            return self._installed(self.lock(requirements))
        except BuildError:
            if self.date == self.latest:
                raise
        # Releases from before our oldest interpreter may not build for it.
        return self._installed(self.lock(requirements, keep_to_date=False))

    def _installed(self, locked: tuple[str, ...]) -> tuple[str, ...]:
        self.step.run("Trying dependencies", self.install_command(locked), commands.build_env(), _ADVICE)
        return locked
