"""Reads an export back, for training on it."""

import itertools
import json
import logging
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from repairgym.datasets.exports.formats import SIDES, STEP_COLUMNS
from repairgym.datasets.exports.selection import Episodes, open_episodes
from repairgym.datasets.rows import Row, read_rows, shorten
from repairgym.datasets.trees import Step, is_ahead, sibling_steps, step_pairs
from repairgym.trajectory import Message, Trajectory

_SHARED = ("sample", "policy", "policy_version", "is_reference", "outcome", "reward", "patch")
_ENDING = ("stop_reason", "truncated", "log_only", "tampering")
_ROLES = ("system", "developer", "user", "assistant", "tool")

logger = logging.getLogger(__name__)


def read_export(path: str | os.PathLike[str]) -> Iterator[Trajectory]:
    """Yield the episodes of an export, with as much of each as its rows hold.

    The parts of an episode are joined. A preference gives its chosen episode, and then its rejected one.
    """
    last: Trajectory | None = None
    for row in read_rows(path):
        for side in SIDES if row.get("chosen_outcome") is not None else ("",):
            episode = _episode(row, side)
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


def read_siblings(source: Episodes) -> Iterator[list[Step]]:
    """Yield the groups of sibling steps in a run's searches, or in a `step-values` export."""
    if file := _file(source):
        steps = (_step(row, "completion", "") for row in read_rows(file))
        points = Counter[tuple[str, int, int]]()
        for point, siblings in itertools.groupby(steps, lambda x: (x.instance_id, x.sample, x.parent)):
            points[point] += 1
            yield list(siblings)
        # Joined exports of one task look the same, and are sound.
        if apart := sum(count > 1 for count in points.values()):
            logger.warning(
                "%s: at %d points the siblings' rows stand apart, so they are taken for other searches'. "
                "If the file was shuffled, sort it by instance_id, sample and parent.",
                os.fspath(file),
                apart,
            )
    else:
        for episode in open_episodes(source):
            yield from sibling_steps(episode)


def read_step_pairs(source: Episodes, min_margin: float = 0.5) -> Iterator[tuple[Step, Step]]:
    """Yield each better and worse sibling, from a `step-preferences` export or as `read_siblings` reads."""
    if (file := _file(source)) and any(
        x.get("chosen_value") is not None for x in itertools.islice(read_rows(file), 1)
    ):
        for row in read_rows(file):
            better, worse = (_step(row, side, f"{side}_") for side in SIDES)
            if is_ahead(better.value, worse.value, min_margin):
                yield better, worse
    else:
        for siblings in read_siblings(source):
            yield from step_pairs(siblings, min_margin)


def _file(source: Episodes) -> str | os.PathLike[str] | None:
    is_file = isinstance(source, str | os.PathLike) and not os.path.isdir(os.path.expanduser(source))
    return source if is_file else None  # type: ignore[return-value]


def _episode(row: Row, side: str) -> Trajectory:
    columns = {name: f"{side}_{name}" if side else name for name in (*_SHARED, *_ENDING)}
    columns |= {"instance_id": "instance_id", "repo": "repo"}
    fields = {name: value for name, column in columns.items() if (value := row.get(column)) not in (None, "")}
    if row.get("input_ids") is not None:
        names = {"ids": "input_ids", "loss_mask": "loss_mask", "logprobs": "logprobs"}
        fields["tokens"] = [{name: row.get(column) for name, column in names.items()}]
    elif side or row.get("messages") is not None:
        messages = _messages(row, "prompt") + _messages(row, side) if side else _messages(row, "messages")
        fields |= {"messages": messages, "tools": _objects(row, "tools")}
    else:
        raise row.error("this row has neither `messages` nor `input_ids`. Export as messages or tokens.")
    try:
        return Trajectory.model_validate(fields)
    except ValidationError as error:
        raise row.invalid(error) from None


def _step(row: Row, reply_column: str, prefix: str) -> Step:
    if row.get(f"{prefix}value") is None:
        kind = "step-preferences" if prefix else "step-values"
        raise row.error(f"this row has no `{prefix}value`. Give the run, or export it as {kind}.")
    fields = {name: row.get(name) for name in ("instance_id", "sample", "parent", "prompt_ids", "log_only")}
    fields |= {name: row.get(prefix + name) for name in STEP_COLUMNS}
    texts = {"prompt": "prompt", "completion": reply_column, "observations": f"{prefix}observations"}
    fields |= {name: _messages(row, column) for name, column in texts.items()}
    try:
        return Step.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        raise row.invalid(error) from None


def _messages(row: Row, column: str) -> list[Message]:
    messages = _objects(row, column)
    if not all("role" in message for message in messages):
        raise row.error("a message has no `role`. Export the run again.")
    # A reply under another name would pass for an observation, and never be trained on.
    if others := [message["role"] for message in messages if message["role"] not in _ROLES]:
        raise row.error(f"a message has the `role` {shorten(others[0])}. Give one of {', '.join(_ROLES)}.")
    return messages


def _objects(row: Row, column: str) -> list[dict[str, Any]]:
    """Read a column that is a list of objects. Parquet gives each of them as JSON text."""
    given: Any = row.get(column) or []
    try:
        items = [json.loads(item) if isinstance(item, str) else item for item in given]
    except (ValueError, TypeError, RecursionError):
        items = [None]
    if not all(isinstance(item, dict) for item in items):
        raise row.error(f"`{column}` is not a list of objects. Export the run again.")
    return items
