"""Writing a run as training data."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from repairgym.datasets.runs import EPISODES, MANIFEST, Run, load_run
from repairgym.errors import InputError
from repairgym.files import replacing
from repairgym.trajectory import Trajectory


def export(
    run: str | os.PathLike[str] | Iterable[Trajectory],
    *,
    format: str = "messages",
    out: str | os.PathLike[str],
) -> int:
    """Stream a run's graded episodes to a JSON Lines file, whole or not at all. Returns the row count."""
    if format not in _FORMATS:
        raise InputError(f"There is no export format {format!r}. Give one of: {', '.join(_FORMATS)}.")
    episodes = load_run(run) if isinstance(run, str | os.PathLike) else run
    path = Path(out).expanduser().resolve()
    if path.suffix in (".parquet", ".gz", ".csv"):
        raise InputError(f"{out}: exports are written as JSON Lines. Give a name that ends in .jsonl.")
    folder = episodes.path.resolve() if isinstance(episodes, Run) and episodes.path else None
    if path.parent == folder and path.name in (EPISODES, MANIFEST):
        raise InputError(f"{out}: this file is part of the run. Give another --out.")
    if path.exists() and not path.is_file():
        raise InputError(f"{out}: this is not a plain file. Give a file name, such as messages.jsonl.")
    try:
        return _write_rows(path, _FORMATS[format](each for each in episodes if each.reward is not None))
    except OSError as error:
        raise InputError(f"{out}: the export failed ({error}). Check the path and the free space.") from None


def _message_rows(trajectories: Iterable[Trajectory]) -> Iterator[dict[str, Any]]:
    for trajectory in trajectories:
        messages = list(trajectory.messages)
        # The policy never read the last observation, and trainers expect its own turn last.
        if any(message["role"] == "assistant" for message in messages):
            while messages[-1]["role"] != "assistant":
                messages.pop()
        yield {
            "instance_id": trajectory.instance_id,
            "sample": trajectory.sample,
            "policy": trajectory.policy,
            "is_reference": trajectory.is_reference,
            "reward": trajectory.reward,
            "resolved": trajectory.resolved,
            "outcome": trajectory.outcome,
            "stop_reason": trajectory.stop_reason,
            "messages": messages,
            "tools": trajectory.tools,
        }


_FORMATS: dict[str, Callable[[Iterable[Trajectory]], Iterator[dict[str, Any]]]] = {"messages": _message_rows}


def _write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> int:
    count = 0
    # A lone surrogate becomes "?", because Arrow refuses a file that holds one.
    with replacing(path) as partial, open(partial, "w", encoding="utf-8", errors="replace") as file:
        for row in rows:
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
            count += 1
    return count
