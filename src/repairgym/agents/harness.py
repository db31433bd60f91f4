"""Describes an outside harness: an agent of someone else's, which runs inside the sandbox."""

import datetime
import os
import re
from importlib import resources
from typing import Annotated

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError, field_validator

from repairgym.errors import InputError
from repairgym.files import read_toml

BUILT_IN = ("codex", "mini-swe-agent", "openhands")
_Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]


class Harness(BaseModel):
    """What a harness's TOML file holds."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    command: _Text
    """A shell script, which is run at the repository's root."""
    packages: tuple[str, ...] = ()
    """Requirements from the Python index, which get an interpreter of their own."""
    date: datetime.date | None = None
    """No later release is installed, which locks what `packages` need."""
    env: dict[str, _Text] = {}

    @field_validator("command")
    @classmethod
    def _is_not_blank(cls, command: str) -> str:
        if not command.strip():
            raise ValueError("it should not be empty")
        return command

    @field_validator("packages")
    @classmethod
    def _are_requirements(cls, packages: tuple[str, ...]) -> tuple[str, ...]:
        for package in packages:
            try:
                Requirement(package)
            except InvalidRequirement:
                raise ValueError(f"{package!r} should be a requirement, such as NAME==VERSION") from None
        return packages

    @field_validator("env")
    @classmethod
    def _are_names(cls, env: dict[str, str]) -> dict[str, str]:
        if odd := [name for name in env if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]:
            raise ValueError(f"{odd[0]!r} should be a variable's name")
        return env


def load_harness(source: str | os.PathLike[str]) -> Harness:
    """Read a built-in harness by its name, or any other from its file."""
    if source in BUILT_IN:
        source = str(resources.files("repairgym.agents") / f"harnesses/{source}.toml")
    elif not os.path.lexists(os.path.expanduser(source)):
        raise InputError(
            f"There is no harness {os.fspath(source)!r}. Give {', '.join(BUILT_IN)} or a TOML file."
        )
    try:
        return Harness.model_validate(read_toml(source))
    except ValidationError as error:
        problems = (
            f"`{'.'.join(map(str, x['loc']))}`: {x['msg'].removeprefix('Value error, ')}"
            for x in error.errors()
        )
        raise InputError(
            f"{os.fspath(source)}: {'; '.join(problems)}. A harness has a `command`, and may have a list of "
            "`packages`, a `date` and a table `env` of texts."
        ) from None
