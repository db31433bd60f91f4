"""Loading SWE-bench predictions: JSON Lines, a JSON list, or a JSON mapping by id."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from repairgym.datasets.rows import Row, read_rows
from repairgym.errors import InputError


@dataclass(frozen=True)
class Prediction:
    instance_id: str
    model: str
    """Empty where the source names no model."""
    patch: str
    """Empty where the model gave no patch."""


PredictionSource: TypeAlias = str | os.PathLike[str] | Mapping[str, str | Prediction | None]
"""A path, or patches by instance id."""


def load_predictions(source: PredictionSource) -> dict[str, Prediction]:
    """Predictions by instance id. As in SWE-bench, the last of several for one id wins."""
    if isinstance(source, Mapping):
        return {instance_id: _in_memory(instance_id, value) for instance_id, value in source.items()}
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"Cannot read predictions from a {type(source).__name__}. Give a path, or patches by instance id."
        )
    predictions = [_parse(entry) for row in read_rows(source) for entry in _entries(row)]
    if not predictions:
        raise InputError(
            f"{os.fspath(source)}: there are no predictions. Give rows with `instance_id` and `model_patch`."
        )
    return {prediction.instance_id: prediction for prediction in predictions}


def _in_memory(instance_id: str, value: object) -> Prediction:
    if isinstance(value, Prediction):
        return Prediction(instance_id, value.model, value.patch)
    return _parse(Row("predictions", {"instance_id": instance_id, "model_patch": value}))


def _entries(row: Row) -> Iterator[Row]:
    """The row itself, or each entry where it is a mapping by id."""
    is_prediction = "instance_id" in row.fields or "model_patch" in row.fields
    if is_prediction or not any(isinstance(value, dict) for value in row.fields.values()):
        yield row
        return
    for key, fields in row.fields.items():
        if not isinstance(fields, dict):
            raise row.error(f"{key!r} does not hold a prediction. Give an object with `model_patch`.")
        entry = Row(f"{row.place}, key {key!r}", {"instance_id": key, **fields})
        if entry.fields["instance_id"] != key:
            raise entry.error("the key and `instance_id` differ. Make them the same.")
        yield entry


def _parse(row: Row) -> Prediction:
    instance_id = _text(row, "instance_id")
    if not instance_id:
        raise row.error("`instance_id` is missing. Give the id of the task that the patch is for.")
    # A misnamed column must not pass for a model that gave no patches.
    if "model_patch" not in row.fields:
        raise row.error("`model_patch` is missing. Give the diff under that name, or null for no patch.")
    return Prediction(instance_id, _text(row, "model_name_or_path"), _text(row, "model_patch"))


def _text(row: Row, field: str) -> str:
    value = row.fields.get(field)
    if value is not None and not isinstance(value, str):
        raise row.error(f"`{field}` is of type {type(value).__name__}. Give a string.")
    return value or ""
