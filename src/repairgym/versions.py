"""The version that every stored file carries, and what keeps old files usable in later releases."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from repairgym.errors import InputError, RepairGymError

FORMAT_VERSION = 1
"""Raise it when an earlier release would misread what this one writes. tests/stored says what follows."""
FormatVersion = Annotated[int, Field(ge=1, le=FORMAT_VERSION)]


def versioned(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {**fields, "repairgym_format": FORMAT_VERSION}


def refuse_newer(fields: object, place: object, error: type[RepairGymError] = InputError) -> None:
    """Call it before judging anything else: a later release's file must not pass for a damaged one."""
    if not isinstance(fields, Mapping):
        return
    try:
        version = float(fields.get("repairgym_format", 1))  # Tables and tensor files may hold it as text.
    except (TypeError, ValueError, OverflowError):
        return
    if version > FORMAT_VERSION:
        raise error(
            f"{place}: a later release wrote this, in format {version:g}, and this one reads up to "
            f"{FORMAT_VERSION}. Upgrade repairgym."
        )


def parse_stored(data: bytes | str, place: object, error: type[RepairGymError] = InputError) -> Any:
    """JSON that this release or an earlier one wrote. Damage raises ValueError."""
    fields = json.loads(data)
    refuse_newer(fields, place, error)
    return fields


def without_defaults(settings: Any) -> dict[str, Any]:
    """A dataclass's fields for a stored key, which a field that a later release adds must not change."""
    values = ((field, getattr(settings, field.name)) for field in dataclasses.fields(settings))
    return {field.name: value for field, value in values if value != field.default}
