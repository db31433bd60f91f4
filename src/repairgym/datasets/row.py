"""A row's fields, read by type. A wrong one raises an `InputError` that names the place and the field."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from repairgym.errors import InputError
from repairgym.task import as_list
from repairgym.versions import refuse_newer


@dataclass(frozen=True)
class Row:
    place: str
    """Where the row stands, such as `tasks.jsonl, line 12`."""
    fields: dict[str, Any]
    path: str = ""
    """For an object within a row, the field that holds it."""
    label: str = ""
    """For an object within a row, the row's instance."""

    def __post_init__(self) -> None:
        if not self.path:
            refuse_newer(self.fields, self.place)

    def get(self, field: str) -> Any:
        """None where there is no value, which data frames write as NaN."""
        value = self.fields.get(field)
        return None if isinstance(value, float) and math.isnan(value) else value

    def text(self, field: str, default: str | None = None) -> str:
        value = self._required(field, default)
        if not isinstance(value, str):
            raise self.error(f"`{field}` is of type {type(value).__name__}. Give a string.")
        return value

    def whole_number(self, field: str, default: int | None = None) -> int:
        """Tables turn 3 into "3", or into 3.0 where the column has gaps."""
        value = self._required(field, default)
        digits = str(value).strip().removesuffix(".0")
        if not (digits.isdecimal() and len(digits) < 19):
            raise self.error(f"`{field}` is {shorten(value)}. Give a whole number, from 0.")
        return int(digits)

    def texts(self, field: str) -> list[str]:
        items = self._items(field)
        if not all(isinstance(item, str) for item in items):
            raise self.error(f"`{field}` is {shorten(items)}. Give a list of strings.")
        return items

    def nested(self, field: str, default: Mapping[str, Any] | None = None) -> "Row":
        """An object, which may be stored as JSON text or as a Parquet map."""
        return self._within(field, self._required(field, default))

    def nested_list(self, field: str) -> list["Row"]:
        return [self._within(f"{field}[{index}]", item) for index, item in enumerate(self._items(field))]

    def _items(self, field: str) -> list[Any]:
        value = self._required(field, ())
        try:
            items = as_list(value)
        except ValueError:
            items = None
        if not isinstance(items, list | tuple):
            raise self.error(f"`{field}` is {shorten(value)}. Give a list.")
        return list(items)

    def _within(self, field: str, value: object) -> "Row":
        try:
            value = json.loads(value or "{}") if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise self.error(f"`{field}` holds broken JSON ({error}). Correct or remove this row.") from None
        if isinstance(value, list) and all(isinstance(item, tuple) and len(item) == 2 for item in value):
            value = dict(value)
        if not isinstance(value, Mapping):
            raise self.error(f"`{field}` is {shorten(value)}. Give an object.")
        return Row(self.place, dict(value), f"{self.path}.{field}".removeprefix("."), self._instance)

    def _required(self, field: str, default: object) -> object:
        value = self.get(field)
        if value is None and default is None:
            raise self.error(f"`{field}` is missing. Correct or remove this row.")
        return default if value is None else value

    def error(self, problem: str) -> InputError:
        """An error that names this row's place and, where it has one, its instance."""
        label = f" ({self._instance})" if self._instance else ""
        within = f"in `{self.path}`, " if self.path else ""
        return InputError(f"{self.place}{label}: {within}{problem}")

    @property
    def _instance(self) -> str:
        instance_id = self.fields.get("instance_id")
        return self.label or (instance_id[:200] if isinstance(instance_id, str) else "")

    def invalid(self, error: ValidationError) -> InputError:
        """Pydantic's complaints about this row, as one sentence."""
        problems = []
        for detail in error.errors()[:3]:
            field = ".".join(str(part) for part in detail["loc"])
            if detail["type"] == "missing":
                problems.append(f"`{field}` is missing")
            elif detail["type"] == "extra_forbidden":
                problems.append(f"`{field}` is not a known field")
            elif detail["type"].startswith("date_"):
                problems.append(f"`{field}` is {shorten(detail['input'])}: write the date as YYYY-MM-DD")
            else:
                cause = detail["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
                cause = cause.removeprefix("Input ")
                problems.append(f"`{field}` is {shorten(detail['input'])}: {cause}" if field else cause)
        return self.error(f"{'; '.join(problems)}. Correct or remove this row.")


def shorten(value: object) -> str:
    text = repr(value[:60] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."
