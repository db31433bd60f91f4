"""Loads predictions from JSON Lines, a JSON list, a JSON mapping by id, or Parquet."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from repairgym.datasets import formats
from repairgym.datasets.rows import Row, oversized, read_rows
from repairgym.errors import InputError
from repairgym.files import content_key

log = logging.getLogger(__name__)

_TASK_COLUMNS = {"problem_statement", "base_commit", "test_patch", "FAIL_TO_PASS"}
"""A row with any of these columns is a task, so its `patch` is not a prediction."""
_OWN_COLUMNS = ("instance_id", "model_patch", "fix_patch", "test_result")
"""A row with none of these may be a mapping by id."""
_COLUMNS = (
    *_OWN_COLUMNS,
    *("git_patch", "patch", "model_name_or_path", "prefix", "metadata", "sample", "org", "repo", "number"),
    *("problem_statement", "base_commit", "test_patch", "FAIL_TO_PASS"),
)


@dataclass(frozen=True)
class Prediction:
    instance_id: str
    model: str
    """Empty where the source names no model."""
    patch: str | None
    """None for a null patch, which SWE-bench's reports tell from an empty one."""
    sample: int = 0
    """Which of a task's attempts this is."""
    refused: str = ""
    """Why the patch was not kept. Such a prediction fails without being run."""


_Path: TypeAlias = str | os.PathLike[str]
_Patch: TypeAlias = str | Prediction | None
PredictionSource: TypeAlias = _Path | Sequence[_Path] | Mapping[str, _Patch | Sequence[_Patch]]
"""A path, several paths, or by instance id a patch or a list of patches."""


class Predictions(dict[str, list[Prediction]]):
    """Each instance's predictions, in the order of their sample numbers."""

    duplicates = 0
    """How many rows were dropped because they repeat an earlier row of their file in every column."""


def load_predictions(source: PredictionSource) -> Predictions:
    """Load predictions. Each row for a task is a sample, and each further file holds further samples."""
    if isinstance(source, Mapping):
        return _grouped(_in_memory(source))
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if not (isinstance(paths, Sequence) and paths and all(isinstance(x, str | os.PathLike) for x in paths)):
        raise InputError(
            f"Cannot read predictions from a {type(source).__name__} like this. "
            "Give a path, a list of paths, or patches by instance id."
        )
    loaded, first_sample = Predictions(), 0
    seen: set[str] = set()
    for path in paths:
        # If a file counted twice, one attempt would look like two that agree.
        if (real := os.path.realpath(os.path.expanduser(path))) in seen:
            raise InputError(f"{os.fspath(path)}: this file is given twice. Give each sample once.")
        seen.add(real)
        found = _in_file(path)
        for name, samples in found.items():
            loaded.setdefault(name, []).extend(replace(x, sample=first_sample + x.sample) for x in samples)
        loaded.duplicates += found.duplicates
        first_sample += 1 + max(samples[-1].sample for samples in found.values())
    return loaded


def _grouped(predictions: Iterable[Prediction]) -> Predictions:
    by_id = Predictions()
    for prediction in predictions:
        by_id.setdefault(prediction.instance_id, []).append(prediction)
    return by_id


def _in_file(path: _Path) -> Predictions:
    """Read a file's samples. Where a task's rows lack distinct numbers, they are numbered model by model."""
    name, count = os.fspath(path), 0
    distinct: dict[str, Prediction] = {}
    for row in read_rows(path):
        for entry in _entries(row):
            count += 1
            distinct.setdefault(
                content_key(json.dumps(entry.fields, sort_keys=True, default=str)), _parse(entry)
            )
    if not distinct:
        raise InputError(f"{name}: there are no predictions. Give rows with `instance_id` and `model_patch`.")
    found, renumbered = _grouped(distinct.values()), 0
    models = {model: rank for rank, model in enumerate(dict.fromkeys(x.model for x in distinct.values()))}
    for samples in found.values():
        if len({x.sample for x in samples}) == len(samples):
            samples.sort(key=lambda x: x.sample)
        else:
            # Rates count the first sample, and SWE-bench a model's last row, which is often a second try.
            last = {(x.model, x.sample): x for x in samples}
            ordered = sorted(
                samples, key=lambda x: (models[x.model], x.sample, x is not last[x.model, x.sample])
            )
            samples[:] = (replace(x, sample=number) for number, x in enumerate(ordered))
            renumbered += 1
    if renumbered:
        log.warning("%s: tasks with several rows, each of which counts as a sample: %d.", name, renumbered)
    found.duplicates = count - len(distinct)
    if found.duplicates:
        log.warning("%s: duplicate rows, which are dropped: %d.", name, found.duplicates)
    return found


def _in_memory(patches: Mapping[str, object]) -> Iterator[Prediction]:
    for instance_id, value in patches.items():
        for sample, item in enumerate(value if isinstance(value, list | tuple) else [value]):
            given = item if isinstance(item, Prediction) else None
            fields = {"instance_id": instance_id, "model_patch": given.patch if given else item}
            parsed = _parse(Row("predictions", fields))
            if given:
                parsed = replace(parsed, model=given.model, refused=given.refused or parsed.refused)
            yield replace(parsed, sample=sample)


def _entries(row: Row) -> Iterator[Row]:
    """Yield the row itself or, if it is a mapping by id, each of its entries."""
    is_mapping = any(isinstance(value, dict) for value in row.fields.values())
    if not is_mapping or not row.with_columns(_OWN_COLUMNS).fields.keys().isdisjoint(_OWN_COLUMNS):
        yield row.with_columns(_COLUMNS)
        return
    for key, fields in row.fields.items():
        if not isinstance(fields, dict):
            raise row.error(f"{key!r} does not hold a prediction. Give an object with `model_patch`.")
        entry = Row(f"{row.place}, key {key!r}", fields).with_columns(_COLUMNS)
        entry = replace(entry, fields={"instance_id": key, **entry.fields})
        if entry.fields["instance_id"] != key:
            raise entry.error("the key and `instance_id` differ. Make them the same.")
        yield entry


def _patch_column(row: Row) -> tuple[Row, str]:
    """Finds the object and the column in which the tool that wrote the row keeps its patch."""
    if "model_patch" in row.fields:
        return row, "model_patch"
    if "git_patch" in row.fields:
        return row, "git_patch"
    if "test_result" in row.fields:
        result = row.nested("test_result", default={})
        # OpenHands leaves this empty for an attempt that ended in an error.
        return replace(result, fields=result.fields or {"git_patch": None}), "git_patch"
    column = next((name for name in ("fix_patch", "patch") if name in row.fields), "model_patch")
    is_task = formats.is_multi_swe_bench(row) or (
        column == "patch" and not _TASK_COLUMNS.isdisjoint(row.fields)
    )
    if is_task:
        raise row.error("this is a task, and its patch is the reference fix. Give `gold` to grade those.")
    return row, column


def _model(row: Row) -> str:
    """Find the model's name. SWE-bench Pro calls it `prefix`, and OpenHands has it in the run's settings."""
    if name := row.text("model_name_or_path", default="") or row.text("prefix", default=""):
        return name
    settings = row.nested("metadata", default={}) if "test_result" in row.fields else Row(row.place, {})
    models = (settings.nested(llm, default={}).text("model", default="") for llm in ("llm_config", "llm"))
    return next(filter(None, models), "")


def _parse(row: Row) -> Prediction:
    holder, column = _patch_column(row)
    is_pull_request = column == "fix_patch"
    instance_id = formats.instance_id(row) if is_pull_request else row.text("instance_id", default="")
    if not instance_id:
        raise row.error("`instance_id` is missing. Give the id of the task that the patch is for.")
    if instance_id.encode(errors="replace").decode() != instance_id:
        raise Row(row.place, {}).error(
            f"the id {instance_id!a} holds half a surrogate pair. Remove that character."
        )
    # A misnamed column must not pass for a model that gave no patches.
    if column not in holder.fields:
        raise row.error("`model_patch` is missing. Give the diff under that name, or null for no patch.")
    patch = None if holder.get(column) is None else holder.text(column)
    model, sample = _model(row), row.whole_number("sample", default=0)
    if problem := oversized(patch):
        return Prediction(
            instance_id, model, "", sample, refused=f"The patch {problem}. Leave generated files out of it."
        )
    return Prediction(instance_id, model, patch, sample)
