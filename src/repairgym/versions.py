"""Defines the format version that every stored file carries, and keeps old files usable."""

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
    """Refuse a file from a later release. Call this first, so that it is not reported as damaged."""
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
    """Parse JSON that this release or an earlier one wrote. Raises ValueError on damage."""
    fields = json.loads(data)
    refuse_newer(fields, place, error)
    return fields


def without_defaults(settings: Any) -> dict[str, Any]:
    """Return a dataclass's fields that differ from their defaults, so that a new field changes no key."""
    values = ((field, getattr(settings, field.name)) for field in dataclasses.fields(settings))
    return {field.name: value for field, value in values if value != field.default}
