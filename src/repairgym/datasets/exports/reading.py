"""Reading a `messages` or `tokens` export back, for training on it."""

import json
import os
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from repairgym.datasets.exports.formats import VERSION
from repairgym.datasets.rows import Row, read_rows
from repairgym.trajectory import Trajectory

_SHARED = ("instance_id", "repo", "sample", "policy", "policy_version", "is_reference", "outcome", "reward")
_ENDING = ("stop_reason", "truncated", "log_only")


def read_export(path: str | os.PathLike[str]) -> Iterator[Trajectory]:
    """The episodes of an export, with what its rows hold of them. The parts of an episode are joined."""
    last: Trajectory | None = None
    for row in read_rows(path):
        episode = _episode(row)
        if (
            last
            and row.get("part")
            and (last.instance_id, last.sample) == (episode.instance_id, episode.sample)
        ):
            last.tokens.extend(episode.tokens)
            continue
        if last:
            yield last
        last = episode
    if last:
        yield last


def _episode(row: Row) -> Trajectory:
    if (version := row.whole_number("repairgym_format", default=VERSION)) != VERSION:
        raise row.error(f"format {version!r} is unknown to this release. Upgrade repairgym.")
    fields = {name: value for name in (*_SHARED, *_ENDING) if (value := row.get(name)) not in (None, "")}
    if row.get("input_ids") is not None:
        names = {"ids": "input_ids", "loss_mask": "loss_mask", "logprobs": "logprobs"}
        fields["tokens"] = [{name: row.get(column) for name, column in names.items()}]
    elif row.get("messages") is not None:
        fields |= {name: _objects(row, name) for name in ("messages", "tools")}
        if not all("role" in message for message in fields["messages"]):
            raise row.error("a message has no `role`. Export the run again.")
    else:
        raise row.error("this row has neither `messages` nor `input_ids`. Export as messages or tokens.")
    try:
        return Trajectory.model_validate(fields)
    except ValidationError as error:
        raise row.invalid(error) from None


def _objects(row: Row, column: str) -> list[dict[str, Any]]:
    """Parquet gives each as JSON text."""
    given: Any = row.get(column) or []
    try:
        items = [json.loads(item) if isinstance(item, str) else item for item in given]
    except (ValueError, TypeError, RecursionError):
        items = [None]
    if not all(isinstance(item, dict) for item in items):
        raise row.error(f"`{column}` is not a list of objects. Export the run again.")
    return items
